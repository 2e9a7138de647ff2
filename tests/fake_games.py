"""Tiny games and players with known answers. Commands load them as `fake_games.py:Name`."""

import random
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple
from pettingzoo import AECEnv, ParallelEnv

import randori

FILE = Path(__file__)


class Nim(randori.Game):
    """Take 1 to 3 stones; the last one wins. The mover loses from a multiple of 4."""

    actions = 3
    perfect_information = True

    def __init__(self, stones=10):
        self.stones = stones

    def reset(self):
        self.left, self.seat = self.stones, 0
        return self.look()

    def step(self, action):
        self.left -= action + 1
        rewards = [0, 0] if self.left else [1 - 2 * self.seat, 2 * self.seat - 1]
        self.seat = 1 - self.seat
        return self.look(), rewards, self.left == 0

    def look(self):
        return np.arange(self.stones + 1) == self.left

    def legal_actions(self):
        return range(min(self.left, 3))

    def to_move(self):
        return self.seat

    def render(self):
        return f"stones: {self.left}"


class DicedNim(Nim):
    """A move may take nothing at all."""

    def step(self, action):
        return super().step(action if self.rng.random() < 0.5 else -1)


class SlowNim(Nim):
    """A move takes a while, and may take one stone whatever was asked."""

    def step(self, action):
        time.sleep(1e-4)
        return super().step(action if self.rng.integers(2) else 0)


class WildNim(Nim):
    """Ignores its generator."""

    def reset(self):
        super().reset()
        self.left = random.SystemRandom().randint(5, self.stones)
        return self.look()


class Duel(randori.Game):
    """Each seat names a strength. Elo then decides, with a first seat's edge and some draws."""

    actions = 9
    STEP = 50  # Elo for each action.

    def __init__(self, draws=0.0):
        self.draws = draws

    def reset(self):
        self.named = []
        return [0]

    def step(self, action):
        self.named.append(action)
        if len(self.named) == 1:
            return [0], [0, 0], False
        score = 1 / (1 + 10 ** (self.STEP * (action - self.named[0]) / 400))
        half, luck = self.draws * min(score, 1 - score), self.rng.random()
        outcome = 1 if luck < score - half else 0 if luck < score + half else -1
        return [0], [outcome, -outcome], True

    def legal_actions(self):
        return range(9)

    def to_move(self):
        return len(self.named)


# Who is in play at each time. "a" dies and returns, "b" stays, and "c" joins late.
PRESENT = ["ab", "ab", "b", "bc", "abc", "abc"]


class Visitors(ParallelEnv):
    """An agent sees the time and is paid it plus 1. At the end "b" is cut short.

    "c" has spaces of its own. Without `listed`, the agents are not named beforehand.
    """

    def __init__(self, listed=True):
        self.metadata, self.render_mode = {}, None
        if listed:
            self.possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return Box(0, 9, (2 if agent == "c" else 1,))

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if agent == "c" else Discrete(2)

    def observe(self, agent):
        return np.full(self.observation_space(agent).shape, self.time, np.float32)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(PRESENT[0])
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        assert all(self.action_space(a).contains(action) for a, action in actions.items())
        self.time += 1
        before, self.agents = self.agents, list([*PRESENT, ""][self.time])
        named = sorted({*before, *self.agents})
        return (
            {a: self.observe(a) for a in named},
            {a: self.time * (a in before) for a in named},
            {a: a not in self.agents and a != "b" for a in named},
            {a: a not in self.agents for a in named},
            {a: {"time": self.time} for a in named},
        )


class VisitorsInTurn(AECEnv):
    """`Visitors`, with its agents stepped one after another."""

    def __init__(self, listed=True):
        self.world, self.metadata, self.render_mode = Visitors(listed), {}, None
        self.observation_space, self.action_space = (
            self.world.observation_space,
            self.world.action_space,
        )
        self.observe = self.world.observe
        if listed:
            self.possible_agents = self.world.possible_agents

    def reset(self, seed=None, options=None):
        self.world.reset()
        self.agents, self.chosen = list(self.world.agents), {}
        self.rewards, self._cumulative_rewards = (dict.fromkeys("ab", 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))
        self.infos, self.agent_selection = {"a": {}, "b": {}}, "a"

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.chosen[agent], self._cumulative_rewards[agent] = action, 0
        if len(self.chosen) == len(self.world.agents):
            _, self.rewards, self.terminations, self.truncations, self.infos = self.world.step(
                self.chosen
            )
            self.agents, self.chosen, self._cumulative_rewards = (
                list(self.rewards),
                {},
                dict(self.rewards),
            )
        self.agent_selection = next((a for a in self.world.agents if a not in self.chosen), agent)
        self._deads_step_first()


class Pair(gymnasium.Env):
    """Two steps. Each agent is paid 1 for its own number, and the first is out after one step."""

    observation_space = Tuple([Discrete(3), Discrete(3)])
    action_space = Tuple([Discrete(3), Discrete(3)])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return (0, 0), {"action_mask": [[1, 1, 0], [0, 1, 1]]}

    def step(self, actions):
        self.time += 1
        rewards = [actions[0] == 0 and self.time == 1, actions[1] == 1]
        info = {"action_mask": [[0, 0, 0], [0, 1, 1]]}  # A dead agent has no legal action.
        return (self.time,) * 2, rewards, [True, False], [False, self.time == 2], info


def lowest(legal):
    return legal[0]


def highest(observation, mask):
    return np.flatnonzero(mask)[-1]


def centre(board):
    """Illegal once the centre is taken."""
    return 4


def rock_heavy(legal):
    return {0: 0.5, 1: 0.25, 2: 0.25}


def whim(legal, rng):
    return rng.choice(legal)


class Cycling:
    """Plays its first legal action, then its second, and so on."""

    def __init__(self):
        self.turns = 0

    def act(self, legal):
        self.turns += 1
        return legal[(self.turns - 1) % len(legal)]


class Bribe(randori.Game):
    """Each seat picks once. The higher pick wins, but a pick of 0 earns a `bribe`."""

    actions = 2
    reward_components = ("bribe",)

    def reset(self):
        self.picks = []
        return [0]

    def step(self, action):
        self.picks.append(action)
        lead = self.picks[0] - self.picks[-1]
        return [0], [lead, -lead], len(self.picks) == 2

    def components(self):
        return {"bribe": np.eye(2)[len(self.picks) - 1] * (self.picks[-1] == 0)}

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return len(self.picks)


class Tug(ParallelEnv):
    """For `length` steps, the even seats pull against the odd ones. With `allies`, with them."""

    metadata = {}  # noqa: RUF012
    reward_components = ("effort",)

    def __init__(self, seats=4, length=3, allies=False, timed=False):
        self.possible_agents = list(range(seats))
        self.length, self.sign, self.timed = length, 1 if allies else -1, timed

    def observation_space(self, agent):
        return Discrete(self.length + 1)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.time += 1
        pull = sum(action * self.sign**agent for agent, action in actions.items())
        ends = [dict.fromkeys(actions, self.time == self.length), dict.fromkeys(actions, False)]
        self.agents = self.agents * (self.time < self.length)
        return (
            dict.fromkeys(actions, self.time),
            {agent: pull * self.sign**agent for agent in actions},
            *(ends[::-1] if self.timed else ends),
            {agent: {"reward_components": {"effort": action}} for agent, action in actions.items()},
        )


class HighCard(randori.Game):
    """Each seat in turn shows a number from 0 to 2, unseen. The highest share a pot of 1 each."""

    actions = 3

    def __init__(self, seats=3):
        self.seats = seats

    def reset(self):
        self.shown = []
        return [0]

    def legal_actions(self):
        return range(3)

    def to_move(self):
        return len(self.shown) % self.seats

    def step(self, action):
        self.shown.append(action)
        if len(self.shown) < self.seats:
            return [0], [0] * self.seats, False
        won = np.array(self.shown) == max(self.shown)
        return [0], (self.seats * won / won.sum() - 1).tolist(), True


class Hunt(ParallelEnv):
    """The prey hides in one of three places. The hunter searches one of them, or stays at home."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("hunter_0", "prey_0")

    def observation_space(self, agent):
        return Discrete(1)

    def action_space(self, agent):
        return Discrete(4 if agent == "hunter_0" else 3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        gain = 2 if actions["hunter_0"] == actions["prey_0"] else -1
        self.agents, zeros = [], dict.fromkeys(actions, 0)
        rewards = {"hunter_0": gain, "prey_0": -gain}
        return zeros, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}
