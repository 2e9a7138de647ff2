"""Whole epochs on the clipped objective in one kernel, for fused networks without memory.

Between small minibatches, Python would cost more than the arithmetic. A minibatch that is large
enough is halved, and a second thread takes the second half if it gets there first. The halves and
the order of their sums follow from sizes alone, so who did which changes no bit.
"""

import math
from typing import NamedTuple

import numpy as np

from randori.base.kernels import inlined_kernel, inner, kernel, lean_kernel
from randori.base.threads import alongside, cores
from randori.base.types import Array
from randori.learning.batch import Batch, parts_of
from randori.learning.fused_ppo_loss import KL, TERMS, Recorded, recorded_in, through_mlp
from randori.learning.ppo_loss import LossWeights
from randori.maths.rng import shuffled
from randori.nets.actor_critic import ActorCritic
from randori.nets.fused import atomics as signals
from randori.nets.fused.matmul import aligned
from randori.nets.optimisers import Adam, StepConfig, adam_step

_WORTH_HALVING = 500_000  # Rows times weights.
_POSTED, _CLAIMED, _DONE = range(3)  # Each counts minibatches, from 1.
_NO_MORE = 2**62


class _Work(NamedTuple):
    """All that a half of a minibatch needs. Places are in the optimiser's flat buffers."""

    weights: Array
    gradient: Array
    second_gradient: Array
    sizes: Array  # [tower, layer]
    places: Array  # [tower, 2] where its weights begin and end, and lastly those of the log stds
    activation: int
    edges: Array
    features: Array
    recorded: Recorded
    objective: LossWeights
    order: Array  # [row] of the epoch in hand
    bounds: Array  # [minibatch, 3] where in that order it begins, is halved and ends
    sums: Array  # [half, term]
    signals: Array


def run_epochs(
    network: ActorCritic,
    optimiser: Adam,
    batch: Batch,
    objective: LossWeights,
    stride: StepConfig,
    size: int,
    seeds: Array,
    max_kl: float | None,
) -> tuple[Array, Array]:
    """A pass over `batch` for each of `seeds`, in minibatches of about `size` rows.

    Returns the terms [minibatch, term] and the gradients' norms [step]. A minibatch after the first
    whose KL is over `max_kl` is the last, and takes no step.
    """
    weights, gradient, first, second = optimiser.arrays
    mlps = [tower.mlp for tower in network.towers]
    parameters = [*(mlp.weights for mlp in mlps), network.head.log_stds]
    edges = parts_of(len(batch), size)
    halved = edges[1] * len(weights) >= _WORTH_HALVING
    middles = (edges[:-1] + edges[1:] + 1) // 2 if halved else edges[1:]
    work = _Work(
        *(weights, gradient, aligned(len(gradient)), np.array([mlp.sizes for mlp in mlps])),
        np.array([(at := each.storage_offset(), at + each.numel()) for each in parameters]),
        mlps[0].kernel_arguments()[2],
        network.head.edges,
        np.ascontiguousarray(batch.inputs.numbers),
        recorded_in(batch),
        LossWeights(*map(float, objective)),
        np.empty(len(batch), np.int64),
        np.stack([edges[:-1], middles, edges[1:]], axis=1),
        np.zeros((2, 2 * TERMS + 8)),  # Wide, so that the halves share no cache line.
        signals.counters(3),
    )
    limit = math.inf if max_kl is None else float(max_kl)

    def take_part(leads: bool) -> tuple[Array, Array]:
        try:
            return _take_part(work, first, second, optimiser.steps, stride, seeds, limit, leads)
        except BaseException:  # The other must not wait for ever.
            work.signals[_DONE] = _NO_MORE
            raise
        finally:
            if leads:
                work.signals[_POSTED] = _NO_MORE

    with alongside(lambda: take_part(False), wanted=halved and cores() > 1):
        terms, norms = take_part(True)
    optimiser.zero_gradient()
    optimiser.count(norms)
    return terms, norms


@kernel
def _take_part(
    work: _Work,
    first_moment: Array,
    second_moment: Array,
    steps: int,
    stride: StepConfig,
    seeds: Array,
    max_kl: float,
    leads: bool,
) -> tuple[Array, Array]:
    """One thread's part. The leader posts each minibatch, and takes every step."""
    parts = len(work.bounds)
    total = parts * len(seeds)
    terms, norms = np.empty((total * leads, TERMS)), np.empty(total * leads)
    number = 0
    while number < total:
        if leads:
            if number % parts == 0:
                _assign(work.order, shuffled(len(work.order), seeds[number // parts]))
            number += 1
            signals.raise_to(work.signals, _POSTED, number)
        else:
            number = signals.wait_for(work.signals, _POSTED, number + 1)
            if number > total:
                break
        first, middle, end = work.bounds[(number - 1) % parts]
        for half in range(0 if leads else 1, 2):
            if half == 0 or signals.raise_to(work.signals, _CLAIMED, number):
                rows = work.order[middle:end] if half else work.order[first:middle]
                _add_gradient(work, half, rows, 1 / (end - first))
                signals.raise_to(work.signals, _DONE, number * half)
        if not leads:
            continue
        if signals.wait_for(work.signals, _DONE, number) == _NO_MORE:
            break  # The other thread has failed, and its error is raised next.
        for term in range(TERMS):
            terms[number - 1, term] = (work.sums[0, term] + work.sums[1, term]) / (end - first)
        if number > 1 and terms[number - 1, KL] > max_kl:
            return terms[:number], norms[: number - 1]
        for i in range(len(work.gradient)):
            work.gradient[i] += work.second_gradient[i]
        buffers = work.weights, work.gradient, first_moment, second_moment
        norms[number - 1] = adam_step(*buffers, steps + number, stride)
        if not math.isfinite(norms[number - 1]):
            break
    return terms[:number], norms[:number]


@inlined_kernel
def _add_gradient(work: _Work, half: int, rows: Array, share: float) -> None:
    """Write one half's gradient and sums."""
    gradient, sums = work.second_gradient if half else work.gradient, work.sums[half]
    gradient[:], sums[:] = 0, 0
    masks, samples, log_probs, advantages, targets, teacher_odds, magnet_odds = work.recorded
    features = _taken(work.features, rows)
    recorded = Recorded(
        _taken(masks, rows),
        _taken(samples, rows),
        _taken(log_probs, rows),
        _taken(advantages, rows),
        _taken(targets, rows),
        _taken(teacher_odds, rows),
        _taken(magnet_odds, rows),
    )
    towers, stds = len(work.sizes), slice(work.places[-1, 0], work.places[-1, 1])
    head = work.edges, work.weights[stds], gradient[stds]
    for tower in range(towers):
        own = slice(work.places[tower, 0], work.places[tower, 1])
        mlp = work.weights[own], work.sizes[tower], work.activation, gradient[own]
        roles = tower == 0, tower == towers - 1
        through_mlp(mlp, roles, head, features, features[:0], recorded, work.objective, share, sums)


@inner
@kernel
def _taken(values: Array, rows: Array) -> Array:
    """A copy of some `rows` of `values` [row, column], or none if that has none."""
    taken = np.empty((len(rows) if len(values) else 0, values.shape[1]), values.dtype)
    for i in range(len(taken)):
        row = np.uintp(rows[i])
        for j in range(values.shape[1]):
            taken[i, j] = values[row, j]
    return taken


@inner
@lean_kernel
def _assign(into: Array, values: Array) -> None:
    for i in range(len(into)):
        into[i] = values[i]
