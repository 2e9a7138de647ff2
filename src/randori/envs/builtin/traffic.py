"""Traffic lights on a grid. docs/extending.md uses this as the example of a fast environment.

The environment and its kernels come first. The rest is its expert, a fixed-cycle baseline.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from randori.base.errors import UsageError, brief, whole_number
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.builtin import canvas
from randori.envs.compiled import CompiledEnv
from randori.envs.env import Env
from randori.maths.rng import spawn, uniform

_AMBER_STEPS = 2  # Steps after a switch in which no car moves.
_TRAVEL_STEPS = 3  # Steps that a car takes to reach the next queue.
_HEADINGS = (1, 0), (-1, 0), (0, 1), (0, -1)  # South, north, east and west, in rows and columns.

# A junction's state: its light, its steps of amber left, then for each heading the cars that are
# 0, 1 ... _TRAVEL_STEPS steps away. Those 0 steps away are the queue.
_LIGHT, _AMBER_LEFT, _ROADS = 0, 1, 2
_ROAD_SIZE = _TRAVEL_STEPS + 1
_JUNCTION_SIZE = _ROADS + 4 * _ROAD_SIZE


class Traffic(CompiledEnv):
    """Switch the lights of a grid of junctions, so that cars wait as little as possible.

    A switch at 0 gives green to north and south, and at 1 to east and west. A green queue lets one
    car go each step. Cars enter each road with probability `rate` a step, and drive straight
    across. The reward is minus the number of cars in queues. The whole state is observed.
    """

    frames_per_second = 8

    def __init__(
        self,
        copies: int,
        rows: int = 2,
        columns: int = 2,
        rate: float = 0.2,
        max_episode_steps: int = 200,
    ) -> None:
        self._grid = whole_number("rows", rows, most=10), whole_number("columns", columns, most=10)
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= 1:
            raise UsageError(f"`rate` must be a number from 0 to 1, not {brief(rate)}.")
        self._rate = float(rate)
        junctions = self._grid[0] * self._grid[1]
        super().__init__(
            copies,
            observation_space=Box(0, np.inf, (junctions, _JUNCTION_SIZE)),
            action_space=MultiBinary(junctions),
            state_size=junctions * _JUNCTION_SIZE,
            max_episode_steps=max_episode_steps,
        )
        self._junctions = self.states.reshape(copies, *self._grid, _JUNCTION_SIZE)  # A view.

    def start(self, chosen: Array) -> None:
        self.states[chosen] = 0

    def advance(self, actions: Array, rewards: Array, terminated: Array) -> None:
        _advance(self._junctions, self.streams, self._rate, actions, rewards)

    def observe(self, chosen: Array, observations: Array) -> None:
        observations[chosen] = self.states[chosen].reshape(-1, *observations.shape[1:])

    def expert(self, copies: Array, seats: Array) -> Array:
        """The best fixed cycle that a search finds for these arguments."""
        return tuned_cycle(*self._grid, self._rate).switches(self.elapsed[copies])

    def render(self, copy: int) -> Array:
        rows, columns = self._grid
        image = canvas.Canvas((-1, -rows), (columns, 1), 480 / (max(rows, columns) + 1))
        for row in range(rows):
            image.line((-1, -row), (columns, -row), 0.2, canvas.FAINT)
        for column in range(columns):
            image.line((column, 1), (column, -rows), 0.2, canvas.FAINT)
        for row, column, heading in np.ndindex(rows, columns, 4):
            state = self._junctions[copy, row, column]
            down, right = _HEADINGS[heading]
            road = state[_ROADS + heading * _ROAD_SIZE :][:_ROAD_SIZE].astype(int)
            marks = [(0.12, canvas.GREEN if _is_green(state, heading) else canvas.RED)]
            marks += [(0.19 + 0.06 * place, canvas.INK) for place in range(min(road[0], 12))]
            marks += [
                (0.2 + 0.22 * away, canvas.BLUE) for away in range(1, _ROAD_SIZE) if road[away]
            ]
            for back, colour in marks:  # Cars keep to the right.
                x, y = column - back * right - 0.05 * down, back * down - row - 0.05 * right
                image.disc((x, y), 0.028, colour)
        return image.picture()


@kernel
def _is_green(state: Array, heading: int) -> bool:
    green: bool = state[_AMBER_LEFT] == 0 and state[_LIGHT] == heading // 2
    return green


@kernel
def _advance(
    junctions: Array, rng_states: Array, rate: float, actions: Array, rewards: Array
) -> None:
    copies, rows, columns, _ = junctions.shape
    for copy in range(copies):
        grid = junctions[copy]
        # Set the lights, and move the cars that are between junctions.
        for row, column in np.ndindex(rows, columns):
            _switch_and_drive(grid[row, column], actions[copy, row * columns + column])
        waiting = 0.0
        for row, column, heading in np.ndindex(rows, columns, 4):
            state = grid[row, column]
            queue = _ROADS + heading * _ROAD_SIZE
            down, right = _HEADINGS[heading]
            # New cars arrive on the roads that enter the grid.
            if not (0 <= row - down < rows and 0 <= column - right < columns):
                state[queue + _TRAVEL_STEPS] = uniform(rng_states, copy) < rate
            # A green light lets one car through, to the next junction or off the grid.
            if state[queue] > 0 and _is_green(state, heading):
                state[queue] -= 1
                if 0 <= row + down < rows and 0 <= column + right < columns:
                    grid[row + down, column + right, queue + _TRAVEL_STEPS] = 1
            waiting += state[queue]
        rewards[copy] = -waiting


@kernel
def _switch_and_drive(state: Array, switch: int) -> None:
    """Set one junction's light, and move its approaching cars one step towards their queues."""
    state[_AMBER_LEFT] = _AMBER_STEPS if switch != state[_LIGHT] else max(state[_AMBER_LEFT] - 1, 0)
    state[_LIGHT] = switch
    for queue in range(_ROADS, _JUNCTION_SIZE, _ROAD_SIZE):
        state[queue] += state[queue + 1]
        for away in range(1, _TRAVEL_STEPS):
            state[queue + away] = state[queue + away + 1]
        state[queue + _TRAVEL_STEPS] = 0


# The expert: a fixed-cycle plan, tuned by simulation.

_MAX_GREEN = 24  # The longest first phase that is tried, in steps.
_EPISODES = 8  # For evaluating a plan.
_STEPS = 200  # In each of those episodes.
_FINALISTS = 3  # Plans whose offsets are tuned one by one.
_SWEEPS = 2  # Passes over the junctions while doing so.
_MAX_SWEPT = 16  # Junctions. On a larger grid, offsets are tuned only as a wave.


@dataclass(frozen=True)
class FixedCycle:
    """A periodic plan for the lights.

    Each switch is 0 for `first` steps and then 1 until `period`, starting `offsets` ahead. The
    fields may have leading axes, to hold many plans.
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
    """The best fixed cycle that a search by simulation finds."""
    row, column = np.indices(grid).reshape(2, -1)
    # A grid search over the two green times and green waves (offsets that grow across the grid).
    waves = np.array(
        [
            [first, period, *(shift * (row + column) % period)]
            for first in range(3, _MAX_GREEN + 1)
            for period in range(max(2 * first - 2, first + 3), 2 * first + 3)
            for shift in {0, period // 2, 3, -3}
        ]
    )
    finalists = waves[np.argsort(waiting(make, waves), kind="stable")[:_FINALISTS]]
    # Coordinate descent on the offsets of the best few.
    for plan in finalists if len(row) <= _MAX_SWEPT else ():
        for junction in list(range(len(row))) * _SWEEPS:
            candidates = np.tile(plan, (plan[1], 1))
            candidates[:, 2 + junction] = np.arange(plan[1])
            plan[:] = candidates[waiting(make, candidates, 4 * _EPISODES).argmin()]
    return FixedCycle.of(finalists[waiting(make, finalists, 16 * _EPISODES).argmin()])


def waiting(make: Callable[[int], Env], plans: Array, episodes: int = _EPISODES) -> Array:
    """The mean total waiting time of each of `plans` [plan, ...], on the same seeds."""
    env = make(len(plans) * episodes)
    cycles = FixedCycle.of(plans)
    env.reset(np.tile(spawn(0, episodes), len(plans)))
    total = np.zeros(env.copies)
    for time in range(_STEPS):
        switches = cycles.switches(np.full(len(plans), time)).repeat(episodes, axis=0)
        total -= env.step([switches[:, None]]).rewards[:, 0]
    means: Array = total.reshape(len(plans), episodes).mean(axis=1)
    return means


@functools.cache
def tuned_cycle(rows: int, columns: int, rate: float) -> FixedCycle:
    """The expert's plan."""
    return tune(functools.partial(Traffic, rows=rows, columns=columns, rate=rate), (rows, columns))
