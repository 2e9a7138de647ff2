"""The loop of `randori.algorithms.ppo.ppo_epochs` as one kernel, for fused networks without memory.

Between small minibatches, Python would cost more than the arithmetic. A minibatch that is large
enough is halved, and a second thread takes the second half if it gets there first. The halves and
the order of their sums follow from sizes alone, so which thread took which changes no bit.
"""

import math
from typing import NamedTuple

import numpy as np

from randori.base.kernels import inner, kernel, lean_kernel, on_demand, precompile, separate
from randori.base.types import Array
from randori.learning.fused_ppo_loss import (
    KL,
    TERMS,
    BatchArrays,
    Coefficients,
    mlp_gradient,
)
from randori.maths.rng import write_shuffled
from randori.maths.sampling import NO_MASKS, softmax
from randori.nets.fused import atomics
from randori.nets.fused.adam import StepConfig, adam_step
from randori.nets.fused.halves import (
    POSTED,
    claim_second_half,
    finish_second_half,
    has_failed,
)
from randori.nets.fused.mlp import backward

_NARROW = 4  # With this few columns, it is quicker to copy a column at a time.


class SharedArrays(NamedTuple):
    """The arrays that the two threads have in common. Offsets are in the optimiser's buffers."""

    weights: Array
    gradient: Array
    second_gradient: Array  # Of a minibatch's second half.
    sizes: Array  # [tower, layer]
    offsets: Array  # [tower, 2] where its weights begin and end, and lastly those of the log stds
    activation: int
    edges: Array  # Of the categorical parts, among the logits.
    action_bounds: Array
    features: Array
    arrays: BatchArrays
    coefficients: Coefficients
    order: Array  # [row] of the current epoch
    bounds: Array  # [minibatch, 3] where in that order it begins, is halved and ends
    sums: Array  # [half, term]
    counters: Array


@lean_kernel
def run_epochs(
    shared: SharedArrays,
    first_moment: Array,
    second_moment: Array,
    steps: int,
    step_config: StepConfig,
    seeds: Array,
    max_kl: float,
    is_leader: bool,
    terms: Array,
    norms: Array,
) -> tuple[int, int]:
    """One thread's loop. The leader posts each minibatch, and takes every optimiser step.

    It writes `terms` [minibatch, term] and the gradients' `norms` [step], and returns how many.
    """
    parts = len(shared.bounds)  # Minibatches in an epoch.
    total = parts * len(seeds)
    number = 0
    while number < total:
        # The leader shuffles at each epoch's start and posts a minibatch. The other waits for one.
        if is_leader:
            if number % parts == 0:
                write_shuffled(shared.order, seeds[number // parts])
            number += 1
            atomics.raise_to(shared.counters, POSTED, number)
        else:
            number = atomics.wait_for(shared.counters, POSTED, number + 1)
            if number > total:
                break

        # The leader takes the first half, and whichever thread claims it takes the second.
        first, middle, end = shared.bounds[(number - 1) % parts]
        for half in range(0 if is_leader else 1, 2):
            if half == 0 or claim_second_half(shared.counters, number, is_leader):
                rows = shared.order[middle:end] if half else shared.order[first:middle]
                _half_gradient(shared, half, rows, 1 / (end - first))
                if half == 1:
                    finish_second_half(shared.counters, number)
        if not is_leader:
            continue

        # Once both halves are done, the leader adds them up and steps.
        if has_failed(shared.counters):
            break  # The other thread has failed, and its error is raised next.
        for term in range(TERMS):
            terms[number - 1, term] = (shared.sums[0, term] + shared.sums[1, term]) / (end - first)
        if number > 1 and terms[number - 1, KL] > max_kl:
            return number, number - 1
        for i in range(len(shared.gradient)):
            shared.gradient[i] += shared.second_gradient[i]
        buffers = shared.weights, shared.gradient, first_moment, second_moment
        norms[number - 1] = adam_step(*buffers, steps + number, step_config)
        if not math.isfinite(norms[number - 1]):
            break
    return number, number


@on_demand  # So that another process can compile it at the same time.
@inner
@kernel
def _half_gradient(shared: SharedArrays, half: int, rows: Array, row_weight: float) -> None:
    """Write the gradient and the sums of terms for one half of a minibatch."""
    gradient = shared.second_gradient if half else shared.gradient
    sums = shared.sums[half]
    gradient[:] = 0
    sums[:] = 0
    masks, samples, log_probs, advantages, targets, teacher_params, magnet_params = shared.arrays
    features = _gather(shared.features, rows)
    arrays = BatchArrays(
        _gather(masks, rows),
        _gather(samples, rows),
        _gather(log_probs, rows),
        _gather(advantages, rows),
        _gather(targets, rows),
        _gather(teacher_params, rows),
        _gather(magnet_params, rows),
    )
    towers = len(shared.sizes)
    stds = slice(shared.offsets[-1, 0], shared.offsets[-1, 1])
    head = shared.edges, shared.weights[stds], gradient[stds]
    for tower in range(towers):
        own = slice(shared.offsets[tower, 0], shared.offsets[tower, 1])
        mlp = shared.weights[own], shared.sizes[tower], shared.activation, gradient[own]
        roles = tower == 0, tower == towers - 1  # Whether it has the policy, and the value.
        mlp_gradient(
            mlp,
            roles,
            head,
            shared.action_bounds,
            features,
            features[:0],
            arrays,
            shared.coefficients,
            row_weight,
            sums,
        )


@separate
@inner
@kernel
def _gather(values: Array, rows: Array) -> Array:
    """A copy of some `rows` of `values` [row, column], or none if that has none."""
    gathered = np.empty((len(rows) if len(values) else 0, values.shape[1]), values.dtype)
    if values.shape[1] <= _NARROW:
        for j in range(values.shape[1]):
            for i in range(len(gathered)):
                gathered[i, j] = values[np.uintp(rows[i]), j]
        return gathered
    for i in range(len(gathered)):
        row = np.uintp(rows[i])
        for j in range(values.shape[1]):
            gathered[i, j] = values[row, j]
    return gathered


def compile_kernels() -> None:
    """Put a minibatch's kernels in the cache. Only the types of these arguments matter."""
    floats, integers, table = (
        np.zeros(0, np.float32),
        np.zeros(0, int),
        np.zeros((0, 0), np.float32),
    )
    # An actor that starts at the same time will be compiling the forward pass, so that comes last.
    precompile(softmax, table, NO_MASKS, integers)
    precompile(backward, floats, integers, 0, table, floats, table, floats, table)
    shared = SharedArrays(
        weights=floats,
        gradient=floats,
        second_gradient=floats,
        sizes=table.astype(int),
        offsets=table.astype(int),
        activation=0,
        edges=integers,
        action_bounds=table.astype(float),
        features=table,
        arrays=BatchArrays(table.astype(bool), *[table] * 6),
        coefficients=(0.0,) * 5,
        order=integers,
        bounds=table.astype(int),
        sums=table.astype(float),
        counters=atomics.counters(3),
    )
    precompile(_half_gradient, shared, 0, integers, 0.0)
    precompile(adam_step, floats, floats, floats, floats, 0, StepConfig(0.0, 0.0))
