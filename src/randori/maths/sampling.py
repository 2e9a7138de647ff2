"""Compiled log-probabilities and sampling, for policies made of independent parts.

Categorical part i has the logits from `edges[i]` to `edges[i + 1]` in a row of `outputs`. After
them comes the mean of a Gaussian part for each entry of `log_stds`. A row of `samples` holds one
number for each part. `masks` is laid out as the logits are, and is true where a value is legal;
with no rows, every value is.

A row of `dist_params` is a whole distribution: a probability for each logit, then each Gaussian
part's mean, then each one's log standard deviation.

`randori.nets.distributions` has the differentiable form.
"""

import math

import numpy as np

from randori.base.kernels import inner, kernel, lean_kernel, separate
from randori.base.types import Array
from randori.maths.elementary import add_logs, exponentiate
from randori.maths.rng import gamma_variate, normal, uniform

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
NO_MASKS = np.zeros((0, 0), bool)
MIN_PROB = 1e-30  # Stands for 0 under a logarithm.
# Of the penalty on means beyond their bounds, beside advantages of size 1. A mean can still pass
# a bound, to act at it.
BOUND_WEIGHT = 0.02
_MINUS_INFINITY = np.float32(-np.inf)


@separate
@kernel
def softmax(outputs: Array, masks: Array, edges: Array) -> tuple[Array, Array]:
    """Probabilities [row, logit], and each part's log normaliser [row, part].

    So the log-probability of a legal value is its logit minus the second. An illegal one gets
    exactly 0.
    """
    rows, parts = len(outputs), len(edges) - 1
    unmasked = len(masks) == 0
    probs = np.empty((rows, edges[-1]), np.float32)
    normalisers = np.empty((rows, parts), np.float32)
    totals = np.empty((rows, parts), np.float32)
    # Mask the logits, and subtract each part's largest so that none overflows.
    for part in range(parts):
        columns = span(edges, part)
        for row in range(rows):
            largest = _MINUS_INFINITY
            for a in columns:
                probs[row, a] = outputs[row, a] if unmasked or masks[row, a] else _MINUS_INFINITY
                largest = probs[row, a] if probs[row, a] > largest else largest
            for a in columns:
                probs[row, a] -= largest
            normalisers[row, part] = largest
    exponentiate(probs.reshape(probs.size))  # In one flat pass, which is vectorised.
    # Normalise each part.
    for part in range(parts):
        columns = span(edges, part)
        for row in range(rows):
            total = 0.0
            for a in columns:
                total += probs[row, a]
            totals[row, part] = total
            share = np.float32(1 / total)
            for a in columns:
                probs[row, a] *= share
    add_logs(normalisers.reshape(totals.size), totals.reshape(totals.size))
    return probs, normalisers


@inner
@lean_kernel
def span(edges: Array, part: int) -> range:
    """One part's columns. They are unsigned, so that indexing need not check for negative ones."""
    return range(np.uintp(edges[part]), np.uintp(edges[part + 1]))


@kernel
def gaussian_log_prob(z_score: float, log_std: float) -> float:
    """The log-density `z_score` standard deviations away from the mean."""
    return -0.5 * z_score * z_score - log_std - HALF_LOG_TWO_PI


@kernel
def sample(
    outputs: Array, masks: Array, edges: Array, log_stds: Array, rng_states: Array, greedy: bool
) -> tuple[Array, Array]:
    """Samples [row, part] and their joint log-probabilities [row], both float32."""
    parts = len(edges) - 1
    samples = np.zeros((len(outputs), parts + len(log_stds)), np.float32)
    log_probs = np.empty(len(outputs), np.float32)
    probs, normalisers = softmax(outputs, masks, edges)
    for row in range(len(outputs)):
        log_prob = 0.0
        for part in range(parts):
            # A categorical part: invert its cumulative distribution, or take its largest logit.
            remaining = uniform(rng_states, row)
            best = _MINUS_INFINITY
            chosen = span(edges, part).start
            for a in span(edges, part):
                if not greedy:  # Rounding leaves the last legal one.
                    chosen = a if (remaining >= 0) & (probs[row, a] > 0) else chosen
                    remaining -= probs[row, a]
                elif probs[row, a] > 0 and outputs[row, a] > best:
                    chosen, best = a, outputs[row, a]
            samples[row, part] = np.intp(chosen) - edges[part]
            log_prob += outputs[row, chosen] - normalisers[row, part]
        for a in range(len(log_stds)):  # The Gaussian parts.
            z_score = 0.0 if greedy else normal(rng_states, row)
            value = outputs[row, edges[-1] + a] + math.exp(log_stds[a]) * z_score
            samples[row, parts + a] = value
            log_prob += gaussian_log_prob(z_score, log_stds[a])
        log_probs[row] = log_prob
    return samples, log_probs


@kernel
def dist_params_of(outputs: Array, masks: Array, edges: Array, log_stds: Array) -> Array:
    """The float32 `dist_params` [row, ...] of the distribution that `sample` draws from."""
    logits, gaussians = edges[-1], len(log_stds)
    dist_params = np.empty((len(outputs), logits + 2 * gaussians), np.float32)
    probs, _ = softmax(outputs, masks, edges)
    for row in range(len(outputs)):
        for a in range(logits):
            dist_params[row, a] = probs[row, a]
        for a in range(logits, logits + gaussians):
            dist_params[row, a] = outputs[row, a]
            dist_params[row, a + gaussians] = log_stds[a - logits]
    return dist_params


@kernel
def masked_argmax(outputs: Array, masks: Array, edges: Array) -> Array:
    """The column [row, part] of each part's largest legal output, and the first of equals."""
    best = np.empty((len(outputs), len(edges) - 1), np.int64)
    for row in range(len(outputs)):
        for part in range(len(edges) - 1):
            best[row, part], largest = edges[part], -math.inf
            for a in range(edges[part], edges[part + 1]):
                if (len(masks) == 0 or masks[row, a]) and outputs[row, a] > largest:
                    best[row, part], largest = a, outputs[row, a]
    return best


@kernel
def epsilon_greedy(q_values: Array, masks: Array, edges: Array, epsilon: float) -> Array:
    """Logits under which each part takes its best value, or with chance `epsilon` any legal one."""
    logits = np.empty_like(q_values)
    best = masked_argmax(q_values, masks, edges)
    for row in range(len(q_values)):
        for part in range(len(edges) - 1):
            first, end = edges[part], edges[part + 1]
            share = epsilon / (masks[row, first:end].sum() if len(masks) else end - first)
            logits[row, first:end] = math.log(share) if share else -1e30
            # Even with a chance of 1 it leads by a hair, so that greedy play can tell it.
            logits[row, best[row, part]] = math.log(1 - epsilon + share) + 1e-6
    return logits


def sample_categorical(probabilities: Array, rng_states: Array, greedy: bool = False) -> Array:
    """An index [row] sampled from each row of `probabilities` [row, action]."""
    possible = probabilities > 0
    logits = np.log(np.where(possible, probabilities, 1), dtype=np.float32)
    edges = np.array([0, possible.shape[1]])
    no_gaussians = np.zeros(0, np.float32)
    samples, _ = sample(logits, possible, edges, no_gaussians, rng_states, greedy)
    return samples[:, 0].astype(np.int64)


@kernel
def uniforms(rng_states: Array, count: int) -> Array:
    """Draws [row, count] from [0, 1)."""
    draws = np.empty((len(rng_states), count))
    for row in range(len(rng_states)):
        for i in range(count):
            draws[row, i] = uniform(rng_states, row)
    return draws


def gumbels(rng_states: Array, count: int) -> Array:
    """Standard Gumbel draws [row, count]. Added to logits, the largest sum is a sample."""
    return np.asarray(-np.log(-np.log(uniforms(rng_states, count).clip(1e-300))))


@kernel
def dirichlet(legal: Array, alpha: float, rng_states: Array) -> Array:
    """For each row of `legal` [row, action], a draw from the symmetric Dirichlet on its trues."""
    draws = np.zeros(legal.shape)
    for row in range(len(legal)):
        total = 0.0
        for action in range(legal.shape[1]):
            if legal[row, action]:
                draws[row, action] = max(gamma_variate(rng_states, row, alpha), 1e-300)
                total += draws[row, action]
        for action in range(legal.shape[1]):
            draws[row, action] /= total
    return draws
