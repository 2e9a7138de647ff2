"""The geometry of line charts, in whole units of an SVG `WIDTH` by `HEIGHT`."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from randori.base.text import figure
from randori.base.types import Array
from randori.reporting.history import Curve

WIDTH, HEIGHT = 1000, 540  # Of the plotting area. Labels lie outside it.
COLOURS = 12
_READINGS = 24  # Columns whose values show under the pointer.
_TIME_UNITS = ((2 * 3600, 3600, "hours"), (2 * 60, 60, "minutes"), (0, 1, "seconds"))


class Band(NamedTuple):
    """Several seeds' curves as one. Arrays are [point]."""

    x: Array
    middle: Array
    low: Array
    high: Array
    whole: Array  # Whether every seed has a value there.


class Series(NamedTuple):
    """What to draw in one colour."""

    name: str
    colour: int
    curves: Sequence[Curve]
    runs: int  # How many there would be if each run had this metric.


class Stroke(NamedTuple):
    """SVG paths."""

    name: str
    colour: int
    band: str
    solid: str
    dotted: str
    dots: str


class Chart(NamedTuple):
    """A tick is a position and its label. A reading is a column's left, width and lines."""

    title: str
    x_title: str
    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]
    strokes: list[Stroke]
    readings: list[tuple[int, int, list[str]]]


class Axis:
    """Maps `low` to `high` onto 0 to `length`. With `rounded`, it ends at ticks."""

    def __init__(self, low: float, high: float, length: int, rounded: bool = False) -> None:
        if high - low <= max(1e-9 * max(abs(low), abs(high)), 1e-30):
            low, high = low - (abs(low) / 10 or 1) * rounded, high + (abs(high) / 10 or 1)
        rough = (high - low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        self._step = step = power * next(
            m for m in (1, 2, 2.5, 5, 10) if power * m >= rough * 0.999
        )
        if rounded:
            low, high = step * math.floor(low / step + 1e-6), step * math.ceil(high / step - 1e-6)
        self._low, self._high, self._length = low, high, length

    def __call__(self, values: Array | float) -> Array:
        share = (np.asarray(values) - self._low) / (self._high - self._low)
        return np.asarray(np.rint(share * self._length), int)

    def ticks(self) -> list[tuple[int, str]]:
        """Round values, with where they fall."""
        first, last = math.ceil(self._low / self._step - 1e-6), self._high / self._step + 1e-6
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

    def along(x: Array, values: Array) -> Array:
        return np.asarray(np.interp(grid, x, values, np.nan, np.nan))

    rows = np.array([along(x, curve.values) for x, curve in zip(xs, curves, strict=True)])
    counts = np.isfinite(rows).sum(axis=0)
    kept, ordered, columns = counts > 0, np.sort(rows, axis=0), np.arange(len(grid))  # NaN is last.
    middle = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    low, high = ordered[0], ordered[counts - 1, columns]
    if runs == 1 and curves[0].interval is not None:
        low, high = (along(xs[0], end) for end in curves[0].interval)
    return Band(*(each[kept] for each in (grid, middle, low, high, counts == runs)))


def chart(
    title: str,
    series: Sequence[Series],
    by: Literal["steps", "seconds"],
    points: int,
    readable: bool = False,
) -> Chart:
    """Each of `series` must have a curve. With `readable`, values show under the pointer."""
    bands = [band(each.curves, by, each.runs, points) for each in series]
    end, unit, x_title = max(float(each.x[-1]) for each in bands), 1, "steps"
    if by == "seconds":
        unit, x_title = next((size, name) for least, size, name in _TIME_UNITS if end >= least)
    bands = [each._replace(x=each.x / unit) for each in bands]
    values = np.concatenate([part for each in bands for part in (each.low, each.middle, each.high)])
    across = Axis(0, end / unit, WIDTH)
    up = Axis(float(values.min()), float(values.max()), HEIGHT, rounded=True)
    pairs = list(zip(series, bands, strict=True))
    strokes = [_stroke(each, drawn, across, up) for each, drawn in pairs]
    readings = []
    for x in np.linspace(0, end / unit, _READINGS + 1)[1:] if readable else ():
        lines = [
            f"{each.name}: {figure(float(np.interp(x, drawn.x, drawn.middle)))}"
            for each, drawn in pairs
            if drawn.x[0] <= x <= drawn.x[-1]
        ]
        half = WIDTH // _READINGS // 2 + 1
        readings.append((int(across(x)) - half, 2 * half, [f"{figure(x)} {x_title}", *lines]))
    y_ticks = [(HEIGHT - place, label) for place, label in up.ticks()]
    return Chart(title, x_title, across.ticks(), y_ticks, strokes, readings)


def _stroke(series: Series, drawn: Band, across: Axis, up: Axis) -> Stroke:
    x, (middle, low, high) = across(drawn.x), (HEIGHT - up(each) for each in drawn[1:4])
    outline = _path(np.append(x, x[::-1]), np.append(low, high[::-1])) * bool((low != high).any())
    solid = _path(x[drawn.whole], middle[drawn.whole])
    dotted = _path(x, middle) * (not drawn.whole.all())
    few = zip(x, middle, strict=True) if len(x) <= 12 else ()
    dots = "".join(f"M{a} {b}h0" for a, b in few)  # With round ends.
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
