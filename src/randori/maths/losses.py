"""Differentiable losses. Every argument is [row], and every result is a mean over rows."""

import torch
from torch import Tensor


def clipped_surrogate(*, log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's policy loss: -min(r * A, clamp(r, 1 - clip, 1 + clip) * A) for ratios r."""
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratios * advantages, clipped * advantages).mean()


def half_squared_error(*, predictions: Tensor, targets: Tensor) -> Tensor:
    """(prediction - target)² / 2."""
    return 0.5 * (predictions - targets).square().mean()


def sampled_kl(log_ratios: Tensor) -> Tensor:
    """KL(old, new) from samples of the old policy, as r - 1 - log r, which is never negative."""
    return (log_ratios.expm1() - log_ratios).mean()
