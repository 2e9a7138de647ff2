"""Random networks with minibatches, for the tests of the clipped objective."""

import itertools

import numpy as np
import torch
from hypothesis import strategies as st

from randori.algorithms.ppo import LossWeights
from randori.buffers.sequences import Sequences
from randori.nets.actor_critic import ActorCritic
from randori.nets.network import Inputs
from randori.toolkit import Batch

HEADS = st.tuples(st.lists(st.integers(1, 5), max_size=4), st.integers(0, 3)).filter(any)
LOSS_WEIGHTS = LossWeights(
    clip=0.2, entropy_bonus=0.3, value_weight=0.7, teacher_weight=0.4, magnet_weight=0.9
)


def network_and_batch(
    head, rows, shared=False, masked=False, activation="tanh", memory=None, max_length=7
):
    generator = np.random.default_rng(rows)

    def normal(*shape):
        return generator.normal(size=shape).astype(np.float32)

    network = ActorCritic(5, head, [20, 9], activation, shared, memory and (memory, 11))
    for parameter in network.parameters():
        parameter.data = torch.from_numpy(0.3 * normal(*parameter.shape))
    inputs, masks = Inputs(normal(rows, 5), (), normal(rows, network.memory_size)), None
    if masked:
        masks = np.zeros((rows, head.logits), bool)
        for first, end in itertools.pairwise(head.edges):
            np.put_along_axis(masks, generator.integers(first, end, (rows, 3)), True, axis=1)
    rng_states = generator.integers(2**63, size=rows, dtype=np.uint64)
    samples, log_probs = head.sample(network.infer_policy(inputs)[0], masks, rng_states, False)
    moved = log_probs + 0.3 * normal(rows)  # So that ratios are clipped on both sides.
    dist_params = [head.dist_params(normal(rows, head.size), masks) for _ in range(2)]
    for each in dist_params:
        each[:, head.size :] += 0.3 * normal(rows, len(head.log_stds))
    batch = Batch(inputs, masks, samples, moved, normal(rows), normal(rows), *dist_params)
    if memory:
        ends = np.append(generator.random(rows - 1) < 0.2, True)
        (batch,) = batch.split(rows, Sequences.cut(ends, max_length), generator)
    return network, batch
