"""The argmax over a node's edges that the search rules share, a SIMD vector of them at a time."""

from typing import TypeAlias

import numpy as np

from randori.base.kernels import lean_inline
from randori.base.simd import (
    LANES,
    Vector,
    full,
    greatest,
    lane_numbers,
    least,
    load_fields,
    maximum,
    where,
)
from randori.base.types import Array

Best: TypeAlias = tuple[Vector, Vector]  # Each lane's greatest score so far, and its action.


@lean_inline
def load_edges(edges: Array, first: int) -> tuple[Vector, Vector, Vector, Vector]:
    """The visits, logits, priors and Q-values of a node's `edges` [action], from `first` on.

    Past the last one they are those of an illegal action.
    """
    _, visits, logits, priors, q_values = load_fields(edges, first)
    present = len(edges) - first > lane_numbers()
    return visits, where(present, logits, -np.inf), priors, q_values


@lean_inline
def no_best() -> Best:
    """The start of an argmax over vectors, which `better` continues and `best_action` ends."""
    return full(-np.inf), full(0)


@lean_inline
def better(best: Best, scores: Vector, first: int) -> Best:
    """`best`, or in each lane a greater one of `scores`, whose actions begin at `first`."""
    return maximum(scores, best[0]), where(scores > best[0], first + lane_numbers(), best[1])


@lean_inline
def best_action(best: Best) -> int:
    """The action with the greatest score, and the first among equals."""
    scores, actions = best
    is_beaten = greatest(scores) > scores
    return int(least(where(is_beaten, np.inf, actions)))


@lean_inline
def if_legal(scores: Vector, logits: Vector) -> Vector:
    """`scores`, with -inf for the illegal actions."""
    return where(logits > -np.inf, scores, -np.inf)


@lean_inline
def likeliest(edges: Array) -> int:
    """The action with the greatest prior among a node's `edges` [action]."""
    best = no_best()
    for first in range(0, len(edges), LANES):
        _, logits, priors, _ = load_edges(edges, first)
        best = better(best, if_legal(priors, logits), first)
    return best_action(best)
