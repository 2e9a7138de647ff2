"""Grids of codes are scaled so that a network, and any copy of it, can tell the codes apart."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from randori.agents.loading import agent_from
from randori.agents.policy_agent import PolicyAgent
from randori.envs.env import SeatGroup
from randori.learning.regularisers import Magnet
from randori.nets.encoders import share_image_scaling
from randori.toolkit import PolicySettings

GROUP = SeatGroup((0,), Box(0, 255, (8, 8, 3), np.uint8), Discrete(2))


def new_agent():
    return PolicyAgent(GROUP, PolicySettings().design())


def grids(codes):
    return np.random.default_rng(0).choice(np.uint8(codes), (16, 8, 8, 3))


def as_read(agent, values):
    images = torch.tensor(values, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 1, 3)
    return agent.observations.image_specs[0].floats(images)[:, 0].ravel().numpy()


@pytest.mark.parametrize("codes", [[1, 2, 255], [0, 1, 2, 100, 200], [0, 254, 255]])
def test_close_codes_stay_visible_beside_far_ones_in_a_saved_agent(codes):
    agent = new_agent()
    agent.observations.measure(grids(codes))
    read = as_read(agent_from(agent.state()), codes)
    assert np.diff(read).min() > 0.2
    assert np.abs(read).max() < 2


def test_a_code_that_appears_after_the_first_batch_is_distinct():
    agent = new_agent()
    agent.observations.measure(grids([1, 2, 255]))
    assert np.diff(as_read(agent, [2, 3])) > 0.1


@pytest.mark.parametrize("shades", [[0, 255], [0, 66, 72, 142, 162, 180, 198, 200], range(256)])
def test_a_picture_is_divided_by_255_however_few_its_shades(shades):
    agent = new_agent()
    agent.observations.measure(grids(shades))
    assert as_read(agent, [0, 51, 255]) == pytest.approx([0, 0.2, 1])


def test_a_copy_that_shares_the_scaling_gives_the_same_outputs_as_the_statistics_change():
    agent, copy = new_agent(), new_agent()
    for weights in agent.network.parameters():
        torch.nn.init.normal_(weights, std=0.1, generator=torch.Generator().manual_seed(0))
    copy.network.load_state_dict(agent.network.state_dict())
    share_image_scaling(copy.network, agent.network)
    agent.observations.measure(grids([0, 1, 2]))
    inputs = agent.inputs(grids([0, 1, 2]), np.zeros((16, 0), np.float32), np.zeros(16, int))
    expected = agent.network.infer_values(inputs)
    np.testing.assert_array_equal(copy.network.infer_values(inputs), expected)


def test_the_magnet_reads_a_grid_as_its_agent_does():
    agent = new_agent()
    for weights in agent.network.parameters():
        torch.nn.init.normal_(weights, std=0.1, generator=torch.Generator().manual_seed(0))
    magnet = Magnet(agent)
    agent.observations.measure(grids([0, 1, 2]))
    inputs = agent.inputs(grids([0, 1, 2]), np.zeros((16, 0), np.float32), np.zeros(16, int))
    expected = agent.network.infer_values(inputs)
    np.testing.assert_array_equal(magnet._average.infer_values(inputs), expected)
