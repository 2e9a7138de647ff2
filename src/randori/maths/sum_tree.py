"""Weights from which one can be drawn, or changed, in logarithmic time."""

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array


class SumTree:
    """`size` weights, all 0 at first. Its sums follow from them alone, whatever came before."""

    def __init__(self, size: int) -> None:
        self._leaves = 1 << max(size - 1, 1).bit_length()
        self._sums = np.zeros(2 * self._leaves)  # Entry i is the sum of entries 2i and 2i + 1.
        self.weights = self._sums[self._leaves : self._leaves + size]  # Change them with `set`.

    @property
    def total(self) -> float:
        """The sum of the weights."""
        return float(self._sums[1])

    def set(self, indices: Array, weights: Array) -> None:
        """Replace some weights."""
        _set(self._sums, indices + self._leaves, weights.astype(np.float64))

    def find(self, shares: Array) -> Array:
        """The index at each of `shares` of the way through the total. None has a weight of 0."""
        return _find(self._sums, shares * self.total) - self._leaves


@kernel
def _set(sums: Array, places: Array, weights: Array) -> None:
    for i in range(len(places)):
        sums[places[i]] = weights[i]
    while len(places) and places[0] > 1:
        for i in range(len(places)):
            places[i] >>= 1
            sums[places[i]] = sums[2 * places[i]] + sums[2 * places[i] + 1]


@kernel
def _find(sums: Array, masses: Array) -> Array:
    places = np.ones(len(masses), np.intp)
    while len(places) and 2 * places[0] < len(sums):
        for i in range(len(places)):
            left = 2 * places[i]
            right = masses[i] >= sums[left] and sums[left + 1] > 0
            masses[i] -= sums[left] * right
            places[i] = left + right
    return places
