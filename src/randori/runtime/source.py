"""Where the trainer gets its experience."""

import logging
from typing import Any, Protocol

from randori.base.errors import RandoriError, UsageError
from randori.base.types import State
from randori.experience.actor import Actor, Fragment
from randori.maths.streams import Purpose, derive

_MOST_EMPTY_FRAGMENTS = 1000

log = logging.getLogger(__name__)


def require_no_workers(workers: int) -> None:
    """Refuse to place actors anywhere but in this process."""
    if workers != 0:
        raise UsageError("`workers` must be 0: this version plays only in its own process.")


class Source(Protocol):
    """Supplies experience, and hides where it was made."""

    @property
    def healthy_workers(self) -> int:
        """How many other processes are working for it."""

    def collect(self, weights: State, least_steps: int) -> list[Fragment[Any]]:
        """Whole fragments, played with `weights`, that hold at least `least_steps` steps."""

    def state(self) -> State:
        """All that is needed to go on, even after a `collect` that failed."""

    def restore(self, state: State, same_task: bool = True) -> None:
        """Continue from `state`, with fresh episodes unless the task is the same."""


class LocalSource:
    """One actor, in this process. `worker` keeps its streams apart from other actors'."""

    healthy_workers = 0

    def __init__(self, actor: Actor[Any], seed: int, worker: int = 0) -> None:
        self._actor, self._seed, self._worker = actor, seed, worker
        self._starts = 0  # Each start has its own seed, so that fresh episodes are new ones.
        self._in_play = False

    def replace(self, actor: Actor[Any]) -> None:
        """Go on with another actor, in fresh episodes."""
        self._actor, self._in_play = actor, False

    def collect(self, weights: State, least_steps: int) -> list[Fragment[Any]]:
        # Play that an error breaks off is abandoned, and never mistaken for an episode's end.
        in_play, self._in_play = self._in_play, False
        self._actor.load(weights)
        if not in_play:
            self._starts += 1
            self._actor.start(derive(self._seed, Purpose.ACTOR, self._worker, self._starts))
        fragments: list[Fragment[Any]] = []
        steps = 0
        while steps < least_steps:
            fragments.append(self._actor.collect())
            steps += fragments[-1].report.steps
            if steps == 0 and len(fragments) > _MOST_EMPTY_FRAGMENTS:
                raise RandoriError("The environment never marks a seat as `acting`.")
        self._in_play = True
        return fragments

    def state(self) -> State:
        actor = self._actor.state() if self._in_play else None
        return {"starts": self._starts, "actor": actor}

    def restore(self, state: State, same_task: bool = True) -> None:
        self._starts = state["starts"]
        saved = state["actor"] if same_task else None
        self._in_play = saved is not None and self._actor.restore(saved)
        if self._starts and not self._in_play:
            log.warning("The episodes in progress cannot be restored, so fresh episodes begin.")
