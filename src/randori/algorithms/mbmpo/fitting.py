"""Fits an ensemble to real steps, each member on its own split and with its own early stop."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.algorithms.mbmpo.models import Ensemble, Examples
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.types import Array
from randori.maths.streams import Purpose, derive, spawn
from randori.nets.optimisers import Adam

_ROUND = 50  # Gradient steps between validations.
_MOST_ROWS, _MOST_NUMBERS = 2048, 20_000_000  # In a validation: of each member, and in all.
_LEAST_SHARE, _LEAST_GAIN = 0.01, 1e-4  # To count as progress, the error must fall by both.
_AVERAGED = 20  # About so many of the latest weights are averaged, which removes Adam's jitter.
_WILD = 100  # A member that predicts the mean has an error of about 3.


class Fit(NamedTuple):
    """How each member fared. The arrays are [member]."""

    errors: Array  # On its own validation steps.
    updates: Array
    diverged: Array


def held_out(seed: int, members: int, first: int, end: int, share: float) -> Array:
    """[member, row] whether each of the run's steps from `first` to `end` is for validation.

    A step keeps its side for good, since members go on from their last weights.
    """
    seeds = (derive(seed, Purpose.DATA, member) for member in range(members))
    return np.array([spawn(each, end - first, first) / 2.0**64 < share for each in seeds])


def fit(
    ensemble: Ensemble,
    examples: Examples,
    held: Array,
    settings: MBMPOSettings,
    generator: np.random.Generator,
) -> Fit:
    """Leave each member with the weights that did best on its `held` [member, row] examples.

    One whose gradient or error runs away has diverged, and stops without touching the others.
    """
    trained, judged = ([_rows_of(side) for side in sides] for sides in (~held, held))
    room = max(_MOST_NUMBERS // (len(held) * sum(ensemble.mlp.sizes)), 1)
    count = min(max(map(len, judged)), _MOST_ROWS, room)
    validation = examples.take(
        np.array([np.resize(generator.permutation(r), count) for r in judged])
    )

    def validate(weights: Tensor) -> Array:
        return ensemble.errors(weights, validation).mean(1).numpy(force=True).astype(float)

    best = ensemble.weights.detach()
    live, average, errors = nn.Parameter(best.clone()), best.clone(), validate(best)
    optimiser, updates = Adam([live]), np.zeros(len(best), int)
    gained_at, diverged = updates.copy(), ~np.isfinite(errors)
    going = ~diverged
    while going.any():
        members, done = np.flatnonzero(going), int(updates.max())
        steps = min(_ROUND, settings.model_patience, settings.model_updates - done)
        shape = steps, settings.model_minibatch
        lots = np.stack([generator.choice(trained[member], shape) for member in members], axis=1)
        for number, rows in enumerate(lots, done + 1):
            optimiser.zero_gradient()
            weights = live if going.all() else live[members]
            ensemble.errors(weights, examples.take(rows)).mean(1).sum().backward()
            diverged |= _withhold_runaways(live)
            # Adam's first steps have full size however good the weights already are.
            optimiser.step(settings.model_lr * min(number / _AVERAGED, 1), most_norm=None)
            average.lerp_(live.detach(), 1 / _AVERAGED)
        updates[members] += steps
        latest = validate(average)
        diverged |= going & ~(latest <= _WILD * np.maximum(errors, 1))
        enough = np.minimum((1 - _LEAST_SHARE) * errors, errors - _LEAST_GAIN)
        gained_at[going & (latest < enough)] = done + steps
        for member in np.flatnonzero(going & (latest < errors)).tolist():
            best[member], errors[member] = average[member], latest[member]
        going &= ~diverged & (updates - gained_at < settings.model_patience)
        going &= updates < settings.model_updates
    return Fit(errors, updates, diverged)


def _rows_of(side: Array) -> Array:
    """With very few steps, a side may be empty. It then borrows them all."""
    return np.flatnonzero(side) if side.any() else np.arange(len(side))


def _withhold_runaways(weights: nn.Parameter) -> Array:
    """Zero the gradient of each member for which it is too large to square, and say which."""
    assert weights.grad is not None
    runaway = ~(torch.linalg.vector_norm(weights.grad, dim=1) < 1e15)
    if runaway.any():
        weights.grad[runaway] = 0
    return np.asarray(runaway.numpy(force=True))
