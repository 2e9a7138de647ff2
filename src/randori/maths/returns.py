"""Estimates of return from trajectories that are laid end to end along one axis."""

from typing import NamedTuple

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array


class Trajectories(NamedTuple):
    """Every trajectory's last row is either `terminated` or `cut`, and any trace stops there.

    The next value is zero after the first kind, and the next entry of `cut_values` after the
    second. That has one entry for each cut row, in order; the other arrays are [row].
    """

    rewards: Array
    values: Array
    terminated: Array
    cut: Array
    cut_values: Array
    gamma: float

    def errors(self) -> Array:
        """delta[t] = reward[t] + gamma * value[t + 1] - value[t]"""
        if len(self.cut_values) != np.count_nonzero(self.cut):
            raise ValueError("There must be one cut value for each cut row.")
        following = np.append(self.values[1:], 0.0)
        following[self.cut] = self.cut_values
        following[self.terminated] = 0
        return np.asarray(self.rewards + self.gamma * following - self.values, np.float64)

    @property
    def discounts(self) -> Array:
        """gamma, or 0 at a trajectory's last row."""
        return np.where(self.terminated | self.cut, 0, float(self.gamma))


def clipped_rewards(rewards: Array, most: float | None) -> Array:
    """`rewards`, held to a size of `most` if there is one."""
    return rewards if most is None else rewards.clip(-most, most)


def generalised_advantages(trajectories: Trajectories, gae_lambda: float) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016).

    advantage[t] = delta[t] + gamma * lambda * advantage[t + 1]
    """
    return discounted_sums(trajectories.errors(), trajectories.discounts * gae_lambda)


def vtrace(
    trajectories: Trajectories, *, ratios: Array, max_rho: float, max_c: float, trace_lambda: float
) -> tuple[Array, Array]:
    """V-trace's value targets v, and advantages that are not yet weighted (Espeholt et al., 2018).

    `ratios` [row] are each action's probability under the learner's policy over the actor's.

        rho[t], c[t]    = min(ratio[t], max_rho), lambda * min(ratio[t], max_c)
        v[t] - value[t] = rho[t] * delta[t] + gamma * c[t] * (v[t + 1] - value[t + 1])
        advantage[t]    = delta[t] + gamma * lambda * (v[t + 1] - value[t + 1])

    With a lambda of 1 the advantage is the paper's. With ratios of 1 it is the generalised one.
    """
    errors, decays = trajectories.errors(), trajectories.discounts * trace_lambda
    gaps = discounted_sums(np.minimum(ratios, max_rho) * errors, np.minimum(ratios, max_c) * decays)
    return trajectories.values + gaps, errors + decays * np.append(gaps[1:], 0.0)


def upgo_returns(trajectories: Trajectories) -> Array:
    """Upgoing returns (Vinyals et al., 2019), which follow play only while it beats the values.

    G[t] = reward[t] + gamma * (G[t + 1] if delta[t + 1] >= 0 else value[t + 1])
    """
    errors = trajectories.errors()
    upgoing = np.append(errors[1:] >= 0, False)
    return np.asarray(
        trajectories.values + discounted_sums(errors, trajectories.discounts * upgoing)
    )


@kernel
def discounted_sums(terms: Array, decays: Array) -> Array:
    """total[t] = term[t] + decay[t] * total[t + 1]"""
    totals, total = np.empty(len(terms)), 0.0
    for row in range(len(terms) - 1, -1, -1):
        totals[row] = total = terms[row] + decays[row] * total
    return totals


@kernel
def look_ahead(
    rewards: Array,
    ended: Array,
    strayed: Array,
    steps_remaining: Array,
    numbers: Array,
    steps: int,
    gamma: float,
) -> tuple[Array, Array, Array]:
    """The parts of n-step returns: sums[row, seat] + discounts[row] * the value at landings[row].

    The first four arguments are a replay's. A return stops early at a game's end, where its
    discount is 0, and before a move that strayed or was never made.
    """
    sums = np.zeros((len(numbers), rewards.shape[1]), np.float32)
    discounts, landings = np.ones(len(numbers), np.float32), numbers.copy()
    for row in range(len(numbers)):
        for _ in range(steps):
            at = landings[row] % len(ended)
            if strayed[at] or not (ended[at] or steps_remaining[at]):
                break
            for seat in range(rewards.shape[1]):
                sums[row, seat] += discounts[row] * rewards[at, seat]
            if ended[at]:
                discounts[row] = 0
                break
            discounts[row] *= gamma
            landings[row] += 1
    return sums, discounts, landings
