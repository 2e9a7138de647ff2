"""Estimates of return from trajectories that are laid end to end along one axis."""

from typing import NamedTuple

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array


class Trajectories(NamedTuple):
    """Rewards and values of trajectories laid end to end.

    Every trajectory's last row is either `terminated` or `cut`, and any trace stops there. The next
    value is zero after the first kind, and the next entry of `cut_values` after the second. That
    has one entry for each cut row, in order; the other arrays are [row].
    """

    rewards: Array
    values: Array
    terminated: Array
    cut: Array
    cut_values: Array
    gamma: float

    def td_errors(self) -> Array:
        """The TD errors: delta[t] = reward[t] + gamma * value[t + 1] - value[t]."""
        if len(self.cut_values) != np.count_nonzero(self.cut):
            raise ValueError("There must be one cut value for each cut row.")
        next_values = np.append(self.values[1:], 0.0)
        next_values[self.cut] = self.cut_values
        next_values[self.terminated] = 0
        return np.asarray(self.rewards + self.gamma * next_values - self.values, np.float64)

    @property
    def discounts(self) -> Array:
        """The discount of each row: gamma, or 0 at a trajectory's last."""
        return np.where(self.terminated | self.cut, 0, float(self.gamma))


def clipped_rewards(rewards: Array, max_reward: float | None) -> Array:
    """The `rewards`, clipped to ±`max_reward` if that is given."""
    return rewards if max_reward is None else rewards.clip(-max_reward, max_reward)


def generalised_advantages(trajectories: Trajectories, gae_lambda: float) -> Array:
    """Generalised advantage estimates (Schulman et al., 2016).

    advantage[t] = delta[t] + gamma * lambda * advantage[t + 1]
    """
    return discounted_sums(trajectories.td_errors(), trajectories.discounts * gae_lambda)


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
    errors, decays = trajectories.td_errors(), trajectories.discounts * trace_lambda
    gaps = discounted_sums(np.minimum(ratios, max_rho) * errors, np.minimum(ratios, max_c) * decays)
    return trajectories.values + gaps, errors + decays * np.append(gaps[1:], 0.0)


def upgo_returns(trajectories: Trajectories) -> Array:
    """Upgoing returns (Vinyals et al., 2019), which follow play only while it beats the values.

    G[t] = reward[t] + gamma * (G[t + 1] if delta[t + 1] >= 0 else value[t + 1])
    """
    errors = trajectories.td_errors()
    upgoing = np.append(errors[1:] >= 0, False)
    return np.asarray(
        trajectories.values + discounted_sums(errors, trajectories.discounts * upgoing)
    )


@kernel
def discounted_sums(terms: Array, decays: Array) -> Array:
    """The backward scan total[t] = term[t] + decay[t] * total[t + 1]."""
    totals = np.empty(len(terms))
    total = 0.0
    for row in range(len(terms) - 1, -1, -1):
        totals[row] = total = terms[row] + decays[row] * total
    return totals


@kernel
def n_step_return_parts(
    rewards: Array,
    ended: Array,
    is_random_action: Array,
    steps_remaining: Array,
    indices: Array,
    steps: int,
    gamma: float,
) -> tuple[Array, Array, Array]:
    """The parts of the n-step returns from a replay buffer's `indices` [row].

        G[row, seat] = sums[row, seat] + discounts[row] * value[bootstrap_indices[row], seat]

    The first four arguments are the buffer's columns. A return stops early at a game's end, where
    its discount is 0, and before an action that was random or was never taken.
    """
    sums = np.zeros((len(indices), rewards.shape[1]), np.float32)
    discounts = np.ones(len(indices), np.float32)
    bootstrap_indices = indices.copy()
    for row in range(len(indices)):
        for _ in range(steps):
            at = bootstrap_indices[row] % len(ended)  # The buffer is a ring.
            if is_random_action[at] or not (ended[at] or steps_remaining[at]):
                break
            for seat in range(rewards.shape[1]):
                sums[row, seat] += discounts[row] * rewards[at, seat]
            if ended[at]:
                discounts[row] = 0
                break
            discounts[row] *= gamma
            bootstrap_indices[row] += 1
    return sums, discounts, bootstrap_indices
