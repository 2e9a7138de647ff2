"""Decisions that are ready for gradient steps, and what a network now makes of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from randori.base.types import Array
from randori.buffers.sequences import Sequences
from randori.maths.rng import MAX_SEED, shuffled
from randori.maths.statistics import whiten
from randori.nets.network import Inputs, Network, Outputs


@dataclass(frozen=True)
class Batch:
    """A row for each decision. There is never a row of padding."""

    inputs: Inputs
    masks: Array | None  # [row, action]
    samples: Array  # [row, part]
    log_probs: Array  # [row] float32, under the policy that acted
    advantages: Array  # [row] float32, each row's weight in the policy gradient
    targets: Array  # [row] float32, for the value output
    # Whole distributions [row, ...] to stay near; see `randori.maths.sampling`.
    teacher_odds: Array | None = None
    magnet_odds: Array | None = None
    shown: Array | None = None  # [row] the sample is someone else's, to be imitated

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
            teacher_odds=_take(self.teacher_odds, rows),
            magnet_odds=_take(self.magnet_odds, rows),
            shown=_take(self.shown, rows),
        )

    def whitened(self, advantages: Array) -> Array:
        """`advantages` [row] whitened among the policy's own actions, and 0 for any other."""
        if self.shown is None:
            return whiten(advantages)
        whitened = np.zeros_like(advantages)
        if (own := ~self.shown).any():
            whitened[own] = whiten(advantages[own])
        return whitened

    def split(
        self, size: int, sequences: Sequences | None, generator: np.random.Generator
    ) -> Iterator[Self]:
        """Every row once, shuffled, in parts of about `size` rows that break no sequence."""
        edges = parts_of(len(self), size)
        if sequences is None:
            order = shuffled(len(self), int(generator.integers(MAX_SEED)))
            return map(self.take, np.split(order, edges[1:-1]))
        return (self.take(*packed) for packed in sequences.deal(len(edges) - 1, generator))


def parts_of(rows: int, size: int) -> Array:
    """The edges of near-equal parts of at most `size`, so that no step rests on a remainder."""
    parts = -(-rows // size)
    return np.arange(parts + 1) * rows // parts


class ActionEvaluation(NamedTuple):
    """Tensors [row] on the network's device. The first three and the last two carry gradients."""

    log_probs: Tensor  # Of the recorded samples, under the network as it is now.
    entropies: Tensor
    values: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    targets: Tensor
    teacher_kls: Tensor  # KL(teacher, policy), or 0 if the batch has no teacher's odds.
    magnet_kls: Tensor  # KL(policy, magnet), likewise.


def score(network: Network, batch: Batch) -> ActionEvaluation:
    """Run `network` over `batch`."""
    return score_outputs(network, network(batch.inputs), batch)


def score_outputs(network: Network, found: Outputs, batch: Batch) -> ActionEvaluation:
    """Likewise, for what `network` has already `found` for the inputs of `batch`."""
    outputs, values, _ = found
    masks = None if batch.masks is None else network.tensor(batch.masks)
    log_probs, entropies = network.head.score(outputs, masks, network.tensor(batch.samples))
    recorded = map(network.tensor, (batch.log_probs, batch.advantages, batch.targets))
    kls = [
        torch.zeros_like(values)
        if odds is None
        else network.head.divergence(outputs, masks, network.tensor(odds), from_odds)
        for odds, from_odds in ((batch.teacher_odds, True), (batch.magnet_odds, False))
    ]
    return ActionEvaluation(log_probs, entropies, values, *recorded, *kls)


def _take(array: Array | None, rows: Array) -> Array | None:
    return None if array is None else array.take(rows, 0)
