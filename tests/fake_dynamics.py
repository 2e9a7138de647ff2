"""Tasks whose dynamics are known, for testing what is learned of them."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

FILE = Path(__file__)
LENGTH, SPEED = 10, 0.25


class PointMass(gymnasium.Env):
    """Each action moves a point, which pays for its distance from the origin along each axis.

    It is observed in the given `unit`, from `offset`.
    """

    action_space = Box(-1, 1, (2,))

    def __init__(self, unit=1.0, offset=0.0):
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)
        self.unit, self.offset = unit, offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.offset + self.unit * self.place, {}

    def step(self, action):
        self.place, self.time = self.place + SPEED * action, self.time + 1
        cost = self.unit * np.abs(self.place).sum()
        return self.offset + self.unit * self.place, -cost, False, self.time == LENGTH, {}


def best_return():
    """From x, the cost after t steps is at least max(|x| - SPEED * t, 0). This is the mean sum."""
    return -2 * sum(max(1 - SPEED * t, 0) ** 2 / 2 for t in range(1, LENGTH + 1))


def cost(observations, actions, next_observations):
    return -np.abs(next_observations).sum(axis=1)


class Ledge(gymnasium.Env):
    """Walks along cells 1 to 5. Cell 1 ends the episode for nothing, and cell 5 for 1.

    Its observation also has a lamp that lights by chance, one time in four.
    """

    observation_space = Dict(
        cell=Discrete(5, start=1), lamp=Discrete(2), place=Box(0, 9, (1,), int)
    )
    action_space = Discrete(2, start=-1)

    def observe(self):
        lamp = int(self.np_random.random() < 0.25)
        return {"cell": self.cell, "lamp": lamp, "place": np.array([self.cell])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 3
        return self.observe(), {}

    def step(self, action):
        self.cell += 2 * action + 1
        return self.observe(), float(self.cell == 5), self.cell in (1, 5), False, {}
