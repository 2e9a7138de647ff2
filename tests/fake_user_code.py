"""The kinds of environment and network that users bring, small and with known answers."""

import copy
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

FILE = Path(__file__)


class Anything(gymnasium.Env):
    """Shows random values of one space, insists on actions from another, and keeps both."""

    def __init__(self, observation_space, action_space, length=3):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space, self.length = action_space, length
        self.shown, self.taken = [], []

    def show(self):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.count = 0
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.taken.append(action)
        self.count += 1
        return self.show(), self.np_random.random(), False, self.count == self.length, {}


class Mixed(gymnasium.Env):
    """One step. Each part of the action earns up to 1 by echoing a part of the observation.

    "left" and "right" have one shape, and come in a random order.
    """

    observation_space = Dict(
        right=Box(-1, 1, (1,)),
        left=Box(-1, 1, (1,)),
        more=Tuple([Discrete(3, start=-1), Dict(bits=MultiBinary(2))]),
    )
    action_space = Tuple(
        [Dict(turn=Box(300, 500, (1,)), pick=MultiDiscrete([3, 2], start=[-1, 5])), MultiBinary(1)]
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random
        parts = [
            ("left", draw.choice(np.float32([-0.5, 0.5]), 1)),
            ("right", draw.choice(np.float32([-0.5, 0.5]), 1)),
            (
                "more",
                (int(draw.integers(-1, 2)), {"bits": draw.integers(2, size=2, dtype=np.int8)}),
            ),
        ]
        self.seen = dict(parts[i] for i in draw.permutation(3))
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        (own, (switch,)), (number, rest) = action, self.seen["more"]
        aim = 1 - abs(own["turn"][0] - 400 - 100 * self.seen["left"][0]) / 100
        echoes = [*(own["pick"] == [number, 5 + rest["bits"][0]]), switch == rest["bits"][1]]
        return self.seen, float(aim + sum(echoes)), True, False, {}


class Recall(gymnasium.Env):
    """Shows one of three cues, then blanks, and pays for naming it at step `length`.

    With `where`, one wrong answer is illegal at each step, and the mask is given in that way. It
    is always the same array.
    """

    action_space = Discrete(3, start=10)

    def __init__(self, length=4, where=None, truncate=False):
        self.length, self.where, self.truncate = length, where, truncate
        self.observation_space = Discrete(4, start=-1)
        self.mask = np.ones(3, np.int8)
        if where == "observation":
            self.observation_space = Dict(cue=self.observation_space, action_mask=MultiBinary(3))
        if where == "method":
            self.action_masks = lambda: self.mask

    def show(self, cue):
        if self.where:
            self.mask[:] = 1
            self.mask[(self.cue + self.np_random.integers(1, 3)) % 3] = 0
        if self.where == "observation":
            return {"cue": cue, "action_mask": self.mask}, {}
        return cue, {"action_mask": self.mask} if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(3)), 0
        return self.show(self.cue)

    def step(self, action):
        assert self.mask[action - 10], "an illegal action"
        self.count += 1
        over = self.count == self.length
        observation, info = self.show(-1)
        if over and self.where:
            self.mask[:] = 0  # As many environments do when nothing more can be played.
        reward = float(over and action - 10 == self.cue)
        return observation, reward, over and not self.truncate, over and self.truncate, info


class Spot(gymnasium.Env):
    """One step, which pays for naming the quarter of a noisy picture that has a red square."""

    action_space = Discrete(4)

    def __init__(self, side=12, channels="last", render_mode=None):
        self.side, self.channels, self.render_mode = side, channels, render_mode
        shape = (side, side, 3) if channels == "last" else (3, side, side)
        self.observation_space = Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        half, size = self.side // 2, self.side // 4
        self.picture = self.np_random.integers(60, size=(self.side, self.side, 3), dtype=np.uint8)
        self.quarter = int(self.np_random.integers(4))
        top, left = half * np.array(divmod(self.quarter, 2)) + self.np_random.integers(size, size=2)
        self.picture[top : top + size, left : left + size, 0] = 255
        self.seen = self.picture if self.channels == "last" else self.picture.transpose(2, 0, 1)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.quarter), True, False, {}

    def render(self):
        return self.picture if self.render_mode == "rgb_array" else None


class Dial(gymnasium.Env):
    """Pays `pay` at each of 10 steps. It can change that in the middle of an episode."""

    observation_space = Box(0, 10, (1,))
    action_space = Discrete(2)
    pay = 1

    def set_parameters(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), self.pay, False, self.count == 10, {}


class Encoder(nn.Module):
    def __init__(self, shape, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(int(np.prod(shape)), width),
            nn.BatchNorm1d(width),
            nn.Dropout(0.5),
            nn.Tanh(),
        )
        self.frozen = nn.Parameter(torch.ones(width), requires_grad=False)

    def forward(self, observation):
        return self.layers(observation) * self.frozen


class Whole(nn.Module):
    def __init__(self, shape, outputs, width=16):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(shape[0], width), nn.Tanh())
        self.policy, self.value = nn.Linear(width, outputs), nn.Linear(width, 1)

    def forward(self, observation):
        features = self.body(observation)
        return self.policy(features), self.value(features)


class Remembering(nn.Module):
    memory_size = 16

    def __init__(self, shape, outputs):
        super().__init__()
        self.cell, self.out = nn.GRUCell(shape[0], 16), nn.Linear(16, outputs + 1)

    def forward(self, observation, memory):
        memory = self.cell(observation, memory)
        outputs = self.out(memory)
        return outputs[:, :-1], outputs[:, -1], memory
