"""Monte Carlo tree search with random rollouts (UCT; Kocsis and Szepesvari, 2006).

Each seat maximises its own return, so turns need not alternate. Exact outcomes are carried up the
tree (Winands, Bjornsson and Saito, 2008). Exploration is scaled by the range of the returns seen,
so it needs no setting for each game. A move with chance in it has a child for each outcome that has
been met, and each visit draws again.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numba import types

from randori.base.kernels import jitable, kernel, kernel_form, lean_inline
from randori.base.types import Array
from randori.envs.chance import max_samples, stratified_draw
from randori.envs.game_state import CHANCE, OVER, GameState
from randori.maths.rng import uniform

_EXPLORATION = 2.0  # For returns between -1 and 1.
_FIRST_SIZE = 1024  # Of a kernel's array of nodes.


class _Node:
    """A node of the tree. The root is node 0, and any other is a move or an outcome of one.

    The root is no node's child or proof, so 0 also means none. In a kernel a node is a record.
    """

    action: int = 0  # That leads to it.
    parent: int = 0
    place: int = 0  # Of its position. A move that is untried or has outcomes has none.
    mover: int = 0  # In that position, or CHANCE for a move that has outcomes.
    first_child: int = 0  # Its children, one for each legal action, lie together.
    children_end: int = 0
    next_outcome: int = 0  # A linked list: a move's newest outcome, or an outcome's predecessor.
    visits: int = 0
    value_sum: float = 0.0  # For the seat that chose it.
    proof: int = 0  # The place of the position in which best play from here must end.
    payoff: float = 0.0  # Of its proof, to the seat that chose it.


_NODE = np.dtype([*_Node.__annotations__.items()], align=True)
Nodes: TypeAlias = Any  # A list of `_Node` in Python, and an array of `_NODE` in a kernel.


@kernel
def mcts(
    root: GameState,
    rollouts: int,
    bounds: tuple[float, float],
    rng_states: Array,
    row: int,
    stop: Array,
) -> tuple[int, float, list[int], list[int]]:
    """The best action and its value to the mover, then the root's actions and their visits.

    `bounds` are the least and the most that a seat's return can be. Another thread may set
    `stop` [1], to end the search early.
    """
    nodes, size = _with_room(None, 1), 1
    nodes[0].mover, nodes[0].visits = root.mover(), 1
    positions = [root]  # [place]
    low, high = math.inf, -math.inf
    seed = int(uniform(rng_states, row) * 2.0**53)
    for _ in range(rollouts):
        # Select, adding children on the way, down to a node that is new, terminal or solved.
        at = 0
        scale = _EXPLORATION * ((high - low) / 2 if high > low else 1.0)
        while nodes[at].mover != OVER and nodes[at].visits and not nodes[at].proof:
            parent = at
            if not nodes[parent].first_child:
                legal = positions[nodes[parent].place].legal()
                if size + len(legal) > len(nodes):
                    nodes = _with_room(nodes, size + len(legal))
                nodes[parent].first_child = size
                for action in legal:
                    nodes[size].action, nodes[size].parent = action, parent
                    size += 1
                nodes[parent].children_end = size
                _shuffle_children(nodes, nodes[parent], rng_states, row)
            at = move = _select(nodes, nodes[parent], scale, bounds[0])
            if nodes[move].place:
                continue
            # Make the move, unless its draw gives an outcome that has been met.
            draw = stratified_draw(seed + move, nodes[move].visits)
            newest = nodes[move].next_outcome
            at = _known_outcome(nodes, positions, nodes[move], draw) if newest else 0
            if at:
                continue
            position = positions[nodes[parent].place].sample(nodes[move].action, draw)
            at, span = move, position.span()
            if newest or span[1] - span[0] < 1:
                at, size = size, size + 1
                nodes = _with_room(nodes, size)
                nodes[at].parent, nodes[at].next_outcome = move, newest
                nodes[move].mover, nodes[move].next_outcome = CHANCE, at
            nodes[at].place, nodes[at].mover = len(positions), position.mover()
            positions.append(position)

        # Evaluate it, by its known ending or by a random rollout.
        leaf = nodes[at]
        if leaf.mover == OVER:
            leaf.proof = leaf.place
        last = positions[leaf.proof or leaf.place]
        if not leaf.proof:
            last = last.playout(rng_states, row)
        # Back up the payoffs, and solve each parent whose best child is now known.
        while at:
            node = nodes[at]
            at = node.parent
            above = nodes[at]
            node.visits += 1
            if above.mover != CHANCE:
                payoff = last.payoff(above.mover)
                node.value_sum += payoff
                low, high = min(low, payoff), max(high, payoff)
                if node.proof:
                    node.payoff = positions[node.proof].payoff(above.mover)
                    proved = _proved_child(nodes, above, bounds[1])
                    above.proof = nodes[proved].proof if proved else 0
        nodes[0].visits += 1
        if nodes[0].proof or stop[0]:
            break

    chosen = _proved_child(nodes, nodes[0], bounds[1]) or _most_visited(nodes, bounds[0])
    best, value = nodes[chosen].action, _value(nodes[chosen])
    children = nodes[nodes[0].first_child : nodes[0].children_end]
    return best, value, [each.action for each in children], [each.visits for each in children]


@lean_inline
def _value(node: _Node) -> float:
    """The value of `node` to the seat that chooses it."""
    return node.payoff if node.proof else node.value_sum / max(node.visits, 1)


@lean_inline
def _select(nodes: Nodes, parent: _Node, scale: float, min_return: float) -> int:
    """The first untried child of `parent`, or else that with the highest upper confidence bound."""
    exploration = scale * math.sqrt(math.log(parent.visits))
    chosen, best = parent.first_child, -math.inf
    for index in range(parent.first_child, parent.children_end):
        child = nodes[index]
        if not child.visits:
            return index
        ucb = _value(child) + exploration / math.sqrt(child.visits)
        if ucb > best and not (child.proof and child.payoff <= min_return):
            chosen, best = index, ucb
    return chosen


@jitable
def _known_outcome(nodes: Nodes, positions: list[GameState], move: _Node, draw: float) -> int:
    """The outcome of `move` that `draw` leads to, or 0 if it is a new one."""
    outcome, nearest = move.next_outcome, 0
    samples, distance = 0, math.inf
    while outcome:
        low, high = positions[nodes[outcome].place].span()
        if low <= draw < high:
            return outcome
        if low == high:
            samples += 1
            if abs(draw - low) < distance:
                nearest, distance = outcome, abs(draw - low)
        outcome = nodes[outcome].next_outcome
    return nearest if samples >= max_samples(move.visits) else 0


@lean_inline
def _proved_child(nodes: Nodes, parent: _Node, max_return: float) -> int:
    """The child of `parent` that is known to be the best, or 0."""
    best, all_proved = 0, True
    for index in range(parent.first_child, parent.children_end):
        if not nodes[index].proof:
            all_proved = False
        elif not best or nodes[index].payoff > nodes[best].payoff:
            best = index
    return best if all_proved or nodes[best].payoff >= max_return else 0


@lean_inline
def _most_visited(nodes: Nodes, min_return: float) -> int:
    """The root's most visited child that is not a proved loss."""
    chosen: int = nodes[0].first_child
    best = -1, -math.inf
    for index in range(nodes[0].first_child, nodes[0].children_end):
        child = nodes[index]
        rank = child.visits, child.value_sum
        if rank > best and not (child.proof and child.payoff <= min_return):
            chosen, best = index, rank
    return chosen


@lean_inline
def _shuffle_children(nodes: Nodes, parent: _Node, rng_states: Array, row: int) -> None:
    first = parent.first_child
    for i in range(parent.children_end - 1, first, -1):
        j = first + int(uniform(rng_states, row) * (i - first + 1))
        nodes[i].action, nodes[j].action = nodes[j].action, nodes[i].action


def _with_room(nodes: Nodes | None, size: int) -> Nodes:
    """At least `size` nodes, which begin with `nodes`. In a kernel, they may have moved."""
    nodes = nodes or []
    nodes.extend([_Node() for _ in range(size - len(nodes))])
    return nodes


@kernel_form(_with_room)
def _with_room_in_kernel(nodes: Any, size: Any) -> Any:
    def grown(nodes: Nodes, size: int) -> Nodes:
        if size <= len(nodes):
            return nodes
        more = np.zeros(2 * size, _NODE)
        for index in range(len(nodes)):
            more[index] = nodes[index]
        return more

    is_first = not isinstance(nodes, types.Array)
    return (lambda nodes, size: np.zeros(_FIRST_SIZE, _NODE)) if is_first else grown
