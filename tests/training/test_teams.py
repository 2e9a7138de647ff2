"""Seats become one team only if random play shows no conflict between them."""

import functools

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

from randori import UsageError
from randori.registry import environments
from randori.training.teams import relation


class Paid(ParallelEnv):
    """Five steps, in each of which `pay` gives the rewards from a random number and the time."""

    metadata = {}  # noqa: RUF012

    def __init__(self, pay, names):
        self.pay, self.possible_agents = pay, names.split()

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.time += 1
        paid = map(float, self.pay(self.generator.random(), self.time))
        rewards = dict(zip(self.agents, paid, strict=True))
        self.agents = self.agents * (self.time < 5)
        ended, cut = (dict.fromkeys(rewards, each) for each in (self.time == 5, False))
        return dict.fromkeys(rewards, 0), rewards, ended, cut, {}


CASES = {
    "hunters gain more than the prey loses": (
        lambda u, t: np.array([10, 10, 10, -1]) * (u < 0.1),
        "a b c d",
        "rivals",
    ),
    "the winner gets 1 and the loser 0": (
        lambda u, t: np.array([u < 0.5, u >= 0.5]) * (t == 5),
        "a b",
        "rivals",
    ),
    "the prey is never caught at random": (lambda u, t: [0, -u], "hunter_0 prey_0", "unclear"),
    "no role is ever paid": (lambda u, t: [0, 0], "red_0 blue_0", "unclear"),
    "one role is never paid": (lambda u, t: [0, 0], "agent_0 agent_1", "partners"),
    "each is paid for its finds": (lambda u, t: [u < 0.1, u > 0.9], "diver_0 miner_0", "partners"),
    "finds and a cost of time": (
        lambda u, t: [(u < 0.1) - 0.1, (u > 0.9) - 0.1],
        "a b",
        "partners",
    ),
    "they are paid in turn": (lambda u, t: [u * (t % 2), u * (1 - t % 2)], "a b", "partners"),
    "two roles share most of a cost": (lambda u, t: [-u, -u - 0.01], "guide_0 scout_0", "partners"),
}


@pytest.mark.parametrize(("pay", "names", "expected"), CASES.values(), ids=CASES)
def test_seats_are_told_apart_by_their_rewards_and_roles(pay, names, expected):
    with environments.opened(functools.partial(Paid, pay, names), 2, {}) as env:
        assert relation(env) == expected


@pytest.mark.parametrize("algorithm", ["mappo", "qmix"])
def test_opposed_seats_are_one_team_only_if_asked(algorithm, trainer):
    hunt = functools.partial(Paid, lambda u, t: [u, u, -u], "hunter_0 hunter_1 prey_0")
    with pytest.raises(UsageError, match=r"rivals.*'teams': \[\[0, 1\], \[2\]\]"):
        trainer(hunt, algorithm=algorithm)
    assert trainer(hunt, {"teams": [[0, 1, 2]]}, algorithm).config["teams"] == [[0, 1, 2]]
