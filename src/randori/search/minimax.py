"""Depth-limited minimax with alpha-beta pruning (Knuth and Moore, 1975).

The other seats are taken to work together against the one that searches, which is exact for two
seats with opposed payoffs. Chance is averaged over and costs no depth. Where the depth runs out, a
position is worth what has been paid so far.
"""

import math

from randori.base.kernels import either_way, kernel
from randori.base.types import Array
from randori.envs.game_state import CHANCE, OVER, GameState

_HASTE = 1e-9  # A payoff shrinks by this share for each move, so wins come soon and losses late.
TIE = 1e-12


@kernel
def minimax(root: GameState, depth: int, budget: int, stop: Array) -> list[float]:
    """The worth of each of the root's legal actions, or none if that takes over `budget` positions.

    Only the worths within `TIE` of the best are exact; the others are upper bounds. Another
    thread may set `stop` [1], which spends the budget.
    """
    worths = [0.0 for _ in range(0)]
    seat, best = root.mover(), -math.inf
    for action in root.legal():
        floor = best - 2 * TIE * max(abs(best), 1.0)
        worth, budget = _worth(root.after(action), seat, depth - 1, floor, budget, stop)
        if budget < 0:
            return worths[:0]
        worths.append(worth)
        best = max(best, worth)
    return worths


@either_way
def _worth(
    position: GameState, seat: int, depth: int, low: float, budget: int, stop: Array
) -> tuple[float, int]:
    """A position's worth to `seat`, and what is left of `budget`. Kernels cannot recurse."""
    high, best, weight, mover, first = math.inf, 0.0, 1.0, 0, 0
    stack = [(position, mover, first, depth, low, high, best, weight) for _ in range(0)]
    waiting = [(0, 1.0) for _ in range(0)]  # Each frame's untried actions, from its `first` on.
    while budget >= 0 and not stop[0]:
        budget -= 1
        mover = position.mover()
        if mover == OVER or (depth == 0 and mover != CHANCE):
            worth = position.payoff(seat) * (1 - _HASTE * len(stack))
            while True:
                if not stack:
                    return worth, budget
                position, mover, first, depth, low, high, best, weight = stack.pop()
                if mover == CHANCE:
                    best += weight * worth
                elif mover == seat:
                    best, low = max(best, worth), max(low, worth)
                else:
                    best, high = min(best, worth), min(high, worth)
                if len(waiting) > first and low < high:
                    break
                del waiting[first:]
                worth = best
        else:
            first, legal = len(waiting), position.legal()
            if mover == CHANCE:
                low, high, best, chances = -math.inf, math.inf, 0.0, position.chances()
                for i in range(len(legal)):
                    waiting.append((legal[i], chances[i]))
            else:
                best = -math.inf if mover == seat else math.inf
                for action in legal:
                    waiting.append((action, 1.0))
        action, weight = waiting.pop()
        stack.append((position, mover, first, depth, low, high, best, weight))
        position = position.after(action)
        depth -= mover != CHANCE
    return 0.0, -1
