"""PPO's objective in plain PyTorch. This is the reference, and it runs on any device."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from randori.base.types import Array
from randori.maths.losses import clipped_surrogate, half_squared_error, sampled_kl
from randori.nets.actor_critic import ActorCritic


@dataclass(frozen=True)
class Batch:
    """Decisions that are ready for gradient steps."""

    features: Array  # [row, feature] float32
    masks: Array | None  # [row, action]
    samples: Array  # [row, ...]
    log_probs: Array  # [row] float32, under the policy that acted
    advantages: Array  # [row] float32, whitened
    targets: Array  # [row] float32, for the value output

    def __len__(self) -> int:
        return len(self.features)

    def columns(self) -> list[Array | None]:
        """The fields, in order."""
        return list(vars(self).values())

    def take(self, rows: Array) -> "Batch":
        """A copy of `rows`."""
        return Batch(*(None if c is None else c.take(rows, 0) for c in self.columns()))  # type: ignore[arg-type]


class Objective(NamedTuple):
    """The loss is policy_loss + value_weight * value_loss - entropy_bonus * entropy."""

    clip: float
    entropy_bonus: float
    value_weight: float


class Terms(NamedTuple):
    """Means over a minibatch."""

    policy_loss: float
    value_loss: float
    entropy: float
    kl: float
    clip_fraction: float


def add_gradient(network: ActorCritic, batch: Batch, objective: Objective) -> Terms:
    """Add the gradient of the loss on `batch` to the network's own."""
    loss, terms = loss_and_terms(network, batch, objective)
    loss.backward()
    return Terms(*terms.tolist())


def loss_and_terms(
    network: ActorCritic, batch: Batch, objective: Objective
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the fields of `Terms` as one tensor."""

    def tensor(array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(network.policy.weights.device)

    outputs, values = network(tensor(batch.features))
    masks = None if batch.masks is None else tensor(batch.masks)
    log_probs, entropies = network.head.score(outputs, masks, tensor(batch.samples))
    log_ratios = log_probs - tensor(batch.log_probs)
    policy_loss = clipped_surrogate(
        log_ratios=log_ratios, advantages=tensor(batch.advantages), clip=objective.clip
    )
    value_loss = half_squared_error(predictions=values, targets=tensor(batch.targets))
    entropy = entropies.mean()
    loss = policy_loss + objective.value_weight * value_loss - objective.entropy_bonus * entropy
    with torch.no_grad():
        clipped = (log_ratios.expm1().abs() > objective.clip).float().mean()
        return loss, torch.stack(
            [policy_loss, value_loss, entropy, sampled_kl(log_ratios), clipped]
        )
