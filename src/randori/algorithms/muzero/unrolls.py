"""Batches: a few steps of play from each of some positions in a replay, with their targets."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.symmetries import Symmetries
from randori.experience.replay import Replay
from randori.maths.returns import look_ahead


@dataclass(frozen=True)
class Unrolls:
    """The arrays are [start, step, ...], and step 0 is the position that was drawn.

    An unroll may run past the last recorded position. If the game ended there, that is what it
    teaches. Nothing is learned of the later steps.
    """

    numbers: Array  # [start] in the replay
    weights: Array  # [start] of importance
    rows: Array  # See `row_type`. Past the last real one they repeat it, with no policy.
    real: Array  # Whether the step is a recorded position.
    moved: Array  # Whether what came of the step's move is known.
    valued: Array  # Whether the step has a value to learn.
    sums: Array  # [start, step, seat] the discounted rewards up to a landing
    discounts: Array  # Of the landing's value.
    landings: Array  # Rows.
    looked: Array  # Whether the landing is a later row. If not, the value is the search's own.
    reanalysed: int = 0  # Values that a target network has refreshed.
    researched: int = 0  # Starts whose policies come from a new search.

    def values(self) -> Array:
        """The values' targets [start, step, seat]."""
        ends = np.where(self.looked[..., None], self.landings["values"], self.rows["values"])
        return np.asarray(self.sums + self.discounts[..., None] * ends)

    def take(self, starts: slice) -> Self:
        """A view of some starts."""
        arrays: State = {n: a[starts] for n, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)


def unrolled(
    replay: Replay, numbers: Array, weights: Array, unroll: int, td_steps: int, gamma: float
) -> Unrolls:
    """The unrolls that begin at the rows with these `numbers`."""
    steps, left = np.arange(unroll + 1), replay.followers[numbers % len(replay.rows)][:, None]
    real, visited = steps <= left, numbers[:, None] + np.minimum(steps, left)
    rows, all_rows = replay.read(visited), replay.rows
    sums, discounts, landings = look_ahead(
        *(all_rows["rewards"], all_rows["ended"], all_rows["strayed"], replay.followers),
        *(visited.ravel(), td_steps, float(gamma)),
    )
    sums, discounts = sums.reshape(*real.shape, -1), discounts.reshape(real.shape)
    landings = landings.reshape(real.shape)
    looked = real & (landings > visited)
    sums[~real] = discounts[~real] = rows["policy"][~real] = 0
    return Unrolls(
        numbers=numbers,
        weights=weights.astype(np.float32),
        rows=rows,
        real=real,
        moved=(steps < left) | (real & rows["ended"]),
        valued=looked | (real & (rows["ended"] | rows["strayed"])),
        sums=sums,
        discounts=discounts,
        landings=replay.read(landings),
        looked=looked,
    )


def turn(unrolls: Unrolls, symmetries: Symmetries, generator: np.random.Generator) -> None:
    """Put each start and all its steps under one symmetry, drawn at random."""
    rows, (of_cells, of_moves) = unrolls.rows, symmetries
    which, sights = generator.integers(len(of_cells), size=len(rows)), rows["sight"]
    for column, orders in (
        (sights["view"], of_cells),
        *((rows[n], of_moves) for n in ("legal", "policy")),
    ):
        flat = np.ascontiguousarray(column).reshape(len(rows), -1, orders.shape[1])
        column[...] = _reordered(flat, orders, which).reshape(column.shape)
    places = np.pad(np.argsort(of_moves, axis=1) + 1, [(0, 0), (1, 0)])  # Counted from 1.
    rows["move"] = places[which[:, None], rows["move"] + 1] - 1
    sights["recent"] = places[which[:, None, None], sights["recent"]]


@kernel
def _reordered(values: Array, orders: Array, which: Array) -> Array:
    turned = np.empty_like(values)
    for start in range(values.shape[0]):
        for part in range(values.shape[1]):
            for i in range(values.shape[2]):
                turned[start, part, i] = values[start, part, orders[which[start], i]]
    return turned
