"""Sources, from which the training loop gets its experience.

`LocalSource` runs one actor in this process. Other sources sample from workers on Ray, read a
dataset, wait for a server's clients, or give a league's finished tasks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from randori.base.errors import RandoriError
from randori.base.types import State
from randori.collect.actor import Actor, Fragment, RunsTasks
from randori.maths.rng import Purpose, derive

# A function that gives up to the asked number of the learner's tasks for its actors.
ActorTasks: TypeAlias = Callable[[int], Sequence[Any]] | None

_MAX_EMPTY_FRAGMENTS = 1000


class WorkerStats(NamedTuple):
    """The health and policy lag of a source's workers. The fields are keys of a result."""

    healthy_workers: int = 0
    worker_restarts: int = 0
    policy_lag: float = 0.0
    policy_lag_max: int = 0
    queue_depth: int = 0


class Source(Protocol):
    """A supplier of fragments, which hides where they were made."""

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        """Whole fragments that hold at least `min_steps` steps. `weights` are the latest."""

    def worker_stats(self) -> WorkerStats:
        """The statistics as of the latest `collect`."""

    def state(self) -> State:
        """All that is needed to go on, even after a `collect` that failed."""

    def restore(self, state: State, same_task: bool = True) -> bool:
        """Continue from `state`, with fresh episodes unless the task is the same.

        Say whether that lost no episode in progress.
        """


class ActorStart(NamedTuple):
    """An order to begin fresh episodes."""

    seed: int
    is_first: bool  # In the whole run, for that actor.

    def apply(self, actor: Actor[Any]) -> None:
        """Start `actor`, and call any `begin_run` that it has if this is the first time."""
        actor.start(self.seed)
        if self.is_first:
            getattr(actor, "begin_run", lambda: None)()


class Seeds:
    """A seed for each start of each actor, so that a restart plays new episodes.

    The actor in the trainer's own process is number 0. Counts outlast a change in the number of
    workers, so no seed is ever used twice.
    """

    def __init__(self, seed: int, starts: Sequence[int] = ()) -> None:
        self._seed, self.starts = seed, list(starts)

    def source_state(self, actors: Sequence[State | None] = (None,), turn: int = 0) -> State:
        """The state of a source that has these seeds, which any other source of actors can take.

        An actor with no episodes in progress is None. `Seeds(**state["seeds"])` brings them back.
        """
        seeds = {"seed": self._seed, "starts": list(self.starts)}
        return {"seeds": seeds, "actors": list(actors), "turn": turn}

    def next(self, worker: int) -> ActorStart:
        """Another start of `worker`."""
        self.starts += [0] * (worker + 1 - len(self.starts))
        self.starts[worker] += 1
        count = self.starts[worker]
        return ActorStart(derive(self._seed, Purpose.ACTOR, worker, count), count == 1)


@dataclass
class StallGuard:
    """A guard against an environment that gives fragments for ever, and never a step."""

    empty: int = 0

    def count(self, steps: int) -> None:
        """Count a fragment of `steps`, and raise an error after too many empty ones in a row."""
        self.empty = 0 if steps else self.empty + 1
        if self.empty > _MAX_EMPTY_FRAGMENTS:
            raise RandoriError("The environment never marks an agent as `acting`.")


class LocalSource:
    """A source of one actor, in this process.

    `prepare` is called before each collection, and may `replace` the actor.
    """

    def __init__(
        self, actor: Actor[Any], seed: int, prepare: Callable[[], None] = lambda: None
    ) -> None:
        self._actor = actor
        self._seeds = Seeds(seed)
        self._prepare = prepare
        self._has_episodes = False

    def replace(self, actor: Actor[Any]) -> None:
        """Go on with another actor, in fresh episodes."""
        self._actor, self._has_episodes = actor, False

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        self._prepare()
        # Play that an error breaks off is abandoned, and never mistaken for an episode's end.
        had_episodes, self._has_episodes = self._has_episodes, False
        self._actor.load(weights)
        if not had_episodes:
            self._seeds.next(0).apply(self._actor)
        fragments: list[Fragment[Any]] = []
        guard = StallGuard()
        steps = 0
        while steps < min_steps:
            for task in actor_tasks(1) if actor_tasks else ():
                cast(RunsTasks, self._actor).assign(task)
            fragments.append(self._actor.collect())
            steps += fragments[-1].report.steps
            guard.count(fragments[-1].report.steps)
        self._has_episodes = True
        return fragments

    def worker_stats(self) -> WorkerStats:
        return WorkerStats()

    def state(self) -> State:
        actor = self._actor.state() if self._has_episodes else None
        return self._seeds.source_state([actor])

    def restore(self, state: State, same_task: bool = True) -> bool:
        self._seeds = Seeds(**state["seeds"])
        saved = state["actors"][0] if same_task else None
        self._has_episodes = saved is not None and self._actor.restore(saved)
        return self._has_episodes or not self._seeds.starts
