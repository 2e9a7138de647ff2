import random

import gymnasium
import numpy as np
import pytest
from fake_envs import Counter, Faulty, Forever
from fake_user_code import Anything, Mixed, Recall
from gymnasium.spaces import Box, Dict, Discrete, Text

import randori


def check(env, **arguments):
    return randori.check(env, steps=300, env_args=arguments)


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1", "pendulum", "traffic"])
def test_a_sound_environment_has_no_problem(env):
    found = check(env)
    assert (found.problems, found.notes, found.masks) == ([], [], None)
    assert found.steps == 300
    assert found.steps_per_second > 0


@pytest.mark.parametrize(
    ("where", "shown"),
    [
        ("info", "info['action_mask']"),
        ("observation", "observation['action_mask']"),
        ("method", "action_masks()"),
    ],
)
def test_it_reports_spaces_masks_and_episodes(where, shown):
    found = check(Recall, where=where)
    assert (found.masks, found.action_space) == (shown, "Discrete(3, start=10)")
    assert (found.legal_share, found.episodes, found.length_mean) == pytest.approx((2 / 3, 75, 4))


def test_what_only_gymnasium_objects_to_is_a_note():
    found = check(Mixed)  # It reuses its arrays.
    assert not found.problems
    assert ["share an object" in note for note in found.notes] == [True]


class Narrow(Counter):
    observation_space = Box(0, 2.5, (1,))  # Only an episode's last observation is outside.


class NarrowPart(Counter):
    observation_space = Dict(a=Discrete(1), b=Box(0, 1, (2,)))

    def observe(self):
        return {"a": 0, "b": np.float32([0, self.count])}


class GlobalRandom(Counter):
    def observe(self):
        return np.float32([random.random()])


class OwnGenerator(Counter):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def observe(self):
        return self.generator.random(1, np.float32)


class FourValues(Counter):
    def step(self, action):
        return *super().step(action)[:3], {}


class NoSeed(Counter):
    def reset(self):
        return super().reset()


class NoInfo(Counter):
    def reset(self, **arguments):
        return super().reset(**arguments)[0]


class NanAtTheEnd(Counter):
    def observe(self):
        return np.float32([np.nan if self.count == 3 else 0])


class OldGym:
    reset = step = None


class Wordy(Counter):
    observation_space = Text(5)


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (Narrow, {}, "At step 3, observation[0] is 3, outside its space's 0 to 2.5"),
        (NarrowPart, {}, "observation['b'][1] is 2"),
        (Faulty, {"fault": "observation"}, "not finite, [inf], at its step 100"),
        (Faulty, {"fault": "reward"}, "a reward of nan"),
        (GlobalRandom, {}, "same seed"),
        (OwnGenerator, {}, "same seed"),
        (Counter, {"length": -1}, "No episode ended in 300 steps"),
        (FourValues, {}, "old Gym's four values"),
        (NoSeed, {}, "takes no seed"),
        (NoInfo, {}, "must return (observation, info)"),
        (NanAtTheEnd, {"truncate": False}, "last observation is not finite"),
        (OldGym, {}, "subclasses gymnasium.Env"),
        (Wordy, {}, "is a Text"),
    ],
)
def test_each_usual_mistake_is_found(env, arguments, message):
    (problem,) = check(env, **arguments).problems
    assert message in problem


def test_what_may_be_a_mistake_is_only_a_note():
    found = check(Forever, both=True)
    assert not found.problems
    assert [note.split(".")[0] for note in found.notes[:2]] == [
        "Every reward was 1",
        "Different seeds gave the same episodes",
    ]
    assert "`terminated` at step 3" in check(Counter, truncate=False).notes[0]
    picture = Anything(Box(0, 1, (32, 32, 3)), Discrete(2))
    assert "make it uint8" in check(picture).notes[0]


def test_a_vector_environment_can_be_checked():
    assert not check(lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs)).problems


def test_copies_that_disturb_each_other_are_noted():
    class Shared(Counter):
        count = property(lambda _: Shared.world, lambda _, new: setattr(Shared, "world", new))

    found = check(Shared)
    assert not found.problems
    assert "disturb each other" in found.notes[0]
