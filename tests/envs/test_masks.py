import gymnasium
import numpy as np
import pytest
from fake_user_code import Anything, Recall
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from helpers import AsyncVector

import randori
from randori import RandoriError, UsageError
from randori.envs.masks import flatten
from randori.envs.space_spec import SpaceSpec

WAYS = ["info", "observation", "method"]


@pytest.mark.parametrize("where", WAYS)
def test_each_convention_holds_in_training_evaluation_and_act(trainer, where):
    def make():  # It raises at an illegal action.
        return TimeLimit(Recall(where=where), 10)

    training = trainer(make)
    assert training.train()["entropy"] == pytest.approx(np.log(2), abs=0.01)
    for player in (training.save(), "random"):
        assert randori.evaluate(make, player, episodes=30).length_mean == 4
    agent, env = randori.load(training.run), Recall(where=where)
    observation, _ = env.reset(seed=0)
    mask = None if where == "observation" else env.mask
    assert agent.probabilities(observation, mask=mask) == pytest.approx(env.mask / 2, abs=0.1)
    assert all(env.mask[agent.act(observation, mask=mask)[0] - 10] for _ in range(30))
    if mask is not None:
        with pytest.raises(UsageError, match="pass `mask=`"):
            agent.act(observation)


@pytest.mark.parametrize("where", WAYS)
@pytest.mark.parametrize(
    ("kind", "mode"),
    [*((SyncVectorEnv, mode) for mode in AutoresetMode), (AsyncVector, AutoresetMode.SAME_STEP)],
)
def test_each_convention_holds_in_vector_environments(trainer, where, kind, mode):
    class Forgiving(Recall):
        def step(self, action):
            assert self.count < self.length, "a step after the end"
            return super().step(action)

    def make():
        return kind([lambda: Forgiving(where=where)] * 2, autoreset_mode=mode)

    assert trainer(make).train()["entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_taxis_own_mask_is_read(trainer):
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    assert trainer(name).train()["return_min"] is None
    assert randori.evaluate(name, "random", episodes=3).return_mean >= -200  # No illegal stop.


MIXED = Dict(b=MultiBinary(1), a=Tuple([Box(0, 1), Discrete(2)]))


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (Discrete(3), np.float32([1, 0, 1]), [1, 0, 1]),
        (MultiDiscrete([2, 3]), [1, 0, 0, 1, 1], [1, 0, 0, 1, 1]),
        (MultiDiscrete([2, 3]), ([1, 0], [0, 1, 1]), [1, 0, 0, 1, 1]),
        (MultiDiscrete([2, 2]), np.array([[1, 0], [0, 1]]), [1, 0, 0, 1]),
        (MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (MultiBinary(2), [[True, False], [True, True]], [1, 0, 1, 1]),
        (Tuple([Discrete(2), Discrete(2)]), ([1, 0], [0, 1]), [1, 0, 0, 1]),
        (Tuple([Discrete(2), Discrete(3)]), [1, 0, 0, 1, 1], [1, 0, 0, 1, 1]),
        (Tuple([Discrete(2), Discrete(3)]), (None, [0, 1, 1]), [1, 1, 0, 1, 1]),
        (Dict(kind=Discrete(2), power=Box(0, 1)), [0, 1], [0, 1]),
        (MIXED, {"b": np.int8([0]), "a": (None, [0, 1])}, [0, 1, 1, 0]),
    ],
)
def test_the_forms_that_a_mask_may_take(space, mask, flat):
    assert flatten(SpaceSpec(space), mask).tolist() == flat


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Discrete(3), [1, 0], "needs 3 entries"),
        (Discrete(3), None, "needs 3 entries"),
        (Discrete(3), [0, -np.inf, 0], "1 or true where"),
        (Discrete(3), [0, 1, 2], "1 or true where"),
        (MultiDiscrete([2, 3]), ([1, 0, 1], [0, 1]), "for each entry"),
        (MultiBinary(2), [True, False], "two bools for each entry"),
        (MIXED, [1, 1, 1, 1], "must be a dict"),
        (MIXED, {"a": (None, [0, 1])}, r"no part \['b'\]"),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(space, mask, message):
    with pytest.raises(UsageError, match=message):
        flatten(SpaceSpec(space), mask)


class Masked(Anything):
    def __init__(self, masks):
        super().__init__(Discrete(2), Tuple([MultiDiscrete([2, 3]), Box(-1, 1)]), length=5)
        self.masks = masks

    def info(self):
        mask = self.masks[min(self.count, len(self.masks) - 1)]
        return {} if mask is None else {"action_mask": mask}

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


def test_each_part_of_a_mixed_action_keeps_to_its_mask(trainer):
    env = Masked([[0, 1, 1, 0, 1]])
    trainer(env).train()
    assert {tuple(action[0]) for action in env.taken} == {(1, 0), (1, 2)}


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([None, [1] * 5], r"but reset\(\) does not"),
        ([[1] * 5, None], "no 'action_mask' this time"),
        ([[1] * 5, [1] * 5, [1, 1, 0, 0, 0]], r"no legal action at its step 2 \(copy 0\)"),
    ],
)
def test_a_mask_that_is_missing_or_empty_is_an_error(trainer, masks, message):
    with pytest.raises(RandoriError, match=message):
        trainer(Masked(masks)).train()
