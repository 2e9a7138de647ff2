"""MuZero in games with chance, against known answers."""

import gymnasium
import numpy as np
import pytest
import torch
from fake_games import DicedNim, Nim
from gymnasium.spaces import Box, Discrete
from helpers import assert_same_run, flat_weights

import randori
from randori.agents.player import NamedPlayer
from randori.agents.search_agent import SearchAgent
from randori.algorithms.muzero.settings import MuZeroSettings
from randori.evaluation.exploitability import NotExactError, exact_gains
from randori.registry import environments
from randori.training.chance_probe import moves_have_chance

TINY = {"envs": 8, "rollout": 8, "simulations": 4, "replay_fill": 50, "minibatch": 16}
TINY |= {"updates_per_step": 0.05, "eval_opponent": None}
SMALL = {"hidden": [32], "dynamics_hidden": [32]}


class Gamble(randori.Game):
    """Take 0.1, or draw. One draw in four passes the turn, and the next mover takes 1.

    So a draw is worth 0.5, and a model that expects the likelier mover thinks it is worth 1.
    """

    actions = 2
    perfect_information = True

    def reset(self):
        self.seat = self.drawn = 0
        return [[0, 0]]

    def step(self, action):
        if self.drawn:
            return [[1, 1]], [1, -1] if self.seat == 0 else [-1, 1], True
        if action == 0:
            return [[0, 0]], [0.1, -0.1], True
        self.seat, self.drawn = int(self.rng.random() < 0.25), 1
        return [[1, 1]], [0, 0], False

    def legal_actions(self):
        return [0, 1]

    def to_move(self):
        return self.seat


class Doors(gymnasium.Env):
    """A prize is behind the left or the right door, which a look shows. Not looking pays 0.7.

    The mean of what a look shows is a position that never occurs, and in which no door is sure.
    """

    observation_space, action_space = Box(-1, 1, (1, 2, 2)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.doors = np.zeros((1, 2, 2), np.float32)
        return self.doors.copy(), {}

    def step(self, action):
        if self.doors.any():
            return self.doors.copy(), float(self.doors[0, 0, action]), True, False, {}
        if action == 0:
            return self.doors.copy(), 0.7, True, False, {}
        self.doors[0, 0, self.np_random.integers(2)] = 1
        return self.doors.copy(), 0.0, False, False, {}


class Dealt(Doors):
    """The prize is placed at the start."""

    def reset(self, seed=None, options=None):
        start = super().reset(seed=seed)
        self.prize = self.np_random.integers(2)
        return start

    def step(self, action):
        return self.doors.copy(), float(action == self.prize), True, False, {}


class Shown(Dealt):
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.doors[0, 0, self.prize] = 1
        return self.doors.copy(), {}


class Own(torch.nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.entry, self.move = torch.nn.Linear(4, 64), torch.nn.Linear(64 + actions, 64)

    def represent(self, observations):
        return self.entry(observations.flatten(1))

    def dynamics(self, states, actions):
        return states + self.move(torch.cat([states, actions], dim=1)).tanh()

    def predict(self, states):
        return states.relu()


@pytest.mark.parametrize("copies", [1, 3, 32])
@pytest.mark.parametrize(
    ("env", "expected"),
    [
        *((each, True) for each in (Gamble, Doors, Dealt, DicedNim)),
        *((each, False) for each in (Shown, Nim, "tictactoe", "cartpole")),
    ],
)
def test_chance_is_what_the_past_does_not_settle(env, expected, copies):
    with environments.opened(env, copies, {}) as made:
        assert moves_have_chance(made) is expected


def test_only_a_game_with_chance_gets_codes_unless_they_are_given(trainer):
    runs = [(Doors, {}), (Shown, {}), (Doors, {"chance_codes": 0}), (Shown, {"chance_codes": 3})]
    made = [trainer(*each, "muzero", out=str(i)) for i, each in enumerate(runs)]
    assert [each.config["chance_codes"] for each in made] == [16, 0, 0, 3]
    assert [each.agent.design.chance_codes for each in made] == [16, 0, 0, 3]


def test_an_agent_without_codes_keeps_its_network_in_a_game_with_chance(trainer):
    first = trainer(Doors, TINY | {"chance_codes": 0}, "muzero", out="first")
    first.fit(iterations=1)
    second = trainer(Doors, TINY, "muzero", out="second", init=first.run)
    assert flat_weights(second.agent).tolist() == flat_weights(first.agent).tolist()


LEARNING = TINY | {"envs": 32, "minibatch": 128, "lr": [0.01, 0.0005], "gamma": 1}
LEARNING |= {"updates_per_step": 0.06, "schedule_steps": 4000, "random_share": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize(("codes", "value"), [(16, 0.5), (0, 1)])
def test_codes_learn_the_probability_of_who_moves_next(codes, value, trainer):
    training = trainer(Gamble, LEARNING | SMALL | {"chance_codes": codes}, "muzero")
    training.fit(4000)
    found = randori.load(training.run).with_simulations(200).search([[0, 0]], mask=[True, True])
    assert (found.action, found.value) == (1, pytest.approx(value, abs=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("network", [SMALL, {"network": Own}])
def test_it_plans_on_each_outcome_and_not_on_their_mean(network, trainer):
    training = trainer(Doors, LEARNING | network | {"schedule_steps": 2000}, "muzero")
    training.fit(2000)
    found = training.agent.with_simulations(200).search(np.zeros((1, 2, 2)))
    assert (found.action, found.value) == (1, pytest.approx(1, abs=0.1))


def test_large_td_errors_do_not_swamp_the_other_losses(trainer):
    training = trainer("traffic", TINY | SMALL, "muzero")
    training.fit(1500)
    losses = [each["advantage_loss"] for each in training.history if each["advantage_loss"]]
    assert 0 < max(losses) <= 0.05


@pytest.mark.parametrize("latent", [0, 60])
def test_the_search_sees_the_outcomes_that_are_trained_and_their_advantages_cancel(latent):
    settings = MuZeroSettings(hidden=(8,), latent=latent, chance_codes=3)
    with environments.opened(Gamble, 1, {}) as made:
        agent = SearchAgent(made.layout.groups[0], settings.design(), settings.search_config())
    network, generator = agent.model.network, torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1, generator=generator)
    states = torch.randn(1, network.state_size, generator=generator).repeat(3, 1)
    with torch.no_grad():
        trained = network.outcomes(states, torch.ones(3))
        probs = trained.code_logits[0].softmax(0).numpy()
        expected = network.normalised(trained.states[0]), *(each[0] for each in trained[2:])
    draws = probs.cumsum() - probs / 2.0
    sampled, _ = network.chance_inference(states.numpy(), np.ones(3, np.intp), draws.astype(float))
    for one, other in zip(sampled[:3], expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)
    np.testing.assert_allclose(sampled.spans.ravel(), [0, *probs.cumsum().repeat(2)[:-1]], 1e-5)
    assert np.abs(sampled.advantages).min() > 1e-4
    np.testing.assert_allclose(probs @ sampled.advantages, 0, atol=1e-6)


@pytest.mark.parametrize("network", [SMALL, {"architecture": "resnet", "channels": 2}])
def test_a_run_with_codes_and_reanalysis_resumes_exactly(network, trainer):
    config = TINY | network | {"reanalyse_share": 0.5, "unroll": 2, "priority_power": 1}
    with trainer(Gamble, config, "muzero", out="whole") as whole:
        assert whole.fit(iterations=4)["chance_loss"] > 0
    with trainer(Gamble, config, "muzero", out="halves") as halves:
        halves.fit(iterations=2)
    with randori.Trainer.resume(halves.run, trust_code=True) as resumed:
        resumed.train(), resumed.train()
    assert_same_run(whole.run, halves.run)


def test_a_search_that_draws_codes_is_not_taken_for_a_fixed_policy(trainer):
    agent = trainer("tictactoe", TINY | SMALL | {"chance_codes": 4}, "muzero").agent
    generator = torch.Generator().manual_seed(0)
    for parameter in agent.model.network.parameters():
        torch.nn.init.normal_(parameter, std=0.3, generator=generator)
    with (
        environments.opened("tictactoe", 1, {}) as made,
        pytest.raises(NotExactError, match="moves at random"),
    ):
        exact_gains(made, NamedPlayer("searching", agent.with_simulations(8)), 0)
