"""One wild number spoils no algorithm's statistics, and is reported. Real large ones teach."""

import itertools
import re
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from contract.cases import CASES, ITERATIONS
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation, TransformReward

import randori
from randori.algorithms.mbmpo.imagined import ImaginedEnv
from randori.collect.runner import EnvRunner

RECIPES = {name: case.short for name, case in CASES.items() if not case.short.demonstration}
# The short runs of these have no observations that are floats.
RECIPES["pg"] = replace(RECIPES["pg"], env="cartpole")
RECIPES["dqn"] = replace(RECIPES["dqn"], env="cartpole")
RECIPES["alphazero"] = replace(RECIPES["alphazero"], env="cartpole")
RECIPES["qmix"] = replace(RECIPES["qmix"], env="skirmish", opponent="expert")
RECIPES["league"] = replace(RECIPES["league"], env="skirmish")


@pytest.fixture
def glitch(monkeypatch):
    """Puts `value` into the first copy's step, once, at a table's call with this `number`.

    Imagined steps are not counted. Nor, with `only_roster`, are a league's games for ratings.
    """

    def arrange(field, value, number, only_roster=False):
        advance, calls = EnvRunner.advance, []

        def spoiled(array):
            if array is None or array.dtype.kind != "f":
                return array
            array = array.copy()
            array[0] = value
            return array

        def faulty(table):
            step = advance(table)
            if isinstance(table.env, ImaginedEnv) or (
                table.opponent_sampler is None and only_roster
            ):
                return step
            calls.append(None)
            if len(calls) == number and field == "reward":
                components = spoiled(step.components)
                table.step = replace(step, rewards=spoiled(step.rewards), components=components)
            elif len(calls) == number:
                observations = tuple(map(spoiled, step.observations))
                table.step = replace(step, observations=observations, states=spoiled(step.states))
            return table.step

        monkeypatch.setattr(EnvRunner, "advance", faulty)

    return arrange


def largest_statistic(tree, inside=False):
    """The largest mean, variance or range in an agent's state."""
    if isinstance(tree, dict):
        names = {"mean", "variance", "reach", "unit"}
        return max((largest_statistic(v, k in names) for k, v in tree.items()), default=0)
    if isinstance(tree, list | tuple):
        return max((largest_statistic(each, inside) for each in tree), default=0)
    return float(np.abs(tree).max(initial=0)) if inside else 0


def warnings(caplog):
    return [words for words in caplog.messages if "Check the simulator" in words]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "number", "value"),
    [("observation", 2, 1e30), ("reward", 2, 1e30), ("reward", 40, -1e6)],
)
@pytest.mark.parametrize("name", RECIPES)
def test_a_glitch_is_reported_and_kept_out_of_the_statistics(
    name, field, number, value, glitch, caplog
):
    with RECIPES[name].begin("run") as trainer:
        glitch(field, value, number, only_roster=RECIPES[name].league)
        trainer.fit(iterations=ITERATIONS)
        assert 0 < largest_statistic(trainer.agent.state()) < 1e5
    assert any(re.match(rf"The {field}.* step [\d,]+ was ", each) for each in warnings(caplog))


@pytest.mark.slow
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_a_run_learns_in_spite_of_a_glitch_and_names_its_step(field, glitch, caplog):
    with randori.Trainer("ppo", "cartpole", {"envs": 8}, out="run") as trainer:
        glitch(field, -1e6, 625)
        trainer.fit(30_000)
        assert randori.evaluate("cartpole", trainer.agent, greedy=True).return_mean > 200
    # The first copy's 625th step is the run's 4,993rd. What it leads to is acted on in the next.
    step = "5,001" if field == "observation" else "4,993"
    (warning,) = warnings(caplog)
    assert re.match(rf"The {field}\S* at step {step} was -1e\+06", warning)


def test_warnings_are_limited_over_a_whole_run(caplog):
    config = {"envs": 1, "rollout": 200, "epochs": 1}
    with randori.Trainer("ppo", Sensor, config, out="run") as trainer:
        trainer.fit(iterations=4)
    with randori.Trainer.resume("run") as trainer:
        trainer.fit(iterations=12)
        assert trainer.agent.observations.scale == pytest.approx(0.6, abs=0.05)
    assert len(warnings(caplog)) == 5
    assert warnings(caplog)[-1].endswith("Further outliers are not reported.")


@pytest.mark.slow
def test_a_rare_large_reward_teaches_and_comes_to_be_valued_in_full():
    with randori.Trainer("ppo", Lock, {"envs": 8, "rollout": 64}, out="run") as trainer:
        trainer.fit(25_000)
        assert trainer.result["return_mean"] > 900
        assert trainer.agent.value(Lock.LENGTH - 1) == pytest.approx(1000, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["observation", "action", "reward"])
def test_a_wild_value_in_a_dataset_is_reported_and_does_not_spoil_the_clone(field, caplog):
    calls = itertools.count()

    def once(name, value):
        """One value of the field is wild, later than any in the copies that are tested first."""
        return value + 1e15 if name == field and next(calls) == 209 else value

    def demonstrator(observation):
        return once("action", observation.clip(-1, 1))

    def faulty():
        env = TransformReward(Echo(), lambda reward: once("reward", reward))
        return TransformObservation(env, lambda seen: once("observation", seen), None)

    randori.record(faulty, demonstrator, episodes=40, out="data/echo-v0")
    config = {"epochs": 3, "minibatch": 32, "lr": 0.01}
    with randori.Trainer("bc", Echo, config, data="data/echo-v0", out="run") as trainer:
        trainer.fit()
        assert largest_statistic(trainer.agent.state()) < 1e5
        assert randori.evaluate(Echo, trainer.agent, greedy=True).return_mean > -5
    (warning,) = warnings(caplog)
    assert re.match(rf"The {field}\S* at step \d+ of episode \d+ of the data was 1e\+15", warning)


class Sensor(gymnasium.Env):
    """Its observation is uniform in ±1, but for one in every 200."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        seen = 1e6 if self.time == 100 else self.np_random.uniform(-1, 1)
        return np.float32([seen]), 0.0, self.time == 200, False, {}


class Lock(gymnasium.Env):
    """Each step costs 0.01. Eight 1s in a row pay 1,000, and a 0 starts the count again."""

    LENGTH = 8
    observation_space, action_space = Discrete(LENGTH + 1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = self.time = 0
        return 0, {}

    def step(self, action):
        self.count, self.time = self.count + 1 if action else 0, self.time + 1
        is_open = self.count == self.LENGTH
        return self.count, 1000 if is_open else -0.01, is_open, self.time == 12, {}


class Echo(gymnasium.Env):
    """Each step costs the distance between the action and the observation, up to 2."""

    observation_space = action_space = Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.seen = 0, np.float32([0])
        return self.seen, {}

    def step(self, action):
        reward = -min(float(abs(action - self.seen)[0]), 2)
        self.time, self.seen = self.time + 1, np.float32(self.np_random.uniform(-1, 1, 1))
        return self.seen, reward, self.time == 50, False, {}
