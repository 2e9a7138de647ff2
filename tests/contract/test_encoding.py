"""Observations and actions whose spaces say little about their real sizes, or cannot be read."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple

import randori
from randori.agents.codecs import ActionCodec, ObservationCodec
from randori.agents.loading import agent_from
from randori.agents.policy_agent import PolicyAgent
from randori.envs.env import SeatGroup
from randori.exporting.graph import ExportModule
from randori.serving.json_codec import JsonCodec, packed
from randori.toolkit import PolicySettings

GRID = Box(0, 255, (8, 8, 2), np.uint8)
CLOCK = 1_700_000_000
RAW = Dict(clock=Box(0, 2**62, (1,), np.int64), grid=GRID, mission=Text(9))
SMALL = {"envs": 2, "rollout": 16}


def raw(cue):
    grid = np.ones(GRID.shape, np.uint8)
    grid[3, 3, cue] += 1
    return {"clock": np.int64([CLOCK + cue]), "grid": grid, "mission": "go"}


class Cues(gymnasium.Env):
    observation_space, action_space = RAW, Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return raw(self.cue), {}

    def step(self, action):
        return raw(self.cue), float(action == self.cue), True, False, {}


def rows_of(form, observations):
    rows = form.zeros(len(observations))
    for row, observation in enumerate(observations):
        form.write(rows[row, ...], observation)
    return rows


def contrasts(codec):
    """How far apart the two cues are to a network, in the clock and in the grid."""
    numbers, (grids,) = codec.encode(rows_of(codec.form, [raw(0), raw(1)]))
    floats = codec.image_specs[0].floats(torch.from_numpy(grids))
    return float(np.ptp(numbers)), float((floats[0] - floats[1]).max())


def measured_agent(actions):
    agent = PolicyAgent(SeatGroup((0,), RAW, actions), PolicySettings().design())
    agent.observations.measure(rows_of(agent.group.observations, [raw(0), raw(1)]))
    return agent


@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        *((name, SMALL) for name in ("ppo", "impala", "pg", "mappo", "qmix")),
        ("muzero", SMALL | {"simulations": 2}),
        ("bc", SMALL | {"teacher": "random"}),
    ],
)
def test_a_saved_agent_sees_small_changes_and_leaves_out_text(algorithm, config, caplog):
    with randori.Trainer(algorithm, Cues, config, out="run") as training:
        training.fit(iterations=2)
    assert caplog.text.count("does not see observation['mission']") == 1
    agent = randori.load("run")
    assert agent.act(raw(1))[0] in (0, 1)
    codec = getattr(agent, "model", agent).observations
    assert contrasts(codec) == pytest.approx((2, 4), rel=0.1)


def test_an_agent_saved_with_only_moments_keeps_its_encoding():
    state = measured_agent(Box(-1e10, 1e10, (1,))).state()
    assert agent_from(state).actions.decode(np.float32([[0.5]])) == 0.5
    del state["max_action_bound"]
    del state["observation_moments"]["noise"], state["observation_moments"]["images"]
    agent = agent_from(agent_from(state).state())
    assert contrasts(agent.observations) == pytest.approx((1 / 1700, 1 / 255), rel=1e-3)
    assert agent.actions.decode(np.float32([[0.5]])) == 5e9


def test_an_export_reads_as_its_agent_does():
    agent = measured_agent(Box(-1e10, 1e10, (1,)))
    torch.manual_seed(0)
    for weights in agent.network.parameters():
        torch.nn.init.normal_(weights, std=0.1)
    for observation in (raw(0), raw(1)):
        tensors = (torch.from_numpy(observation[key][None]) for key in ("clock", "grid"))
        action, _ = ExportModule(agent)(*tensors)
        assert action.item() == pytest.approx(agent.act(observation, greedy=True)[0][0], abs=1e-5)


@pytest.mark.parametrize(("brightest", "unit_images"), [(255, False), (3, True)])
def test_pictures_and_a_users_module_keep_the_range_0_to_1(brightest, unit_images):
    codec = ObservationCodec(SeatGroup((0,), GRID, Discrete(2)).observations, True, unit_images)
    images = np.random.default_rng(0).integers(0, brightest + 1, (4, *GRID.shape), np.uint8)
    codec.measure(images)
    floats = codec.image_specs[0].floats(torch.from_numpy(images))
    assert floats.permute(0, 2, 3, 1).numpy() == pytest.approx(images / 255)


@pytest.mark.parametrize(
    ("low", "high", "actions"),
    [(-1e10, 1e10, [-1, 1]), (0, 1e9, [0, 1]), (1e9, 3e9, [1e9, 3e9]), (-1e6, 1e6, [-1e6, 1e6])],
)
def test_only_a_huge_bound_of_an_action_that_may_be_small_is_no_bound(low, high, actions):
    codec = ActionCodec(SeatGroup((0,), GRID, Box(low, high, (1,))).actions)
    assert codec.decode(np.float32([[-1], [1]])).ravel().tolist() == actions


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (Tuple([Text(9), Discrete(3)]), ["go", 2]),
        (Dict(say=Text(9), way=Discrete(3)), {"say": "go", "way": 2}),
        (Dict(say=Text(9), way=Discrete(3)), {"way": 2}),
    ],
)
def test_a_server_takes_a_part_that_is_left_out(space, observation):
    group = SeatGroup((0,), space, Discrete(2))
    rows = packed(group.observations, [JsonCodec(group).check("observation", observation)])
    assert group.observations.indices(rows).tolist() == [[2]]


def test_an_observation_with_nothing_to_read_is_refused():
    with pytest.raises(randori.UsageError, match=r"at \['say'\] is a Text"):
        SeatGroup((0,), Dict(say=Text(9)), Discrete(2))
