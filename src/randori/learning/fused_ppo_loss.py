"""The gradient of `surrogate.py`, worked by hand and compiled, for fused networks.

On a small network, autograd's bookkeeping costs more than the arithmetic. Tests hold the two
to the same terms and gradients.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from randori.base.kernels import inlined_kernel, inner, kernel, lean_kernel, sum_kernel
from randori.base.threads import side_by_side
from randori.base.types import Array
from randori.learning.batch import Batch
from randori.learning.ppo_loss import LossInfo, LossWeights, add_gradient
from randori.maths.elementary import exp
from randori.maths.sampling import (
    HALF_LOG_TWO_PI,
    MIN_CHANCE,
    NO_MASKS,
    gaussian_log_prob,
    softmax,
    span,
)
from randori.nets.actor_critic import ActorCritic, Tower
from randori.nets.distributions import ActionDistribution
from randori.nets.fused import recurrent
from randori.nets.fused.matmul import aligned
from randori.nets.fused.mlp import backward, forward, hidden_width
from randori.nets.mlp import gradient_of
from randori.nets.network import Network

_TILE = 512  # Rows whose activations stay in cache from the forward pass to the backward one.
_WORTH_A_THREAD = 3_000_000  # Rows times weights. Below this, waking a thread costs more.
TERMS = len(LossInfo._fields)
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, KL, _CLIPPED, _TEACHER_KL, _MAGNET_KL = range(TERMS)
_NO_ODDS = np.zeros((0, 0), np.float32)


class Recorded(NamedTuple):
    """The arrays of a `Batch`, each as [row, column]. One that it lacks has no rows."""

    masks: Array
    samples: Array
    log_probs: Array
    advantages: Array
    targets: Array
    teacher_odds: Array
    magnet_odds: Array


def recorded_in(batch: Batch) -> Recorded:
    """`batch` as the kernels take it."""
    masks = NO_MASKS if batch.masks is None else batch.masks
    columns = (a[:, None] for a in (batch.log_probs, batch.advantages, batch.targets))
    odds = (_NO_ODDS if a is None else a for a in (batch.teacher_odds, batch.magnet_odds))
    return Recorded._make(map(np.ascontiguousarray, (masks, batch.samples, *columns, *odds)))


def gradient_adder(network: Network) -> Callable[[Batch, LossWeights], LossInfo]:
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

    def __call__(self, batch: Batch, objective: LossWeights) -> LossInfo:
        """Add the gradient of the loss on `batch` to the network's own."""
        if len(batch) * self._critic_weights >= _WORTH_A_THREAD:
            parts = side_by_side(lambda tower: tower(batch, objective), self._towers)
        else:
            parts = [tower(batch, objective) for tower in self._towers]
        return LossInfo(*sum(parts[1:], parts[0]).tolist())


class _FusedTower:
    def __init__(
        self, tower: Tower, head: ActionDistribution, has_policy: bool, has_value: bool
    ) -> None:
        self._core, self._span = tower.core, tower.span
        self._core_gradients = [
            gradient_of(p) for p in (tower.core.parameters() if tower.core else ())
        ]
        self._constant: tuple[Any, Any, Any] = (
            (*tower.mlp.kernel_arguments(), gradient_of(tower.mlp.weights)),
            (has_policy, has_value),
            (head.edges, head.log_stds.detach().numpy(), gradient_of(head.log_stds)),
        )

    def __call__(self, batch: Batch, objective: LossWeights) -> Array:
        """Add to this tower's gradient, and return its part of the terms."""
        sums, share = np.zeros(TERMS), 1 / len(batch)
        recorded, goal = recorded_in(batch), LossWeights(*map(float, objective))
        inputs, features = batch.inputs, batch.inputs.numbers
        if self._core is None:
            through_mlp(*self._constant, features, features[:0], recorded, goal, share, sums)
            return sums * share
        passed = self._core.run_kernel(features, inputs.memory[:, self._span], inputs.times)
        both = np.concatenate([features, passed[-1].after[:, : self._core.size]], axis=1)
        grads = np.empty_like(both)
        through_mlp(*self._constant, both, grads, recorded, goal, share, sums)
        recurrent.backward(*passed, grads, *self._core_gradients, features[:0])  # type: ignore[call-arg]
        return sums * share


@inlined_kernel
def through_mlp(
    mlp: tuple[Array, Array, int, Array],
    roles: tuple[bool, bool],
    head: tuple[Array, Array, Array],
    features: Array,
    feature_gradient: Array,
    recorded: Recorded,
    objective: LossWeights,
    share: float,
    sums: Array,
) -> None:
    """Add to one perceptron's gradient, with this `share` for each row, and to the terms' `sums`.

    Its first outputs are the head's, and its last is the value. `head` is the edges, the log stds
    and their gradient. `feature_gradient` is written unless it has no rows.
    """
    (weights, sizes, activation, gradient), (has_policy, has_value) = mlp, roles
    masks, samples, log_probs, advantages, targets, teacher_odds, magnet_odds = recorded
    clip, entropy_bonus, value_weight, teacher_weight, magnet_weight = objective
    most = min(_TILE, len(features))
    hidden = aligned(most * hidden_width(sizes))
    outputs = np.empty((most, sizes[-1]), np.float32)
    grads = np.empty((most, sizes[-1]), np.float32)  # Of the loss, in each output.
    for first in range(0, len(features), _TILE):
        rows = slice(first, first + _TILE)
        inputs = features[rows]
        forward(weights, sizes, activation, inputs, hidden, outputs)
        if has_policy:
            own = masks[rows], samples[rows], log_probs[rows], advantages[rows]
            _policy(*head, *own, clip, entropy_bonus, share, outputs[: len(inputs)], grads, sums)
            for odds, weight, term in (
                (teacher_odds[rows], teacher_weight, _TEACHER_KL),
                (magnet_odds[rows], magnet_weight, _MAGNET_KL),
            ):
                from_odds = term == _TEACHER_KL
                sums[term] += _pull(
                    *head, masks[rows], odds, from_odds, share * weight, outputs, grads
                )
        if has_value:
            _value(targets[rows], share * value_weight, outputs, grads, sums)
        backward(
            weights, sizes, activation, inputs, hidden, grads, gradient, feature_gradient[rows]
        )


@inner
@sum_kernel
def _surrogate(log_ratios: Array, advantages: Array, clip: float, sums: Array) -> None:
    """Add to `sums`, and turn `log_ratios` into the policy loss's slopes in them."""
    one, margin = np.float32(1), np.float32(clip)
    loss = kl = outside = np.float32(0)
    for row in range(len(log_ratios)):
        ratio = exp(log_ratios[row])
        held = one + margin if ratio > one + margin else ratio
        held = one - margin if held < one - margin else held
        free, clipped = ratio * advantages[row], held * advantages[row]
        loss -= clipped if clipped < free else free
        kl += ratio - one - log_ratios[row]
        outside += np.float32(held != ratio)
        log_ratios[row] = np.float32(0) if clipped < free else -free
    sums[_POLICY_LOSS] += loss
    sums[KL] += kl
    sums[_CLIPPED] += outside


@inner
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
    grads: Array,
    sums: Array,
) -> None:
    """In a categorical part's logit a: d log p[chosen] = (a is chosen) - p[a], and its entropy H
    has dH = -p[a] * (log p[a] + H).

    In a Gaussian part, with z = (sample - mean) / std: d log p / d mean = z / std and
    d log p / d log std = z² - 1, and the entropy rises by 1 with the log std.
    """
    rows, parts, total = len(samples), len(edges) - 1, 0.0
    p, normalisers = softmax(outputs, masks, edges)
    pulls = np.empty(rows, np.float32)  # At first, the log ratios.
    for row in range(rows):
        pulls[row] = -log_probs[row, 0]
    for part in range(parts):
        for row in range(rows):
            chosen = np.uintp(edges[part] + np.intp(samples[row, part]))
            pulls[row] += outputs[row, chosen] - normalisers[row, part]
    for a in range(len(log_stds)):
        column, inverse = edges[-1] + a, math.exp(-log_stds[a])
        total += rows * (log_stds[a] + HALF_LOG_TWO_PI + 0.5)
        for row in range(rows):
            z = (samples[row, parts + a] - outputs[row, column]) * inverse
            pulls[row] += gaussian_log_prob(z, log_stds[a])

    _surrogate(pulls, advantages.reshape(rows), clip, sums)
    each, bonus = np.float32(share), np.float32(share * entropy_bonus)
    for part in range(parts):
        columns = span(edges, part)
        for row in range(rows):
            pull, normaliser, entropy = each * pulls[row], normalisers[row, part], np.float32(0)
            for a in columns:
                entropy -= p[row, a] * (outputs[row, a] - normaliser)
            for a in columns:
                grads[row, a] = p[row, a] * (
                    bonus * (outputs[row, a] - normaliser + entropy) - pull
                )
            grads[row, np.uintp(edges[part] + np.intp(samples[row, part]))] += pull
            total += float(entropy)
    for a in range(len(log_stds)):
        column, inverse, widening = edges[-1] + a, math.exp(-log_stds[a]), 0.0
        for row in range(rows):
            z = (samples[row, parts + a] - outputs[row, column]) * inverse
            grads[row, column] = share * pulls[row] * z * inverse
            widening += pulls[row] * (z * z - 1) - entropy_bonus
        log_std_gradient[a] += share * widening
    sums[_ENTROPY] += total


@inner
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
    grads: Array,
) -> float:
    """Add the slopes of `ActionDistribution.divergence`, and return its sum over the rows of `odds`.

    In a logit a, with the given probabilities q: d KL(q, p) = p[a] - q[a], and d KL(p, q) =
    p[a] * (log(p[a] / q[a]) - KL(p, q)).
    """
    logits, gaussians, total = edges[-1], len(log_stds), 0.0
    (p, normalisers), gaps = softmax(outputs[: len(odds)], masks, edges), np.empty(logits)
    for row in range(len(odds)):
        for part in range(len(edges) - 1):
            first, end = edges[part], edges[part + 1]
            normaliser, kl = normalisers[row, part], 0.0
            for a in range(first, end):
                gaps[a] = outputs[row, a] - normaliser - math.log(max(odds[row, a], MIN_CHANCE))
                kl += -odds[row, a] * gaps[a] if from_odds else p[row, a] * gaps[a]
            for a in range(first, end):
                slope = p[row, a] - odds[row, a] if from_odds else p[row, a] * (gaps[a] - kl)
                grads[row, a] += weight * slope
            total += kl
        for a in range(gaussians):
            gap = outputs[row, logits + a] - odds[row, logits + a]
            own, given = log_stds[a], odds[row, logits + gaussians + a]
            near, far = (given, own) if from_odds else (own, given)
            precision = math.exp(-2 * far)
            ratio = math.exp(2 * near) * precision
            total += far - near + 0.5 * (ratio + gap * gap * precision - 1)
            grads[row, logits + a] += weight * gap * precision
            widening = 1 - ratio - gap * gap * precision if from_odds else ratio - 1
            log_std_gradient[a] += weight * widening
    return total


@inner
@lean_kernel
def _value(targets: Array, weight: float, outputs: Array, grads: Array, sums: Array) -> None:
    for row in range(len(targets)):
        error = outputs[row, -1] - targets[row, 0]
        sums[_VALUE_LOSS] += 0.5 * error * error
        grads[row, -1] = weight * error
