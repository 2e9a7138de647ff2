"""A batch of search trees in preallocated arrays, and the compiled steps that grow them.

Each root has a tree of its own, and simulation number n adds node n to it. Values and rewards have
an entry for each seat, and a node's actions are judged by the entry of the seat that moves there.
So nothing assumes that turns alternate, or that one seat's gain is another's loss.

An action's worth is divided by the span of the worths that its tree has seen for that seat. That is
min-max normalisation, less a shift that changes no choice.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from randori.base.kernels import inner, kernel, lean_kernel
from randori.base.types import Array
from randori.envs.game_state import OVER
from randori.maths.elementary import exp

# `child` is 0 until the action is tried. `worth` is its reward plus its child's discounted mean.
_EDGE = np.dtype(
    [("child", "i4"), ("visits", "i4"), ("logit", "f4"), ("prior", "f4"), ("worth", "f4")],
    align=True,
)
# `action` leads to it from `parent`. Its `visits` include the one that added it.
_NODE = np.dtype([(name, "i4") for name in ("mover", "parent", "action", "visits")], align=True)
# The `reward` for reaching it, the model's `estimate` from there on, and the `total` of its visits.
_SHARE = np.dtype([("reward", "f4"), ("estimate", "f4"), ("total", "f8")], align=True)

_PUCT_BASE = 19652  # Schrittwieser et al., 2020
_MIN_VISITS = 50  # c_visit in Danihelka et al., 2022
_LOW = 2**31 - 1


class Tree(NamedTuple):
    """The arrays of a batch of trees."""

    edges: Array  # [node, root, action]
    nodes: Array  # [node, root]
    shares: Array  # [node, root, seat]
    bounds: Array  # [root, seat, 2] the least and the greatest worth so far
    carried: Array  # [seat] a workspace, as are the next two
    scores: Array  # [action]
    pending: Array  # [root]
    urges: Array  # [visits, 2] the parts of PUCT's weight that depend on a node's visits alone

    @classmethod
    def allocate(cls, roots: int, nodes: int, actions: int, seats: int) -> Self:
        """Room for empty trees. A node's entries are written when it is added."""
        return cls(
            np.empty((nodes, roots, actions), _EDGE),
            np.zeros((nodes, roots), _NODE),
            np.empty((nodes, roots, seats), _SHARE),
            np.empty((roots, seats, 2)),
            np.empty(seats),
            np.empty(actions, np.float32),
            np.empty(roots, np.uintp),
            _urges(nodes),
        )

    @staticmethod
    def node_bytes(actions: int, seats: int) -> int:
        """The size of one node."""
        return actions * _EDGE.itemsize + _NODE.itemsize + seats * _SHARE.itemsize


def _urges(nodes: int) -> Array:
    visits = np.arange(nodes + 1)
    return np.stack([np.sqrt(visits), np.log((visits + _PUCT_BASE + 1) / _PUCT_BASE)], axis=1)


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
    """Add node `new` to each tree, and carry its value to the root. Returns whether all is finite.

    Where the action has led to a game's end before, that node is visited again instead.
    """
    edges, nodes, shares, bounds, carried = tree[:5]
    seats, check = shares.shape[2], 0.0
    for root in range(edges.shape[1]):
        node = edges[parents[root], root, actions[root]]["child"] if new else 0
        if node == 0:
            node = new
            check += priors[root, 0]
            for action in range(priors.shape[1]):
                edge = edges[node, root, action]
                edge["child"], edge["visits"], edge["worth"] = 0, 0, 0
                edge["logit"], edge["prior"] = logits[root, action], priors[root, action]
            added = nodes[node, root]
            added["mover"] = movers[root]
            added["parent"], added["action"] = parents[root], actions[root]
            for seat in range(seats):
                share = shares[node, root, seat]
                share["reward"], share["estimate"] = rewards[root, seat], values[root, seat]
                share["total"] = 0
                check += values[root, seat] + rewards[root, seat]
                if new == 0:
                    bounds[root, seat, 0] = bounds[root, seat, 1] = values[root, seat]
        for seat in range(seats):
            carried[seat] = shares[node, root, seat]["estimate"]
        while True:
            here = nodes[node, root]
            here["visits"] += 1
            for seat in range(seats):
                shares[node, root, seat]["total"] += carried[seat]
            if node == 0:
                break
            edge = edges[here["parent"], root, here["action"]]
            edge["child"], edge["visits"] = node, here["visits"]
            for seat in range(seats):
                share = shares[node, root, seat]
                worth = share["reward"] + gamma * share["total"] / here["visits"]
                bounds[root, seat, 0] = min(bounds[root, seat, 0], worth)
                bounds[root, seat, 1] = max(bounds[root, seat, 1], worth)
                if seat == nodes[here["parent"], root]["mover"]:
                    edge["worth"] = worth
                carried[seat] = share["reward"] + gamma * carried[seat]
            node = here["parent"]
    return math.isfinite(check)


@lean_kernel
def select(
    tree: Tree,
    min_span: float,
    weight: float,
    noise: Array,
    wanted: Array,
    parents: Array,
    actions: Array,
) -> None:
    """Write the node and the action [root] at which each tree is to grow next.

    With no rows of `noise` the rule is PUCT, and `weight` is that of the priors. Otherwise it is
    Gumbel's, `weight` is that of the worths, and each root tries the best of its actions that have
    had `wanted` [root] visits.
    """
    edges, nodes, shares, bounds, _, scores, pending, urges = tree
    count = edges.shape[1]
    for root in range(count):
        pending[root], parents[root] = root, 0
    while count:  # All go down a level at a time, so that their waits for memory overlap.
        for i in range(count):
            root = pending[i]
            node = np.uintp(parents[root])
            here, options = nodes[node, root], edges[node, root]
            seat, visits = np.uintp(here["mover"]), np.uintp(here["visits"])
            share, span = shares[node, root, seat], _span(bounds, root, seat, min_span)
            if len(noise) == 0:
                urge = span * urges[visits, 0] * (weight + urges[visits, 1])
                actions[root] = _max_promising(options, share["total"] / here["visits"], urge)
                continue
            _improve(options, share["estimate"], weight / span, scores)
            if node == 0:
                actions[root] = _best_with(options, scores, noise[root], wanted[root], wanted[root])
            else:
                actions[root] = _max_owed(options, scores, here["visits"])
        left, count = count, 0
        for i in range(left):
            root = pending[i]
            child = edges[parents[root], root, actions[root]]["child"]
            goes_on = (child != 0) & (nodes[child, root]["mover"] != OVER)
            parents[root] += goes_on * (child - parents[root])
            pending[count] = root
            count += goes_on


@kernel
def root_summary(
    tree: Tree,
    min_span: float,
    weight: float,
    noise: Array,
    gamma: float,
) -> tuple[Array, Array, Array]:
    """Each root's improved policy [root, action], best action [root] and value [root, seat].

    The arguments are as in `descend`. The value is that of following the policy, as far as the
    tried actions tell.
    """
    edges, nodes, shares, bounds = tree[:4]
    _, roots, width = edges.shape
    policies, best = np.zeros((roots, width), np.float32), np.zeros(roots, np.intp)
    values = np.zeros((roots, shares.shape[2]), np.float32)
    for root in range(roots):
        options, policy, seat = edges[0, root], policies[root], nodes[0, root]["mover"]
        best[root] = _max_visited(options)
        if len(noise):
            span = _span(bounds, root, seat, min_span)
            _improve(options, shares[0, root, seat]["estimate"], weight / span, policy)
            # The simulations may have run out in the middle of a round.
            most = options[best[root]]["visits"]
            best[root] = _best_with(options, policy, noise[root], max(most - 1, 1), most)
            _normalise(policy)
        else:
            for action in range(width):
                policy[action] = options[action]["visits"] / (nodes[0, root]["visits"] - 1)
        tried = 0.0
        for action in range(width):
            tried += (policy[action] + 1e-30) * (options[action]["visits"] > 0)
        for action in range(width):
            edge = options[action]
            for each in range(shares.shape[2] if edge["visits"] else 0):
                share = shares[edge["child"], root, each]
                worth = share["reward"] + gamma * share["total"] / edge["visits"]
                values[root, each] += worth * (policy[action] + 1e-30) / tried
    return policies, best, values


@kernel
def principal_variation(edges: Array, nodes: Array, best: Array) -> tuple[Array, Array]:
    """Each tree's depth [root], and its principal line [root, move] with -1 past the end.

    A line begins with `best`, and goes on by the most visited actions.
    """
    depths = np.zeros((len(best), len(nodes)), np.int32)
    deepest = np.zeros(len(best), np.intp)
    longest = 0
    for root in range(len(best)):
        for node in range(1, len(nodes)):
            if nodes[node, root]["visits"]:
                depths[root, node] = depths[root, nodes[node, root]["parent"]] + 1
                deepest[root] = max(deepest[root], depths[root, node])
        longest = max(longest, deepest[root])
    lines = np.full((len(best), longest), -1, np.intp)
    for root in range(len(best)):
        node, action = 0, best[root]
        while edges[node, root, action]["visits"]:
            lines[root, depths[root, node]] = action
            node = edges[node, root, action]["child"]
            action = _max_visited(edges[node, root])
    return deepest, lines


@inner
@lean_kernel
def _span(bounds: Array, root: int, seat: int | np.uintp, least: float) -> float:
    return max(float(bounds[root, seat, 1] - bounds[root, seat, 0]), least)


@inner
@lean_kernel
def _max_promising(options: Array, mean: float, urge: float) -> int:
    """PUCT. An untried action is taken to be worth the node's `mean`."""
    best, untried, weight = 0, np.float32(mean), np.float32(urge)
    for action in range(len(options)):
        edge = options[action]
        worth = edge["worth"] + untried * np.float32(edge["visits"] == 0)  # Its own is then 0.
        score = worth + weight * edge["prior"] / np.float32(1 + edge["visits"])
        best = max(best, _rank(score, action, edge["logit"] > -np.inf))
    return _action_in(best)


@inner
@lean_kernel
def _rank(score: np.float32, action: int, allowed: bool) -> int:
    """A whole number that is greatest for the best allowed score, and the first among equals.

    The greatest of these is found without a branch, which would mostly be guessed wrongly.
    """
    bits = int(np.float32(score).view(np.int32))
    ordered = bits ^ (bits >> 31 & _LOW)  # A negative float's bits run the other way.
    return ((ordered + _LOW + 1) * allowed << 31) + _LOW - action


@inner
@lean_kernel
def _action_in(rank: int) -> int:
    return _LOW - (rank & _LOW)


@inner
@lean_kernel
def _improve(options: Array, estimate: float, scale: float, scores: Array) -> None:
    """Write the improved policy's logits: the prior's, plus the scaled completed worths.

    An untried action is given a mixture of the node's own `estimate` and the tried ones' worths.
    """
    visits, most, tried, expected = 0, 0, 0.0, 0.0
    for action in range(len(options)):
        edge = options[action]
        visits, most = visits + edge["visits"], max(most, edge["visits"])
        weight = (edge["prior"] + 1e-30) * (edge["visits"] > 0)
        tried, expected = tried + weight, expected + weight * edge["worth"]
    mixed = (estimate + visits * expected / tried) / (1 + visits) if visits else estimate
    for action in range(len(options)):
        edge = options[action]
        gain = (edge["worth"] - mixed) * (edge["visits"] > 0)
        scores[action] = edge["logit"] + (_MIN_VISITS + most) * scale * gain


@inner
@lean_kernel
def _best_with(options: Array, scores: Array, noise: Array, fewest: int, most: int) -> int:
    best, highest = 0, -math.inf
    for action in range(len(options)):
        score = scores[action] + noise[action]
        if fewest <= options[action]["visits"] <= most and score > highest:
            best, highest = action, score
    return best


@inner
@lean_kernel
def _max_owed(options: Array, scores: Array, visits: int) -> int:
    """The action whose share of the visits is furthest below its improved probability."""
    _normalise(scores)
    best = 0
    for action in range(len(options)):
        owed = scores[action] * np.float32(visits) - np.float32(options[action]["visits"])
        best = max(best, _rank(owed, action, options[action]["logit"] > -np.inf))
    return _action_in(best)


@inner
@lean_kernel
def _max_visited(options: Array) -> int:
    best = 0
    for action in range(len(options)):
        edge, leader = options[action], options[best]
        if (edge["visits"], edge["worth"]) > (leader["visits"], leader["worth"]):
            best = action
    return best


@inner
@lean_kernel
def _normalise(scores: Array) -> None:
    """Turn logits into probabilities."""
    largest, total = np.float32(-np.inf), np.float32(0)
    for action in range(len(scores)):
        largest = max(largest, scores[action])
    for action in range(len(scores)):
        scores[action] = exp(scores[action] - largest)
        total += scores[action]
    for action in range(len(scores)):
        scores[action] /= total
