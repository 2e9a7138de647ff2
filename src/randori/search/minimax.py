"""Depth-limited minimax with alpha-beta pruning (Knuth and Moore, 1975).

The other seats are taken to work together against the one that searches, which is exact for two
seats with opposed payoffs. Chance is averaged over and costs no depth: exactly if its outcomes can
be counted, and otherwise by evenly spread samples. Where the depth runs out, a position's value is
its payoff so far.
"""

import math

from randori.base.kernels import jitable, kernel
from randori.base.types import Array
from randori.envs.game_state import CHANCE, OVER, GameState

# A payoff shrinks by this share for each move, so wins come soon and losses late.
_DEPTH_PENALTY = 1e-9
TIE = 1e-12
_MIN_LISTED_PROB = 1e-4  # Outcomes that are less likely are sampled.
_SAMPLES = 32
_ROUNDING = 1e-12  # Of the ends of a span.


@kernel
def minimax(root: GameState, depth: int, budget: int, stop: Array) -> list[float]:
    """The value of each of the root's legal actions, or none if that takes over `budget` positions.

    Only the values within `TIE` of the best are exact; the others are upper bounds. Another
    thread may set `stop` [1], which spends the budget.
    """
    values = [0.0 for _ in range(0)]
    best = -math.inf
    for action in root.legal():
        alpha = best - 2 * TIE * max(abs(best), 1.0)
        value, budget = _alpha_beta(root, action, depth, alpha, budget, stop)
        if budget < 0:
            return values[:0]
        values.append(value)
        best = max(best, value)
    return values


@jitable
def _alpha_beta(
    position: GameState, action: int, depth: int, alpha: float, budget: int, stop: Array
) -> tuple[float, int]:
    """The value of `action` to the mover, and what is left of `budget`. Kernels cannot recurse.

    A frame on the stack is a position with the actions that are left to try there, or a move with
    chance in it and the draws that are left.
    """
    seat = mover = position.mover()
    full_depth, beta = depth, math.inf
    best = -math.inf  # Of the actions tried so far, or the outcomes' weighted sum.
    covered = prob = 0.0  # The draws that have been dealt with, and the latest outcome's share.
    untried = [action]  # Each frame's untried actions, from its `first` on.
    first = 0
    stack = [
        (position, mover, first, depth, alpha, beta, best, action, covered, prob) for _ in range(0)
    ]
    while budget >= 0 and not stop[0]:
        budget -= 1
        # Go down to the next child of the frame in hand.
        if mover == CHANCE:
            child, prob = _next_outcome(position, action, covered)
            covered += prob
        else:
            action = untried.pop()
            child = position.sample(action, 0.5)
        stack.append((position, mover, first, depth, alpha, beta, best, action, covered, prob))
        low, high = child.span()
        if mover != CHANCE and high - low < 1:
            mover, first, best, covered = CHANCE, len(untried), 0.0, 0.0
            alpha, beta = -math.inf, math.inf  # A mean cannot be pruned.
            continue
        position, mover, depth = child, child.mover(), depth - 1
        if mover != OVER and depth > 0:
            first, best = len(untried), -math.inf if mover == seat else math.inf
            untried.extend(position.legal())
            continue

        # Return the leaf's value up the stack, to the first frame that has more to try.
        value = position.payoff(seat) * (1 - _DEPTH_PENALTY * (full_depth - 1 - depth))
        while True:
            if not stack:
                return value, budget
            position, mover, first, depth, alpha, beta, best, action, covered, prob = stack.pop()
            if mover == CHANCE:
                best += prob * value
            elif mover == seat:
                best, alpha = max(best, value), max(alpha, value)
            else:
                best, beta = min(best, value), min(beta, value)
            has_more = covered < 1 - _ROUNDING if mover == CHANCE else len(untried) > first
            if has_more and alpha < beta:
                break
            del untried[first:]
            value = best
    return 0.0, -1


@jitable
def _next_outcome(position: GameState, action: int, covered: float) -> tuple[GameState, float]:
    """The outcome of `action` for the draws just above `covered`, and its probability."""
    child = position.sample(action, covered + _ROUNDING)
    low, high = child.span()
    if high - low >= _MIN_LISTED_PROB:
        return child, high - covered
    prob = min(1 / _SAMPLES, 1 - covered)
    return position.sample(action, covered + prob / 2), prob
