"""The assignment of real transitions to chance codes.

Stochastic MuZero (Antonoglou et al., 2022) names a transition's code with an encoder, trained by
straight-through gradients. Nothing there keeps the codes apart, so they may collapse into one.
Here there is no encoder. As in hard EM, a transition takes the code under which it is most likely:
that code's outcome is trained towards it, and the code's probability is raised. Codes that no
transition takes are moved towards those that fit worst, until they are of use.
"""

from typing import NamedTuple

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.elementary import exp
from randori.nets.chance_codes import Outcomes
from randori.nets.muzero import MuZeroNetwork

# A code's probability counts in its fit, so that a certain move keeps to one code. It counts as at
# least this, or one that fell out of use could never return.
_MIN_CODE_PROB = 0.02
_MIN_VARIANCE = 1e-4  # Of a feature's error. Smaller differences are not worth a code.


class RealOutcomes(NamedTuple):
    """What really followed a move in each row."""

    states: Array  # [row, state]
    has_state: Array  # [row] False where the game ended.
    reward_probs: Array  # [row, seat, bin]
    mover_probs: Array  # [row, seat + 1]
    is_known: Array  # [row] False past the end of the record.


class Assignment(NamedTuple):
    """The codes of some transitions."""

    codes: Array  # [row]
    unused_codes: Array  # Those that no row took.
    worst_rows: Array  # For each of those, one of the rows that their own codes fit worst.


def assign_codes(network: MuZeroNetwork, outcomes: Outcomes, real: RealOutcomes) -> Assignment:
    """The most probable code of each transition.

    A state's errors are taken to be Gaussian, with the variance that the nearest codes leave. So
    the codes divide the outcomes more finely as the model grows more exact.
    """
    rows, count = outcomes.code_logits.shape
    states = network.normalised(outcomes.states.detach().flatten(0, 1)).reshape(rows, count, -1)
    errors = _squared_errors(states.numpy(force=True), real.states) * real.has_state[:, None]
    variance = errors.min(axis=1).sum() / max(real.has_state.sum() * states.shape[2], 1)
    logits = np.ascontiguousarray(outcomes.dynamics_logits.numpy(force=True))
    costs = errors / (2 * max(variance, _MIN_VARIANCE))
    costs += _cross_entropies(logits, 0, real.reward_probs)
    costs += _cross_entropies(logits, real.reward_probs[0].size, real.mover_probs[:, None])
    probs = outcomes.code_logits.detach().softmax(1).numpy(force=True)
    codes = (costs - np.log(probs + _MIN_CODE_PROB)).argmin(axis=1)

    known = np.flatnonzero(real.is_known)
    unused = np.flatnonzero(np.bincount(codes[known], minlength=count) == 0)[: len(known)]
    worst = known[np.argsort(-costs[known, codes[known]], kind="stable")[: len(unused)]]
    return Assignment(codes, unused, worst)


@kernel
def _squared_errors(states: Array, targets: Array) -> Array:
    """The squared distances [row, code] of `states` [row, code, i] from `targets` [row, i]."""
    errors = np.zeros(states.shape[:2])
    for row in range(states.shape[0]):
        for code in range(states.shape[1]):
            for i in range(states.shape[2]):
                errors[row, code] += (states[row, code, i] - targets[row, i]) ** 2
    return errors


@kernel
def _cross_entropies(logits: Array, start: int, probs: Array) -> Array:
    """The cross-entropies [row, code] for `probs` [row, part, choice], averaged over the parts.

    Their logits are in `logits` [row, code, ...], from column `start`.
    """
    rows, parts, choices = probs.shape
    result = np.zeros(logits.shape[:2])
    for row in range(rows):
        for code in range(logits.shape[1]):
            for part in range(parts):
                first = start + part * choices
                largest = np.float32(-np.inf)
                for i in range(choices):
                    largest = max(largest, logits[row, code, first + i])
                total = matched = np.float32(0)
                for i in range(choices):
                    shifted = logits[row, code, first + i] - largest
                    total += exp(shifted)
                    matched += probs[row, part, i] * shifted
                result[row, code] += (np.log(total) - matched) / parts
    return result
