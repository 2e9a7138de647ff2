"""The loss of cloning and distillation, and its metrics."""

from collections.abc import Mapping

import numpy as np
import torch

from randori.base.types import Array
from randori.nets.network import Network
from randori.toolkit import (
    Batch,
)


class ImitationMetrics:
    """Weighted means of the loss's terms, and of accuracy, over all the rows that were added."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._total_weight = 0.0

    def add(self, terms: Mapping[str, Array], weights: Array) -> None:
        """Count `terms`, which are each [row], with these `weights` [row]."""
        self._total_weight += float(weights.sum(dtype=float))
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0.0) + float((term * weights).sum(dtype=float))

    def means(self) -> dict[str, float]:
        """The means, under the names of training metrics."""
        return {name: total / self._total_weight for name, total in self._sums.items()}

    def validation_means(self) -> dict[str, float]:
        """The means, under the names of validation metrics."""
        means = self.means().items()
        return {f"validation_{name.removeprefix('policy_')}": mean for name, mean in means}


def imitation_loss(
    network: Network,
    batch: Batch,
    metrics: ImitationMetrics,
    *,
    value_weight: float,
    entropy_bonus: float,
) -> torch.Tensor:
    """The loss on `batch`, whose `advantages` are the rows' weights. It also adds to `metrics`.

    The policy loss is KL(teacher, policy) if there is a teacher, and otherwise the negative
    log-likelihood of the recorded action.
    """
    head = network.head
    outputs, values, _ = network(batch.inputs)
    masks = None if batch.masks is None else network.tensor(batch.masks)
    log_probs, entropies = head.score(outputs, masks, network.tensor(batch.samples))
    if batch.teacher_params is None:
        policy_losses = -log_probs
    else:
        teacher = network.tensor(batch.teacher_params)
        policy_losses = head.divergence(outputs, masks, teacher, True)
    value_losses = 0.5 * (values - network.tensor(batch.targets)).square()

    terms = {"policy_loss": policy_losses.numpy(force=True), "entropy": entropies.numpy(force=True)}
    if value_weight:
        terms["value_loss"] = value_losses.numpy(force=True)
    errors = head.mode(outputs.numpy(force=True), batch.masks) - batch.samples
    discrete_parts = len(head.edges) - 1
    if discrete_parts:
        terms["accuracy"] = (errors[:, :discrete_parts] == 0).all(axis=1)
    if head.parts > discrete_parts:
        terms["action_error"] = np.abs(errors[:, discrete_parts:]).mean(axis=1)
    metrics.add(terms, batch.advantages)

    losses: torch.Tensor = policy_losses + value_weight * value_losses - entropy_bonus * entropies
    return (losses * network.tensor(batch.advantages)).mean()
