"""An exploration bonus for observations that are new within their episode.

Each seat counts a hash of what it has seen since its episode began. The bonus is whether this is
the first time, standardised over the run. It is centred so that merely staying alive earns nothing.
"""

import math
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.env import Env, SeatGroup, Step
from randori.envs.spaces import Leaf

_TABLE_SIZE = 2**14  # Of each seat's hashes.
_CELLS = 16  # Along the range of a bounded float.
_UNBOUNDED_CELL = 0.25  # On a scale that is logarithmic for large values.
_MAX_RANGE = 1e6
_RATE = 1e-4  # At which each decision moves the share that are new.
_MIN_STD = 0.1


class NoveltyBonus:
    """It adds a bonus of this `weight` to the rewards of each step of `env`."""

    def __init__(self, env: Env, weight: float) -> None:
        self._groups, self._weight = env.layout.groups, weight
        self._seen = np.zeros((env.copies, env.layout.seats, _TABLE_SIZE if weight else 0), bool)
        self._new_share = np.array([0.5, 0.0])  # And the number of decisions behind it.

    def __call__(self, step: Step) -> Step:
        if not self._weight:
            return step
        rewards = step.rewards.copy()
        has_ended = step.terminated | step.truncated
        self._seen[has_ended] = False
        for group, observations in zip(self._groups, step.observations, strict=True):
            copies, members = np.nonzero(step.acting[:, group.seats])
            seats = np.take(group.seats, members)
            cells = _cells(group, observations[copies, members])
            bonuses = _visit(self._seen, copies, seats, cells, self._new_share)
            # A new episode's first observation is no result of the last action.
            rewards[copies, seats] += self._weight * bonuses * ~has_ended[copies, seats]
        return replace(step, rewards=rewards)

    def state(self) -> State:
        """What has been seen."""
        return {"seen": np.flatnonzero(self._seen), "new_share": self._new_share.copy()}

    def restore(self, state: State | None) -> None:
        """Continue from `state`, or begin new episodes."""
        self._seen.fill(False)
        if state is not None and self._weight:
            self._seen.flat[state["seen"]] = True
            self._new_share[:] = state["new_share"]


def _cells(group: SeatGroup, observations: Array) -> Array:
    """Whole numbers [row, entry] that are equal for observations which count as the same."""
    spec = group.observations
    columns = [
        _quantised(leaf, part).reshape(len(part), leaf.size)
        for leaf, part in zip(spec.leaves, spec.parts(observations), strict=True)
    ]
    return np.concatenate(columns, axis=1, dtype=np.int64, casting="unsafe")


def _quantised(leaf: Leaf, values: Array) -> Array:
    space = leaf.space
    if not (isinstance(space, Box) and values.dtype.kind == "f"):
        return values
    width = space.high.astype(float) - space.low
    is_bounded = (width > 0) & (width < _MAX_RANGE)
    cell = np.where(is_bounded, width / _CELLS, _UNBOUNDED_CELL)
    return np.asarray(np.floor(np.where(is_bounded, values, np.arcsinh(values)) / cell))


@kernel
def _visit(seen: Array, copies: Array, seats: Array, cells: Array, new_share: Array) -> Array:
    """Mark each row of `cells` as seen by its seat, and return the standardised bonuses [row]."""
    bonuses = np.empty(len(cells))
    for row in range(len(cells)):
        code = np.uint64(0xCBF29CE484222325)  # FNV-1a, over whole numbers.
        for cell in cells[row]:
            code = (code ^ np.uint64(cell)) * np.uint64(0x100000001B3)
        place = (code ^ (code >> np.uint64(32))) % np.uint64(seen.shape[2])
        is_new = 0.0 if seen[copies[row], seats[row], place] else 1.0
        seen[copies[row], seats[row], place] = True
        new_share[1] += 1
        new_share[0] += max(1 / new_share[1], _RATE) * (is_new - new_share[0])
        std = math.sqrt(new_share[0] * (1 - new_share[0]))
        bonuses[row] = (is_new - new_share[0]) / max(std, _MIN_STD)
    return bonuses
