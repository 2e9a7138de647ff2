"""The cart and pole of Barto, Sutton and Anderson (1983), with CartPole-v1's constants."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.builtin import canvas
from randori.envs.compiled import CompiledEnv, observe_states
from randori.maths.rng import uniform

_GRAVITY = 9.8
_FORCE = 10.0
_DT = 0.02  # Seconds in a timestep.
_POLE_MASS = 0.1
_TOTAL_MASS = 1.1
_HALF_LENGTH = 0.5  # Of the pole.
_MAX_POSITION = 2.4
_MAX_ANGLE = math.radians(12)


class CartPole(CompiledEnv):
    """Balance a pole by pushing its cart left or right; matches CartPole-v1.

    The observation is position, velocity, angle and angular velocity. The reward is 1 for
    each step.
    """

    frames_per_second = 1 / _DT

    def __init__(self, copies: int, max_episode_steps: int = 500) -> None:
        high = np.array([2 * _MAX_POSITION, np.inf, 2 * _MAX_ANGLE, np.inf], np.float32)
        super().__init__(
            copies,
            observation_space=Box(-high, high),
            action_space=Discrete(2),
            state_size=4,
            max_episode_steps=max_episode_steps,
        )

    def start(self, chosen: Array) -> None:
        _start(self.states, self.streams, chosen)

    def advance(self, actions: Array, rewards: Array, terminated: Array) -> None:
        _advance(self.states, actions, rewards, terminated)

    def observe(self, chosen: Array, observations: Array) -> None:
        observe_states(self.states, chosen, observations)

    def render(self, copy: int) -> Array:
        x, _, angle, _ = self.states[copy]
        image = canvas.Canvas((-2.8, -0.5), (2.8, 1.5), 100)
        image.line((-_MAX_POSITION, 0), (_MAX_POSITION, 0), 0.03, canvas.FAINT)
        image.line((x - 0.25, 0), (x + 0.25, 0), 0.25, canvas.INK)
        image.line((x, 0), (x + math.sin(angle), math.cos(angle)), 0.07, canvas.BLUE)
        return image.picture()


@kernel
def _start(states: Array, rng_states: Array, chosen: Array) -> None:
    for copy in range(len(states)):
        if chosen[copy]:
            for i in range(4):
                states[copy, i] = 0.1 * uniform(rng_states, copy) - 0.05


@kernel
def _advance(states: Array, actions: Array, rewards: Array, terminated: Array) -> None:
    pole_mass_length = _POLE_MASS * _HALF_LENGTH
    for copy in range(len(states)):
        state = states[copy]
        velocity, angular_velocity = state[1], state[3]
        sin, cos = math.sin(state[2]), math.cos(state[2])
        force = _FORCE if actions[copy] == 1 else -_FORCE
        # The equations of motion, without friction.
        base_acc = (force + pole_mass_length * angular_velocity**2 * sin) / _TOTAL_MASS
        effective_length = _HALF_LENGTH * (4 / 3 - _POLE_MASS * cos**2 / _TOTAL_MASS)
        angular_acc = (_GRAVITY * sin - cos * base_acc) / effective_length
        # An explicit Euler step.
        state[0] += _DT * velocity
        state[1] += _DT * (base_acc - pole_mass_length * angular_acc * cos / _TOTAL_MASS)
        state[2] += _DT * angular_velocity
        state[3] += _DT * angular_acc
        rewards[copy] = 1.0
        terminated[copy] = abs(state[0]) > _MAX_POSITION or abs(state[2]) > _MAX_ANGLE
