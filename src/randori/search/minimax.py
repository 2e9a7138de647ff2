"""Depth-limited minimax with alpha-beta pruning (Knuth and Moore, 1975).

The other seats are taken to work together against the one that searches, which is exact for two
seats with opposed payoffs. Chance is averaged over and costs no depth. Where the depth runs out, a
position's value is its payoff so far.
"""

import math

from randori.base.kernels import jitable, kernel
from randori.base.types import Array
from randori.envs.game_state import CHANCE, OVER, GameState

# A payoff shrinks by this share for each move, so wins come soon and losses late.
_DEPTH_PENALTY = 1e-9
TIE = 1e-12


@kernel
def minimax(root: GameState, depth: int, budget: int, stop: Array) -> list[float]:
    """The value of each of the root's legal actions, or none if that takes over `budget` positions.

    Only the values within `TIE` of the best are exact; the others are upper bounds. Another
    thread may set `stop` [1], which spends the budget.
    """
    values = [0.0 for _ in range(0)]
    seat, best = root.mover(), -math.inf
    for action in root.legal():
        alpha = best - 2 * TIE * max(abs(best), 1.0)
        value, budget = _alpha_beta(root.after(action), seat, depth - 1, alpha, budget, stop)
        if budget < 0:
            return values[:0]
        values.append(value)
        best = max(best, value)
    return values


@jitable
def _alpha_beta(
    position: GameState, seat: int, depth: int, alpha: float, budget: int, stop: Array
) -> tuple[float, int]:
    """A position's value to `seat`, and what is left of `budget`. Kernels cannot recurse."""
    beta = math.inf
    best = 0.0  # Of the actions tried so far, or at a chance node their weighted sum.
    prob = 1.0  # Of the action in hand, at a chance node.
    mover = first = 0
    stack = [(position, mover, first, depth, alpha, beta, best, prob) for _ in range(0)]
    untried = [(0, 1.0) for _ in range(0)]  # Each frame's untried actions, from its `first` on.
    while budget >= 0 and not stop[0]:
        budget -= 1
        mover = position.mover()
        if mover == OVER or (depth == 0 and mover != CHANCE):
            value = position.payoff(seat) * (1 - _DEPTH_PENALTY * len(stack))
            # Return the value up the stack, to the first frame that has more to try.
            while True:
                if not stack:
                    return value, budget
                position, mover, first, depth, alpha, beta, best, prob = stack.pop()
                if mover == CHANCE:
                    best += prob * value
                elif mover == seat:
                    best, alpha = max(best, value), max(alpha, value)
                else:
                    best, beta = min(best, value), min(beta, value)
                if len(untried) > first and alpha < beta:
                    break
                del untried[first:]
                value = best
        else:
            # Open a frame for this position, with all its actions untried.
            first, legal = len(untried), position.legal()
            if mover == CHANCE:
                alpha, beta = -math.inf, math.inf  # A mean cannot be pruned.
                best = 0.0
                chances = position.chances()
                for i in range(len(legal)):
                    untried.append((legal[i], chances[i]))
            else:
                best = -math.inf if mover == seat else math.inf
                for action in legal:
                    untried.append((action, 1.0))
        action, prob = untried.pop()
        stack.append((position, mover, first, depth, alpha, beta, best, prob))
        position = position.after(action)
        if mover != CHANCE:
            depth -= 1
    return 0.0, -1
