"""A batch of search trees in preallocated arrays, and the compiled steps that all rules share.

Each root has a tree of its own, and simulation n adds node n to it. Values and rewards have an
entry for each seat, and the actions at a decision node are judged by the entry of the seat that
moves there. So nothing assumes that turns alternate, or that one seat's gain is another's loss.

A node's kind says what a simulation does there. At a DECISION node the search rule picks an action,
and at a TERMINAL node the simulation stops. A kind has two places: `expand_and_backup` gives a new
node its kind and its edge's discount, and `descend` acts on the kind.

Q-values are divided by the range of those that their tree has seen for that seat. That is min-max
normalisation, less a shift that changes no choice.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from randori.base.kernels import inner, kernel, lean_kernel
from randori.base.types import Array
from randori.envs.game_state import OVER

DECISION, TERMINAL = 0, 1  # The kinds of node.

_NODE = np.dtype(
    [
        ("kind", "i2"),
        ("mover", "i2"),  # The seat that picks the action. Only a DECISION node has one.
        ("parent", "i4"),
        ("action", "i4"),  # That leads here from the parent.
        ("visits", "i4"),  # With the one that added it.
        ("discount", "f8"),  # Of the edge from the parent.
    ],
    align=True,
)
_EDGE = np.dtype(
    [
        ("child", "i4"),  # 0 until the action is tried.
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

_LOW_BITS = 2**31 - 1


class Tree(NamedTuple):
    """The arrays of a batch of trees. Node 0 is each tree's root."""

    edges: Array  # [node, root, action] of _EDGE
    nodes: Array  # [node, root] of _NODE
    values: Array  # [node, root, seat] of _SEAT_VALUES
    q_bounds: Array  # [root, seat, 2] the least and the greatest Q-value so far
    returns: Array  # [seat] a workspace: the return that is being backed up
    active: Array  # [root] a workspace: the trees whose simulation is still descending

    @classmethod
    def allocate(cls, roots: int, nodes: int, actions: int, seats: int) -> Self:
        """Empty trees. A node's entries are written when it is added."""
        return cls(
            edges=np.empty((nodes, roots, actions), _EDGE),
            nodes=np.zeros((nodes, roots), _NODE),
            values=np.empty((nodes, roots, seats), _SEAT_VALUES),
            q_bounds=np.empty((roots, seats, 2)),
            returns=np.empty(seats),
            active=np.empty(roots, np.uintp),
        )

    @staticmethod
    def node_bytes(actions: int, seats: int) -> int:
        """The size of one node."""
        return actions * _EDGE.itemsize + _NODE.itemsize + seats * _SEAT_VALUES.itemsize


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
def descend(
    edges: Array, nodes: Array, active: Array, count: int, parents: Array, actions: Array
) -> int:
    """Move the first `count` of the `active` simulations down a level, and return how many go on.

    Each follows `actions` [root] from `parents` [root], unless that edge is untried or leads to a
    TERMINAL node. All trees go a level at a time, so that their waits for memory overlap.
    """
    remaining = 0
    for i in range(count):
        root = active[i]
        child = edges[parents[root], root, actions[root]]["child"]
        goes_on = (child != 0) & (nodes[child, root]["kind"] == DECISION)
        # Arithmetic in place of a branch, which the processor would often mispredict.
        parents[root] += goes_on * (child - parents[root])
        active[remaining] = root
        remaining += goes_on
    return remaining


@lean_kernel
def expand_and_backup(
    tree: Tree,
    priors: Array,
    logits: Array,
    values: Array,
    rewards: Array,
    movers: Array,
    parents: Array,
    actions: Array,
    new: int,
    gamma: float,
) -> bool:
    """Add node `new` to each tree, and back its value up to the root. True if all is finite.

    `priors` are the softmax of `logits`, and those and the next three are a `ModelOutput`. Where
    the action leads to a TERMINAL node that is already in the tree, that node is visited again.
    """
    edges, nodes, seat_values, q_bounds, returns, _ = tree
    seats = seat_values.shape[2]
    checksum = 0.0
    for root in range(edges.shape[1]):
        node = edges[parents[root], root, actions[root]]["child"] if new else 0
        if node == 0:
            # Expand: write the new node, its untried edges and its values.
            node = new
            checksum += priors[root, 0]
            for action in range(priors.shape[1]):
                edge = edges[node, root, action]
                edge["child"], edge["visits"], edge["q_value"] = 0, 0, 0
                edge["logit"], edge["prior"] = logits[root, action], priors[root, action]
            added = nodes[node, root]
            added["kind"] = TERMINAL if movers[root] == OVER else DECISION
            added["mover"] = movers[root]
            added["parent"], added["action"] = parents[root], actions[root]
            added["discount"] = gamma
            for seat in range(seats):
                entry = seat_values[node, root, seat]
                entry["reward"], entry["raw_value"] = rewards[root, seat], values[root, seat]
                entry["value_sum"] = 0
                checksum += values[root, seat] + rewards[root, seat]
                if new == 0:
                    q_bounds[root, seat, 0] = q_bounds[root, seat, 1] = values[root, seat]

        # Back up: add the return to each node on the way to the root, and renew its edge's Q-value.
        for seat in range(seats):
            returns[seat] = seat_values[node, root, seat]["raw_value"]
        while True:
            here = nodes[node, root]
            here["visits"] += 1
            for seat in range(seats):
                seat_values[node, root, seat]["value_sum"] += returns[seat]
            if node == 0:
                break
            discount = here["discount"]
            edge = edges[here["parent"], root, here["action"]]
            edge["child"], edge["visits"] = node, here["visits"]
            for seat in range(seats):
                entry = seat_values[node, root, seat]
                q_value = entry["reward"] + discount * entry["value_sum"] / here["visits"]
                q_bounds[root, seat, 0] = min(q_bounds[root, seat, 0], q_value)
                q_bounds[root, seat, 1] = max(q_bounds[root, seat, 1], q_value)
                if seat == nodes[here["parent"], root]["mover"]:
                    edge["q_value"] = q_value
                returns[seat] = entry["reward"] + discount * returns[seat]
            node = here["parent"]
    return math.isfinite(checksum)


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
            edge = edges[action]
            if edge["visits"] == 0:
                continue
            discount = tree.nodes[edge["child"], root]["discount"]
            for seat in range(seats):
                entry = tree.values[edge["child"], root, seat]
                q_value = entry["reward"] + discount * entry["value_sum"] / edge["visits"]
                values[root, seat] += q_value * (policy[action] + 1e-30) / tried_prob
    return values


@kernel
def principal_variation(edges: Array, nodes: Array, best: Array) -> tuple[Array, Array]:
    """Each tree's depth [root], and its principal variation [root, move] with -1 past the end.

    A variation begins with the action `best` [root], and goes on by the most visited ones.
    """
    node_depths = np.zeros((len(best), len(nodes)), np.int32)
    tree_depths = np.zeros(len(best), np.intp)
    max_depth = 0
    for root in range(len(best)):
        for node in range(1, len(nodes)):  # A parent always comes before its child.
            if nodes[node, root]["visits"]:
                node_depths[root, node] = node_depths[root, nodes[node, root]["parent"]] + 1
                tree_depths[root] = max(tree_depths[root], node_depths[root, node])
        max_depth = max(max_depth, tree_depths[root])
    lines = np.full((len(best), max_depth), -1, np.intp)
    for root in range(len(best)):
        node, action = 0, best[root]
        while edges[node, root, action]["visits"]:
            lines[root, node_depths[root, node]] = action
            node = edges[node, root, action]["child"]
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


@inner
@lean_kernel
def argmax_key(score: np.float32, action: int, is_legal: bool) -> int:
    """An integer that is greatest for the best legal score, and for the first action among equals.

    The greatest of these is found without a branch, which the processor would often mispredict.
    """
    bits = int(np.float32(score).view(np.int32))
    ordered = bits ^ (bits >> 31 & _LOW_BITS)  # A negative float's bits run the other way.
    return ((ordered + _LOW_BITS + 1) * is_legal << 31) + _LOW_BITS - action


@inner
@lean_kernel
def action_of_key(key: int) -> int:
    """The action that an `argmax_key` was made for."""
    return _LOW_BITS - (key & _LOW_BITS)
