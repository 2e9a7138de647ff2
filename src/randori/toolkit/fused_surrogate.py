"""The gradient of `surrogate.py`, worked by hand and compiled, for fused networks.

On a small network, autograd's bookkeeping costs more than the arithmetic. Tests hold the two
to the same terms and gradients.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from randori.base.kernels import kernel
from randori.base.threads import side_by_side
from randori.base.types import Array
from randori.maths.sampling import (
    HALF_LOG_TWO_PI,
    LEAST_CHANCE,
    NO_MASKS,
    gaussian_log_prob,
    softmax,
)
from randori.nets import fused_recurrent
from randori.nets.actor_critic import ActorCritic, Tower
from randori.nets.fused import aligned, backward, forward
from randori.nets.heads import Head
from randori.nets.mlp import gradient_of
from randori.nets.network import Network
from randori.toolkit.batch import Batch
from randori.toolkit.surrogate import Objective, Terms, add_gradient

_TILE = 512  # Rows whose activations stay in cache from the forward pass to the backward one.
_WORTH_A_THREAD = 3_000_000  # Rows times weights. Below this, waking a thread costs more.
_TERMS = len(Terms._fields)
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, _KL, _CLIPPED, _TEACHER_KL, _MAGNET_KL = range(_TERMS)
_NO_ODDS = np.zeros((0, 0), np.float32)


def gradient_adder(network: Network) -> Callable[[Batch, Objective], Terms]:
    """The quickest way to add the loss's gradient to that of `network`."""
    if isinstance(network, ActorCritic) and network.fused:
        return FusedGradient(network)
    return functools.partial(add_gradient, network)


class FusedGradient:
    """The counterpart of `surrogate.add_gradient` for one network.

    It holds views of the weights and their gradients, so make it after the optimiser. With a large
    minibatch, a separate critic runs on a second thread. It shares no sum with the policy, so the
    result is the same to the last bit.
    """

    def __init__(self, network: ActorCritic) -> None:
        self._towers = [
            _FusedTower(tower, network.head, tower is network.policy, tower is network.towers[-1])
            for tower in network.towers
        ]
        critic = [] if network.critic is None else network.critic.parameters()
        self._critic_weights = sum(parameter.numel() for parameter in critic)

    def __call__(self, batch: Batch, objective: Objective) -> Terms:
        """Add the gradient of the loss on `batch` to the network's own."""
        if len(batch) * self._critic_weights >= _WORTH_A_THREAD:
            parts = side_by_side(lambda tower: tower(batch, objective), self._towers)
        else:
            parts = [tower(batch, objective) for tower in self._towers]
        return Terms(*sum(parts[1:], parts[0]).tolist())


class _FusedTower:
    def __init__(self, tower: Tower, head: Head, has_policy: bool, has_value: bool) -> None:
        self._core, self._span = tower.core, tower.span
        self._core_gradients = [
            gradient_of(p) for p in (tower.core.parameters() if tower.core else ())
        ]
        self._constant: tuple[Any, ...] = (
            *tower.mlp.kernel_arguments(),
            gradient_of(tower.mlp.weights),
            has_policy,
            has_value,
            head.edges,
            head.log_stds.detach().numpy(),
            gradient_of(head.log_stds),
        )

    def __call__(self, batch: Batch, objective: Objective) -> Array:
        """Add to this tower's gradient, and return its part of the terms."""
        masks = NO_MASKS if batch.masks is None else batch.masks
        odds = (_NO_ODDS if a is None else a for a in (batch.teacher_odds, batch.magnet_odds))
        recorded = batch.samples, batch.log_probs, batch.advantages, batch.targets
        rest = masks, *recorded, *odds, *map(float, objective)
        inputs, features = batch.inputs, batch.inputs.numbers
        if self._core is None:
            return _through_mlp(*self._constant, features, features[:0], *rest)  # type: ignore[call-arg]
        passed = self._core.run_kernel(features, inputs.memory[:, self._span], inputs.times)
        both = np.concatenate([features, passed[-1].after[:, : self._core.size]], axis=1)
        slopes = np.empty_like(both)
        terms = _through_mlp(*self._constant, both, slopes, *rest)  # type: ignore[call-arg]
        fused_recurrent.backward(*passed, slopes, *self._core_gradients, features[:0])  # type: ignore[call-arg]
        return terms


@kernel
def _through_mlp(
    weights: Array,
    sizes: Array,
    activation: int,
    gradient: Array,
    has_policy: bool,
    has_value: bool,
    edges: Array,
    log_stds: Array,
    log_std_gradient: Array,
    features: Array,
    feature_gradient: Array,
    masks: Array,
    samples: Array,
    log_probs: Array,
    advantages: Array,
    targets: Array,
    teacher_odds: Array,
    magnet_odds: Array,
    clip: float,
    entropy_bonus: float,
    value_weight: float,
    teacher_weight: float,
    magnet_weight: float,
) -> Array:
    """Add to one perceptron's `gradient`, and return its part of the terms.

    Its first outputs are the head's, and its last is the value. `feature_gradient` is written
    unless it has no rows.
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
        if has_policy:
            head = edges, log_stds, log_std_gradient
            recorded = masks[rows], samples[rows], log_probs[rows], advantages[rows]
            _policy(*head, *recorded, clip, entropy_bonus, share, outputs, slopes, sums)
            for odds, weight, term in (
                (teacher_odds[rows], teacher_weight, _TEACHER_KL),
                (magnet_odds[rows], magnet_weight, _MAGNET_KL),
            ):
                from_odds = term == _TEACHER_KL
                sums[term] += _pull(
                    *head, masks[rows], odds, from_odds, share * weight, outputs, slopes
                )
        if has_value:
            _value(targets[rows], share * value_weight, outputs, slopes, sums)
        backward(
            weights, sizes, activation, inputs, hidden, slopes, gradient, feature_gradient[rows]
        )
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
def _policy(
    edges: Array,
    log_stds: Array,
    log_std_gradient: Array,
    masks: Array,
    samples: Array,
    log_probs: Array,
    advantages: Array,
    clip: float,
    entropy_bonus: float,
    share: float,
    outputs: Array,
    slopes: Array,
    sums: Array,
) -> None:
    """In a categorical part's logit a: d log p[chosen] = (a is chosen) - p[a], and its entropy H
    has dH = -p[a] * (log p[a] + H).

    In a Gaussian part, with z = (sample - mean) / std: d log p / d mean = z / std and
    d log p / d log std = z² - 1, and the entropy rises by 1 with the log std.
    """
    parts, gaussians = len(edges) - 1, len(log_stds)
    p, normalisers, entropies = np.empty(outputs.shape[1]), np.empty(parts), np.empty(parts)
    stds, z = np.empty(gaussians), np.empty(gaussians)
    for a in range(gaussians):
        stds[a] = math.exp(log_stds[a])
        sums[_ENTROPY] += len(samples) * (log_stds[a] + HALF_LOG_TWO_PI + 0.5)
    for row in range(len(samples)):
        log_prob = 0.0
        for part in range(parts):
            first, end = edges[part], edges[part + 1]
            normaliser, entropy = softmax(outputs, masks, row, first, end, p), 0.0
            for a in range(first, end):
                entropy -= p[a] * (outputs[row, a] - normaliser)
            normalisers[part], entropies[part] = normaliser, entropy
            sums[_ENTROPY] += entropy
            log_prob += outputs[row, first + np.intp(samples[row, part])] - normaliser
        for a in range(gaussians):
            z[a] = (samples[row, parts + a] - outputs[row, edges[-1] + a]) / stds[a]
            log_prob += gaussian_log_prob(z[a], log_stds[a])

        pull = _surrogate(log_prob - log_probs[row], advantages[row], clip, sums)
        for part in range(parts):
            first, end = edges[part], edges[part + 1]
            chosen = first + np.intp(samples[row, part])
            for a in range(first, end):
                spread = p[a] * (outputs[row, a] - normalisers[part] + entropies[part])
                slopes[row, a] = share * (pull * ((a == chosen) - p[a]) + entropy_bonus * spread)
        for a in range(gaussians):
            slopes[row, edges[-1] + a] = share * pull * z[a] / stds[a]
            log_std_gradient[a] += share * (pull * (z[a] * z[a] - 1) - entropy_bonus)


@kernel
def _pull(
    edges: Array,
    log_stds: Array,
    log_std_gradient: Array,
    masks: Array,
    odds: Array,
    from_odds: bool,
    weight: float,
    outputs: Array,
    slopes: Array,
) -> float:
    """Add the slopes of `Head.divergence`, and return its sum over the rows of `odds`.

    In a logit a, with the given probabilities q: d KL(q, p) = p[a] - q[a], and d KL(p, q) =
    p[a] * (log(p[a] / q[a]) - KL(p, q)).
    """
    logits, gaussians, total = edges[-1], len(log_stds), 0.0
    p, gaps = np.empty(logits), np.empty(logits)
    for row in range(len(odds)):
        for part in range(len(edges) - 1):
            first, end = edges[part], edges[part + 1]
            normaliser, kl = softmax(outputs, masks, row, first, end, p), 0.0
            for a in range(first, end):
                gaps[a] = outputs[row, a] - normaliser - math.log(max(odds[row, a], LEAST_CHANCE))
                kl += -odds[row, a] * gaps[a] if from_odds else p[a] * gaps[a]
            for a in range(first, end):
                slope = p[a] - odds[row, a] if from_odds else p[a] * (gaps[a] - kl)
                slopes[row, a] += weight * slope
            total += kl
        for a in range(gaussians):
            gap = outputs[row, logits + a] - odds[row, logits + a]
            own, given = log_stds[a], odds[row, logits + gaussians + a]
            near, far = (given, own) if from_odds else (own, given)
            precision = math.exp(-2 * far)
            ratio = math.exp(2 * near) * precision
            total += far - near + 0.5 * (ratio + gap * gap * precision - 1)
            slopes[row, logits + a] += weight * gap * precision
            widening = 1 - ratio - gap * gap * precision if from_odds else ratio - 1
            log_std_gradient[a] += weight * widening
    return total


@kernel
def _value(targets: Array, weight: float, outputs: Array, slopes: Array, sums: Array) -> None:
    for row in range(len(targets)):
        error = outputs[row, -1] - targets[row]
        sums[_VALUE_LOSS] += 0.5 * error * error
        slopes[row, -1] = weight * error
