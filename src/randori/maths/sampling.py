"""Compiled log-probabilities and sampling, for categorical and diagonal Gaussian policies.

The differentiable forms of the same distributions are in `randori.nets.heads`.
"""

import math

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.streams import normal, uniform

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def softmax(logits: Array, masks: Array | None, row: int, probabilities: Array) -> float:
    """Write one row's `probabilities` [action], and return the log of their normaliser.

    So the log-probability of a legal action is its logit minus the result. Masks are true where
    an action is legal, and an illegal action gets exactly 0.
    """
    largest = -math.inf
    for action in range(len(probabilities)):
        if masks is None or masks[row, action]:
            largest = max(largest, logits[row, action])
    total = 0.0
    for action in range(len(probabilities)):
        legal = masks is None or masks[row, action]
        probabilities[action] = math.exp(logits[row, action] - largest) if legal else 0.0
        total += probabilities[action]
    for action in range(len(probabilities)):
        probabilities[action] /= total
    return largest + math.log(total)


@kernel
def sample_categorical(
    logits: Array, masks: Array | None, streams: Array, greedy: bool
) -> tuple[Array, Array]:
    """Actions [row] and their log-probabilities, from `logits` [row, action]."""
    rows, count = logits.shape
    actions, log_probs = np.zeros(rows, np.int64), np.empty(rows, np.float32)
    probabilities = np.empty(count)
    for row in range(rows):
        normaliser = softmax(logits, masks, row, probabilities)
        left, best = uniform(streams, row), 0.0
        for action in range(count):
            if greedy:
                if probabilities[action] > best:
                    actions[row], best = action, probabilities[action]
            elif left >= 0 and probabilities[action] > 0:  # Rounding leaves the last legal one.
                actions[row] = action
                left -= probabilities[action]
        log_probs[row] = logits[row, actions[row]] - normaliser
    return actions, log_probs


@kernel
def gaussian_log_prob(distance: float, log_std: float) -> float:
    """The log-density `distance` standard deviations away from the mean."""
    return -0.5 * distance * distance - log_std - HALF_LOG_TWO_PI


@kernel
def sample_gaussian(
    means: Array, log_stds: Array, streams: Array, greedy: bool
) -> tuple[Array, Array]:
    """Samples [row, action] and their log-densities [row], from `log_stds` [action]."""
    samples, log_probs = np.empty(means.shape, np.float32), np.zeros(len(means), np.float32)
    for action in range(means.shape[1]):
        std = math.exp(log_stds[action])
        for row in range(len(means)):
            distance = 0.0 if greedy else normal(streams, row)
            samples[row, action] = means[row, action] + std * distance
            log_probs[row] += gaussian_log_prob(distance, log_stds[action])
    return samples, log_probs
