"""Shows each step to the user's metrics function, in training and in evaluation alike."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.collect.runner import Decision
from randori.envs.adapters.values import numeric_fields
from randori.envs.env import Step


@dataclass(frozen=True)
class Transition:
    """One seat's action and what followed it, as a metrics function sees them."""

    observation: Any  # Before the action.
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, float]  # The numeric fields only.
    copy: int
    seat: int
    episode_return: float  # So far, with this step, over all but an opponent's seats.
    episode_length: int
    _keep: Callable[[Any], None] = field(repr=False, compare=False)

    def log(self, record: Any) -> None:
        """Add a copy of `record`, which may be anything, to the bounded log of records."""
        self._keep(copy.deepcopy(record))


MetricsFn: TypeAlias = Callable[[Transition], Mapping[str, float] | None]


@dataclass(frozen=True)
class MetricsHook:
    """Calls `measure`, and hands what it logs to `keep`."""

    measure: MetricsFn
    keep: Callable[[Any], None]

    def watch(
        self, decisions: list[Decision], step: Step, returns: Array, lengths: Array
    ) -> Iterator[dict[str, float]]:
        """The numbers that `measure` gives for the `decisions` that led to `step`.

        `returns` and `lengths` [copy] include this step. A copy of length 0 is passed over.
        """
        for turn, choice, _ in decisions:
            for row, (which, seat) in enumerate(zip(turn.copies, turn.seats, strict=True)):
                if lengths[which] == 0:
                    continue
                transition = Transition(
                    observation=turn.group.observations.read(turn.observations, row),
                    action=turn.group.actions.read(choice.actions, row),
                    reward=float(step.rewards[which, seat]),
                    terminated=bool(step.terminated[which, seat]),
                    truncated=bool(step.truncated[which, seat]),
                    info=dict(step.infos[which]) if step.infos else {},
                    copy=int(which),
                    seat=int(seat),
                    episode_return=float(returns[which]),
                    episode_length=int(lengths[which]),
                    _keep=self.keep,
                )
                if (given := self.measure(transition)) is not None:
                    yield _numbers(given)


def _numbers(given: Any) -> dict[str, float]:
    values = numeric_fields(given)
    if not isinstance(given, Mapping) or len(values) < len(given):
        raise UsageError(
            f"A metrics function must return a dict of numbers or None, not {brief(given)}."
        )
    return values
