"""Small environments with goals, or with one rare reward."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class BitFlips(gymnasium.Env):
    """Flip bits until they match the goal (Andrychowicz et al., 2017). It takes single rows."""

    def __init__(self, bits=10):
        self.bits = bits
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = Dict({name: MultiBinary(bits) for name in names})
        self.action_space = Discrete(bits)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.time += 1
        done = self.compute_terminated(self.state, self.goal, {})
        reward = self.compute_reward(self.state, self.goal, {})
        return self.seen(), reward, done, self.time >= self.bits, {"is_success": done}

    def seen(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal)) - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


class Lock(gymnasium.Env):
    """A combination lock: a wrong one of four actions leads back to the start."""

    action_space = Discrete(4)

    def __init__(self, length=12):
        self.observation_space, self.length = Discrete(length + 1), length

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action == self.place**2 % 7 % 4 else 0
        self.time += 1
        done = self.place == self.length
        return self.place, float(done), done, self.time >= 2 * self.length, {}


class Constant(gymnasium.Env):
    """A reward of 1 in every step. It ends after four, by termination or by truncation."""

    observation_space = Box(0, 4, (1,))

    def __init__(self, terminates, continuous):
        self.terminates = terminates
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        seen, ended = np.float32([self.time * self.terminates]), self.time == 4
        return seen, 1.0, ended and self.terminates, ended and not self.terminates, {}


class Aim(gymnasium.Env):
    """One step, whose best action is nested, and partly unbounded."""

    observation_space = Box(-1, 1, (1,))
    action_space = Dict({"near": Box(2, 4, (1,)), "far": Box(-np.inf, np.inf, (1,))})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        errors = action["near"] - (3 + self.target / 2), action["far"] - 2 * self.target
        return self.target, -float(np.abs(errors).sum()), True, False, {}
