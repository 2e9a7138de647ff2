"""Differentiable losses. Unless it says otherwise, each takes [row] and gives the mean."""

import torch
from torch import Tensor


def half_squared_error(*, predictions: Tensor, targets: Tensor) -> Tensor:
    """(prediction - target)² / 2."""
    return 0.5 * (predictions - targets).square().mean()


def sampled_kl(log_ratios: Tensor) -> Tensor:
    """KL(old, new) from samples of the old policy, as r - 1 - log r, which is never negative."""
    return (log_ratios.expm1() - log_ratios).mean()


def quantile_huber_losses(*, predictions: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss [row] of evenly spaced quantiles [row, quantile], for samples [row, sample].

    It is the mean of |τ - 1(u < 0)| · Huber(u), where u is a sample less a quantile (Dabney et al.,
    2018). Huber's threshold is small, since within it the loss finds expectiles instead.
    """
    count = predictions.shape[1]
    levels = (torch.arange(count, dtype=predictions.dtype, device=predictions.device) + 0.5) / count
    errors = targets[:, None, :] - predictions[:, :, None]
    huber = torch.nn.functional.smooth_l1_loss(
        errors, torch.zeros_like(errors), reduction="none", beta=0.05
    )
    return (torch.where(errors < 0, 1 - levels[:, None], levels[:, None]) * huber).mean(dim=(1, 2))
