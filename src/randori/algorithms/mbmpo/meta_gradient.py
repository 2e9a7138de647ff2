"""One task's inner steps, and the outer loss that is differentiated through them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.learning.batch import ActionEvaluation, Batch, score_outputs
from randori.maths.losses import clipped_surrogate, half_squared_error, sampled_kl
from randori.nets.network import Network

Weights: TypeAlias = dict[str, Tensor]  # By the names of a network's parameters.

_BOUND_WEIGHT = 0.02  # Beside advantages of size 1. A mean can still pass a bound, to act at it.


class LossWeights(NamedTuple):
    """What shapes the loss."""

    inner_lr: float
    first_order: bool
    kl_weights: Sequence[float]  # One for each inner step.
    clip: float
    entropy_bonus: float
    value_weight: float


class LossInfo(NamedTuple):
    """Means over a task's rollouts. The value is from before its inner steps, the rest after."""

    policy_loss: float
    value_loss: float
    entropy: float
    kl: float


class Scorer(nn.Module):
    """Runs `network` with any weights. They pass through it, so each thread needs its own.

    `bounds` [2, gaussian] are those beyond which a continuous action is clipped.
    """

    def __init__(self, network: Network, bounds: Array) -> None:
        super().__init__()
        self.network, self._bounds = network, bounds.astype("float32")

    def forward(self, batch: Batch) -> tuple[ActionEvaluation, Tensor]:
        network = self.network
        found = network(batch.inputs)
        return score_outputs(network, found, batch), found.policy[:, network.head.logits :]

    def under(self, weights: Weights, batch: Batch) -> tuple[ActionEvaluation, Tensor]:
        """The scores of `batch` and its actions' means, with gradients that reach `weights`."""
        named = {f"network.{name}": each for name, each in weights.items()}
        found: tuple[ActionEvaluation, Tensor] = torch.func.functional_call(self, named, (batch,))
        return found

    def bound_loss(self, means: Tensor) -> Tensor:
        """The mean squared distance by which `means` [row, gaussian] lie beyond the bounds.

        Out there every sample is clipped to the same action. Nothing else is tried, so no policy
        gradient holds a mean in place or could bring it back, and it drifts with the others' steps.
        """
        low, high = self.network.tensor(self._bounds)
        return (means - means.clamp(low, high)).square().sum(1).mean()


def adapted(
    weights: Weights, scores: ActionEvaluation, inner_lr: float, first_order: bool
) -> Weights:
    """One step up the gradient of mean(ratio * advantage), for `scores` under `weights`.

    With the ratio, the step stays right when the outer loss has moved `weights` from those that
    played.
    """
    gain = ((scores.log_probs - scores.old_log_probs).exp() * scores.advantages).mean()
    grads = torch.autograd.grad(
        gain,
        [*weights.values()],
        retain_graph=True,
        create_graph=not first_order,
        allow_unused=True,
    )
    pairs = zip(weights.items(), grads, strict=True)
    return {name: old if slope is None else old + inner_lr * slope for (name, old), slope in pairs}


def outer_loss(
    scorer: Scorer, weights: Weights, batches: Sequence[Batch], goal: LossWeights
) -> tuple[Tensor, Tensor]:
    """The loss for a task's `batches`, of which number i was played after i inner steps.

    With it come the fields of `LossInfo`, followed by the KL before each inner step.
    """
    scores, means = scorer.under(weights, batches[0])
    value_loss = half_squared_error(predictions=scores.values, targets=scores.targets)
    loss = goal.value_weight * value_loss + _BOUND_WEIGHT * scorer.bound_loss(means)
    inner_kls = []
    for batch, kl_weight in zip(batches[1:], goal.kl_weights, strict=True):
        inner_kls.append(sampled_kl(scores.log_probs - scores.old_log_probs))
        loss = loss + kl_weight * inner_kls[-1]
        weights = adapted(weights, scores, goal.inner_lr, goal.first_order)
        scores, _ = scorer.under(weights, batch)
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
