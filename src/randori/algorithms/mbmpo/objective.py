"""One task's inner steps, and the outer loss that is differentiated through them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from randori.maths.losses import clipped_surrogate, half_squared_error, sampled_kl
from randori.nets.network import Network
from randori.toolkit.batch import Batch, Scores, score

Weights: TypeAlias = dict[str, Tensor]  # By the names of a network's parameters.


class Goal(NamedTuple):
    """What shapes the loss."""

    inner_lr: float
    first_order: bool
    kl_weights: Sequence[float]  # One for each inner step.
    clip: float
    entropy_bonus: float
    value_weight: float


class Terms(NamedTuple):
    """Means over a task's rollouts. The value is from before its inner steps, the rest after."""

    policy_loss: float
    value_loss: float
    entropy: float
    kl: float


class Scorer(nn.Module):
    """Runs `network` with any weights. They pass through it, so each thread needs its own."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> Scores:
        return score(self.network, batch)

    def under(self, weights: Weights, batch: Batch) -> Scores:
        """The scores of `batch`, with gradients that reach `weights`."""
        named = {f"network.{name}": each for name, each in weights.items()}
        scores: Scores = torch.func.functional_call(self, named, (batch,))
        return scores


def adapted(weights: Weights, scores: Scores, inner_lr: float, first_order: bool) -> Weights:
    """One step up the gradient of mean(ratio * advantage), for `scores` under `weights`.

    With the ratio, the step stays right when the outer loss has moved `weights` from those that
    played.
    """
    gain = ((scores.log_probs - scores.old_log_probs).exp() * scores.advantages).mean()
    slopes = torch.autograd.grad(
        gain,
        [*weights.values()],
        retain_graph=True,
        create_graph=not first_order,
        allow_unused=True,
    )
    pairs = zip(weights.items(), slopes, strict=True)
    return {name: old if slope is None else old + inner_lr * slope for (name, old), slope in pairs}


def outer_loss(
    scorer: Scorer, weights: Weights, batches: Sequence[Batch], goal: Goal
) -> tuple[Tensor, Tensor]:
    """The loss for a task's `batches`, of which number i was played after i inner steps.

    With it come the fields of `Terms`, followed by the KL before each inner step.
    """
    scores = scorer.under(weights, batches[0])
    value_loss = half_squared_error(predictions=scores.values, targets=scores.targets)
    loss, inner_kls = goal.value_weight * value_loss, []
    for batch, kl_weight in zip(batches[1:], goal.kl_weights, strict=True):
        inner_kls.append(sampled_kl(scores.log_probs - scores.old_log_probs))
        loss = loss + kl_weight * inner_kls[-1]
        weights = adapted(weights, scores, goal.inner_lr, goal.first_order)
        scores = scorer.under(weights, batch)
    log_ratios, entropy = scores.log_probs - scores.old_log_probs, scores.entropies.mean()
    policy_loss = clipped_surrogate(
        log_ratios=log_ratios, advantages=scores.advantages, clip=goal.clip
    )
    terms = torch.stack([policy_loss, value_loss, entropy, sampled_kl(log_ratios), *inner_kls])
    return loss + policy_loss - goal.entropy_bonus * entropy, terms.detach()


def revised_weight(weight: float, kl: float, target: float) -> float:
    """A KL penalty's next weight, by the rule of Schulman et al. (2017), within bounds."""
    factor = 2 if kl > 1.5 * target else 0.5 if kl < target / 1.5 else 1
    return min(max(weight * factor, 1e-3), 1e3)
