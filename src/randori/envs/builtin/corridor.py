"""A one-dimensional task with a known optimal return, for quick tests."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.errors import whole_number
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.builtin import canvas
from randori.envs.compiled import CompiledEnv, observe_states


class Corridor(CompiledEnv):
    """Walk from 0 to the exit at `length`, by steps left (0) or right (1).

    The position is observed. The reward is 1 at the exit and -0.1 for any other step, so the best
    return is 1 - 0.1 * (length - 1). The time limit defaults to 20 * length steps. The spaces do
    not depend on the length, so one agent fits every corridor.
    """

    frames_per_second = 5

    def __init__(self, copies: int, length: int = 10, max_episode_steps: int | None = None) -> None:
        self._length = whole_number("length", length, most=1_000_000)
        super().__init__(
            copies,
            observation_space=Box(0, np.inf, (1,)),
            action_space=Discrete(2),
            state_size=1,
            max_episode_steps=20 * self._length if max_episode_steps is None else max_episode_steps,
        )

    def start(self, chosen: Array) -> None:
        self.states[chosen] = 0

    def advance(self, actions: Array, rewards: Array, terminated: Array) -> None:
        _advance(self.states, self._length, actions, rewards, terminated)

    def observe(self, chosen: Array, observations: Array) -> None:
        observe_states(self.states, chosen, observations)

    def expert(self, copies: Array, seats: Array) -> Array:
        """Always step right."""
        return np.ones(len(copies), np.int64)

    def render(self, copy: int) -> Array:
        image = canvas.Canvas((-0.1, -0.1), (1.1, 0.1), 400)
        image.line((0, 0), (1, 0), 0.02, canvas.FAINT)
        image.disc((1, 0), 0.04, canvas.GREEN)
        image.disc((self.states[copy, 0] / self._length, 0), 0.03, canvas.BLUE)
        return image.picture()


@kernel
def _advance(states: Array, length: int, actions: Array, rewards: Array, terminated: Array) -> None:
    for copy in range(len(states)):
        states[copy, 0] = max(states[copy, 0] + (1 if actions[copy] == 1 else -1), 0)
        terminated[copy] = states[copy, 0] >= length
        rewards[copy] = 1.0 if terminated[copy] else -0.1
