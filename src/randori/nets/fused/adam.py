"""Kernels for an optimiser's step: Adam with gradient clipping, and Polyak averaging."""

import math
from typing import NamedTuple

import numpy as np

from randori.base.kernels import fast_kernel, inner, jitable, separate, sum_kernel
from randori.base.types import Array

BETA_1 = 0.9
BETA_2 = 0.999
_EPSILON = 1e-5
_TINY = np.float32(1e-30)
_MAX_NORM = 1e19  # Its square is the largest float32.


class StepConfig(NamedTuple):
    """The hyperparameters of one step. Weight decay is decoupled from the gradient, as in AdamW."""

    lr: float
    max_norm: float
    momentum: float = BETA_1
    weight_decay: float = 0.0


@separate
@fast_kernel
def adam_step(
    weights: Array,
    gradient: Array,
    first: Array,
    second: Array,
    step: int,
    config: StepConfig,
) -> float:
    """Adam's update number `step`, in one pass over the weights. Returns the gradient's norm."""
    lr, max_norm, momentum, weight_decay = config
    norm = math.sqrt(_sum_of_squares(gradient))
    if not norm < _MAX_NORM:
        return math.inf
    # Every factor is made float32, so that the loop is vectorised.
    clip_factor = np.float32(min(max_norm / norm, 1))
    decay = np.float32(1 - lr * weight_decay)
    first_rate, second_rate = np.float32(1 - momentum), np.float32(1 - BETA_2)
    exact = bias_corrected(step, lr, momentum)
    step_size, epsilon = np.float32(exact[0]), np.float32(exact[1])
    for i in range(len(weights)):
        grad = clip_factor * gradient[i]
        mean = first[i] + first_rate * (grad - first[i])
        square = second[i] + second_rate * (grad * grad - second[i])
        # A dead unit's moments would decay into denormal numbers, which are often slow.
        first[i] = mean = mean if abs(mean) > _TINY else np.float32(0)
        second[i] = square = square if square > _TINY else np.float32(0)
        weights[i] = decay * weights[i] - step_size * mean / (np.sqrt(square) + epsilon)
    return norm


@inner
@fast_kernel
def move_towards(average: Array, weights: Array, rate: float) -> None:
    """One step of Polyak averaging."""
    for i in range(len(average)):
        average[i] += np.float32(rate) * (weights[i] - average[i])


@inner
@sum_kernel
def _sum_of_squares(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) * values[i]
    return total


@jitable
def bias_corrected(step: int, lr: float, momentum: float) -> tuple[float, float]:
    """The step size and epsilon, with Adam's correction for moments that began at zero."""
    correction = math.sqrt(1 - BETA_2**step)
    return lr * correction / (1 - momentum**step), _EPSILON * correction
