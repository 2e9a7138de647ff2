"""The result of an iteration, which is the same for every algorithm. See docs/metrics.md."""

import collections
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from randori.base.types import State
from randori.collect.episode_stats import SUCCESS, Report
from randori.learning.algorithm import Lesson
from randori.learning.outliers import REWARDS
from randori.maths.outliers import OutlierFilter

_BINS = 16


@dataclass(frozen=True)
class Timings:
    """Seconds spent in an iteration."""

    sample: float = 0.0
    learn: float = 0.0
    save: float = 0.0  # On the logs and any checkpoint of the iteration before.


class RecordLog:
    """The latest records that the user's metrics function logged, until they are read."""

    def __init__(self) -> None:
        self._records: collections.deque[Any] = collections.deque()

    def add(self, records: Sequence[Any], max_records: int) -> int:
        """Keep `records`, and return how many old ones were dropped to stay within the limit."""
        self._records.extend(records)
        dropped = max(len(self._records) - max_records, 0)
        for _ in range(dropped):
            self._records.popleft()
        return dropped

    def pop_all(self) -> list[Any]:
        """Every record, oldest first. The log is then empty."""
        records, self._records = list(self._records), collections.deque()
        return records


@dataclass
class RunCounters:
    """A run's counters, and its latest episodes."""

    iteration: int = 0
    steps: int = 0
    agent_steps: int = 0
    trained_steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    seat_returns: list[list[float | None]] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)  # Empty unless an episode has said.

    def add(self, report: Report, lesson: Lesson, timings: Timings, window: int) -> State:
        """Count one iteration, and return its result."""
        self.iteration += 1
        self.steps += report.steps
        self.agent_steps += report.agent_steps
        self.trained_steps += lesson.trained_steps
        self.updates += lesson.updates
        self.episodes += report.episodes
        self.seconds += timings.sample + timings.learn + timings.save
        result = self._describe(report, lesson, timings, window)
        self.returns = _last(self.returns + report.returns, window)
        self.lengths = _last(self.lengths + report.lengths, window)
        self.seat_returns = _last(self.seat_returns + report.seat_returns, window)
        self.successes = _last(self.successes + self._new_successes(report), window)
        return result

    def forget_episodes(self) -> None:
        """The task has changed, so the latest episodes say nothing about it."""
        self.returns, self.lengths, self.seat_returns, self.successes = [], [], [], []

    def blank(self) -> State:
        """A result with the counters alone, for when no iteration has given one."""
        return self._describe(Report(), Lesson(0, 0, {}), Timings(), window=0)

    def _new_successes(self, report: Report) -> list[bool]:
        """Whether each episode of `report` was a success. One that did not say was not."""
        said = [each != 0 for each in report.final_info.get(SUCCESS, ())]
        if not (said or self.successes):
            return []
        return said + [False] * (len(report.returns) - len(said))

    def _describe(self, report: Report, lesson: Lesson, timings: Timings, window: int) -> State:
        """The result of an iteration whose episodes are not yet among the latest."""
        top_up = window - len(report.returns)
        latest = _last(self.returns, top_up) + report.returns
        returns = _summary(latest)
        # A few episodes could be luck, and the first ones to end are the short ones.
        enough = returns["count"] >= max(window, 1) and not report.first_episodes
        lengths = _summary(_last(self.lengths, top_up) + report.lengths)
        episodes = {"return": returns, "length": lengths}
        successes = _last(self.successes, top_up) + self._new_successes(report)
        return {
            "iteration": self.iteration,
            "steps": self.steps,
            "agent_steps": self.agent_steps,
            "trained_steps": self.trained_steps,
            "updates": self.updates,
            "episodes": self.episodes,
            "new_episodes": report.episodes,
            "window_episodes": returns["count"],
            **{f"{k}_{s}": v[s] for k, v in episodes.items() for s in ("min", "mean", "max")},
            "return_settled": enough and not _has_lone_outlier(latest),
            **({"success_rate": float(np.mean(successes))} if successes else {}),
            "seconds": self.seconds,
            "steps_per_second": _rate(report.steps, timings.sample + timings.learn + timings.save),
            "sample_seconds": timings.sample,
            "sample_steps_per_second": _rate(report.steps, timings.sample),
            "env_seconds": report.env_seconds,
            "env_steps_per_second": _rate(report.steps, report.env_seconds),
            "learn_seconds": timings.learn,
            "learn_steps_per_second": _rate(lesson.trained_steps, timings.learn),
            "save_seconds": timings.save,
            "eval_seconds": 0.0,
            "evaluation": None,
            "score": None,
            "self_play": False,
            "stage": None,
            "stages_left": 0,
            "changes": {},
            "stopped": False,
            "records_dropped": 0,
            **{name: _finite(value) for name, value in lesson.metrics.items()},
            **lesson.fields,
            **{f"{name}_histogram": summary["histogram"] for name, summary in episodes.items()},
            **_by_seat(_last(self.seat_returns, top_up) + report.seat_returns, lesson),
            "info": {name: _summary(values) for name, values in report.info.items()},
            "final_info": {name: _summary(values) for name, values in report.final_info.items()},
            "custom": {name: _summary(values) for name, values in report.custom.items()},
        }

    def state(self) -> State:
        """The counters as plain data; `RunCounters(**state)` brings it back."""
        return asdict(self)


def _has_lone_outlier(returns: list[float]) -> bool:
    """Whether one return, which may be a simulator's glitch, would decide the mean by itself."""
    _, outlier = OutlierFilter(REWARDS, features=1, min_count=1).update(np.array(returns)[:, None])
    return outlier is not None


def _by_seat(episodes: list[list[float | None]], lesson: Lesson) -> State:
    """The returns of a game's seats, and of the policies that fill them."""
    returns = np.array(episodes, float, ndmin=2)  # NaN where the opponent sat.
    played = np.flatnonzero(np.isfinite(returns).any(axis=0)).tolist()

    def summary(seats: Sequence[int]) -> State:
        own = returns[:, [seat for seat in seats if seat in played]]
        found = (np.nanmin(own), np.nanmean(own), np.nanmax(own)) if own.size else (None,) * 3
        names = "return_min", "return_mean", "return_max"
        return dict(zip(names, map(_finite, found), strict=True))

    policies = lesson.policies or ({tuple(played): {}} if played else {})
    return {
        "seats": {str(seat): summary([seat]) for seat in played},
        "policies": {
            str(number): {"seats": list(seats), **summary(seats)}
            | {name: _finite(value) for name, value in metrics.items()}
            for number, (seats, metrics) in enumerate(policies.items())
        },
    }


def _summary(values: Sequence[float]) -> State:
    """The count, extremes, mean and histogram of the values that a chart could show."""
    array = np.array(values, np.float64)
    array = array[np.abs(array) <= np.finfo(np.float32).max]
    if len(array) == 0:
        return {"count": 0, "min": None, "mean": None, "max": None, "histogram": None}
    low, high = float(array.min()), float(array.max())
    counts = [len(array)]
    if high > low:
        bins = np.minimum((array - low) / (high - low) * _BINS, _BINS - 1).astype(int)
        counts = np.bincount(bins, minlength=_BINS).tolist()
    return {
        "count": len(array),
        "min": low,
        "mean": min(max(float(array.mean()), low), high),  # Rounding could stray outside.
        "max": high,
        "histogram": {"low": low, "high": high, "counts": counts},
    }


def _last(values: list[Any], count: int) -> list[Any]:
    return values[-count:] if count > 0 else []


def _rate(count: int, seconds: float) -> float:
    return count / seconds if seconds > 0 else 0.0


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
