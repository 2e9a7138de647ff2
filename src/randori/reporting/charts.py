"""The geometry of line charts, in whole units of an SVG `WIDTH` by `HEIGHT`.

A plotting library would be a large dependency, or most of the page's size.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from randori.base.text import format_number
from randori.base.types import Array
from randori.reporting.history import Curve

WIDTH, HEIGHT = 1000, 540  # Of the plotting area. Labels lie outside it.
COLOURS = 12
_TOOLTIPS = 24  # Columns whose values show under the pointer.
_TIME_UNITS = ((2 * 3600, 3600, "hours"), (2 * 60, 60, "minutes"), (0, 1, "seconds"))


class Band(NamedTuple):
    """The median and range of several seeds' curves. Arrays are [point]."""

    x: Array
    median: Array
    low: Array
    high: Array
    has_all_seeds: Array  # Whether every seed has a value there.


class Series(NamedTuple):
    """The curves to draw in one colour."""

    name: str
    colour: int
    curves: Sequence[Curve]
    runs: int  # How many there would be if each run had this metric.


class Stroke(NamedTuple):
    """The SVG paths of one series."""

    name: str
    colour: int
    band: str
    solid: str
    dotted: str
    dots: str


class Chart(NamedTuple):
    """A chart to draw. A tick is a position and label; a tooltip is a left, width and lines."""

    title: str
    x_title: str
    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]
    strokes: list[Stroke]
    tooltips: list[tuple[int, int, list[str]]]


class Axis:
    """A linear map of `low` to `high` onto 0 to `length`. With `rounded`, it ends at ticks."""

    def __init__(self, low: float, high: float, length: int, rounded: bool = False) -> None:
        if high - low <= max(1e-9 * max(abs(low), abs(high)), 1e-30):
            high += abs(high) / 10 or 1
            if rounded:
                low -= abs(low) / 10 or 1
        rough_step = (high - low) / 5
        power = 10.0 ** math.floor(math.log10(rough_step))
        step = power * next(m for m in (1, 2, 2.5, 5, 10) if power * m >= rough_step * 0.999)
        self._step = step
        if rounded:
            low, high = step * math.floor(low / step + 1e-6), step * math.ceil(high / step - 1e-6)
        self._low, self._high, self._length = low, high, length

    def __call__(self, values: Array | float) -> Array:
        share = (np.asarray(values) - self._low) / (self._high - self._low)
        return np.asarray(np.rint(share * self._length), int)

    def ticks(self) -> list[tuple[int, str]]:
        """Round values, with where they fall."""
        first = math.ceil(self._low / self._step - 1e-6)
        last = self._high / self._step + 1e-6
        values = [number * self._step for number in range(first, math.floor(last) + 1)]
        return [(int(self(value)), _tick(value)) for value in values]


def band(curves: Sequence[Curve], by: Literal["steps", "seconds"], runs: int, points: int) -> Band:
    """The median and the range of the curves that reach each point. None is extended.

    A lone curve's band is its own interval, if it has one.
    """
    xs = [np.maximum.accumulate(getattr(curve, by)) for curve in curves]
    grid = np.unique(np.concatenate(xs))
    if len(grid) > points:
        shared = max(x[0] for x in xs), min(x[-1] for x in xs)
        grid = np.union1d(np.linspace(grid[0], grid[-1], points), shared)

    def interpolate(x: Array, values: Array) -> Array:
        return np.asarray(np.interp(grid, x, values, np.nan, np.nan))

    rows = np.array([interpolate(x, curve.values) for x, curve in zip(xs, curves, strict=True)])
    counts = np.isfinite(rows).sum(axis=0)
    kept = counts > 0
    ordered = np.sort(rows, axis=0)  # NaN is last.
    columns = np.arange(len(grid))
    median = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    low, high = ordered[0], ordered[counts - 1, columns]
    if runs == 1 and curves[0].interval is not None:
        low, high = (interpolate(xs[0], end) for end in curves[0].interval)
    return Band(*(each[kept] for each in (grid, median, low, high, counts == runs)))


def chart(
    title: str,
    series: Sequence[Series],
    by: Literal["steps", "seconds"],
    points: int,
    with_tooltips: bool = False,
) -> Chart:
    """The chart of `series`, each of which must have a curve."""
    bands = [band(each.curves, by, each.runs, points) for each in series]
    end = max(float(each.x[-1]) for each in bands)
    unit, x_title = 1, "steps"
    if by == "seconds":
        unit, x_title = next(
            (size, name) for threshold, size, name in _TIME_UNITS if end >= threshold
        )
    bands = [each._replace(x=each.x / unit) for each in bands]
    values = np.concatenate([part for each in bands for part in (each.low, each.median, each.high)])
    x_axis = Axis(0, end / unit, WIDTH)
    y_axis = Axis(float(values.min()), float(values.max()), HEIGHT, rounded=True)
    pairs = list(zip(series, bands, strict=True))
    strokes = [_stroke(each, line_band, x_axis, y_axis) for each, line_band in pairs]
    tooltips = []
    for x in np.linspace(0, end / unit, _TOOLTIPS + 1)[1:] if with_tooltips else ():
        lines = [
            f"{each.name}: {format_number(float(np.interp(x, line_band.x, line_band.median)))}"
            for each, line_band in pairs
            if line_band.x[0] <= x <= line_band.x[-1]
        ]
        half = WIDTH // _TOOLTIPS // 2 + 1
        tooltips.append(
            (int(x_axis(x)) - half, 2 * half, [f"{format_number(x)} {x_title}", *lines])
        )
    y_ticks = [(HEIGHT - place, label) for place, label in y_axis.ticks()]
    return Chart(title, x_title, x_axis.ticks(), y_ticks, strokes, tooltips)


def _stroke(series: Series, line_band: Band, x_axis: Axis, y_axis: Axis) -> Stroke:
    x = x_axis(line_band.x)
    median, low, high = (
        HEIGHT - y_axis(y) for y in (line_band.median, line_band.low, line_band.high)
    )
    has_range = (low != high).any()
    outline = _path(np.append(x, x[::-1]), np.append(low, high[::-1])) if has_range else ""
    solid = _path(x[line_band.has_all_seeds], median[line_band.has_all_seeds])
    dotted = "" if line_band.has_all_seeds.all() else _path(x, median)
    sparse_points = zip(x, median, strict=True) if len(x) <= 12 else ()
    dots = "".join(f"M{a} {b}h0" for a, b in sparse_points)  # With round ends.
    return Stroke(series.name, series.colour, outline, solid, dotted, dots)


def _path(x: Array, y: Array) -> str:
    if not len(x):
        return ""
    moves = (f"{a} {b}" for a, b in zip(np.diff(x).tolist(), np.diff(y).tolist(), strict=True))
    return f"M{x[0]} {y[0]}l{' '.join(moves) or '0 0'}".replace(" -", "-")


def _tick(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.5g}"
