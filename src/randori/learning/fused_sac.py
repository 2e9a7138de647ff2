"""The update of `randori.algorithms.sac` as one kernel, for many minibatches in a row.

A large minibatch is halved between two threads, as in `fused_ppo_epochs`: the halves and the order
of their sums follow from sizes alone, so which thread took which changes no bit.
"""

import math
from typing import NamedTuple

import numpy as np

from randori.base.kernels import fast_kernel, inner, jitable, kernel
from randori.base.types import Array
from randori.buffers.transitions import Transitions
from randori.nets.fused import atomics
from randori.nets.fused.adam import StepConfig, adam_step, move_towards
from randori.nets.fused.halves import POSTED, claim_second_half, finish_second_half, on_two_threads
from randori.nets.fused.matmul import aligned
from randori.nets.fused.mlp import backward, forward
from randori.nets.optimisers import Adam
from randori.nets.soft_actor_critic import (
    MAX_LOG_STD,
    MIN_LOG_STD,
    MIN_SLOPE,
    SoftActorCritic,
    squash,
)

_MIN_WORK_TO_HALVE = 1_000_000  # Rows times one critic's weights.
_TEMPERATURE_RATE = 2e-3  # The most that its logarithm moves in a step.
_CRITIC_LOSS, _Q_MEAN, _GRAD_NORM, _ENTROPY, _POLICY_LOSS = range(5)  # As in `LossInfo`.
_METRICS = 5


class SACStep(NamedTuple):
    """The hyperparameters of an update."""

    optimiser: StepConfig
    polyak: float
    policy_delay: int
    target_entropy: float


@jitable
def next_log_temperature(log_temperature: float, entropy: float, step: SACStep) -> float:
    """The logarithm of the temperature, which rises while the entropy is below its target."""
    gap = (step.target_entropy - entropy) / max(abs(step.target_entropy), 1.0)
    return log_temperature + _TEMPERATURE_RATE * min(max(gap, -1.0), 1.0)


class _Shared(NamedTuple):
    """The arrays that the two threads have in common."""

    policy: Array  # Its weights.
    critics: tuple[Array, Array]
    targets: tuple[Array, Array]
    policy_sizes: Array
    critic_sizes: Array
    activation: int
    hidden_width: int
    limits: Array
    critic_gradients: tuple[Array, Array]  # Of each half, laid out as the optimiser's.
    policy_gradients: tuple[Array, Array]
    critic_offsets: Array  # [critic] in those
    features: Array  # [row, feature] of all the minibatches
    next_features: Array
    samples: Array
    rewards: Array
    discounts: Array
    noise: Array  # [2, row, part] for the next actions, and for the policy's loss
    size: int  # Of a minibatch.
    first_half: int  # Its rows that the leader takes.
    temperature: Array  # [1]
    sums: Array  # [half, metric]
    counters: Array


def fused_sac_updates(
    network: SoftActorCritic,
    target: SoftActorCritic,
    critic_optimiser: Adam,
    policy_optimiser: Adam,
    batch: Transitions,
    noise: Array,
    count: int,
    step: SACStep,
    log_temperature: float,
) -> tuple[Array, float]:
    """Take `count` steps. Returns the `LossInfo` of each, and the new log temperature."""
    assert batch.next_inputs is not None
    policy, policy_sizes, activation = network.policy.kernel_arguments()
    first, second, first_target, second_target = (
        mlp.kernel_arguments()[0] for mlp in (*network.critics, *target.critics)
    )
    critic_gradient, policy_gradient = critic_optimiser.arrays[1], policy_optimiser.arrays[1]
    size = len(batch.rewards) // count
    halved = size * len(first) >= _MIN_WORK_TO_HALVE
    shared = _Shared(
        policy=policy,
        critics=(first, second),
        targets=(first_target, second_target),
        policy_sizes=policy_sizes,
        critic_sizes=network.first_critic.kernel_arguments()[1],
        activation=activation,
        hidden_width=network.policy.hidden_width,
        limits=network.head.limits,
        critic_gradients=(critic_gradient, aligned(len(critic_gradient))),
        policy_gradients=(policy_gradient, aligned(len(policy_gradient))),
        critic_offsets=np.array([mlp.weights.storage_offset() for mlp in network.critics]),
        features=batch.inputs.features,
        next_features=batch.next_inputs.features,
        samples=batch.samples,
        rewards=batch.rewards,
        discounts=batch.discounts,
        noise=noise,
        size=size,
        first_half=(size + 1) // 2 if halved else size,
        temperature=np.array([log_temperature]),
        sums=np.zeros((2, 16)),  # Wide, so that the halves have no cache line in common.
        counters=atomics.counters(3),
    )
    infos, policy_norms = np.zeros((count, _METRICS)), np.full(count, -1.0)
    optimisers = critic_optimiser.arrays, policy_optimiser.arrays
    steps = critic_optimiser.steps, policy_optimiser.steps

    def run(is_leader: bool) -> None:
        _run_thread(shared, *optimisers, *steps, step, infos, policy_norms, is_leader)

    on_two_threads(run, shared.counters, halved)
    critic_optimiser.count(infos[:, _GRAD_NORM])
    policy_optimiser.count(policy_norms[policy_norms >= 0])
    return infos, float(shared.temperature[0])


@kernel
def _run_thread(
    shared: _Shared,
    critic_arrays: tuple[Array, ...],
    policy_arrays: tuple[Array, ...],
    critic_steps: int,
    policy_steps: int,
    step: SACStep,
    infos: Array,
    policy_norms: Array,
    is_leader: bool,
) -> None:
    """One thread's loop. Update n has the critics' task 2n + 1, and then the policy's."""
    rows, width = shared.first_half, shared.critic_sizes[0]
    work = aligned(3 * rows * max(shared.hidden_width, 1)).reshape(3, -1)
    inputs = np.empty((3, rows, width), np.float32)
    is_halved = shared.first_half < shared.size
    task = 0
    while True:
        task = task + 1 if is_leader else atomics.wait_for(shared.counters, POSTED, task + 1)
        if task > 2 * len(infos):
            return
        update, is_policy = (task - 1) // 2, task % 2 == 0
        if not is_policy or (critic_steps + update + 1) % step.policy_delay == 0:
            if is_leader:
                atomics.raise_to(shared.counters, POSTED, task)
            for half in range(0 if is_leader else 1, 2 if is_halved else 1):
                if half == 0 or claim_second_half(shared.counters, task, is_leader):
                    first = update * shared.size + half * rows
                    end = min(first + rows, (update + 1) * shared.size)
                    if is_policy:
                        _policy_gradient(shared, half, first, end, work, inputs)
                    else:
                        _critic_gradient(shared, half, first, end, work, inputs)
                    if half:
                        finish_second_half(shared.counters, task)
            if not is_leader:
                continue

            # The leader adds up the halves, and takes the optimiser's step.
            gradients = shared.policy_gradients if is_policy else shared.critic_gradients
            if is_halved:
                _add(gradients[0], gradients[1])
            weights, gradient, first_moment, second_moment = (
                policy_arrays if is_policy else critic_arrays
            )
            policy_steps += is_policy
            number = policy_steps if is_policy else critic_steps + update + 1
            norm = adam_step(weights, gradient, first_moment, second_moment, number, step.optimiser)
            if is_policy:
                policy_norms[update] = norm
            else:
                infos[update, _GRAD_NORM] = norm
        if is_policy:  # The update is over.
            for metric in range(_METRICS):
                infos[update, metric] += (
                    shared.sums[0, metric] + shared.sums[1, metric]
                ) / shared.size
                shared.sums[0, metric] = shared.sums[1, metric] = 0
            infos[update, _POLICY_LOSS] *= step.policy_delay
            entropy = infos[update, _ENTROPY]
            shared.temperature[0] = next_log_temperature(shared.temperature[0], entropy, step)
            for critic in range(2):
                move_towards(shared.targets[critic], shared.critics[critic], step.polyak)


@inner
@kernel
def _critic_gradient(
    shared: _Shared, half: int, first: int, end: int, work: Array, inputs: Array
) -> None:
    """Write the gradient of `critic_loss` over the rows from `first` to `end`."""
    rows, sizes, activation = end - first, shared.critic_sizes, shared.activation
    nothing, joined = work[0, :0], inputs[0, :rows]
    temperature, sums = math.exp(shared.temperature[0]), shared.sums[half]

    # The targets, from actions that the policy samples at the next observations.
    next_features = shared.next_features[first:end]
    outputs = np.empty((rows, shared.policy_sizes[-1]), np.float32)
    samples, log_probs = (
        np.empty((rows, len(shared.limits)), np.float32),
        np.empty(rows, np.float32),
    )
    forward(shared.policy, shared.policy_sizes, activation, next_features, nothing, outputs)
    squash(outputs, shared.noise[0, first:end], shared.limits, samples, log_probs)
    _join(joined, next_features, samples)
    q_values = np.empty((2, rows, 1), np.float32)
    for critic in range(2):
        forward(shared.targets[critic], sizes, activation, joined, nothing, q_values[critic])
    targets = np.empty(rows, np.float32)
    for row in range(rows):
        soft_value = min(q_values[0, row, 0], q_values[1, row, 0]) - temperature * log_probs[row]
        targets[row] = shared.rewards[first + row] + shared.discounts[first + row] * soft_value
        sums[_ENTROPY] -= log_probs[row]

    # Each critic's squared error on the actions that were taken.
    _join(joined, shared.features[first:end], shared.samples[first:end])
    gradient = shared.critic_gradients[half]
    gradient.fill(0)
    for critic in range(2):
        weights, errors = shared.critics[critic], q_values[critic]
        forward(weights, sizes, activation, joined, work[0], errors)
        for row in range(rows):
            error = errors[row, 0] - targets[row]
            sums[_Q_MEAN] += 0.5 * errors[row, 0]
            sums[_CRITIC_LOSS] += 0.5 * error * error
            errors[row, 0] = error / shared.size
        own = gradient[shared.critic_offsets[critic] :][: len(weights)]
        backward(weights, sizes, activation, joined, work[0], errors, own, joined[:0])


@inner
@kernel
def _policy_gradient(
    shared: _Shared, half: int, first: int, end: int, work: Array, inputs: Array
) -> None:
    """Write the gradient of `policy_loss` over the rows from `first` to `end`."""
    rows, sizes, activation = end - first, shared.critic_sizes, shared.activation
    features, noise, limits = shared.features[first:end], shared.noise[1, first:end], shared.limits
    parts, temperature, joined = len(limits), math.exp(shared.temperature[0]), inputs[0, :rows]

    # Sample actions, and find each critic's gradient in them where it is the lower.
    outputs = np.empty((rows, 2 * parts), np.float32)
    samples, log_probs = np.empty((rows, parts), np.float32), np.empty(rows, np.float32)
    forward(shared.policy, shared.policy_sizes, activation, features, work[2], outputs)
    squash(outputs, noise, limits, samples, log_probs)
    _join(joined, features, samples)
    q_values = np.empty((2, rows, 1), np.float32)
    for critic in range(2):
        forward(shared.critics[critic], sizes, activation, joined, work[critic], q_values[critic])
    for row in range(rows):
        lower = 1 if q_values[1, row, 0] < q_values[0, row, 0] else 0
        shared.sums[half, _POLICY_LOSS] += temperature * log_probs[row] - q_values[lower, row, 0]
        q_values[lower, row, 0], q_values[1 - lower, row, 0] = -1, 0
    for critic in range(2):
        arguments = shared.critics[critic], sizes, activation, joined, work[critic]
        backward(*arguments, q_values[critic], work[0, :0], inputs[1 + critic, :rows])

    # Pass that, and the log-probability's gradient, back through the squashing.
    for row in range(rows):
        for part in range(parts):
            column = features.shape[1] + part
            squashed = samples[row, part] / limits[part]
            slope = 1 - squashed * squashed
            grad = (inputs[1, row, column] + inputs[2, row, column]) * slope
            grad += temperature * 2 * squashed * slope / (limits[part] * (slope + MIN_SLOPE))
            log_std, log_std_grad = outputs[row, parts + part], 0.0
            if MIN_LOG_STD <= log_std <= MAX_LOG_STD:
                log_std_grad = grad * math.exp(log_std) * noise[row, part] - temperature
            outputs[row, part] = grad / shared.size
            outputs[row, parts + part] = log_std_grad / shared.size
    gradient = shared.policy_gradients[half]
    gradient.fill(0)
    own, none = gradient[: len(shared.policy)], joined[:0]
    backward(shared.policy, shared.policy_sizes, activation, features, work[2], outputs, own, none)


@inner
@fast_kernel
def _join(joined: Array, features: Array, samples: Array) -> None:
    for row in range(len(joined)):
        for i in range(features.shape[1]):
            joined[row, i] = features[row, i]
        for i in range(samples.shape[1]):
            joined[row, features.shape[1] + i] = samples[row, i]


@inner
@fast_kernel
def _add(total: Array, more: Array) -> None:
    for i in range(len(total)):
        total[i] += more[i]
