"""The gradient of `randori.algorithms.ppo.ppo_loss`, worked by hand and compiled.

It serves fused networks, on which autograd's bookkeeping costs more than the arithmetic. Tests hold
the two to the same terms and gradients.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from randori.base.kernels import (
    inlined_kernel,
    inner,
    kernel,
    lean_kernel,
    on_demand,
    separate,
    sum_kernel,
)
from randori.base.types import Array
from randori.maths.elementary import exp
from randori.maths.sampling import (
    BOUND_WEIGHT,
    HALF_LOG_TWO_PI,
    MIN_PROB,
    gaussian_log_prob,
    softmax,
    span,
)
from randori.nets.fused.matmul import aligned
from randori.nets.fused.mlp import backward, forward, hidden_width

_TILE = 512  # Rows whose activations stay in cache from the forward pass to the backward one.
TERMS = 7  # The fields of PPO's `LossInfo`, in order:
_POLICY_LOSS, _VALUE_LOSS, _ENTROPY, KL, _CLIPPED, _TEACHER_KL, _MAGNET_KL = range(TERMS)

Coefficients: TypeAlias = tuple[float, ...]  # The fields of PPO's `LossWeights`, in order.


class BatchArrays(NamedTuple):
    """The arrays of a `Batch`, each as [row, column]. One that it lacks has no rows."""

    masks: Array
    samples: Array
    log_probs: Array
    advantages: Array
    targets: Array
    teacher_params: Array
    magnet_params: Array


@inlined_kernel
def mlp_gradient(
    mlp: tuple[Array, Array, int, Array],
    roles: tuple[bool, bool],
    head: tuple[Array, Array, Array],
    bounds: Array,
    features: Array,
    feature_gradient: Array,
    arrays: BatchArrays,
    coefficients: Coefficients,
    row_weight: float,
    sums: Array,
) -> None:
    """Add to one MLP's gradient, in which each row has `row_weight`, and to the terms' `sums`.

    Its first outputs are the policy's, and its last is the value. `head` is the edges of the
    categorical parts, the log stds and their gradient. `feature_gradient` is written unless it has
    no rows.
    """
    weights, sizes, activation, gradient = mlp
    tile_rows = min(_TILE, len(features))
    hidden = aligned(tile_rows * hidden_width(sizes))
    outputs = np.empty((tile_rows, sizes[-1]), np.float32)
    grads = np.empty((tile_rows, sizes[-1]), np.float32)  # Of the loss, in each output.
    # For each tile of rows: a forward pass, the loss's gradient in the outputs, a backward pass.
    for first in range(0, len(features), _TILE):
        rows = slice(first, first + _TILE)
        inputs = features[rows]
        forward(weights, sizes, activation, inputs, hidden, outputs)
        own = outputs[: len(inputs)]
        output_gradient(
            roles, head, bounds, arrays, first, coefficients, row_weight, own, grads, sums
        )
        backward(
            weights, sizes, activation, inputs, hidden, grads, gradient, feature_gradient[rows]
        )


@inlined_kernel
def output_gradient(
    roles: tuple[bool, bool],
    head: tuple[Array, Array, Array],
    bounds: Array,
    arrays: BatchArrays,
    first: int,
    coefficients: Coefficients,
    row_weight: float,
    outputs: Array,
    grads: Array,
    sums: Array,
) -> None:
    """Write the loss's `grads` in `outputs`, which are for the rows of `arrays` from `first` on."""
    has_policy, has_value = roles
    masks, samples, log_probs, advantages, targets, teacher_params, magnet_params = arrays
    clip, entropy_bonus, value_weight, teacher_weight, magnet_weight = coefficients
    rows = slice(first, first + len(outputs))
    if has_policy:
        own = masks[rows], samples[rows], log_probs[rows], advantages[rows]
        _policy(*head, *own, clip, entropy_bonus, row_weight, outputs, grads, sums)
        if bounds.size:
            _bound_loss(bounds, head[0][-1], row_weight, outputs, grads)
        for reference, weight, term in (
            (teacher_params[rows], teacher_weight, _TEACHER_KL),
            (magnet_params[rows], magnet_weight, _MAGNET_KL),
        ):
            if len(reference):
                penalty = reference, term, row_weight * weight
                _kl_penalty(*head, masks[rows], *penalty, outputs, grads, sums)
    if has_value:
        _value(targets[rows], row_weight * value_weight, outputs, grads, sums)


@separate
@inner
@sum_kernel
def _surrogate(log_ratios: Array, advantages: Array, clip: float, sums: Array) -> None:
    """Add to `sums`, and turn `log_ratios` into the policy loss's gradients in them."""
    one = np.float32(1)
    epsilon = np.float32(clip)
    loss = kl = clip_count = np.float32(0)
    for row in range(len(log_ratios)):
        ratio = exp(log_ratios[row])
        clipped_ratio = one + epsilon if ratio > one + epsilon else ratio
        clipped_ratio = one - epsilon if clipped_ratio < one - epsilon else clipped_ratio
        unclipped, clipped = ratio * advantages[row], clipped_ratio * advantages[row]
        loss -= clipped if clipped < unclipped else unclipped
        kl += ratio - one - log_ratios[row]
        clip_count += np.float32(clipped_ratio != ratio)
        log_ratios[row] = np.float32(0) if clipped < unclipped else -unclipped
    sums[_POLICY_LOSS] += loss
    sums[KL] += kl
    sums[_CLIPPED] += clip_count


@separate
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
    row_weight: float,
    outputs: Array,
    grads: Array,
    sums: Array,
) -> None:
    """Write the gradients of the policy loss and the entropy bonus in the policy's outputs.

    In a categorical part's logit a: d log p[chosen] = (a is chosen) - p[a], and its entropy H
    has dH = -p[a] * (log p[a] + H).

    In a Gaussian part, with z = (sample - mean) / std: d log p / d mean = z / std and
    d log p / d log std = z² - 1, and the entropy rises by 1 with the log std.
    """
    rows, parts = samples.shape[0], len(edges) - 1
    total = 0.0
    p, normalisers = softmax(outputs, masks, edges)

    # The log ratios: each part's new log-probability, summed, less the old one.
    log_prob_grads = np.empty(rows, np.float32)
    for row in range(rows):
        log_prob_grads[row] = -log_probs[row, 0]
    for part in range(parts):
        for row in range(rows):
            chosen = np.uintp(edges[part] + np.intp(samples[row, part]))
            log_prob_grads[row] += outputs[row, chosen] - normalisers[row, part]
    for a in range(len(log_stds)):
        column = edges[-1] + a
        inverse_std = math.exp(-log_stds[a])
        total += rows * (log_stds[a] + HALF_LOG_TWO_PI + 0.5)
        for row in range(rows):
            z = (samples[row, parts + a] - outputs[row, column]) * inverse_std
            log_prob_grads[row] += gaussian_log_prob(z, log_stds[a])

    # The same array now becomes the policy loss's gradient in each row's log-probability.
    _surrogate(log_prob_grads, advantages.reshape(rows), clip, sums)

    # The chain rule into the logits, with the entropy's gradient.
    scale = np.float32(row_weight)
    bonus = np.float32(row_weight * entropy_bonus)
    for part in range(parts):
        columns = span(edges, part)
        for row in range(rows):
            log_prob_grad = scale * log_prob_grads[row]
            normaliser = normalisers[row, part]
            entropy = np.float32(0)
            for a in columns:
                entropy -= p[row, a] * (outputs[row, a] - normaliser)
            for a in columns:
                grads[row, a] = p[row, a] * (
                    bonus * (outputs[row, a] - normaliser + entropy) - log_prob_grad
                )
            grads[row, np.uintp(edges[part] + np.intp(samples[row, part]))] += log_prob_grad
            total += float(entropy)

    # The same for the Gaussians' means and log stds.
    for a in range(len(log_stds)):
        column = edges[-1] + a
        inverse_std = math.exp(-log_stds[a])
        log_std_grad = 0.0
        for row in range(rows):
            z = (samples[row, parts + a] - outputs[row, column]) * inverse_std
            grads[row, column] = row_weight * log_prob_grads[row] * z * inverse_std
            log_std_grad += log_prob_grads[row] * (z * z - 1) - entropy_bonus
        log_std_gradient[a] += row_weight * log_std_grad
    sums[_ENTROPY] += total


@on_demand
@inner
@kernel
def _kl_penalty(
    edges: Array,
    log_stds: Array,
    log_std_gradient: Array,
    masks: Array,
    reference: Array,
    term: int,
    weight: float,
    outputs: Array,
    grads: Array,
    sums: Array,
) -> None:
    """Add the gradient of a KL between the policy p and a reference q, and the KL to its `term`.

    It is KL(q, p) for a teacher, and KL(p, q) for a magnet. In a logit a, d KL(q, p) = p[a] - q[a],
    and d KL(p, q) = p[a] * (log(p[a] / q[a]) - KL(p, q)).
    """
    forward_kl = term == _TEACHER_KL
    logits, gaussians = edges[-1], len(log_stds)
    p, normalisers = softmax(outputs, masks, edges)
    gaps = np.empty(logits)  # log(p / q)
    total = 0.0
    for row in range(len(reference)):
        for part in range(len(edges) - 1):
            first, end = edges[part], edges[part + 1]
            normaliser = normalisers[row, part]
            kl = 0.0
            for a in range(first, end):
                gaps[a] = outputs[row, a] - normaliser - math.log(max(reference[row, a], MIN_PROB))
                kl += -reference[row, a] * gaps[a] if forward_kl else p[row, a] * gaps[a]
            for a in range(first, end):
                grad = p[row, a] - reference[row, a] if forward_kl else p[row, a] * (gaps[a] - kl)
                grads[row, a] += weight * grad
            total += kl
        # Gaussians have a closed form. `near` and `far` are the log stds in KL(near, far).
        for a in range(gaussians):
            gap = outputs[row, logits + a] - reference[row, logits + a]
            own, given = log_stds[a], reference[row, logits + gaussians + a]
            near, far = (given, own) if forward_kl else (own, given)
            precision = math.exp(-2 * far)
            ratio = math.exp(2 * near) * precision
            total += far - near + 0.5 * (ratio + gap * gap * precision - 1)
            grads[row, logits + a] += weight * gap * precision
            log_std_grad = 1 - ratio - gap * gap * precision if forward_kl else ratio - 1
            log_std_gradient[a] += weight * log_std_grad
    sums[term] += total


@on_demand
@inner
@lean_kernel
def _bound_loss(bounds: Array, logits: int, weight: float, outputs: Array, grads: Array) -> None:
    """Add the gradient of the penalty on means that lie beyond their `bounds` [2, gaussian]."""
    for a in range(bounds.shape[1]):
        for row in range(len(outputs)):
            mean = outputs[row, logits + a]
            excess = mean - min(max(mean, bounds[0, a]), bounds[1, a])
            grads[row, logits + a] += weight * BOUND_WEIGHT * 2 * excess


@inner
@lean_kernel
def _value(targets: Array, weight: float, outputs: Array, grads: Array, sums: Array) -> None:
    """Write the gradient of the half squared error in the value output."""
    total = sums[_VALUE_LOSS]
    for row in range(len(targets)):
        error = outputs[row, -1] - targets[row, 0]
        total += 0.5 * error * error
        grads[row, -1] = weight * error
    sums[_VALUE_LOSS] = total
