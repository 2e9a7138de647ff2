"""Stable-Baselines3's, SuperSuit's and RLlib's interfaces, on fakes that answer as they do."""

import gymnasium
import numpy as np
import pytest
from fake_envs import Counter
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import VectorEnv
from helpers import started_actor

import randori
from randori.envs.adapters.adapt import adapt
from randori.envs.adapters.rllib import empty_config


class FakeVecEnv:
    env_is_wrapped = None
    num_envs, observation_space, action_space = 2, Counter.observation_space, Counter.action_space

    def __init__(self, **arguments):
        self.envs = [Counter(**arguments) for _ in range(2)]

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        firsts, infos = zip(*(env.reset() for env in self.envs), strict=True)
        self.reset_infos = list(infos)
        return np.stack(firsts)

    def step(self, actions):
        return self.step_wait()

    def step_wait(self):
        rows = []
        for env in self.envs:
            observation, reward, terminated, truncated, info = env.step(0)
            info["TimeLimit.truncated"] = truncated
            if terminated or truncated:
                info["terminal_observation"], observation = observation, env.reset()[0]
            rows.append((observation.copy(), reward, terminated or truncated, dict(info)))
        *arrays, infos = zip(*rows, strict=True)
        return *map(np.array, arrays), list(infos)


class FakeSuperSuitVector(VectorEnv):
    env_is_wrapped = None
    num_envs, observation_space, action_space = 2, Counter.observation_space, Counter.action_space

    def __init__(self, **arguments):
        self.inner = FakeVecEnv(**arguments)

    def reset(self, seed=None, options=None):
        return self.inner.reset(), self.inner.reset_infos

    def step_async(self, actions):
        pass

    def step_wait(self):
        observations, rewards, dones, infos = self.inner.step_wait()
        truncated = np.uint8([info.pop("TimeLimit.truncated") for info in infos])
        return observations, rewards, np.uint8(dones) - truncated, truncated, infos


class FakeSuperSuitVecEnv:
    """SuperSuit's bridge to SB3, which joins the two flags."""

    env_is_wrapped = step_wait = None
    num_envs, observation_space, action_space = 2, Counter.observation_space, Counter.action_space

    def __init__(self, **arguments):
        self.venv = FakeSuperSuitVector(**arguments)

    def seed(self, seed):
        self.venv.seed(seed)

    def reset(self):
        return self.venv.reset()[0]

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self.venv.step_wait()
        return observations, rewards, terminated | truncated, infos


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(
    ("kind", "reuse"),
    [(FakeVecEnv, True), (FakeSuperSuitVector, False), (FakeSuperSuitVecEnv, False)],
)
def test_a_vector_keeps_its_last_observations_and_truncation(kind, reuse, truncate):
    env = adapt(kind(truncate=truncate, reuse=reuse), 1, None)
    fragment = started_actor(env, 6).collect()
    rollout, report = fragment.experience, fragment.report
    assert rollout.observations.ravel().tolist() == [0, 1, 2] * 4
    assert rollout.terminated.tolist() == [False, False, not truncate] * 4
    assert rollout.cut_observations.ravel().tolist() == [3] * 4 * truncate
    assert report.returns == [6] * 4
    assert report.info.keys() == {"debt", "deep/over"}
    assert report.info["debt"] == [-1, -1, -2, -2, -3, -3] * 2


def test_a_normaliser_whose_statistics_would_be_lost_is_refused():
    normaliser = FakeSuperSuitVecEnv()
    vars(normaliser).update(venv=FakeVecEnv(), ret_rms=None, training=True)
    assert "Leave VecNormalize out" in randori.check(normaliser).problems[0]


class FakeMultiAgentEnv(gymnasium.Env):
    """In turns, for four moves. Each move pays its mover 1 and the other -2."""

    agents = possible_agents = ("a", "b")

    def __init__(self, truncate=True):
        self.truncate = truncate

    def get_observation_space(self, agent):
        return Box(0, 9, (1,))

    def get_action_space(self, agent):
        return Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"a": np.float32([0])}, {}

    def step(self, actions):
        mover, other = "ab" if self.time % 2 == 0 else "ba"
        assert list(actions) == [mover]
        self.time += 1
        over = self.time == 4
        flags = {"__all__": over and not self.truncate}, {"__all__": over and self.truncate}
        return {other: np.float32([self.time])}, {mover: 1, other: -2}, *flags, {}


@pytest.mark.parametrize("truncate", [False, True])
def test_a_multi_agent_env_in_turns_pays_and_ends_every_seat(truncate):
    env = adapt(FakeMultiAgentEnv(truncate), 1, None)
    step, returns = env.reset(np.zeros(1, np.uint64)), np.zeros(2)
    for time in range(4):
        assert step.acting[0].tolist() == [time % 2 == 0, time % 2 == 1]
        step = env.step([np.zeros((1, 2), int)])
        returns += step.rewards[0]
    assert returns.tolist() == [-2, -2]
    assert step.finished[0]
    assert step.truncated[0].tolist() == [truncate] * 2
    assert step.terminated[0].tolist() == [not truncate] * 2
    if truncate:
        assert step.final_observations[0].ravel().tolist() == [4, 3]


def test_only_a_multi_agent_env_is_given_an_empty_config():
    def configure(self, config=None):
        pass

    assert empty_config(type("A", (FakeMultiAgentEnv,), {"__init__": configure})) == {"config": {}}
    assert empty_config(type("B", (Counter,), {"__init__": configure})) == {}


def test_an_agent_of_a_multi_agent_env_can_end_before_the_others():
    class Together(gymnasium.Env):
        def __init__(self):
            self.observation_spaces = dict.fromkeys("ab", Box(0, 9, (1,)))
            self.action_spaces = {"a": Discrete(2), "b": Discrete(3)}

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return dict.fromkeys("ab", np.float32([0])), {}

        def step(self, actions):
            self.time += 1
            ended = {"a": self.time == 1, "__all__": self.time == 3}
            seen = dict.fromkeys(actions, np.float32([self.time]))
            return seen, dict.fromkeys(actions, 1), ended, {}, {}

    found = randori.check(Together, steps=30)
    assert (found.seats, found.seat_returns, found.problems) == (["a", "b"], [1, 3], [])
