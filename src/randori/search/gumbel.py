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

from randori.base.kernels import inner, kernel, lean_inline, lean_kernel, separate
from randori.base.reshaping import flattened
from randori.base.simd import LANES, full, greatest, load, maximum, padded, store, total, where
from randori.base.types import Array
from randori.maths.elementary import exponentiate
from randori.maths.sampling import gumbels
from randori.search.selection import best_action, better, if_legal, load_edges, no_best
from randori.search.tree import Tree, begin_descent, descend, most_visited, q_range

_C_VISIT = np.float32(50)
_TINY = np.float32(1e-30)  # So that a tried action counts even if its prior is 0.
_MIN_SPREAD, _MAX_WEIGHT = 1e-44, 1e30  # So that the scores are finite in float32.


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
        # [root, action], in whole vectors. The actions past the last count as illegal.
        noise = np.zeros((len(legal), padded(num_actions)), np.float32)
        if temperature:
            noise[:, :num_actions] = temperature * gumbels(rng_states, num_actions)
        self._num_actions = num_actions
        self._arguments = tree, float(min_q_range), float(q_weight), noise
        self._scores = np.empty_like(noise)  # A workspace.
        counts, which = np.unique(legal.sum(axis=1).clip(max=considered), return_inverse=True)
        schedules = np.stack([sequential_halving(int(n), simulations) for n in counts], axis=1)
        self._required_visits = np.ascontiguousarray(schedules[:, which])  # [simulation, root]

    def select(self, simulation: int, parents: Array, actions: Array) -> None:
        _select(*self._arguments, self._required_visits[simulation], self._scores, parents, actions)

    def finish(self) -> tuple[Array, Array]:
        best = _finish(*self._arguments, self._scores)
        weights = self._scores[:, : self._num_actions]
        return weights / weights.sum(axis=1, keepdims=True), best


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
    """Each stage is a short loop over all the trees, so that the processor overlaps them."""
    edges, nodes, _, _, active = tree[:5]
    count = begin_descent(active, parents)
    _improved_logits(tree, count, parents, min_q_range, q_weight, scores)
    for root in range(count):
        visits = required_visits[root]
        actions[root] = _root_action(edges[0, root], scores[root], noise[root], visits, visits)
    count = descend(tree, count, parents, actions)
    while count:
        _improved_logits(tree, count, parents, min_q_range, q_weight, scores)
        _unnormalised_softmax(scores[:count])
        for i in range(count):
            root = active[i]
            node = np.uintp(parents[root])  # An unsigned index needs no check for wrapping round.
            visits = nodes[node, root]["visits"]
            actions[root] = _interior_action(edges[node, root], scores[i], visits)
        count = descend(tree, count, parents, actions)


@kernel
def _finish(tree: Tree, min_q_range: float, q_weight: float, noise: Array, scores: Array) -> Array:
    """The actions [root] that survived the halving. `scores` become the unnormalised policies."""
    roots = len(scores)
    parents, best = np.empty(roots, np.intp), np.empty(roots, np.intp)
    count = begin_descent(tree.active, parents)
    _improved_logits(tree, count, parents, min_q_range, q_weight, scores)
    for root in range(roots):
        # The simulations may have run out in the middle of a round, so allow one visit fewer.
        edges = tree.edges[0, root]
        visits = edges[most_visited(edges)]["visits"]
        best[root] = _root_action(edges, scores[root], noise[root], max(visits - 1, 1), visits)
    _unnormalised_softmax(scores)
    return best


@separate
@inner
@lean_kernel
def _improved_logits(
    tree: Tree, count: int, parents: Array, min_q_range: float, q_weight: float, out: Array
) -> None:
    """Write the prior's logits plus the scaled completed Q-values to `out` [active root, action].

    They are for the `parents` [root] of the first `count` active simulations. An untried action is
    completed with a mixture of the node's raw value and the tried actions' Q-values. That is taken
    from every action's, which leaves the softmax as it is.
    """
    for i in range(count):
        root = tree.active[i]
        node = np.uintp(parents[root])
        edges, seat = tree.edges[node, root], np.uintp(tree.nodes[node, root]["mover"])
        max_visits = tried_probs = weighted_q = full(0)
        for first in range(0, len(edges), LANES):
            visits, _, priors, q_values = load_edges(edges, first)
            probs = where(visits, priors + _TINY, 0)
            max_visits = maximum(max_visits, visits)
            tried_probs = tried_probs + probs
            weighted_q = weighted_q + probs * q_values
        mean_q = total(weighted_q) / max(total(tried_probs), _TINY)
        raw_value = tree.values[node, root, seat]["raw_value"]
        mixed_value = mean_q + (raw_value - mean_q) / np.float32(tree.nodes[node, root]["visits"])
        # The range's reciprocal could overflow float32, so it is not folded into the weight.
        spread = max(q_range(tree.q_bounds, root, seat, min_q_range), _MIN_SPREAD)
        weight = min(q_weight * (_C_VISIT + greatest(max_visits)), _MAX_WEIGHT)
        for first in range(0, len(edges), LANES):
            visits, logits, _, q_values = load_edges(edges, first)
            advantages = where(visits, q_values - mixed_value, 0)
            store(out[i], first, logits + weight * (advantages / spread))


@lean_inline
def _root_action(
    edges: Array, logits: Array, noise: Array, min_visits: int, max_visits: int
) -> int:
    """The action with the greatest noisy logit, among those whose visits are in this range."""
    best = no_best()
    for first in range(0, len(edges), LANES):
        visits = load_edges(edges, first)[0]
        scores = load(logits, first) + load(noise, first)
        scores = where(min_visits > visits, -np.inf, scores)
        scores = where(visits > max_visits, -np.inf, scores)
        best = better(best, scores, first)
    return best_action(best)


@lean_inline
def _interior_action(edges: Array, weights: Array, node_visits: int) -> int:
    """The action whose share of the node's visits is furthest below its share of the `weights`."""
    sums = full(0)
    for first in range(0, len(edges), LANES):
        sums = sums + load(weights, first)
    best, total_weight = no_best(), total(sums)
    for first in range(0, len(edges), LANES):
        visits, logits, _, _ = load_edges(edges, first)
        shortfalls = load(weights, first) * node_visits - visits * total_weight
        best = better(best, if_legal(shortfalls, logits), first)
    return best_action(best)


@lean_inline
def _unnormalised_softmax(logits: Array) -> None:
    """Exponentiate `logits` [row, action] in place, less the greatest in each row."""
    for row in range(len(logits)):
        largest = full(-np.inf)
        for first in range(0, logits.shape[1], LANES):
            largest = maximum(largest, load(logits[row], first))
        for first in range(0, logits.shape[1], LANES):
            store(logits[row], first, load(logits[row], first) - greatest(largest))
    exponentiate(flattened(logits))
