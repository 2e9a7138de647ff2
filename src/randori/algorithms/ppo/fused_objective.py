"""The gradient of `objective.py`, worked by hand and compiled, for fused networks.

On a small network, autograd's bookkeeping costs more than the arithmetic. Tests hold the two
to the same terms and gradients.
"""

import math

import numpy as np

from randori.algorithms.ppo.objective import Batch, Objective, Terms
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.sampling import HALF_LOG_TWO_PI, gaussian_log_prob, softmax
from randori.nets.actor_critic import ActorCritic
from randori.nets.heads import Gaussian
from randori.nets.mlp import FusedPass, gradient_of

_TILE = 512  # Rows whose activations stay in cache from the forward pass to the backward one.
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _KL, _CLIPPED = range(len(Terms._fields))


def add_gradient(network: ActorCritic, batch: Batch, objective: Objective) -> Terms:
    """Add the gradient of the loss on `batch` to the network's own."""
    head, mlps = network.head, network.mlps
    sums = np.zeros(len(Terms._fields))
    share = 1 / len(batch)
    for first in range(0, len(batch), _TILE):
        rows = slice(first, first + _TILE)
        passes = [FusedPass(mlp, batch.features[rows]) for mlp in mlps]
        # The slopes of the loss with respect to each network's outputs.
        slopes = [np.empty_like(each.outputs) for each in passes]
        common = (
            batch.samples[rows],
            batch.log_probs[rows],
            batch.advantages[rows],
            objective.clip,
            objective.entropy_bonus,
            share,
            passes[0].outputs,
            slopes[0],
            sums,
        )
        if isinstance(head, Gaussian):
            log_stds = head.log_stds.detach().numpy()
            _gaussian(log_stds, gradient_of(head.log_stds), *common)
        else:
            masks = None if batch.masks is None else batch.masks[rows]
            _categorical(head.size, masks, *common)
        weight = share * objective.value_weight
        _value(batch.targets[rows], weight, passes[-1].outputs, slopes[-1], sums)
        for mlp, each, slope in zip(mlps, passes, slopes, strict=True):
            each.backward(slope, gradient_of(mlp.weights))
    return Terms(*(sums * share).tolist())


@kernel
def _surrogate(log_ratio: float, advantage: float, clip: float, sums: Array) -> float:
    """Add one row's terms to `sums`, and return the policy loss's slope in its log-probability."""
    ratio = math.exp(log_ratio)
    free, clipped = ratio * advantage, min(max(ratio, 1 - clip), 1 + clip) * advantage
    sums[_POLICY_LOSS] -= min(free, clipped)
    sums[_KL] += ratio - 1 - log_ratio
    sums[_CLIPPED] += abs(ratio - 1) > clip
    return 0.0 if clipped < free else -free


@kernel
def _categorical(
    size: int,
    masks: Array | None,
    samples: Array,
    log_probs: Array,
    advantages: Array,
    clip: float,
    entropy_bonus: float,
    share: float,
    logits: Array,
    slopes: Array,
    sums: Array,
) -> None:
    """With respect to logit a: d log p[chosen] = (a is chosen) - p[a], and the entropy H has
    dH = -p[a] * (log p[a] + H).
    """
    p = np.empty(size)
    for row in range(len(samples)):
        normaliser = softmax(logits, masks, row, p)
        entropy = 0.0
        for a in range(size):
            entropy -= p[a] * (logits[row, a] - normaliser)
        sums[_ENTROPY] += entropy
        log_ratio = logits[row, samples[row]] - normaliser - log_probs[row]
        pull = _surrogate(log_ratio, advantages[row], clip, sums)
        for a in range(size):
            spread = p[a] * (logits[row, a] - normaliser + entropy)
            slopes[row, a] = share * (pull * ((a == samples[row]) - p[a]) + entropy_bonus * spread)


@kernel
def _gaussian(
    log_stds: Array,
    log_std_gradient: Array,
    samples: Array,
    log_probs: Array,
    advantages: Array,
    clip: float,
    entropy_bonus: float,
    share: float,
    means: Array,
    slopes: Array,
    sums: Array,
) -> None:
    """With z = (sample - mean) / std: d log p / d mean = z / std, d log p / d log std = z² - 1,
    and the entropy rises by 1 with each log std.
    """
    size = len(log_stds)
    stds, z = np.empty(size), np.empty(size)
    for a in range(size):
        stds[a] = math.exp(log_stds[a])
        sums[_ENTROPY] += len(samples) * (log_stds[a] + HALF_LOG_TWO_PI + 0.5)
    for row in range(len(samples)):
        log_prob = 0.0
        for a in range(size):
            z[a] = (samples[row, a] - means[row, a]) / stds[a]
            log_prob += gaussian_log_prob(z[a], log_stds[a])
        pull = _surrogate(log_prob - log_probs[row], advantages[row], clip, sums)
        for a in range(size):
            slopes[row, a] = share * pull * z[a] / stds[a]
            log_std_gradient[a] += share * (pull * (z[a] * z[a] - 1) - entropy_bonus)


@kernel
def _value(targets: Array, weight: float, outputs: Array, slopes: Array, sums: Array) -> None:
    for row in range(len(targets)):
        error = outputs[row, -1] - targets[row]
        sums[_VALUE_LOSS] += 0.5 * error * error
        slopes[row, -1] = weight * error
