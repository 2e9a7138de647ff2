import json
import subprocess
import sys

import numpy as np
import pytest
from fake_envs import Match, Relay
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

import randori
from randori import UsageError
from randori.agents.codecs import ActionCodec
from randori.envs.space_spec import SpaceSpec

LARGEST = float(np.finfo(np.float32).max)


def codec(space):
    return ActionCodec(SpaceSpec(space))


@pytest.mark.slow
@given(
    st.sampled_from(
        [
            Box(300, 500, (2,)),
            Box(0.1, 0.3, (2, 1)),
            Box(np.float32([-np.inf, 5]), np.float32([-3, np.inf])),
            Box(-LARGEST, LARGEST, (2,)),
            Box(-2, 7, (2,), np.int64),
            Box(0, 255, (2,), np.uint8),
            Box(1, 1, (2,), np.float64),
        ]
    ),
    st.lists(st.floats(-1000, 1000, width=32), min_size=2, max_size=2),
)
def test_every_continuous_action_lies_in_its_space(space, sample):
    assert space.contains(codec(space).decode(np.float32([sample]))[0])


def test_samples_span_a_bounded_box_and_are_unscaled_in_an_unbounded_one():
    samples = np.float32([[-1, 0, 0.5]])
    assert codec(Box(300, 500, (3,))).decode(samples).tolist() == [[300, 400, 450]]
    assert codec(Box(-LARGEST, LARGEST, (3,))).decode(samples).tolist() == [[-1, 0, 0.5]]
    assert codec(Discrete(3, start=-1)).decode(np.float32([[0], [1], [2]])).tolist() == [-1, 0, 1]


@pytest.mark.slow
def test_observations_near_1000_give_the_same_distribution_in_a_new_process(trainer):
    training = trainer(Match, {"lr": 0.01}, env_args={"offset": 1000.0})
    training.fit(iterations=20)
    before = training.agent.probabilities([1001])
    assert before[2] > 0.9
    program = """if True:
        import sys, randori
        agent = randori.load("run-0")
        for _ in range(200):
            agent.act([-5.0])  # Statistics are frozen, so this changes nothing.
        assert not {"randori.training", "randori.algorithms"} & set(sys.modules)
        print(agent.probabilities([1001]).tolist())
    """
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == before.tolist()


@pytest.mark.slow
def test_act_samples_from_the_probabilities_and_honours_a_mask(trainer):
    training = trainer(Match, {"lr": 0.01})
    training.fit(iterations=3)
    agent = training.agent
    agent.seed(0)
    actions = [agent.act([1.0])[0] for _ in range(3000)]
    probabilities = agent.probabilities([1.0])
    assert np.bincount(np.add(actions, 1)) / 3000 == pytest.approx(probabilities, abs=0.03)
    assert agent.act([1.0], greedy=True) == (probabilities.argmax() - 1, None)
    agent.seed(0)
    assert [agent.act([1.0])[0] for _ in range(50)] == actions[:50]
    assert agent.probabilities([1.0], mask=[0, 1, 0]).tolist() == [0, 1, 0]
    assert agent.act([1.0], mask=[0, 1, 0])[0] == 0


def test_an_agent_trained_with_masks_refuses_to_act_without_one(trainer):
    with pytest.raises(UsageError, match="pass `mask=`"):
        trainer(Relay).agent.act(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation": [0, 0, 0]}, r"shape \(4,\)"),
        ({"observation": np.zeros((2, 4))}, "one finite observation"),
        ({"observation": (np.zeros(4), {})}, "one finite observation"),
        ({"observation": [0, 0, 0, np.nan]}, "one finite observation"),
        ({"observation": list("abcd")}, "one finite observation"),
        ({"seat": 1}, "seats"),
        ({"mask": [0, 0]}, "at least one action"),
        ({"mask": [1, 1, 1]}, "2 entries"),
    ],
)
def test_bad_arguments_to_act_are_named(trainer, arguments, message):
    with pytest.raises(UsageError, match=message):
        trainer().agent.act(**{"observation": np.zeros(4), **arguments})


def test_a_continuous_agent_acts_in_its_space_and_has_no_probabilities(trainer):
    agent = trainer("pendulum").agent
    assert Box(-2, 2, (1,)).contains(agent.act([1, 0, 0])[0])
    with pytest.raises(UsageError, match="continuous"):
        agent.probabilities([1, 0, 0])


def test_an_agent_fits_only_its_own_kind_of_environment(trainer):
    agent = trainer("corridor", env_args={"length": 2}).agent
    assert randori.evaluate("corridor", agent, episodes=2, env_args={"length": 3}).episodes == 2
    with pytest.raises(UsageError, match=r"observes .*\(1,\).*\(4,\)"):
        randori.evaluate("cartpole", agent)
    with pytest.raises(UsageError, match=r"acts in Discrete\(2\).*Discrete\(3, start=-1\)"):
        randori.evaluate(Match, agent)
