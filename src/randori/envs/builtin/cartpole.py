"""The cart and pole of Barto, Sutton and Anderson (1983), with CartPole-v1's constants."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.builtin import canvas
from randori.envs.compiled import CompiledEnv, observe_states
from randori.maths.rng import uniform

_GRAVITY, _PUSH, _TICK = 9.8, 10.0, 0.02
_POLE_MASS, _WHOLE_MASS, _HALF_POLE = 0.1, 1.1, 0.5
_EDGE, _FALLEN = 2.4, math.radians(12)


class CartPole(CompiledEnv):
    """Balance a pole by pushing its cart left or right; matches CartPole-v1.

    The state, all observed, is position, velocity, angle and spin. Each step pays 1.
    """

    frames_per_second = 1 / _TICK

    def __init__(self, copies: int, max_episode_steps: int = 500) -> None:
        high = np.array([2 * _EDGE, np.inf, 2 * _FALLEN, np.inf], np.float32)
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
        page = canvas.Canvas((-2.8, -0.5), (2.8, 1.5), 100)
        page.line((-_EDGE, 0), (_EDGE, 0), 0.03, canvas.FAINT)
        page.line((x - 0.25, 0), (x + 0.25, 0), 0.25, canvas.INK)
        page.line((x, 0), (x + math.sin(angle), math.cos(angle)), 0.07, canvas.BLUE)
        return page.picture()


@kernel
def _start(states: Array, rng_states: Array, chosen: Array) -> None:
    for copy in range(len(states)):
        if chosen[copy]:
            for i in range(4):
                states[copy, i] = 0.1 * uniform(rng_states, copy) - 0.05


@kernel
def _advance(states: Array, actions: Array, rewards: Array, terminated: Array) -> None:
    moment = _POLE_MASS * _HALF_POLE
    for copy in range(len(states)):
        state = states[copy]
        velocity, spin = state[1], state[3]
        sin, cos = math.sin(state[2]), math.cos(state[2])
        push = _PUSH if actions[copy] == 1 else -_PUSH
        thrust = (push + moment * spin**2 * sin) / _WHOLE_MASS
        inertia = _HALF_POLE * (4 / 3 - _POLE_MASS * cos**2 / _WHOLE_MASS)
        spin_change = (_GRAVITY * sin - cos * thrust) / inertia
        state[0] += _TICK * velocity
        state[1] += _TICK * (thrust - moment * spin_change * cos / _WHOLE_MASS)
        state[2] += _TICK * spin
        state[3] += _TICK * spin_change
        rewards[copy] = 1.0
        terminated[copy] = abs(state[0]) > _EDGE or abs(state[2]) > _FALLEN
