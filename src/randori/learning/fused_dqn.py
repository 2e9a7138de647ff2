"""The update of `randori.algorithms.dqn` as one kernel, for many minibatches in a row."""

import numpy as np

from randori.base.kernels import inner, kernel, lean_kernel
from randori.base.types import Array
from randori.buffers.transitions import Transitions
from randori.maths.sampling import NO_MASKS, masked_argmax
from randori.nets.duelling import DuellingNetwork
from randori.nets.fused.adam import StepConfig, adam_step, move_towards
from randori.nets.fused.matmul import aligned
from randori.nets.fused.mlp import backward, forward
from randori.nets.optimisers import Adam

VALUE_WEIGHT = 0.1  # Of the loss on the estimate that `agent.value` gives.


def fused_dqn_updates(
    network: DuellingNetwork,
    target: DuellingNetwork,
    optimiser: Adam,
    batch: Transitions,
    count: int,
    step: StepConfig,
    target_updates: int,
) -> tuple[Array, Array]:
    """Take `count` steps. Returns the `LossInfo` of each, and the TD errors' sizes [row]."""
    assert batch.next_inputs is not None
    mlp, edges = network.tower.mlp, network.head.edges
    masks = (batch.masks, batch.next_masks) if batch.masks.size else (NO_MASKS, NO_MASKS)
    infos, errors = np.zeros((count, 4)), np.empty(len(batch.rewards), np.float32)
    _update(
        mlp.kernel_arguments(),
        target.tower.mlp.kernel_arguments()[0],
        aligned(len(batch.rewards) // count * mlp.hidden_width),
        optimiser.arrays,
        optimiser.steps,
        step,
        1 / target_updates,
        edges,
        (batch.inputs.features, batch.next_inputs.features, *masks),
        (
            batch.samples.astype(np.int64) + edges[:-1],
            batch.rewards,
            batch.discounts,
            batch.weights,
        ),
        infos,
        errors,
    )
    optimiser.count(infos[:, -1])
    return infos, errors


@kernel
def _update(
    mlp: tuple[Array, Array, int],
    target_weights: Array,
    hidden: Array,
    optimiser_arrays: tuple[Array, ...],
    steps: int,
    step: StepConfig,
    polyak: float,
    edges: Array,
    observed: tuple[Array, Array, Array, Array],
    outcomes: tuple[Array, Array, Array, Array],
    infos: Array,
    errors: Array,
) -> None:
    weights, sizes, activation = mlp
    features, next_features, masks, next_masks = observed
    actions, rewards, discounts, importance = outcomes
    all_weights, gradient, first_moment, second_moment = optimiser_arrays
    size = len(rewards) // len(infos)
    buffers = np.empty((4, size, sizes[-1]), np.float32)
    outputs, next_outputs, target_outputs, grads = buffers[0], buffers[1], buffers[2], buffers[3]
    for update in range(len(infos)):
        first, end = update * size, (update + 1) * size
        inputs, next_inputs = features[first:end], next_features[first:end]
        forward(weights, sizes, activation, next_inputs, hidden[:0], next_outputs)
        forward(target_weights, sizes, activation, next_inputs, hidden[:0], target_outputs)
        forward(weights, sizes, activation, inputs, hidden, outputs)
        next_best = masked_argmax(next_outputs, next_masks[first:end], edges)
        best = masked_argmax(outputs, masks[first:end], edges)

        for row in range(size):
            # The errors of the Q-value, and of the estimate of the best one.
            at = first + row
            q_value = _q_value(outputs[row], actions[at], edges)
            next_value = _q_value(target_outputs[row], next_best[row], edges)
            error = q_value - (rewards[at] + discounts[at] * next_value)
            value_error = outputs[row, -1] - _q_value(outputs[row], best[row], edges)
            errors[at] = abs(error)
            infos[update, 0] += 0.5 * importance[at] * error * error / size
            infos[update, 1] += 0.5 * value_error * value_error / size
            infos[update, 2] += q_value / size

            # Their gradient in the advantages, the baseline and that estimate.
            grad = importance[at] * error / size
            for part in range(len(edges) - 1):
                for action in range(edges[part], edges[part + 1]):
                    grads[row, action] = -grad / (edges[part + 1] - edges[part])
                grads[row, actions[at, part]] += grad
            grads[row, -2], grads[row, -1] = grad, VALUE_WEIGHT * value_error / size

        gradient.fill(0)
        own = gradient[: len(weights)]
        backward(weights, sizes, activation, inputs, hidden, grads, own, inputs[:0])
        number = steps + update + 1
        infos[update, 3] = adam_step(
            all_weights, gradient, first_moment, second_moment, number, step
        )
        move_towards(target_weights, weights, polyak)


@inner
@lean_kernel
def _q_value(outputs: Array, columns: Array, edges: Array) -> float:
    """The baseline, plus each part's advantage at its one of `columns` over the part's mean."""
    q_value = float(outputs[-2])
    for part in range(len(columns)):
        total = 0.0
        for action in range(edges[part], edges[part + 1]):
            total += outputs[action]
        q_value += outputs[columns[part]] - total / (edges[part + 1] - edges[part])
    return q_value
