"""The KL divergence of a softmax from fixed probabilities, as a loss."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.sampling import MIN_PROB, NO_MASKS, softmax


def weighted_kl(probs: Array, logits: Tensor, weights: Array, fused: bool) -> Tensor:
    """KL(`probs` || softmax of `logits`), summed over rows with `weights` [row].

    `probs` are [row, ..., choice], and any axes in the middle are averaged over. If `fused`, one
    kernel gives the loss and its gradient, which cannot be differentiated again.
    """
    choices = probs.shape[-1]
    parts = probs[0].size // choices
    weights = (weights.ravel() / parts).astype(np.float32).repeat(parts)
    probs = np.ascontiguousarray(probs, np.float32).reshape(-1, choices)
    if fused:
        loss: Tensor = _FusedKL.apply(logits, probs, weights)  # type: ignore[no-untyped-call]
        return loss
    weighted = probs * weights[:, None]
    # With the choices first, the softmax is vectorised however few they are.
    log_probs = logits.reshape(-1, choices).T.log_softmax(0)
    log_likelihood = (torch.from_numpy(weighted.T.copy()).to(logits.device) * log_probs).sum()
    return float((weighted * np.log(probs + np.float32(MIN_PROB))).sum()) - log_likelihood


class _FusedKL(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, probs: Array, weights: Array) -> Tensor:
        rows = np.ascontiguousarray(logits.numpy(force=True)).reshape(probs.shape)
        grads, normalisers = softmax(rows, NO_MASKS, np.array([0, probs.shape[1]]))
        total = _kl_and_grads(probs, rows, normalisers, weights, grads)
        context.grads = torch.from_numpy(grads.reshape(logits.shape))
        return logits.new_tensor(total)

    @staticmethod
    @once_differentiable
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor, None, None]:
        return context.grads * output_grad, None, None


@kernel
def _kl_and_grads(
    probs: Array, logits: Array, normalisers: Array, weights: Array, grads: Array
) -> float:
    """The weighted sum of KLs. `grads` come as the softmax, and leave as the sum's gradient."""
    total = 0.0
    for row in range(len(probs)):
        mass = np.float32(0)  # It is 0 in a row with no target, and otherwise 1.
        for i in range(probs.shape[1]):
            prob = probs[row, i]
            if prob != 0:
                mass += prob
                log_ratio = math.log(prob) - logits[row, i] + normalisers[row, 0]
                total += weights[row] * prob * log_ratio
        for i in range(probs.shape[1]):
            grads[row, i] = weights[row] * (mass * grads[row, i] - probs[row, i])
    return total
