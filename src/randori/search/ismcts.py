"""Information set Monte Carlo tree search (Cowling, Powley and Whitehouse, 2012).

Each rollout deals the hidden information again, in a way that the searching seat cannot tell from
the truth. Each seat has a tree of its own, whose nodes are what it has seen and done, so no seat
acts on what it could not know. That is the paper's multiple-observer form. An action's exploration
counts only the visits in which it was legal.

It does not infer anything from the other seats' moves so far, and does not bluff on purpose. So it
is a strong baseline, and no equilibrium.
"""

import math
import random
from collections.abc import Hashable, Sequence

from randori.base.types import Array
from randori.envs import game_state
from randori.envs.chance import stratified_draw
from randori.envs.game_state import OVER, Resamplable

# Times the range of the returns that have been seen. The searching seat tries all its actions
# widely, and the others soon settle on good replies. That played best at Leduc poker.
_OWN_EXPLORATION, _OTHERS_EXPLORATION = 1.2, 0.25


class _Edge:
    """An action in one information set."""

    __slots__ = "availability", "children", "value_sum", "visits"

    def __init__(self) -> None:
        self.visits = 0
        self.availability = 0  # The visits to its node in which it was legal.
        self.value_sum = 0.0
        self.children: dict[Hashable, dict[int, _Edge]] = {}  # By what the seat sees next.


def ismcts(
    root: Resamplable, rollouts: int, rng_states: Array, row: int
) -> tuple[int, float, list[int], list[int]]:
    """The best action and its value to the mover, then the root's actions and their visits."""
    rng = game_state.generator(rng_states, row)
    seed, edges = rng.getrandbits(53), dict[int, _Edge]()
    first_edges: dict[int, _Edge] = {}  # For each other seat, one that stands for its past.
    low, high = math.inf, -math.inf
    for _ in range(rollouts):
        scale = high - low if high > low else 1.0
        action = _select(edges, root.legal(), _OWN_EXPLORATION * scale, rng)
        edge = edges[action]
        # The root's actions all meet the same deals in the same order, so luck cancels among them.
        position = root.resample(stratified_draw(seed, edge.visits)).sample(action, rng.random())
        latest, path = {root.mover(): edge}, [(root.mover(), edge)]
        # Select down to an action that has not been tried, or to the end of the game.
        while (mover := position.mover()) != OVER and path[-1][1].visits:
            before = latest.get(mover) or first_edges.setdefault(mover, _Edge())
            node = before.children.setdefault(position.knowledge(), {})
            exploration = _OWN_EXPLORATION if mover == root.mover() else _OTHERS_EXPLORATION
            action = _select(node, position.legal(), exploration * scale, rng)
            latest[mover] = node[action]
            path.append((mover, node[action]))
            position = position.sample(action, rng.random())

        last = position if mover == OVER else position.playout(rng_states, row)
        for seat, edge in path:
            payoff = last.payoff(seat)
            edge.visits += 1
            edge.value_sum += payoff
            low, high = min(low, payoff), max(high, payoff)

    best = max(edges, key=lambda action: (edges[action].visits, edges[action].value_sum))
    value = edges[best].value_sum / edges[best].visits
    return best, value, list(edges), [edge.visits for edge in edges.values()]


def _select(
    node: dict[int, _Edge], legal: Sequence[int], exploration: float, rng: random.Random
) -> int:
    """An untried action if there is one, and otherwise that with the greatest upper bound."""
    untried, best, best_bound = [], legal[0], -math.inf
    for action in legal:
        edge = node.get(action) or node.setdefault(action, _Edge())
        edge.availability += 1
        if edge.visits == 0:
            untried.append(action)
            continue
        bonus = exploration * math.sqrt(math.log(edge.availability) / edge.visits)
        if (bound := edge.value_sum / edge.visits + bonus) > best_bound:
            best, best_bound = action, bound
    return rng.choice(untried) if untried else best
