"""Environments whose copies share a simulator, or of which only one can be open."""

import itertools
import math
import random
from typing import ClassVar

import gymnasium
import numpy as np
import pettingzoo
import pytest

import randori
from randori.registry import environments, interference

SMALL = {"rollout": 25, "hidden": [8]}

NOISE = random.Random()  # Nothing that an environment is given can seed it.


@pytest.fixture(autouse=True)
def _same_noise():
    NOISE.seed(0)


class Cue(gymnasium.Env):
    """Pays 1 for repeating what it shows, ten times."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    length = 10

    def __init__(self):
        self.world = {}

    def draw(self):
        return self.np_random.integers(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.world["cue"] = 0, self.draw()
        return np.float32([self.world["cue"]]), {}

    def step(self, action):
        reward = float(action == self.world["cue"])
        self.time, self.world["cue"] = self.time + 1, self.draw()
        return np.float32([self.world["cue"]]), reward, False, self.time == self.length, {}


class Shared(Cue):
    world: ClassVar = {}

    def __init__(self):
        pass


class SharedWithGlobalDraws(Shared):
    def draw(self):
        return np.random.randint(2)  # noqa: NPY002


class GlobalDraws(Cue):
    def draw(self):
        return np.random.randint(2) ^ random.getrandbits(1)  # noqa: NPY002


class Unseeded(Cue):
    def draw(self):
        return NOISE.randrange(2)


class Cycling(Cue):
    """Goes through two days of data in turn, whatever the seed."""

    day = 0

    def reset(self, **options):
        self.day += 1
        return super().reset(**options)

    def draw(self):
        return self.day % 2


class SharedClock(Cue):
    """Pays 1 for each of 70 steps, which it counts on a clock that is shared and not observed."""

    time, length = 0, 70

    def reset(self, *, seed=None, options=None):
        type(self).time = 0
        return np.float32([self.draw()]), {}

    def draw(self):
        return 0

    def step(self, action):
        type(self).time += 1
        return np.float32([self.draw()]), 1.0, self.time >= self.length, False, {}


class UnseededSharedClock(SharedClock):
    length = 10

    def draw(self):
        return NOISE.random()


class UnseededSharedBody(Cue):
    """Starts anywhere, and stays there. Each copy has its own clock."""

    def draw(self):
        if self.time == 0:
            UnseededSharedBody.position = NOISE.random()
        return UnseededSharedBody.position

    def reset(self, **options):
        self.time = 0
        return super().reset(**options)

    def step(self, action):
        self.time += 1
        return np.float32([self.draw()]), 0.0, False, self.time == 40, {}


class UnseededShared(Shared, Unseeded):
    """Random play scores alike whether or not another copy redraws the cue."""


class SharedInZoo(pettingzoo.ParallelEnv):
    possible_agents = ("a", "b")

    def __init__(self):
        self.inner = Shared()

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, each) for each in self.inner.reset(seed=seed))

    def step(self, actions):
        result = self.inner.step(actions["a"])
        self.agents = [] if result[3] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, each) for each in result)


class SharedPile(randori.Game):
    actions, seats, perfect_information = 2, 2, True
    taken: ClassVar = []

    def reset(self):
        self.taken.clear()
        return [0]

    def to_move(self):
        return len(self.taken) % 2

    def legal_actions(self):
        return [0, 1]

    def step(self, action):
        mover = self.to_move()
        self.taken.append(action + 1)
        won = sum(self.taken) >= 7
        return [sum(self.taken)], [won * (1 if s == mover else -1) for s in (0, 1)], won


@pytest.fixture(autouse=True)
def _probe_without_deadlines(monkeypatch):
    monkeypatch.setattr(interference, "_MAX_TRIAL_SECONDS", math.inf)
    monkeypatch.setattr(interference, "_MAX_REPEAT_SECONDS", math.inf)


@pytest.fixture
def licensed():
    class Licensed(Cue):
        metadata: ClassVar = {"render_modes": ["rgb_array"]}
        in_use, refusals = False, 0

        def __init__(self, length=10):
            super().__init__()
            if Licensed.in_use:
                Licensed.refusals += 1
                raise OSError("Address already in use")
            Licensed.in_use, self.is_open, self.length = True, True, length

        def step(self, action):
            assert self.is_open
            return super().step(action)

        def render(self):
            return np.zeros((16, 16, 3), np.uint8)

        def close(self):
            Licensed.in_use = self.is_open = False

    return Licensed


def perfect(observation):
    return int(observation[0])


@pytest.mark.parametrize(
    "env",
    [
        *(Shared, SharedWithGlobalDraws, SharedInZoo, SharedPile),
        *(SharedClock, UnseededSharedClock, UnseededSharedBody),
    ],
)
def test_copies_that_disturb_each_other_are_noticed(env, caplog):
    with environments.opened(env, 4, {}) as batched:
        assert batched.copies == 1
    assert "they share one simulator" in caplog.text


@pytest.mark.parametrize("env", [Cue, GlobalDraws, Unseeded, Cycling])
def test_independent_copies_raise_no_false_alarm(env):
    assert environments.find_limit(env, {}) is None


def test_where_the_probe_cannot_tell_evaluation_uses_one_copy():
    assert randori.evaluate(UnseededShared, perfect, episodes=8).returns == [10] * 8


def test_a_shared_clock_that_outlasts_the_probe_is_evaluated_in_one_copy(monkeypatch):
    class Long(SharedClock):
        pass

    monkeypatch.setattr(interference, "_MAX_STEPS", 32)
    assert randori.evaluate(Long, "random", episodes=2).returns == [70] * 2


def test_where_the_probe_cannot_tell_training_says_so(tmp_path, caplog):
    with randori.Trainer("ppo", UnseededShared, SMALL, out=tmp_path / "run"):
        assert "Could not tell whether copies" in caplog.text


@pytest.mark.parametrize("failing_build", [2, 3, 5])
def test_a_build_that_fails_once_is_retried(failing_build):
    builds = itertools.count(1)

    def flaky():
        if next(builds) == failing_build:
            raise OSError("Connection reset")
        return Cue()

    with environments.opened(flaky, 4, {}) as batched:
        assert batched.copies == 4


def test_the_probe_leaves_no_trace_in_the_copies_or_the_global_generators():
    class Fresh(Cycling, GlobalDraws):
        pass

    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    with environments.opened(Fresh, 3, {}) as batched:
        assert [each.day for each in batched.envs] == [1, 0, 0]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before  # noqa: NPY002


def test_a_perfect_player_scores_fully_in_a_shared_simulator():
    assert randori.evaluate(Shared, perfect, episodes=8).returns == [10] * 8


def test_training_learns_in_a_shared_simulator_between_evaluations(tmp_path):
    settings = SMALL | {"envs": 4, "eval_steps": 300, "eval_episodes": 2, "lr": 0.02}
    with randori.Trainer("ppo", Shared, settings, out=tmp_path / "run", seed=0) as trainer:
        trainer.fit(steps=1500)
        assert randori.evaluate(Shared, trainer.agent, episodes=4, greedy=True).return_mean == 10
        assert trainer.fit(steps=1600)["length_mean"] == 10


def test_a_search_never_looks_ahead_in_the_game_that_is_being_played():
    with pytest.raises(randori.UsageError):
        randori.evaluate(SharedPile, "minimax:4", episodes=1, opponent="random")


def test_with_one_copy_asked_for_no_second_is_ever_tried(licensed, tmp_path):
    stages = [{"until_steps": 50}, {"env_args": {"length": 5}}]
    settings = SMALL | {"envs": 1, "eval_steps": 25, "eval_env_args": {"length": 3}}
    run = tmp_path / "run"
    with randori.Trainer("ppo", licensed, settings | {"stages": stages}, out=run) as trainer:
        assert trainer.fit(steps=100)["evaluation"]["length_mean"] == 3
    assert (licensed.refusals, licensed.in_use) == (0, False)


def test_with_no_settings_one_copy_is_used_and_that_is_said(licensed, tmp_path, caplog):
    with randori.Trainer("ppo", licensed, {"rollout": 2}, out=tmp_path / "run") as trainer:
        assert trainer.fit(steps=32)["episodes"] == 3
        scored = randori.evaluate(licensed, perfect, episodes=3, video=tmp_path / "first.gif")
        assert scored.returns == [10] * 3
        assert trainer.fit(steps=64)["episodes"] == 6
    assert "Address already in use" in caplog.text
    assert (licensed.refusals, licensed.in_use) == (2, False)


def test_evaluations_leave_time_for_long_episodes_to_end(licensed, tmp_path):
    settings = SMALL | {"envs": 1, "eval_steps": 25, "eval_episodes": 1}
    options = {"env_args": {"length": 60}, "out": tmp_path / "run"}
    with randori.Trainer("ppo", licensed, settings, **options) as trainer:
        assert trainer.fit(steps=200)["episodes"] == 1
