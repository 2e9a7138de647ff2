"""The limits at which training stops."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Self

from randori.base.errors import UsageError, brief, unknown
from randori.base.types import State

_COUNTERS = {
    "steps": "steps",
    "updates": "updates",
    "iterations": "iteration",
    "seconds": "seconds",
}


@dataclass(frozen=True)
class Limits:
    """Totals for a run. Training stops after the first iteration that meets one."""

    steps: float | None = None
    updates: float | None = None
    iterations: float | None = None
    seconds: float | None = None
    stop_return: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not number or not math.isfinite(value) or (name in _COUNTERS and value <= 0):
                kind = "a number above 0" if name in _COUNTERS else "a finite number"
                raise UsageError(f"The limit `{name}` must be {kind}, not {brief(value)}.")

    @classmethod
    def parse(cls, values: Mapping[str, float]) -> Self:
        """The limits that `values` names."""
        known = [field.name for field in fields(cls)]
        for name in values.keys() - known:
            raise unknown("limit", name, known)
        return cls(**values)

    def given(self) -> dict[str, float]:
        """The limits that are set."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def met(self, result: State) -> str | None:
        """The name of a limit that `result` meets, if there is one."""
        goal, score = self.stop_return, result["score"]
        # An early stage of a curriculum is usually an easier task than the one that is meant.
        if goal is not None and score is not None and not result["stages_left"] and score >= goal:
            return "stop_return"
        return next((name for name, done in self._shares(result).items() if done >= 1), None)

    def share_done(self, result: State) -> float | None:
        """How far `result` is towards the nearest limit, if any of them is a count."""
        return max(self._shares(result).values(), default=None)

    def _shares(self, result: State) -> dict[str, float]:
        given = self.given()
        return {name: result[key] / given[name] for name, key in _COUNTERS.items() if name in given}
