"""Estimates of return from trajectories that are laid end to end along one axis."""

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array


def generalised_advantages(
    *,
    rewards: Array,
    values: Array,
    terminated: Array,
    cut: Array,
    cut_values: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016).

        delta[t]     = reward[t] + gamma * value[t + 1] - value[t]
        advantage[t] = delta[t] + gamma * lambda * advantage[t + 1]

    Every trajectory's last row is either `terminated` or `cut`, and the trace stops there. The
    next value is zero after the first kind, and the next entry of `cut_values` after the second.
    `cut_values` has one entry for each cut row, in order; the other arrays are [row].
    """
    if len(cut_values) != np.count_nonzero(cut):
        raise ValueError("There must be one cut value for each cut row.")
    return _scan(rewards, values, terminated, cut, cut_values, float(gamma), float(gae_lambda))


@kernel
def _scan(
    rewards: Array,
    values: Array,
    terminated: Array,
    cut: Array,
    cut_values: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    advantages = np.empty(len(rewards))
    cuts_left = len(cut_values)
    next_value = trace = 0.0
    for row in range(len(rewards) - 1, -1, -1):
        if cut[row]:
            cuts_left -= 1
            next_value, trace = cut_values[cuts_left], 0.0
        if terminated[row]:
            next_value, trace = 0.0, 0.0
        trace = rewards[row] + gamma * next_value - values[row] + gamma * gae_lambda * trace
        advantages[row] = trace
        next_value = values[row]
    return advantages
