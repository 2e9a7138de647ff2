"""Sequences of consecutive rows, the unit in which a recurrent network is trained.

A minibatch packs its sequences by time, as PyTorch's `PackedSequence` does. So there is no padding,
and losses see plain rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from randori.base.types import Array


@dataclass(frozen=True)
class Sequences:
    """A division of a batch's rows into runs of consecutive ones."""

    starts: Array  # [sequence]
    lengths: Array  # [sequence]

    @classmethod
    def cut(cls, ends: Array, max_length: int) -> Self:
        """Cut each trajectory, from its start, into `max_length` rows at a time.

        `ends` [row] is true at the last row of each trajectory.
        """
        rows = np.arange(len(ends))
        trajectory_starts = np.maximum.accumulate(np.where(np.roll(ends, 1), rows, 0))
        starts = np.flatnonzero((rows - trajectory_starts) % max_length == 0)
        return cls(starts, np.diff(starts, append=len(ends)))

    def random_minibatches(
        self, parts: int, generator: np.random.Generator
    ) -> Iterator[tuple[Array, Array]]:
        """Up to `parts` random minibatches of whole sequences, `packed` and of near-equal size."""
        order = generator.permutation(len(self.starts))
        lengths = self.lengths[order]
        middles = lengths.cumsum() - lengths / 2
        minibatch_of = (middles * parts / lengths.sum()).astype(int)
        for chosen in np.split(order, np.flatnonzero(np.diff(minibatch_of)) + 1):
            yield self.packed(chosen)

    def packed(self, chosen: Array) -> tuple[Array, Array]:
        """The rows of the `chosen` sequences in order of time, and their count at each time.

        Longer sequences come first within a time, as `Inputs` expects.
        """
        chosen = chosen[np.argsort(-self.lengths[chosen], kind="stable")]
        times = np.arange(self.lengths[chosen[0]])[:, None]
        present = times < self.lengths[chosen]  # [time, sequence]
        return (self.starts[chosen] + times)[present], present.sum(axis=1)
