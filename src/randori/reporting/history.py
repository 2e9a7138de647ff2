"""Reads `metrics.jsonl`, however long, into curves of a few hundred points."""

import collections
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from randori.base.plain import leaves
from randori.base.types import Array, State
from randori.maths.intervals import MIN_SAMPLES

RETURN, EVALUATION = "return_mean", "evaluation/return_mean"
PHASES = "environment", "acting", "waiting for workers", "learning", "evaluating", "saving"
_POINTS = 300
_SAMPLES = 1200  # Lines whose every metric is read, in a file that has more.
_MAX_CURVES, _MAX_CHANGES = 200, 50
_LONGEST_LINE = 16 * 2**20
_LARGEST = 1e37  # Beyond this, sums and spans overflow.

Amount = Annotated[float, Field(ge=0, le=1e18)]


class Curve(NamedTuple):
    """One metric of one run. Arrays are [point]."""

    steps: Array
    seconds: Array
    values: Array
    interval: tuple[Array, Array] | None = None


class _Line(BaseModel):
    """What is read of every line. Leaving the rest unbuilt makes that several times quicker."""

    steps: Amount
    seconds: Amount
    return_mean: float | None = None
    healthy_workers: int = 0
    sample_seconds: Amount = 0
    env_seconds: Amount = 0
    learn_seconds: Amount = 0
    eval_seconds: Amount = 0
    save_seconds: Amount = 0
    evaluation: State | None = None
    changes: State | None = None


@dataclass
class History:
    """All that a report takes from a run's metrics."""

    curves: dict[str, Curve] = field(default_factory=dict)
    phases: Array = field(default_factory=lambda: np.zeros(len(PHASES)))  # Seconds.
    last: _Line | None = None
    evaluated: _Line | None = None  # The last line with an evaluation.
    changes: list[tuple[float, State]] = field(default_factory=list)  # With their steps.
    damaged: int = 0  # Lines.


class _Series:
    """Keeps the first and the last row, and between them means of equal stretches."""

    def __init__(self) -> None:
        self._sums, self._count, self._stretch = array("d"), 0, 1
        self._open: list[tuple[float, ...]] = []

    def add(self, *row: float) -> None:
        if not self._count:
            self._first = row
        self._last = row
        self._count += 1
        self._open.append(row)
        if len(self._open) == self._stretch:
            self._sums.extend(map(sum, zip(*self._open, strict=True)))
            self._open = []
            if len(self._sums) == _POINTS * len(row):
                pairs = np.reshape(self._sums, (-1, 2, len(row)))
                self._sums, self._stretch = array("d", pairs.sum(axis=1).flat), 2 * self._stretch

    def curve(self) -> Curve:
        rows = np.reshape(self._sums, (-1, len(self._first))) / self._stretch
        if self._stretch > 1:
            rows = np.vstack([self._first, rows, self._last])
        steps, seconds, values, *ends = rows.T
        return Curve(steps, seconds, values, (ends[0], ends[1]) if ends else None)


def _room_for(name: str) -> int:
    """How many curves there may be before this one. A page's main ones can come late."""
    is_main = name in (RETURN, EVALUATION, "validation_loss") or name.endswith("/elo")
    return _MAX_CURVES * (2 if is_main else 1)


def read_history(path: Path) -> History:
    """Of the whole lines that the file has now. It may be growing, and need not exist."""
    found, series = History(), collections.defaultdict[str, _Series](_Series)
    if not path.is_file():
        return found
    size, phases = path.stat().st_size, [0.0] * len(PHASES)

    def chart(line: _Line, name: str, value: Any, *interval: float) -> None:
        if is_number(value) and (name in series or len(series) < _room_for(name)):
            series[name].add(line.steps, line.seconds, value, *interval)

    def chart_all(line: _Line, text: bytes) -> None:
        for name, value in leaves(from_json(text)):
            if name != RETURN and not name.startswith("evaluation/"):
                chart(line, name, value)

    with path.open("rb") as file:
        next_sample, unsampled = 0.0, b""
        for end, text in _lines(file, size):
            try:
                line = _Line.model_validate_json(text)
            except ValidationError:
                found.damaged += bool(text.strip())
                continue
            found.last, unsampled = line, text
            _add_time(phases, line)
            chart(line, RETURN, line.return_mean)
            if line.evaluation:
                found.evaluated = line
                for name, value in leaves(line.evaluation, "evaluation/"):
                    ends = interval_of(line.evaluation) if name == EVALUATION else ()
                    chart(line, name, value, *((value, value) if ends is None else ends))
            if line.changes and len(found.changes) < _MAX_CHANGES:
                found.changes.append((line.steps, line.changes))
            if end > next_sample:
                chart_all(line, text)
                next_sample, unsampled = next_sample + size / _SAMPLES, b""
    if unsampled and found.last is not None:
        chart_all(found.last, unsampled)
    found.curves = {name: each.curve() for name, each in series.items()}
    found.phases = np.array(phases)
    return found


def interval_of(evaluation: State) -> tuple[float, float] | None:
    """That of an evaluation's mean return. The user's own evaluator need not give one."""
    ends = evaluation.get("return_ci95")
    is_pair = isinstance(ends, list | tuple) and len(ends) == 2 and all(map(is_number, ends))
    episodes = evaluation.get("episodes", MIN_SAMPLES)
    is_enough = not is_number(episodes) or episodes >= MIN_SAMPLES  # Older runs kept any interval.
    return (ends[0], ends[1]) if ends and is_pair and is_enough and ends[0] < ends[1] else None


def is_number(value: object) -> bool:
    """Whether a chart could show `value`."""
    return isinstance(value, int | float) and -_LARGEST < value < _LARGEST


def _add_time(phases: list[float], line: _Line) -> None:
    if line.healthy_workers:  # Then `env_seconds` is a sum over them, and none of the learner's.
        phases[2] += line.sample_seconds
    else:
        stepping = min(line.env_seconds, line.sample_seconds)
        phases[0] += stepping
        phases[1] += line.sample_seconds - stepping
    phases[3] += line.learn_seconds
    phases[4] += line.eval_seconds
    phases[5] += line.save_seconds


def _lines(file: BinaryIO, size: int) -> Iterator[tuple[int, bytes]]:
    """Each line and where it ends, but for a last one that is still being written."""
    end = 0
    while end < size and (text := file.readline(_LONGEST_LINE)):
        end += len(text)
        if text.endswith(b"\n") or end < size:
            yield end, text.removeprefix(b"\xef\xbb\xbf")
