import json
import xmlrpc.client

import gymnasium
import numpy as np
import pandas
import pytest
import torch
from fake_envs import Counter
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics
from helpers import started_actor
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseWrapper

import randori
from randori import UsageError
from randori.base.errors import BrokenEnvError
from randori.envs.adapters import values
from randori.envs.adapters.adapt import adapt
from randori.envs.adapters.calls import as_picture
from randori.envs.builtin import BUILT_IN


def report_of(env, calls=6):
    return started_actor(adapt(env, 1, None), calls).collect().report


def step_once(source):
    env = adapt(source, 1, None)
    env.reset(np.zeros(1, np.uint64))
    env.step([np.zeros((1, env.layout.seats), np.int64)])


class Boxed(Counter):
    def __init__(self, box):
        super().__init__()
        self.box = box

    def step(self, action):
        observation, *outcome, info = super().step(action)
        return observation, *map(self.box, outcome), info


@pytest.mark.parametrize("box", [lambda x: [x], lambda x: np.array([[x]]), torch.tensor])
def test_rewards_and_endings_may_be_alone_in_a_container(box):
    report = report_of(Boxed(box))
    assert (report.returns, report.lengths) == ([6, 6], [3, 3])


@pytest.mark.parametrize("flag", ["False", {"a": False}, [], [False, False]])
def test_an_ending_that_is_not_one_bool_is_refused(flag):
    with pytest.raises(UsageError, match="each be one bool"):
        values.as_flag(flag)


@pytest.mark.parametrize(
    "given",
    [
        torch.tensor([1.0, 2.0], requires_grad=True),
        [torch.tensor(1.0, requires_grad=True), 2.0],
        torch.tensor([1.0, 2.0], dtype=torch.bfloat16),
        np.array([1.0, 2], dtype=object),
    ],
)
def test_tensors_and_arrays_of_objects_become_numbers(given):
    array = values.as_array(given)
    assert (array.dtype.kind, array.tolist()) == ("f", [1, 2])


@pytest.mark.parametrize("info", [{"board": 3**700, "cash": 2.0}, pandas.Series({"cash": 2.0})])
def test_an_info_may_be_a_series_or_hold_a_huge_code(info):
    class Informative(Counter):
        def step(self, action):
            return *super().step(action)[:4], info

    assert report_of(Informative()).info == {"cash": [2] * 6}


def test_a_discrete_action_is_a_plain_int():
    class NeedsInt(Counter):
        def step(self, action):
            assert type(action) is int
            cells = np.zeros(2, np.uint8)
            cells += action
            assert json.loads(json.dumps(action)) == cells[0]
            assert f"<int>{action}</int>" in xmlrpc.client.dumps((action,))
            return super().step(action)

    assert report_of(NeedsInt()).lengths == [3, 3]


class MaskAttribute(Counter):
    def observe(self):
        self.action_masks = [self.count % 2 == 0, self.count % 2 == 1]
        return super().observe()

    def step(self, action):
        assert action == self.count % 2
        return super().step(action)


class MaskProperty(Counter):
    @property
    def action_masks(self):
        return [self.count % 2 == 0, self.count % 2 == 1]

    def step(self, action):
        assert action == self.count % 2
        return super().step(action)


@pytest.mark.parametrize("kind", [MaskAttribute, MaskProperty])
@pytest.mark.parametrize("wrap", [lambda k: gymnasium.Wrapper(k()), lambda k: SyncVectorEnv([k])])
def test_masks_may_be_a_property_or_an_attribute(kind, wrap):
    assert report_of(wrap(kind), 40).steps >= 30


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("listed", [False, True])
def test_vector_wrappers_keep_last_observations_and_their_own_numbers(mode, listed):
    vector = RecordEpisodeStatistics(SyncVectorEnv([Counter], autoreset_mode=mode))
    env = adapt(DictInfoToList(vector) if listed else vector, 1, None)
    fragment = started_actor(env, 3).collect()
    assert fragment.experience.cut_observations.ravel().tolist() == [3]
    info = fragment.report.info
    assert (info["debt"], info["episode/r"], info["episode/l"]) == ([-1, -2, -3], [6], [3])


class Turns(AECEnv):
    """Each of two agents earns 1 for each of its five moves."""

    metadata, possible_agents = {"name": "turns"}, ("a", "b")
    seen, moves = Box(0, 10, (1,)), Discrete(2)

    def __init__(self, zeroes=True):
        self.zeroes = zeroes

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def observe(self, agent):
        return np.float32([self.time])

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = ["a", "b"], 0, "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations = dict.fromkeys("ab", False)
        self.truncations = dict.fromkeys("ab", False)
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self._clear_rewards()
        if self.zeroes:
            self._cumulative_rewards[self.agent_selection] = 0
        self.rewards[self.agent_selection] = 1
        self.time += 1
        self.terminations = dict.fromkeys("ab", self.time == 10)
        self.agent_selection = "ab"[self.time % 2]
        self._accumulate_rewards()


def reading_member(base, member):
    class ReadsMember(base):
        def step(self, action):
            getattr(action, member)

    return ReadsMember()


@pytest.mark.parametrize("base", [Counter, Turns])
@pytest.mark.parametrize("member", ["item", "astype", "shape"])
def test_using_an_action_as_a_numpy_integer_names_the_fix(base, member):
    message = rf"`\.{member}` on an int \(test_values.py, line \d+\).*np\.int64\(action\)"
    with pytest.raises(BrokenEnvError, match=message):
        step_once(reading_member(base, member))


@pytest.mark.parametrize("base", [Counter, Turns])
def test_other_attribute_errors_in_step_are_left_alone(base):
    with pytest.raises(AttributeError, match="colour"):
        step_once(reading_member(base, "colour"))


@pytest.mark.parametrize("zeroes", [True, False])
def test_a_reward_that_last_repeats_is_counted_once_and_reported(zeroes):
    found = randori.check(Turns, steps=30, env_args={"zeroes": zeroes})
    assert found.seat_returns == [5, 5]
    assert ["`rewards` disagree" in problem for problem in found.problems] == [True] * (not zeroes)
    assert not any("api_test" in note for note in found.notes)


def test_a_game_that_rescales_in_last_is_paid_what_last_gives():
    class Doubled(Turns):
        def last(self, observe=True):
            observation, reward, *rest = super().last(observe)
            return observation, 2 * reward, *rest

    found = randori.check(Doubled, steps=30)
    assert (found.seat_returns, found.problems) == ([10, 10], [])
    assert "PettingZoo's api_test fails" in found.notes[-1]


def test_check_notes_a_failure_of_check_env():
    class NoOptions(Counter):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    one = NoOptions()
    found = randori.check(one, steps=30)
    assert not found.problems
    assert "Gymnasium's check_env fails" in found.notes[-1]
    assert "`options`" in found.notes[-1]


def test_check_leaves_a_parallel_games_time_limit_alone():
    class Alone(ParallelEnv):
        metadata, possible_agents, max_cycles = Turns.metadata, ("a",), 3
        observation_space, action_space = Turns().observation_space, Turns().action_space

        def reset(self, seed=None):
            self.agents, self.time = ["a"], 0
            return {"a": np.float32([0])}, {"a": {}}

        def step(self, actions):
            self.time += 1
            over = self.time == self.max_cycles
            self.agents = [] if over else ["a"]
            return {"a": np.float32([0])}, {"a": 1}, {"a": [False]}, {"a": [over]}, {"a": {}}

    found = randori.check(one := Alone(), steps=30)
    assert (found.length_mean, one.max_cycles) == (3, 3)
    assert "parallel_api_test fails" in found.notes[-1]


def test_a_game_may_keep_its_own_data_in_state():
    one = Turns()
    one.state = {}
    assert not randori.check(BaseWrapper(one), steps=30).problems


def test_seats_on_a_compiled_task_are_refused():
    class Duel(BUILT_IN["corridor"]):
        seats = 2

    (problem,) = randori.check(Duel).problems
    assert "`seats = 2`, but a CompiledEnv has one seat" in problem


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_float_frame_from_0_to_1_is_scaled_to_bytes(dtype):
    frame = as_picture(lambda: np.array([[[0, 0.2, 1, 1]]], dtype))
    assert (frame.dtype, frame.tolist()) == (np.uint8, [[[0, 51, 255]]])


@pytest.mark.parametrize("pixel", [-0.5, 200.0, np.nan, 1])
def test_any_other_frame_that_is_not_bytes_is_refused(pixel):
    with pytest.raises(UsageError, match="uint8 pixels or floats from 0 to 1"):
        as_picture(lambda: np.full((2, 2, 3), pixel))


def test_mujoco_without_a_display_names_its_variable():
    def render():
        raise type("FatalError", (Exception,), {"__module__": "mujoco"})("no OpenGL context")

    with pytest.raises(UsageError, match=r"MUJOCO_GL.*no OpenGL context"):
        as_picture(render)
