"""The gradient of `objective.py`, worked by hand and compiled, for fused networks.

On a small network, autograd's bookkeeping costs more than the arithmetic. Tests hold the two
to the same terms and gradients.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from randori.algorithms.ppo.objective import Batch, Objective, Terms
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.sampling import HALF_LOG_TWO_PI, gaussian_log_prob, softmax
from randori.nets.actor_critic import ActorCritic
from randori.nets.fused import aligned, backward, forward
from randori.nets.heads import Gaussian
from randori.nets.mlp import gradient_of

_TILE = 512  # Rows whose activations stay in cache from the forward pass to the backward one.
_WORTH_A_THREAD = 3_000_000  # Rows times weights. Below this, waking a thread costs more.
_TERMS = len(Terms._fields)
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _KL, _CLIPPED = range(_TERMS)


class FusedGradient:
    """The counterpart of `objective.add_gradient` for one network.

    It holds views of the weights and their gradients, so make it after the optimiser. With a large
    minibatch, a separate critic runs on a second thread. It shares no sum with the policy, so the
    result is the same to the last bit.
    """

    def __init__(self, network: ActorCritic) -> None:
        head = network.head
        log_stds = log_std_gradient = np.empty(0, np.float32)
        if isinstance(head, Gaussian):
            log_stds, log_std_gradient = head.log_stds.detach().numpy(), gradient_of(head.log_stds)
        self._networks: list[tuple[Any, ...]] = [
            (
                *mlp.kernel_arguments(),
                gradient_of(mlp.weights),
                head.size if mlp is network.policy else 0,
                mlp is network.mlps[-1],
                log_stds,
                log_std_gradient,
            )
            for mlp in network.mlps
        ]
        self._critic_weights = 0 if network.critic is None else network.critic.weights.numel()
        self._helper = ThreadPoolExecutor(1)  # Its thread starts on first use, and ends with us.

    def __call__(self, batch: Batch, objective: Objective) -> Terms:
        """Add the gradient of the loss on `batch` to the network's own."""
        rest: tuple[Any, ...] = (*batch.columns(), *objective)
        calls = [(*each, *rest) for each in self._networks]
        if len(batch) * self._critic_weights >= _WORTH_A_THREAD:
            critic = self._helper.submit(_through_network, *calls[1])
            terms = _through_network(*calls[0]) + critic.result()
        else:
            terms = functools.reduce(np.add, [_through_network(*call) for call in calls])
        return Terms(*terms.tolist())


@kernel
def _through_network(
    weights: Array,
    sizes: Array,
    activation: int,
    gradient: Array,
    size: int,
    has_value: bool,
    log_stds: Array,
    log_std_gradient: Array,
    features: Array,
    masks: Array | None,
    samples: Array,
    log_probs: Array,
    advantages: Array,
    targets: Array,
    clip: float,
    entropy_bonus: float,
    value_weight: float,
) -> Array:
    """Add to one network's `gradient`, and return its part of the terms.

    Its first `size` outputs are the head's, and with `has_value` its last is the value.
    """
    sums, share = np.zeros(_TERMS), 1 / len(features)
    most = min(_TILE, len(features))
    hidden = aligned(most * sizes[1:-1].sum())
    outputs = np.empty((most, sizes[-1]), np.float32)
    slopes = np.empty((most, sizes[-1]), np.float32)  # Of the loss, in each output.
    for first in range(0, len(features), _TILE):
        rows = slice(first, first + _TILE)
        inputs = features[rows]
        forward(weights, sizes, activation, inputs, hidden, outputs)
        rest = (
            log_probs[rows],
            advantages[rows],
            clip,
            entropy_bonus,
            share,
            outputs,
            slopes,
            sums,
        )
        if size:
            if samples.ndim == 2:
                _gaussian(log_stds, log_std_gradient, samples[rows], *rest)
            elif masks is None:
                _categorical(size, None, samples[rows], *rest)
            else:
                _categorical(size, masks[rows], samples[rows], *rest)
        if has_value:
            _value(targets[rows], share * value_weight, outputs, slopes, sums)
        backward(weights, sizes, activation, inputs, hidden, slopes, gradient, inputs[:0])
    for term in range(_TERMS):
        sums[term] *= share
    return sums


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
