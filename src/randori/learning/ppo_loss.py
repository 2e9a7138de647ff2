"""PPO's clipped objective in plain PyTorch. This is the reference, and runs on any device."""

from typing import NamedTuple

import torch

from randori.learning.batch import Batch, score
from randori.maths.losses import clipped_surrogate, half_squared_error, sampled_kl
from randori.nets.network import Network


class LossWeights(NamedTuple):
    """The loss is policy_loss - entropy_bonus * entropy, plus each other term by its weight."""

    clip: float
    entropy_bonus: float
    value_weight: float
    teacher_weight: float = 0.0
    magnet_weight: float = 0.0


class LossInfo(NamedTuple):
    """Means over a minibatch."""

    policy_loss: float
    value_loss: float
    entropy: float
    kl: float
    clip_fraction: float
    teacher_kl: float
    magnet_kl: float


def add_gradient(network: Network, batch: Batch, objective: LossWeights) -> LossInfo:
    """Add the gradient of the loss on `batch` to the network's own."""
    loss, terms = loss_and_terms(network, batch, objective)
    loss.backward()
    return LossInfo(*terms.tolist())


def loss_and_terms(
    network: Network, batch: Batch, objective: LossWeights
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the fields of `LossInfo` as one tensor."""
    scores = score(network, batch)
    log_ratios = scores.log_probs - scores.old_log_probs
    policy_loss = clipped_surrogate(
        log_ratios=log_ratios, advantages=scores.advantages, clip=objective.clip
    )
    value_loss = half_squared_error(predictions=scores.values, targets=scores.targets)
    entropy, teacher_kl, magnet_kl = (
        each.mean() for each in (scores.entropies, scores.teacher_kls, scores.magnet_kls)
    )
    loss = policy_loss + objective.value_weight * value_loss - objective.entropy_bonus * entropy
    loss = loss + objective.teacher_weight * teacher_kl + objective.magnet_weight * magnet_kl
    with torch.no_grad():
        clipped = (log_ratios.expm1().abs() > objective.clip).float().mean()
        terms = policy_loss, value_loss, entropy, sampled_kl(log_ratios), clipped
        return loss, torch.stack([*terms, teacher_kl, magnet_kl])
