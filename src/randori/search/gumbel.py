"""The search rule of Gumbel MuZero (Danihelka et al., 2022).

The root samples a few actions without replacement, by adding Gumbel noise to their logits, and
sequential halving shares the simulations among them. The improved policy is the softmax of the
prior's logits plus the scaled Q-values, and other nodes pick actions so that their visits follow
it. That improves on the prior even with very few simulations. Here Q-values are normalised by the
range in the whole tree, as in PUCT, and not by that at each node.
"""

import functools
import math

import numpy as np

from randori.base.kernels import kernel, lean_inline, lean_kernel
from randori.base.types import Array
from randori.maths.elementary import exp
from randori.maths.sampling import gumbels
from randori.search.tree import (
    Tree,
    action_of_key,
    argmax_key,
    begin_descent,
    descend,
    likeliest,
    most_visited,
    q_range,
)

_C_VISIT = 50


class Gumbel:
    """A `SearchRule` for `tree`, whose roots have been added.

    `temperature` scales the Gumbel noise. In the paper `considered` is m, and `q_weight` c_scale.
    """

    def __init__(
        self,
        tree: Tree,
        legal: Array,
        rng_states: Array,
        temperature: float | None,
        *,
        min_q_range: float,
        q_weight: float,
        considered: int,
    ) -> None:
        num_actions, simulations = legal.shape[1], len(tree.nodes) - 1
        # [root, action]
        noise = (
            temperature * gumbels(rng_states, num_actions) if temperature else np.zeros(legal.shape)
        )
        self._arguments = tree, float(min_q_range), float(q_weight), noise
        self._scores = np.empty(num_actions, np.float32)  # A workspace.
        counts, which = np.unique(legal.sum(axis=1).clip(max=considered), return_inverse=True)
        schedules = np.stack([sequential_halving(int(n), simulations) for n in counts], axis=1)
        self._required_visits = np.ascontiguousarray(schedules[:, which])  # [simulation, root]

    def select(self, simulation: int, parents: Array, actions: Array) -> None:
        _select(*self._arguments, self._required_visits[simulation], self._scores, parents, actions)

    def finish(self) -> tuple[Array, Array]:
        return _improved_policies(*self._arguments)


@functools.lru_cache(256)
def sequential_halving(num_actions: int, simulations: int) -> Array:
    """The visits [simulation] that the root action of each simulation must have had before it.

    Each phase has an equal part of the simulations, and half the actions of the one before.
    """
    phases = max(math.ceil(math.log2(num_actions)), 1)
    remaining = num_actions
    visits = 0
    schedule: list[int] = []
    while len(schedule) < simulations:
        for _ in range(max(simulations // (phases * remaining), 1)):
            schedule += [visits] * remaining
            visits += 1
        remaining = max(remaining // 2, min(remaining, 2))
    return np.array(schedule[:simulations], np.intp)


@lean_kernel
def _select(
    tree: Tree,
    min_q_range: float,
    q_weight: float,
    noise: Array,
    required_visits: Array,
    scores: Array,
    parents: Array,
    actions: Array,
) -> None:
    edges, nodes, values, q_bounds, active = tree[:5]
    count = begin_descent(active, parents)
    while count:
        for i in range(count):
            root = active[i]
            node = np.uintp(parents[root])  # An unsigned index needs no check for wrapping round.
            here, own_edges = nodes[node, root], edges[node, root]
            if here["visits"] == 1 and node != 0:  # With no Q-value yet, only the prior counts.
                actions[root] = likeliest(own_edges)
                continue
            seat = np.uintp(here["mover"])
            q_scale = q_weight / q_range(q_bounds, root, seat, min_q_range)
            _improved_logits(own_edges, values[node, root, seat]["raw_value"], q_scale, scores)
            if node == 0:
                visits = required_visits[root]
                actions[root] = _root_action(own_edges, scores, noise[root], visits, visits)
            else:
                actions[root] = _interior_action(own_edges, scores, here["visits"])
        count = descend(tree, count, parents, actions)


@kernel
def _improved_policies(
    tree: Tree, min_q_range: float, q_weight: float, noise: Array
) -> tuple[Array, Array]:
    """The improved policies [root, action], and the actions [root] that survived the halving."""
    _, roots, num_actions = tree.edges.shape
    policies = np.zeros((roots, num_actions), np.float32)
    best = np.zeros(roots, np.intp)
    for root in range(roots):
        edges, policy, seat = tree.edges[0, root], policies[root], tree.nodes[0, root]["mover"]
        q_scale = q_weight / q_range(tree.q_bounds, root, seat, min_q_range)
        _improved_logits(edges, tree.values[0, root, seat]["raw_value"], q_scale, policy)
        # The simulations may have run out in the middle of a round, so allow one visit fewer.
        max_visits = edges[most_visited(edges)]["visits"]
        best[root] = _root_action(edges, policy, noise[root], max(max_visits - 1, 1), max_visits)
        _softmax_in_place(policy)
    return policies, best


@lean_inline
def _improved_logits(edges: Array, raw_value: float, q_scale: float, out: Array) -> None:
    """Write the prior's logits plus the scaled completed Q-values to `out` [action].

    An untried action is completed with a mixture of the node's `raw_value` and the tried actions'
    Q-values. That is taken from every action's, which leaves the softmax as it is. Products with
    `visits > 0` stand in for branches.
    """
    total_visits, max_visits = 0, 0
    tried_prob, weighted_q = 0.0, 0.0
    for action in range(len(edges)):
        edge = edges[action]
        total_visits += edge["visits"]
        max_visits = max(max_visits, edge["visits"])
        prob = (edge["prior"] + 1e-30) * (edge["visits"] > 0)
        tried_prob += prob
        weighted_q += prob * edge["q_value"]
    mixed_value = raw_value
    if total_visits:
        mixed_value = (raw_value + total_visits * weighted_q / tried_prob) / (1 + total_visits)
    for action in range(len(edges)):
        edge = edges[action]
        advantage = (edge["q_value"] - mixed_value) * (edge["visits"] > 0)
        out[action] = edge["logit"] + (_C_VISIT + max_visits) * q_scale * advantage


@lean_inline
def _root_action(
    edges: Array, logits: Array, noise: Array, min_visits: int, max_visits: int
) -> int:
    """The action with the greatest noisy logit, among those whose visits are in this range."""
    best, best_score = 0, -math.inf
    for action in range(len(edges)):
        score = logits[action] + noise[action]
        if min_visits <= edges[action]["visits"] <= max_visits and score > best_score:
            best, best_score = action, score
    return best


@lean_inline
def _interior_action(edges: Array, logits: Array, visits: int) -> int:
    """The action whose share of the node's `visits` is furthest below its improved probability."""
    _softmax_in_place(logits)
    probs = logits
    best = 0
    for action in range(len(edges)):
        shortfall = probs[action] * np.float32(visits) - np.float32(edges[action]["visits"])
        best = max(best, argmax_key(shortfall, action, edges[action]["logit"] > -np.inf))
    return action_of_key(best)


@lean_inline
def _softmax_in_place(logits: Array) -> None:
    largest, total = np.float32(-np.inf), np.float32(0)
    for action in range(len(logits)):
        largest = max(largest, logits[action])
    for action in range(len(logits)):
        logits[action] = exp(logits[action] - largest)
        total += logits[action]
    for action in range(len(logits)):
        logits[action] /= total
