"""The hook for the user's metrics function, in training and in evaluation alike."""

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
    _log_record: Callable[[Any], None] = field(repr=False, compare=False)

    def log(self, record: Any) -> None:
        """Add a copy of `record`, which may be anything, to the bounded log of records."""
        self._log_record(copy.deepcopy(record))


MetricsFn: TypeAlias = Callable[[Transition], Mapping[str, float] | None]


@dataclass(frozen=True)
class MetricsHook:
    """A caller of `metrics_fn`, which hands the records that it logs to `log_record`."""

    metrics_fn: MetricsFn
    log_record: Callable[[Any], None]

    def watch(
        self, decisions: list[Decision], step: Step, returns: Array, lengths: Array
    ) -> Iterator[dict[str, float]]:
        """The numbers that `metrics_fn` gives for the `decisions` that led to `step`.

        `returns` and `lengths` [copy] include this step. A copy of length 0 is skipped.
        """
        for turn, choice, _ in decisions:
            for row, (copy_index, seat) in enumerate(zip(turn.copies, turn.seats, strict=True)):
                if lengths[copy_index] == 0:
                    continue
                transition = Transition(
                    observation=turn.group.observations.read(turn.observations, row),
                    action=turn.group.actions.read(choice.actions, row),
                    reward=float(step.rewards[copy_index, seat]),
                    terminated=bool(step.terminated[copy_index, seat]),
                    truncated=bool(step.truncated[copy_index, seat]),
                    info=dict(step.infos[copy_index]) if step.infos else {},
                    copy=int(copy_index),
                    seat=int(seat),
                    episode_return=float(returns[copy_index]),
                    episode_length=int(lengths[copy_index]),
                    _log_record=self.log_record,
                )
                if (result := self.metrics_fn(transition)) is not None:
                    yield _require_numbers(result)


def _require_numbers(result: Any) -> dict[str, float]:
    values = numeric_fields(result)
    if not isinstance(result, Mapping) or len(values) < len(result):
        raise UsageError(
            f"A metrics function must return a dict of numbers or None, not {brief(result)}."
        )
    return values
