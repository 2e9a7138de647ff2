"""Tiny environments with known answers. Commands load them as `fake_envs.py:Name`."""

import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.envs.env import Env, EnvSpec, SeatGroup, Step

FILE = Path(__file__)


class Counter(gymnasium.Env):
    """Observes 0, 1, 2 ... and pays the new count. With `reuse`, it has only one array."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, length=3, truncate=True, reuse=False):
        self.length, self.truncate, self.reuse = length, truncate, reuse
        self.array, self.info = np.zeros(1, np.float32), {}
        self.total = 0
        self.closed = False

    def observe(self):
        self.array[0] = self.count
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {"debt": 99.0}

    def step(self, action):
        self.count += 1
        self.total += 1
        over = self.count == self.length
        self.info.update(debt=-float(self.count), note="text", deep={"over": over})
        info = self.info if self.reuse else dict(self.info)
        return self.observe(), self.count, over and not self.truncate, over and self.truncate, info

    def close(self):
        self.closed = True


class Faulty(Counter):
    """Goes wrong at its own step `at`, in the way that `fault` names."""

    def __init__(self, fault, at=100):
        super().__init__(length=7)
        self.fault, self.at = fault, at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.fault == "print":
            print("chatter")
        if self.total == self.at:
            if self.fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            if self.fault == "exit":
                sys.exit(0)
            if self.fault == "hang":
                Path("hanging").touch()
                time.sleep(600)
            observation = observation + (np.inf if self.fault == "observation" else 0)
            reward = np.nan if self.fault == "reward" else reward
        return observation, reward, *rest


class Forever(gymnasium.Env):
    """One state that pays 1, cut every 5 steps. With `both`, it sets both flags there."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, both=False):
        self.both = both

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.count += 1
        over = self.count == 5
        return np.ones(1, np.float32), 1.0, over and self.both, over, {}


class Match(gymnasium.Env):
    """One step: sees `offset` - 1, + 0 or + 1, and is paid `scale` for naming the difference."""

    action_space = Discrete(3, start=-1)

    def __init__(self, scale=1.0, offset=0.0):
        self.scale, self.offset = scale, offset
        self.observation_space = Box(offset - 1, offset + 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        return np.array([self.offset + self.cue], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (
            np.array([self.offset], np.float32),
            self.scale * (action == self.cue),
            True,
            False,
            {},
        )


class Aim(gymnasium.Env):
    """One step: state 5 wants the action 350, and state 6 wants 450. It scribbles on the action."""

    observation_space = Discrete(2, start=5)
    action_space = Box(300, 500, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(5, 7))
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = abs(float(action[0]) - (350 if self.state == 5 else 450))
        action[:] = -1
        return self.state, -miss, True, False, {}


class ShortOrLong(gymnasium.Env):
    """Half its episodes last 1 step for 0, and half last 100 steps for 1."""

    observation_space = Discrete(1)
    action_space = Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length = self.np_random.choice([1, 100])
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, float(self.left == 0 and self.length == 100), self.left == 0, False, {}


class Noise(gymnasium.Env):
    """One step, which pays the random number that it showed."""

    observation_space = Box(0, 1, (1,), np.float64)
    action_space = Discrete(1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.np_random.random(1)
        return self.number, {}

    def step(self, action):
        return self.number, self.number, True, False, {}


class Scripted(Env):
    """Two seats follow a looping script of (who acts, rewards, how their lives end).

    Each line is a step. Seat s observes [10 * line + s], where an ended life sees the line after
    its last. An ending is a letter for each seat: t for terminated, c for cut, or a dash.
    """

    def __init__(self, copies, script):
        self.layout = EnvSpec((SeatGroup((0, 1), Box(0, np.inf, (1,)), Discrete(2)),))
        self.copies, self.script = copies, script
        self.now = Step.allocate(self.layout, copies)

    def reset(self, seeds):
        return self.restore({"line": 0})

    def step(self, actions):
        _, self.now.rewards[:], ending = self.script[self.line]
        self.now.terminated[:] = [letter == "t" for letter in ending]
        self.now.truncated[:] = [letter == "c" for letter in ending]
        self.now.final_observations[0][:, :, 0] = 10 * (self.line + 1) + np.arange(2)
        self.now.finished[:] = self.line == len(self.script) - 1
        return self.show((self.line + 1) % len(self.script))

    def show(self, line):
        self.line = line
        self.now.observations[0][:, :, 0] = 10 * line + np.arange(2)
        self.now.acting[:] = [seat in self.script[line][0] for seat in range(2)]
        return self.now

    def snapshot(self):
        return {"line": self.line}

    def restore(self, snapshot):
        self.now.clear_outcome()
        return self.show(snapshot["line"])


class Relay(Env):
    """Seat 0 acts, then seat 1, both blind. Each is then paid 1 if it played its own number.

    Action 2 is never legal.
    """

    def __init__(self, copies, stuck=False):
        self.layout = EnvSpec((SeatGroup((0, 1), Discrete(1), Discrete(3), masked=True),))
        self.copies = copies
        self.now = Step.allocate(self.layout, copies)
        self.now.masks[0][:, :, 2] = False
        self.now.masks[0][:, 1] &= not stuck
        self.played = np.zeros((copies, 2))

    def reset(self, seeds):
        self.now.clear_outcome()
        self.now.acting[:] = [True, False]
        return self.now

    def step(self, actions):
        now = self.now
        assert (actions[0][now.acting] != 2).all()
        self.played[now.acting] = actions[0][now.acting]
        now.finished[:] = now.acting[:, 1]
        now.terminated[:] = now.finished[:, None]
        now.rewards[:] = now.terminated * (self.played == [0, 1])
        now.acting[:] = ~now.acting
        return now


def lean(transition):
    """A metrics function for cartpole."""
    values = {"lean": -abs(transition.observation[2])}
    if transition.terminated or transition.truncated:
        values["lasted"] = transition.episode_length
    return values
