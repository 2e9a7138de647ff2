"""MuZero's categorical values: distributions over a few atoms, on a scale that squeezes large ones.

The scale is that of Pohlen et al. (2018): h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x.
"""

import math
from typing import NamedTuple

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.elementary import exponentiate

EPSILON = 0.001


class Support(NamedTuple):
    """The `bins` atoms, evenly spaced in h(value / unit) between the values -`reach` and `reach`.

    A row has a distribution for each seat. They begin with that of the seat in `first_seats` [row],
    and go on in order of play, so a network need not learn each seat apart.
    """

    bins: int
    unit: float = 1.0
    reach: float = 1.0
    fitted: bool = False  # Whether those two have been measured.

    def spread(self, values: Array, first_seats: Array) -> Array:
        """The two-hot probabilities [row, seat, bin] of `values` [row, seat]."""
        return _two_hot(
            np.ascontiguousarray(values, np.float32), first_seats.astype(np.intp), *self[:3]
        )

    def read(self, outputs: Array, start: int, seats: int, first_seats: Array) -> Array:
        """The values [row, seat] whose logits are in `outputs` [row, ...], from column `start`."""
        return _expected_values(
            outputs, start, seats, first_seats.astype(np.intp, copy=False), *self[:3]
        )


@kernel
def squeeze(x: float) -> float:
    """The value transform h(x)."""
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + EPSILON * x


@kernel
def stretch(y: float) -> float:
    """The inverse transform: the x for which h(x) is y."""
    root = (math.sqrt(1 + 4 * EPSILON * (abs(y) + 1 + EPSILON)) - 1) / (2 * EPSILON)
    return math.copysign(root * root - 1, y)


@kernel
def _two_hot(values: Array, first_seats: Array, bins: int, unit: float, reach: float) -> Array:
    rows, seats = values.shape
    probs = np.zeros((rows, seats, bins), np.float32)
    top = squeeze(reach / unit)
    for row in range(rows):
        for offset in range(seats):
            # Find the value's position among the atoms, and share it between the nearest two.
            share = squeeze(values[row, (first_seats[row] + offset) % seats] / unit) / top
            position = ((min(share, 1.0) if share > -1 else -1.0) + 1) / 2 * (bins - 1)
            below = min(int(position), bins - 2)
            probs[row, offset, below] = below + 1 - position
            probs[row, offset, below + 1] = position - below
    return probs


@kernel
def _expected_values(
    outputs: Array, start: int, seats: int, first_seats: Array, bins: int, unit: float, reach: float
) -> Array:
    rows = len(outputs)
    # The softmax's numerators. With the rows last, every loop over them is vectorised.
    weights = np.empty((seats, bins, rows), np.float32)
    largest = np.empty(rows, np.float32)
    for offset in range(seats):
        largest[:] = -np.inf
        for i in range(bins):
            column = np.uintp(start + offset * bins + i)
            for row in range(rows):
                weights[offset, i, row] = outputs[row, column]
            for row in range(rows):
                logit = weights[offset, i, row]
                largest[row] = logit if logit > largest[row] else largest[row]
        for i in range(bins):
            for row in range(rows):
                weights[offset, i, row] -= largest[row]
    exponentiate(weights.reshape(weights.size))

    # Take each seat's mean atom, and undo the transform.
    values = np.empty((rows, seats), np.float32)
    top = squeeze(reach / unit)
    for offset in range(seats):
        totals, moments = np.zeros(rows), np.zeros(rows)
        for i in range(bins):
            for row in range(rows):
                totals[row] += weights[offset, i, row]
                moments[row] += np.float64(weights[offset, i, row]) * i
        for row in range(rows):
            mean = top * (2 * moments[row] / totals[row] / (bins - 1) - 1)
            values[row, (first_seats[row] + offset) % seats] = unit * stretch(mean)
    return values
