"""A batch of search trees in preallocated arrays, and the compiled steps that all rules share.

Each root has a tree of its own, and simulation n adds node n to it. Values and rewards have an
entry for each seat, and the actions at a decision node are judged by the entry of the seat that
moves there. So nothing assumes that turns alternate, or that one seat's gain is another's loss.

At a DECISION node the search rule picks an action, and at a TERMINAL node the simulation stops.

An edge whose move has chance in it has a child for each outcome that has been met. Each visit makes
a new draw (see `randori.envs.chance`), and goes to the child whose span holds it, or else adds one.
The edge's Q-value is the mean of its children's, weighted by their probabilities. So it stands for
the chance node of Stochastic MuZero (Antonoglou et al., 2022), but costs no simulation of its own.

Q-values are divided by the range of those that their tree has seen for that seat. That is min-max
normalisation, less a shift that changes no choice.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from randori.base.kernels import inner, kernel, lean_inline, lean_kernel
from randori.base.prefetch import prefetch
from randori.base.types import Array
from randori.envs.chance import max_samples, stratified_draw
from randori.envs.game_state import OVER

DECISION, TERMINAL = 0, 1  # The kinds of node.

_NODE = np.dtype(
    [
        ("kind", "i1"),
        ("is_outcome", "?"),  # Whether chance had a part in reaching it.
        ("mover", "i2"),  # The seat that picks the action. Only a DECISION node has one.
        ("parent", "i4"),
        ("action", "i4"),  # That leads here from the parent.
        ("visits", "i4"),  # With the one that added it.
        ("discount", "f8"),  # Of the edge from the parent.
    ],
    align=True,
)
_OUTCOME = np.dtype(
    [
        ("low", "f8"),  # The ends of its span.
        ("high", "f8"),
        ("next", "i4"),  # The outcome of the same edge that was added before it, or 0.
    ],
    align=True,
)
_EDGE = np.dtype(
    [
        ("child", "i4"),  # The newest, if there are several. 0 until the action is tried.
        ("visits", "i4"),
        ("logit", "f4"),  # Of the prior, or -inf if the action is illegal.
        ("prior", "f4"),
        ("q_value", "f4"),  # The reward plus the child's discounted mean value. 0 until tried.
    ],
    align=True,
)
_SEAT_VALUES = np.dtype(
    [
        ("reward", "f4"),  # For reaching the node.
        ("raw_value", "f4"),  # The model's estimate from the node on.
        ("value_sum", "f8"),  # Over the node's visits.
    ],
    align=True,
)

# The number of outcomes that a node's own value counts for. One throw of a die says less than it.
_PRIOR_OUTCOMES = 4


class Tree(NamedTuple):
    """The arrays of a batch of trees. Node 0 is each tree's root."""

    edges: Array  # [node, root, action] of _EDGE
    nodes: Array  # [node, root] of _NODE
    values: Array  # [node, root, seat] of _SEAT_VALUES
    q_bounds: Array  # [root, seat, 2] the least and the greatest Q-value so far
    active: Array  # [root] a workspace: the trees whose simulation is still descending
    returns: Array  # [seat] a workspace: the return that is being backed up
    outcomes: Array  # [node, root] of _OUTCOME, for the nodes that are outcomes
    seeds: Array  # [root] of its draws
    draws: Array  # [root] for the edge at which the latest simulation stopped

    @classmethod
    def allocate(cls, roots: int, nodes: int, actions: int, seats: int) -> Self:
        """Empty trees. A node's entries are written when it is added."""
        return cls(
            edges=np.empty((nodes, roots, actions), _EDGE),
            nodes=np.zeros((nodes, roots), _NODE),
            values=np.empty((nodes, roots, seats), _SEAT_VALUES),
            q_bounds=np.empty((roots, seats, 2)),
            active=np.empty(roots, np.uintp),
            returns=np.empty(seats),
            outcomes=np.empty((nodes, roots), _OUTCOME),
            seeds=np.zeros(roots, np.int64),
            draws=np.zeros(roots),
        )

    @staticmethod
    def node_bytes(actions: int, seats: int) -> int:
        """The size of one node."""
        own = _NODE.itemsize + _OUTCOME.itemsize
        return own + actions * _EDGE.itemsize + seats * _SEAT_VALUES.itemsize


@inner
@lean_kernel
def begin_descent(active: Array, parents: Array) -> int:
    """Put a simulation at every root, and return their number."""
    for root in range(len(active)):
        active[root] = root
        parents[root] = 0
    return len(active)


@inner
@lean_kernel
def descend(tree: Tree, count: int, parents: Array, actions: Array) -> int:
    """Move the first `count` of the `active` simulations down a level, and return how many go on.

    Each follows `actions` [root] from `parents` [root], unless that leads to a new node or a
    TERMINAL one. All trees go a level at a time, so that their waits for memory overlap.
    """
    edges, nodes, active = tree.edges, tree.nodes, tree.active
    remaining = 0
    for i in range(count):
        root = active[i]
        child = edges[np.uintp(parents[root]), root, np.uintp(actions[root])]["child"]
        if nodes[np.uintp(child), root]["is_outcome"]:
            child = _drawn_child(tree, int(np.intp(root)), parents[root], actions[root])
        for offset in (0, 64, 128):  # These cache lines hold about eight edges.
            prefetch(edges[np.uintp(child), root], offset)
        prefetch(tree.values[np.uintp(child), root], 0)
        goes_on = (child != 0) & (nodes[np.uintp(child), root]["kind"] == DECISION)
        # Arithmetic in place of a branch, which the processor would often mispredict.
        parents[root] += goes_on * (child - parents[root])
        active[remaining] = root
        remaining += goes_on
    return remaining


@lean_kernel
def write_draws(tree: Tree, parents: Array, actions: Array) -> None:
    """Write the `draws` of the edges at which the simulations have stopped."""
    for root in range(len(parents)):
        tree.draws[root] = _draw(tree, root, parents[root], actions[root])


@inner
@lean_kernel
def _draw(tree: Tree, root: int, parent: int, action: int) -> float:
    """An edge's next draw. A node's edges all get the same sequence, so luck cancels among them."""
    return stratified_draw(tree.seeds[root] + parent, tree.edges[parent, root, action]["visits"])


@inner
@lean_kernel
def _drawn_child(tree: Tree, root: int, parent: int, action: int) -> np.int32:
    """The outcome that the edge's next draw leads to, or 0 if that is a new one."""
    edge, draw = tree.edges[parent, root, action], _draw(tree, root, parent, action)
    child, nearest = edge["child"], np.int32(0)
    samples, distance = 0, math.inf
    while child:
        outcome = tree.outcomes[child, root]
        if outcome["low"] <= draw < outcome["high"]:
            return np.int32(child)
        if outcome["low"] == outcome["high"]:
            samples += 1
            if abs(draw - outcome["low"]) < distance:
                nearest, distance = child, abs(draw - outcome["low"])
        child = outcome["next"]
    return nearest if samples >= max_samples(edge["visits"]) else np.int32(0)


@lean_kernel
def expand_and_backup(
    tree: Tree,
    priors: Array,
    logits: Array,
    values: Array,
    rewards: Array,
    movers: Array,
    spans: Array,
    parents: Array,
    actions: Array,
    new: int,
    gamma: float,
) -> bool:
    """Add node `new` to each tree, and back its value up to the root. True if all is finite.

    `priors` are the softmax of `logits`, and those and the next four are a `ModelOutput`. Where
    the action leads to a TERMINAL node that is already in the tree, that node is visited again.
    """
    edges, nodes, seat_values, q_bounds = tree[:4]
    checksum = 0.0
    for root in range(edges.shape[1]):
        parent, action = parents[root], actions[root]
        node = edges[parent, root, action]["child"] if new else 0
        if nodes[node, root]["is_outcome"]:
            node = _drawn_child(tree, root, parent, action)
        if node == 0:
            # Expand: write the new node, its untried edges and its values.
            node = new
            checksum += priors[root, 0]
            for each in range(priors.shape[1]):
                edge = edges[node, root, each]
                edge["child"], edge["visits"], edge["q_value"] = 0, 0, 0
                edge["logit"], edge["prior"] = logits[root, each], priors[root, each]
            added = nodes[node, root]
            added["kind"] = TERMINAL if movers[root] == OVER else DECISION
            added["mover"], added["parent"], added["action"] = movers[root], parent, action
            added["discount"] = gamma
            for seat in range(seat_values.shape[2]):
                entry = seat_values[node, root, seat]
                entry["reward"], entry["raw_value"] = rewards[root, seat], values[root, seat]
                entry["value_sum"] = 0
                checksum += values[root, seat] + rewards[root, seat]
                if new == 0:
                    q_bounds[root, seat, 0] = q_bounds[root, seat, 1] = values[root, seat]
            if new:
                edge = edges[parent, root, action]
                if len(spans) and (edge["child"] or spans[root, 1] - spans[root, 0] < 1):
                    added["is_outcome"] = True
                    outcome = tree.outcomes[node, root]
                    outcome["low"], outcome["high"] = spans[root, 0], spans[root, 1]
                    outcome["next"] = edge["child"]
                edge["child"] = node
        _backup(tree, root, node)
    return math.isfinite(checksum)


@lean_inline
def _backup(tree: Tree, root: int, node: int) -> None:
    """Add the return of the leaf `node` to each node above it, and renew each edge's Q-value."""
    edges, nodes, seat_values, q_bounds, _, returns = tree[:6]
    seats = seat_values.shape[2]
    for seat in range(seats):
        returns[seat] = seat_values[node, root, seat]["raw_value"]
    while node:
        here = nodes[np.uintp(node), root]
        parent = np.uintp(here["parent"])
        edge = edges[parent, root, np.uintp(here["action"])]
        for seat in range(seats):
            entry = seat_values[np.uintp(node), root, seat]
            if here["is_outcome"]:
                # The parent is given the change in the edge's total, so that it too holds the
                # weighted mean, which varies less than the plain one.
                before = edge["visits"] * _q_value(tree, root, edge["child"], seat, 0)
                entry["value_sum"] += returns[seat]
                q_value = _q_value(tree, root, edge["child"], seat, node)
                returns[seat] = (edge["visits"] + 1) * q_value - before
            else:
                entry["value_sum"] += returns[seat]
                mean_value = entry["value_sum"] / (here["visits"] + 1)
                q_value = entry["reward"] + here["discount"] * mean_value
                returns[seat] = entry["reward"] + here["discount"] * returns[seat]
            q_bounds[root, seat, 0] = min(q_bounds[root, seat, 0], q_value)
            q_bounds[root, seat, 1] = max(q_bounds[root, seat, 1], q_value)
            if seat == nodes[parent, root]["mover"]:
                edge["q_value"] = q_value
        here["visits"] += 1
        edge["visits"] += 1
        node = here["parent"]
    nodes[0, root]["visits"] += 1
    for seat in range(seats):
        seat_values[0, root, seat]["value_sum"] += returns[seat]


@inner
@lean_kernel
def _q_value(tree: Tree, root: int, child: int, seat: int, visiting: int) -> float:
    """The Q-value for `seat` of the edge whose newest child is `child`.

    The node `visiting` has one more return in its sum than its visits say. An outcome is weighted
    by its probability, or where that is unknown by its share of the visits. The outcomes that are
    yet to be seen are taken to lie between these and the parent's own estimate.
    """
    first = tree.nodes[child, root]
    edge_visits = tree.edges[first["parent"], root, first["action"]]["visits"] + int(visiting != 0)
    total = total_weight = covered = 0.0
    count = 0
    while child:
        node, entry = tree.nodes[child, root], tree.values[child, root, seat]
        outcome = tree.outcomes[child, root]
        visits = node["visits"] + int(child == visiting)
        if visits:
            width = outcome["high"] - outcome["low"] if node["is_outcome"] else 1.0
            weight = width if width > 0 else visits / edge_visits
            total += weight * (entry["reward"] + node["discount"] * entry["value_sum"] / visits)
            total_weight += weight
            covered += width
            count += 1
        if not node["is_outcome"]:
            break
        child = outcome["next"]
    if count == 0:
        return 0.0
    mean, expected = total / total_weight, tree.values[first["parent"], root, seat]["raw_value"]
    unseen = (count * mean + _PRIOR_OUTCOMES * expected) / (count + _PRIOR_OUTCOMES)
    return float(mean + max(1 - covered, 0.0) * (unseen - mean))


@kernel
def root_values(tree: Tree, policies: Array) -> Array:
    """The values [root, seat] of following `policies` [root, action], among the tried actions."""
    _, roots, num_actions = tree.edges.shape
    seats = tree.values.shape[2]
    values = np.zeros((roots, seats), np.float32)
    for root in range(roots):
        edges, policy = tree.edges[0, root], policies[root]
        tried_prob = 0.0
        for action in range(num_actions):
            if edges[action]["visits"]:
                tried_prob += policy[action] + 1e-30
        for action in range(num_actions):
            if edges[action]["visits"]:
                for seat in range(seats):
                    q_value = _q_value(tree, root, edges[action]["child"], seat, 0)
                    values[root, seat] += q_value * (policy[action] + 1e-30) / tried_prob
    return values


@kernel
def principal_variation(edges: Array, nodes: Array, best: Array) -> tuple[Array, Array]:
    """Each tree's depth [root], and its principal variation [root, move] with -1 past the end.

    A variation begins with the action `best` [root], and goes on by the most visited ones until
    chance has a part.
    """
    node_depths = np.zeros(nodes.shape, np.int32)
    tree_depths = np.zeros(len(best), np.intp)
    max_depth = 0
    for node in range(1, len(nodes)):  # A parent always comes before its child.
        for root in range(len(best)):
            if nodes[node, root]["visits"]:
                node_depths[node, root] = node_depths[nodes[node, root]["parent"], root] + 1
                tree_depths[root] = max(tree_depths[root], node_depths[node, root])
    for root in range(len(best)):
        max_depth = max(max_depth, tree_depths[root])
    lines = np.full((len(best), max_depth), -1, np.intp)
    for root in range(len(best)):
        node, action = 0, best[root]
        while edges[node, root, action]["visits"]:
            lines[root, node_depths[node, root]] = action
            node = edges[node, root, action]["child"]
            if nodes[node, root]["is_outcome"]:
                break
            action = most_visited(edges[node, root])
    return tree_depths, lines


@inner
@lean_kernel
def q_range(q_bounds: Array, root: int, seat: int | np.uintp, min_range: float) -> float:
    """The range of the Q-values that a tree has seen for `seat`, or `min_range` if that is more."""
    return max(float(q_bounds[root, seat, 1] - q_bounds[root, seat, 0]), min_range)


@inner
@lean_kernel
def most_visited(edges: Array) -> int:
    """The most visited of a node's `edges` [action]. The Q-value breaks a tie."""
    best = 0
    for action in range(len(edges)):
        edge, leader = edges[action], edges[best]
        if (edge["visits"], edge["q_value"]) > (leader["visits"], leader["q_value"]):
            best = action
    return best
