import itertools
import tempfile
from collections import OrderedDict

import numpy as np
import pytest
from fake_user_code import Anything, Mixed
from gymnasium import spaces as gym
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import started_actor
from hypothesis import given, settings
from hypothesis import strategies as st

import randori
from randori import RandoriError, UsageError
from randori.agents.codecs import ObservationCodec
from randori.envs import spaces
from randori.envs.adapters.gym import GymCopies
from randori.envs.adapters.gym_vector import GymVector
from randori.envs.space_spec import SpaceSpec
from randori.storage import trees

LEAVES = [
    Box(300, 500, (2,)),
    Box(-1, 1, ()),
    Box(-np.inf, np.inf, (2, 1), np.float64),
    Box(-3, 4, (1,), np.int16),
    Box(0, 255, (8, 8, 1), np.uint8),
    Discrete(3, start=-1),
    Discrete(1),
    MultiDiscrete([2, 3], start=[-4, 7]),
    MultiDiscrete([[2, 2], [3, 1]], np.int8),
    MultiBinary(2),
    MultiBinary((2, 3)),
]
SPACES = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from(["a", "a/b", "$array", "é", 7]), parts, min_size=1).map(
            Dict
        )
    ),
    max_leaves=5,
)


def leaves_of(space, value):
    return [np.asarray(pick(value, leaf.path)).tolist() for leaf in spaces.leaves(space)]


def pick(value, path):
    for key in path:
        value = value[key]
    return value


@given(SPACES)
def test_values_and_spaces_come_back_unchanged(space):
    form, saved = SpaceSpec(space), trees.decode(*trees.encode(spaces.describe(space), None), None)
    assert spaces.same_values(spaces.rebuild(saved), space)
    space.seed(0)
    values, rows = [space.sample() for _ in range(3)], form.zeros(3)
    for row, value in enumerate(values):
        form.write(rows[row, ...], value)
    assert not form.find_invalid(rows)
    for row, value in enumerate(values):
        assert space.contains(form.read(rows, row))
        assert leaves_of(space, form.read(rows, row)) == leaves_of(space, value)


@settings(max_examples=25)
@given(SPACES, SPACES, st.sampled_from([{}, {"memory": "gru", "memory_size": 4}, {"frames": 2}]))
@pytest.mark.slow
def test_any_pair_of_spaces_trains_saves_and_acts(observations, actions, config):
    small = {"envs": 2, "rollout": 4, "epochs": 1, "hidden": [4], "tensorboard": False}
    env = {"observation_space": observations, "action_space": actions}
    with tempfile.TemporaryDirectory() as run:
        with randori.Trainer("ppo", lambda: Anything(**env), small | config, out=run) as trainer:
            assert trainer.fit(iterations=2)["kl"] == pytest.approx(0, abs=1e-6)
        agent = randori.load(run)
    observations.seed(0)
    assert actions.contains(agent.act(observations.sample())[0])
    for player in (agent, "random"):
        assert randori.evaluate(Anything, player, episodes=2, env_args=env).length_mean == 3


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_values_pass_through_a_vector_environment_in_each_mode(mode):
    def make():
        return Anything(Mixed.observation_space, Mixed.action_space)

    copies = [make(), make()]
    vector = SyncVectorEnv([lambda c=c: c for c in copies], autoreset_mode=mode)
    calls = 8 if mode is AutoresetMode.NEXT_STEP else 6
    found = started_actor(GymVector(vector), calls).collect().experience
    wanted = started_actor(GymCopies([make(), make()]), 6).collect().experience
    assert np.array_equal(found.observations, wanted.observations)
    assert np.array_equal(found.cut_observations, wanted.cut_observations)
    form = SpaceSpec(Mixed.observation_space)
    assert data_equivalence(
        form.read(found.cut_observations, 0)["left"], copies[0].shown[4]["left"]
    )


@pytest.mark.slow
def test_mixed_nested_actions_are_learned_from_keys_in_any_order():
    with randori.Trainer("ppo", Mixed) as trainer:
        trainer.fit(24_000)
    assert randori.evaluate(Mixed, trainer.run, greedy=True).return_mean > 3.85
    seen = {"more": (1, {"bits": [0, 1]}), "right": [0.5], "left": [-0.5]}
    own, (switch,) = randori.load(trainer.run).probabilities(seen)
    assert own["turn"] is None
    assert min(own["pick"][0][2], own["pick"][1][0], switch[1]) > 0.8


def test_the_order_in_which_a_dict_was_declared_does_not_matter():
    parts = [("b", Box(0, 1, (1,))), ("a", Box(0, 1, (1,)))]
    for order in itertools.permutations(parts):
        form = SpaceSpec(Dict(OrderedDict(order)))
        form.write(rows := form.zeros(1), {"b": [[1]], "a": [[0.25]]})
        assert ObservationCodec(form, False).encode(rows)[0].tolist() == [[0.25, 1]]


def test_features_by_hand():
    form = SpaceSpec(Tuple([MultiDiscrete([2, 3], start=[5, -1]), MultiBinary(2), Box(0, 9, (1,))]))
    form.write((rows := form.zeros(1))[0, ...], ([6, -1], [0, 1], [7]))
    assert ObservationCodec(form, False).encode(rows)[0].tolist() == [[7, 0, 1, 1, 0, 0, 0, 1]]


def deep(depth):
    return Tuple([deep(depth - 1)]) if depth else Discrete(2)


@pytest.mark.parametrize("role", ["observation", "action"])
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (gym.Text(5), "is a Text"),
        (type("Discrete", (), {"__module__": "gym.spaces.discrete"})(), "old `gym`"),
        (Dict(a=Tuple([gym.Sequence(Discrete(2))])), r"at \['a'\]\[0\] is a Sequence"),
        (gym.Graph(Box(0, 1), None), "is a Graph"),
        (gym.OneOf([Discrete(2)]), "is a OneOf"),
        (Dict(), "0 parts"),
        (Dict({(1, 2): Discrete(2)}), "keys"),
        (MultiDiscrete([10**6, 2]), "1,000,002 entries"),
        (deep(33), "nested more than 32"),
    ],
)
def test_other_spaces_are_refused_by_name_before_a_run_is_made(trainer, role, space, message):
    both = {"observation_space": Discrete(2), "action_space": Discrete(2), f"{role}_space": space}
    with pytest.raises(UsageError, match=f"The {role} space.*{message}"):
        trainer(lambda: Anything(**both))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": np.float32([np.nan])}, r"observation\['left'\] that is not finite"),
        ({"more": (2, {"bits": [0, 0]})}, r"observation\['more'\]\[0\] that is outside its space"),
        ({"more": (0, {})}, r"no part \['more'\]\[1\]\['bits'\]"),
        ({"right": [0, 0]}, r"space\['right'\] requires numbers of shape \(1,\)"),
    ],
)
def test_a_bad_part_of_an_observation_is_named(trainer, change, message):
    class Bad(Mixed):
        def reset(self, **arguments):
            return super().reset(**arguments)[0] | change, {}

    with pytest.raises(RandoriError, match=message):
        trainer(Bad).train()


def test_a_feature_that_never_varied_is_not_magnified_when_it_does():
    codec = ObservationCodec(SpaceSpec(Box(0, np.inf, (2,))), True)
    for _ in range(2):
        codec.measure(np.tile(np.float32([0.3, 1000]), (7, 1)))
    assert codec.encode(np.float32([[0.301, 1100]]))[0][0] == pytest.approx([0.001, 0.1], rel=1e-3)
