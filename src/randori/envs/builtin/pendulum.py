"""A pendulum of unit mass and length, with Pendulum-v1's constants."""

import math

import numpy as np
from gymnasium.spaces import Box

from randori.base.errors import UsageError, brief
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.builtin import canvas
from randori.envs.compiled import CompiledEnv
from randori.maths.rng import uniform

_DT = 0.05  # Seconds in a timestep.
_MAX_SPEED = 8.0
# Pendulum-v1 keeps whatever it computes from the torque alone in float32.
_MAX_TORQUE = np.float32(2)
_INVERSE_INERTIA = np.float32(3)
_TORQUE_COST = np.float32(0.001)


class Pendulum(CompiledEnv):
    """Swing a pendulum upright with a weak motor; matches Pendulum-v1.

    The observation is the angle's cosine and sine, and the angular velocity. `g` is gravity.
    """

    def __init__(self, copies: int, g: float = 10.0, max_episode_steps: int = 200) -> None:
        if isinstance(g, bool) or not isinstance(g, int | float) or not math.isfinite(g):
            raise UsageError(f"`g` must be a number, not {brief(g)}.")
        self._gravity = float(g)
        high = np.array([1, 1, _MAX_SPEED], np.float32)
        super().__init__(
            copies,
            observation_space=Box(-high, high),
            action_space=Box(-_MAX_TORQUE, _MAX_TORQUE, (1,)),
            state_size=2,
            max_episode_steps=max_episode_steps,
        )

    def start(self, chosen: Array) -> None:
        _start(self.states, self.streams, chosen)

    def advance(self, actions: Array, rewards: Array, terminated: Array) -> None:
        _advance(self.states, self._gravity, actions, rewards)

    def observe(self, chosen: Array, observations: Array) -> None:
        _observe(self.states, chosen, observations)

    def render(self, copy: int) -> Array:
        angle = self.states[copy, 0]
        image = canvas.Canvas((-1.2, -1.2), (1.2, 1.2), 125)
        image.line((0, 0), (-math.sin(angle), math.cos(angle)), 0.12, canvas.BLUE)
        image.disc((0, 0), 0.1, canvas.INK)
        return image.picture()


@kernel
def _start(states: Array, rng_states: Array, chosen: Array) -> None:
    for copy in range(len(states)):
        if chosen[copy]:
            states[copy, 0] = math.pi * (2 * uniform(rng_states, copy) - 1)
            states[copy, 1] = 2 * uniform(rng_states, copy) - 1


@kernel
def _advance(states: Array, gravity: float, actions: Array, rewards: Array) -> None:
    for copy in range(len(states)):
        angle, velocity = states[copy, 0], states[copy, 1]
        torque = min(max(actions[copy, 0], -_MAX_TORQUE), _MAX_TORQUE)
        # The reward is for the state before the step, with the angle wrapped to [-pi, pi).
        from_upright = (angle + math.pi) % math.tau - math.pi
        rewards[copy] = -(from_upright**2 + 0.1 * velocity**2 + _TORQUE_COST * (torque * torque))
        # A semi-implicit Euler step: the angle moves by the new velocity.
        velocity += (1.5 * gravity * math.sin(angle) + _INVERSE_INERTIA * torque) * _DT
        states[copy, 1] = min(max(velocity, -_MAX_SPEED), _MAX_SPEED)
        states[copy, 0] = angle + states[copy, 1] * _DT


@kernel
def _observe(states: Array, chosen: Array, observations: Array) -> None:
    for copy in range(len(states)):
        if chosen[copy]:
            observations[copy, 0] = math.cos(states[copy, 0])
            observations[copy, 1] = math.sin(states[copy, 0])
            observations[copy, 2] = states[copy, 1]
