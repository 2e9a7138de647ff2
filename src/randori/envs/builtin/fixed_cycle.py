"""Traffic lights that follow a timetable, and a search for the best one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from randori.base.types import Array
from randori.envs.shape import Env
from randori.maths.streams import spawn

_LONGEST = 24  # Steps for which a switch may stay put.
_EPISODES, _STEPS = 8, 200  # That each plan is tried on.
_FINALISTS, _SWEEPS = 3, 2
_MOST_SWEPT = 16  # Junctions. On a larger grid, offsets are tuned only as a wave.


@dataclass(frozen=True)
class FixedCycle:
    """Each switch is 0 for `first` steps and then 1 until `period`, starting `offsets` ahead.

    The fields may have leading axes, to hold many plans.
    """

    first: Array  # [..., 1]
    period: Array  # [..., 1]
    offsets: Array  # [..., junction]

    @classmethod
    def of(cls, rows: Array) -> "FixedCycle":
        """The plans in `rows` [..., 2 + junction], which hold the fields side by side."""
        return cls(rows[..., :1], rows[..., 1:2], rows[..., 2:])

    def switches(self, times: Array) -> Array:
        """The switches [row, junction] at `times` [row]."""
        switches: Array = (times[:, None] + self.offsets) % self.period >= self.first
        return switches.astype(np.int8)


def tune(make: Callable[[int], Env], grid: tuple[int, int]) -> FixedCycle:
    """Search by simulation: the two green times with every green wave, then single offsets."""
    row, column = np.indices(grid).reshape(2, -1)
    waves = np.array(
        [
            [first, period, *(shift * (row + column) % period)]
            for first in range(3, _LONGEST + 1)
            for period in range(max(2 * first - 2, first + 3), 2 * first + 3)
            for shift in {0, period // 2, 3, -3}
        ]
    )
    finalists = waves[np.argsort(waiting(make, waves), kind="stable")[:_FINALISTS]]
    for plan in finalists if len(row) <= _MOST_SWEPT else ():
        for junction in list(range(len(row))) * _SWEEPS:
            tried = np.tile(plan, (plan[1], 1))
            tried[:, 2 + junction] = np.arange(plan[1])
            plan[:] = tried[waiting(make, tried, 4 * _EPISODES).argmin()]
    return FixedCycle.of(finalists[waiting(make, finalists, 16 * _EPISODES).argmin()])


def waiting(make: Callable[[int], Env], plans: Array, episodes: int = _EPISODES) -> Array:
    """The mean waiting in an episode under each of `plans` [plan, ...]. All meet the same cars."""
    env, cycles = make(len(plans) * episodes), FixedCycle.of(plans)
    env.reset(np.tile(spawn(0, episodes), len(plans)))
    total = np.zeros(env.copies)
    for time in range(_STEPS):
        switches = cycles.switches(np.full(len(plans), time)).repeat(episodes, axis=0)
        total -= env.step([switches[:, None]]).rewards[:, 0]
    means: Array = total.reshape(len(plans), episodes).mean(axis=1)
    return means
