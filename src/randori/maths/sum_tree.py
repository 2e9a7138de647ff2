"""A sum tree, for prioritised replay."""

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array


class SumTree:
    """A tree of `size` weights, in which sampling or changing one takes logarithmic time.

    All are 0 at first. The sums follow from the weights alone, whatever they were before.
    """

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

    def find(self, fractions: Array) -> Array:
        """The index at each of `fractions` of the way through the total. None has a weight of 0."""
        return _find(self._sums, fractions * self.total) - self._leaves


@kernel
def _set(sums: Array, nodes: Array, weights: Array) -> None:
    """Write the leaves `nodes`, and then add up their ancestors afresh, one level at a time."""
    for i in range(len(nodes)):
        sums[nodes[i]] = weights[i]
    while len(nodes) and nodes[0] > 1:
        for i in range(len(nodes)):
            nodes[i] >>= 1
            sums[nodes[i]] = sums[2 * nodes[i]] + sums[2 * nodes[i] + 1]


@kernel
def _find(sums: Array, masses: Array) -> Array:
    """The leaf at each of the cumulative `masses`, found by descending one level at a time."""
    nodes = np.ones(len(masses), np.intp)
    while len(nodes) and 2 * nodes[0] < len(sums):
        for i in range(len(nodes)):
            left = 2 * nodes[i]
            # Rounding must not lead into an empty subtree.
            right = masses[i] >= sums[left] and sums[left + 1] > 0
            masses[i] -= sums[left] * right
            nodes[i] = left + right
    return nodes
