import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from randori.agents.network_config import NetworkConfig
from randori.agents.policy_agent import PolicyAgent
from randori.buffers.replay import ReplayBuffer
from randori.buffers.transitions import Sampling, TransitionLayout, sample_transitions
from randori.datasets.frames import frame_type
from randori.datasets.rollouts import rollout_of
from randori.envs.env import SeatGroup
from randori.maths.losses import quantile_huber_losses

GROUP = SeatGroup((0,), Box(0, 9, (1,)), Discrete(2), False)


def sampled(stack):
    """Two-step transitions of the episodes 1 2 3, which terminates, and 5 6, which is cut at 7."""
    frames = np.zeros(6, frame_type(GROUP))
    frames["observation"][:, 0] = frames["reward"] = 1, 2, 3, 5, 6, 7
    frames["first"][[0, 3]] = frames["terminated"][2] = True
    agent = PolicyAgent(GROUP, NetworkConfig((), "tanh", True, False, frames=stack))
    layout, generator = TransitionLayout(agent, False), np.random.default_rng(0)
    replay = ReplayBuffer(layout.dtype, np.inf, 0.002)
    for _ in range(9):  # So that the ring wraps.
        replay.add(layout.pieces_of(rollout_of(frames, agent)), generator)
    assert replay.first > 0
    batch = sample_transitions(replay, layout, agent, 200, Sampling(0.1, 2, 1, 0, 1), generator)
    following = batch.next_inputs.features * (batch.discounts[:, None] > 0)
    rows = np.column_stack([batch.inputs.features, batch.rewards, batch.discounts, following])
    return np.unique(rows.astype(float).round(4), axis=0).tolist()


def test_returns_stop_at_a_termination_and_bootstrap_from_a_truncation():
    assert sampled(1) == [
        [1, 1.2, 0.01, 3],
        [2, 2.3, 0, 0],
        [3, 3, 0, 0],
        [5, 5.6, 0.01, 7],
        [6, 6, 0.1, 7],
    ]


def test_stacks_are_rebuilt_from_single_frames_and_never_mix_episodes():
    rows = {row[1]: row for row in sampled(2)}
    assert rows[3] == [2, 3, 3, 0, 0, 0]
    assert rows[6] == [5, 6, 6, 0.1, 6, 7]
    assert rows[5][0] in (0, 5)


def test_the_quantile_loss_is_least_at_the_quantiles():
    samples = torch.linspace(0, 100, 1001)[None]
    quantiles = torch.tensor([[12.5, 37.5, 62.5, 87.5]], requires_grad=True)
    quantile_huber_losses(predictions=quantiles, targets=samples).sum().backward()
    assert quantiles.grad[0].tolist() == pytest.approx([0] * 4, abs=1e-3)
