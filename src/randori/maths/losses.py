"""Differentiable losses. Every argument is [row], and every result is a mean over rows."""

from torch import Tensor


def half_squared_error(*, predictions: Tensor, targets: Tensor) -> Tensor:
    """(prediction - target)² / 2."""
    return 0.5 * (predictions - targets).square().mean()


def sampled_kl(log_ratios: Tensor) -> Tensor:
    """KL(old, new) from samples of the old policy, as r - 1 - log r, which is never negative."""
    return (log_ratios.expm1() - log_ratios).mean()
