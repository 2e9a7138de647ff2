"""Values as distributions over a few atoms, on a scale that squeezes large ones.

The scale is that of Pohlen et al. (2018): h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x.
"""

import math
from typing import NamedTuple

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.elementary import exp

_SLOPE = 0.001


class Support(NamedTuple):
    """`bins` atoms, evenly spaced in h(value / unit) between the values -`reach` and `reach`.

    A row has a distribution for each seat. They begin with that of the seat in `firsts` [row], and
    go on round the table, so a network need not learn each seat apart.
    """

    bins: int
    unit: float = 1.0
    reach: float = 1.0
    fitted: bool = False  # Whether those two have been measured.

    def spread(self, values: Array, firsts: Array) -> Array:
        """Probabilities [row, seat, bin] on the two atoms around each of `values` [row, seat]."""
        return _spread(np.ascontiguousarray(values, np.float32), firsts.astype(np.intp), *self[:3])

    def read(self, outputs: Array, start: int, seats: int, firsts: Array) -> Array:
        """The values [row, seat] whose logits are in `outputs` [row, ...], from column `start`."""
        return _read(outputs, start, seats, firsts.astype(np.intp, copy=False), *self[:3])


@kernel
def squeeze(x: float) -> float:
    """h(x)"""
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + _SLOPE * x


@kernel
def stretch(y: float) -> float:
    """The x for which h(x) is y."""
    root = (math.sqrt(1 + 4 * _SLOPE * (abs(y) + 1 + _SLOPE)) - 1) / (2 * _SLOPE)
    return math.copysign(root * root - 1, y)


@kernel
def _spread(values: Array, firsts: Array, bins: int, unit: float, reach: float) -> Array:
    rows, seats = values.shape
    odds, top = np.zeros((rows, seats, bins), np.float32), squeeze(reach / unit)
    for row in range(rows):
        for place in range(seats):
            share = squeeze(values[row, (firsts[row] + place) % seats] / unit) / top
            at = ((min(share, 1.0) if share > -1 else -1.0) + 1) / 2 * (bins - 1)
            below = min(int(at), bins - 2)
            odds[row, place, below], odds[row, place, below + 1] = below + 1 - at, at - below
    return odds


@kernel
def _read(
    outputs: Array, start: int, seats: int, firsts: Array, bins: int, unit: float, reach: float
) -> Array:
    values, top = np.empty((len(outputs), seats), np.float32), squeeze(reach / unit)
    for row in range(len(outputs)):
        for place in range(seats):
            first, largest = start + place * bins, np.float32(-np.inf)
            for i in range(bins):
                largest = max(largest, outputs[row, first + i])
            total = moment = 0.0
            for i in range(bins):
                weight = float(exp(outputs[row, first + i] - largest))
                total, moment = total + weight, moment + weight * i
            mean = top * (2 * moment / total / (bins - 1) - 1)
            values[row, (firsts[row] + place) % seats] = unit * stretch(mean)
    return values
