"""Batches of decisions for gradient steps, and a network's evaluation of their actions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from randori.base.types import Array
from randori.buffers.sequences import Sequences
from randori.maths.rng import MAX_SEED, shuffled
from randori.nets.network import Inputs, Network, Outputs, max_rows


@dataclass(frozen=True)
class Batch:
    """Training data with a row for each decision. There is never a row of padding."""

    inputs: Inputs
    masks: Array | None  # [row, action]
    samples: Array  # [row, part] the actions, as the policy drew them
    log_probs: Array  # [row] float32, under the policy that acted
    advantages: Array  # [row] float32, each row's weight in the policy gradient
    targets: Array  # [row] float32, for the value output
    # Whole distributions [row, ...] for the KL penalties; see `randori.maths.sampling`.
    teacher_params: Array | None = None
    magnet_params: Array | None = None
    is_logged_action: Array | None = None  # [row] a server's client chose it, and not the policy

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Array, counts: Array | None = None) -> Self:
        """A copy of `rows`, as packed sequences if there are `counts`."""
        return replace(
            self,
            inputs=self.inputs.take(rows, counts),
            masks=_take(self.masks, rows),
            samples=self.samples.take(rows, 0),
            log_probs=self.log_probs.take(rows),
            advantages=self.advantages.take(rows),
            targets=self.targets.take(rows),
            teacher_params=_take(self.teacher_params, rows),
            magnet_params=_take(self.magnet_params, rows),
            is_logged_action=_take(self.is_logged_action, rows),
        )

    def split(
        self, size: int, sequences: Sequences | None, generator: np.random.Generator
    ) -> Iterator[Self]:
        """Shuffled minibatches of about `size` rows, with every row once and no sequence broken."""
        edges = minibatch_edges(len(self), size)
        if sequences is None:
            order = shuffled(len(self), int(generator.integers(MAX_SEED)))
            return map(self.take, np.split(order, edges[1:-1]))
        return (
            self.take(*packed) for packed in sequences.random_minibatches(len(edges) - 1, generator)
        )


def _take(array: Array | None, rows: Array) -> Array | None:
    return None if array is None else array.take(rows, 0)


def minibatch_edges(rows: int, size: int) -> Array:
    """The edges of near-equal minibatches of at most `size`, so that none is a small remainder."""
    count = (rows + size - 1) // size
    return np.arange(count + 1) * rows // count


def inference_chunks(inputs: Inputs) -> list[Array]:
    """The row indices of `inputs`, in chunks that are small enough for one forward pass."""
    count = math.ceil(len(inputs) / max_rows(bool(inputs.images)))
    return np.array_split(np.arange(len(inputs)), count)


class ActionEvaluation(NamedTuple):
    """A network's view of a batch's actions, as tensors [row] on its device.

    The first three and the last three carry gradients.
    """

    log_probs: Tensor  # Of the recorded samples, under the network as it is now.
    entropies: Tensor
    values: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    targets: Tensor
    teacher_kls: Tensor  # KL(teacher, policy), or 0 if the batch has no teacher.
    magnet_kls: Tensor  # KL(policy, magnet), or 0 if the batch has no magnet.
    bound_losses: Tensor  # How far the means of continuous actions lie out of bounds, squared.


def score(network: Network, batch: Batch) -> ActionEvaluation:
    """The evaluation of `batch` by a forward pass of `network`."""
    return score_outputs(network, network(batch.inputs), batch)


def score_outputs(network: Network, outputs: Outputs, batch: Batch) -> ActionEvaluation:
    """The evaluation of `batch`, given the `outputs` of `network` for its inputs."""
    policy, values, _ = outputs
    masks = None if batch.masks is None else network.tensor(batch.masks)
    log_probs, entropies = network.head.score(policy, masks, network.tensor(batch.samples))

    def kls(dist_params: Array | None, forward_kl: bool) -> Tensor:
        if dist_params is None:
            return torch.zeros_like(values)
        return network.head.divergence(policy, masks, network.tensor(dist_params), forward_kl)

    return ActionEvaluation(
        log_probs=log_probs,
        entropies=entropies,
        values=values,
        old_log_probs=network.tensor(batch.log_probs),
        advantages=network.tensor(batch.advantages),
        targets=network.tensor(batch.targets),
        teacher_kls=kls(batch.teacher_params, forward_kl=True),
        magnet_kls=kls(batch.magnet_params, forward_kl=False),
        bound_losses=network.head.bound_losses(policy),
    )
