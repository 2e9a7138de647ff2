"""Monte Carlo tree search with random rollouts (UCT; Kocsis and Szepesvari, 2006).

Each seat maximises its own return, so turns need not alternate. Exact outcomes are carried up the
tree (Winands, Bjornsson and Saito, 2008). Exploration is scaled by the range of the returns seen,
so it needs no setting for each game. A move with chance in it has a child for each outcome that has
been met, and each visit draws again.
"""

import math

from randori.base.kernels import jitable, kernel
from randori.base.types import Array
from randori.envs.chance import max_samples, stratified_draw
from randori.envs.game_state import CHANCE, OVER, GameState
from randori.maths.rng import uniform

_EXPLORATION = 2.0  # For returns between -1 and 1.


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
    # [node]. A node's actions lie together, and its outcomes are a linked list. `value_sums` are
    # for the seat that chose the node. A list made by an empty comprehension gets its type from it.
    actions, visits, value_sums, children = [0], [1], [0.0], [(0, 0)]
    next_outcomes = [0]  # A move's newest outcome, or an outcome's predecessor, or else 0.
    positions = [root]
    places = [0]  # Of its position in `positions`, or -1 if it is unvisited or has outcomes.
    proofs = [-1]  # The place of the position in which best play from the node is known to end.
    payoffs = [0.0]  # Of its proof, to the seat that chose it.
    low, high = math.inf, -math.inf
    seed = int(uniform(rng_states, row) * 2.0**53)
    path = [(0, 0) for _ in range(0)]  # Nodes, each with its mover.
    for _ in range(rollouts):
        node, position, mover = 0, root, root.mover()
        scale = _EXPLORATION * ((high - low) / 2 if high > low else 1.0)
        path.clear()
        # Select, adding children on the way, down to a node that is new, terminal or solved.
        while mover != OVER and proofs[node] < 0 and visits[node] > 0:
            if children[node][1] == 0:
                first = len(actions)
                for action in position.legal():
                    _add(actions, action, visits, value_sums, children, next_outcomes, places)
                    proofs.append(-1)
                    payoffs.append(0.0)
                children[node] = first, len(actions)
                _shuffle(actions, first, rng_states, row)
            path.append((node, mover))
            exploration = scale * math.sqrt(math.log(visits[node]))
            first, end = children[node]
            node, best = first, -math.inf
            for child in range(first, end):
                if visits[child] == 0:
                    node = child
                    break
                mean = value_sums[child] / visits[child] if proofs[child] < 0 else payoffs[child]
                lost = proofs[child] >= 0 and mean <= bounds[0]
                ucb = mean + exploration / math.sqrt(visits[child])
                if not lost and ucb > best:
                    node, best = child, ucb

            if places[node] < 0:
                move, draw = node, stratified_draw(seed + node, visits[node])
                node = _drawn_outcome(move, draw, visits[move], next_outcomes, places, positions)
                if node == move:
                    positions.append(position.sample(actions[move], draw))
                    span = positions[-1].span()
                    if next_outcomes[move] or span[1] - span[0] < 1:
                        node = len(actions)
                        _add(actions, 0, visits, value_sums, children, next_outcomes, places)
                        proofs.append(-1)
                        payoffs.append(0.0)
                        next_outcomes[node], next_outcomes[move] = next_outcomes[move], node
                    places[node] = len(positions) - 1
                if node != move:
                    path.append((move, CHANCE))
            position = positions[places[node]]
            mover = position.mover()

        # Evaluate it, by its known ending or by a random rollout.
        if mover == OVER:
            proofs[node] = places[node]
        last = position.playout(rng_states, row) if proofs[node] < 0 else positions[proofs[node]]
        # Back up the payoffs, and solve each parent whose best child is now known.
        for parent, mover in path[::-1]:
            visits[node] += 1
            if mover != CHANCE:
                payoff = last.payoff(mover)
                value_sums[node] += payoff
                low, high = min(low, payoff), max(high, payoff)
                if proofs[node] >= 0:
                    payoffs[node] = positions[proofs[node]].payoff(mover)
                    proved = _proved_child(children[parent], proofs, payoffs, bounds[1])
                    proofs[parent] = proofs[proved] if proved >= 0 else -1
            node = parent
        visits[0] += 1
        if proofs[0] >= 0 or stop[0]:
            break

    # Play the child that is proved best, or else the most visited that is not a proved loss.
    first, end = children[0]
    chosen = _proved_child(children[0], proofs, payoffs, bounds[1])
    if chosen < 0:
        chosen, rank = first, (-1, -math.inf)
        for child in range(first, end):
            lost = proofs[child] >= 0 and payoffs[child] <= bounds[0]
            if not lost and (visits[child], value_sums[child]) > rank:
                chosen, rank = child, (visits[child], value_sums[child])
    value = value_sums[chosen] / max(visits[chosen], 1) if proofs[chosen] < 0 else payoffs[chosen]
    return actions[chosen], value, actions[first:end], visits[first:end]


@jitable
def _add(
    actions: list[int],
    action: int,
    visits: list[int],
    value_sums: list[float],
    children: list[tuple[int, int]],
    next_outcomes: list[int],
    places: list[int],
) -> None:
    """Add an unvisited node to these lists."""
    actions.append(action)
    visits.append(0)
    value_sums.append(0.0)
    children.append((0, 0))
    next_outcomes.append(0)
    places.append(-1)


@jitable
def _drawn_outcome(
    move: int,
    draw: float,
    visits: int,
    next_outcomes: list[int],
    places: list[int],
    positions: list[GameState],
) -> int:
    """The outcome of the node `move` that `draw` leads to, or `move` itself for a new one."""
    outcome, nearest = next_outcomes[move], move
    samples, distance = 0, math.inf
    while outcome:
        low, high = positions[places[outcome]].span()
        if low <= draw < high:
            return outcome
        if low == high:
            samples += 1
            if abs(draw - low) < distance:
                nearest, distance = outcome, abs(draw - low)
        outcome = next_outcomes[outcome]
    return nearest if samples and samples >= max_samples(visits) else move


@jitable
def _proved_child(
    span: tuple[int, int], proofs: list[int], payoffs: list[float], max_return: float
) -> int:
    """The child that is known to be the best, or -1."""
    best, all_proved = -1, True
    for child in range(span[0], span[1]):
        if proofs[child] < 0:
            all_proved = False
        elif best < 0 or payoffs[child] > payoffs[best]:
            best = child
    return best if best >= 0 and (all_proved or payoffs[best] >= max_return) else -1


@jitable
def _shuffle(items: list[int], first: int, rng_states: Array, row: int) -> None:
    for i in range(len(items) - 1, first, -1):
        j = first + int(uniform(rng_states, row) * (i - first + 1))
        items[i], items[j] = items[j], items[i]
