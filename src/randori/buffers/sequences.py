"""Cuts trajectories into sequences, and deals whole sequences into minibatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from randori.base.types import Array


@dataclass(frozen=True)
class Sequences:
    """Runs of consecutive rows. Between them they hold every row once."""

    starts: Array  # [sequence]
    lengths: Array  # [sequence]

    @classmethod
    def cut(cls, ends: Array, longest: int) -> Self:
        """Cut each trajectory, from its start, into pieces of `longest` rows and a remainder.

        `ends` [row] is true at the last row of each trajectory.
        """
        rows = np.arange(len(ends))
        firsts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
        starts = np.flatnonzero((rows - firsts) % longest == 0)
        return cls(starts, np.diff(starts, append=len(ends)))

    def deal(self, parts: int, generator: np.random.Generator) -> Iterator[tuple[Array, Array]]:
        """The sequences in random order, `packed` in up to `parts` lots of near-equal rows."""
        order = generator.permutation(len(self.starts))
        lengths = self.lengths[order]
        middles = lengths.cumsum() - lengths / 2
        lots = (middles * parts / lengths.sum()).astype(int)
        for lot in np.split(order, np.flatnonzero(np.diff(lots)) + 1):
            yield self.packed(lot)

    def packed(self, chosen: Array) -> tuple[Array, Array]:
        """The rows of the `chosen` sequences and the counts for each time, as `Inputs` has them."""
        chosen = chosen[np.argsort(-self.lengths[chosen], kind="stable")]
        times = np.arange(self.lengths[chosen[0]])[:, None]
        present = times < self.lengths[chosen]  # [time, sequence]
        return (self.starts[chosen] + times)[present], present.sum(axis=1)
