"""The PUCT search rule of AlphaZero and MuZero (Schrittwieser et al., 2020).

A node picks the action with the greatest

    Q(a) + prior(a) sqrt(N) / (1 + N(a)) (c1 + log((N + c2 + 1) / c2)),

and the improved policy is the root's visit counts. Here an untried action has its node's mean value
as its Q-value, where MuZero gives it the least that has been seen.
"""

import numpy as np

from randori.base.kernels import kernel, lean_inline, lean_kernel
from randori.base.simd import LANES, where
from randori.base.types import Array
from randori.maths.sampling import dirichlet, sample_categorical
from randori.search.selection import best_action, better, if_legal, likeliest, load_edges, no_best
from randori.search.tree import Tree, begin_descent, descend, most_visited, q_range

_C2 = 19652


class PUCT:
    """A `SearchRule` for `tree`, whose roots have been added. `prior_weight` is c1.

    With a `temperature` it explores: the roots' priors get Dirichlet noise, and the action
    is sampled in proportion to N(a) ** (1 / temperature).
    """

    def __init__(
        self,
        tree: Tree,
        legal: Array,
        rng_states: Array,
        temperature: float | None,
        *,
        min_q_range: float,
        prior_weight: float,
        noise_share: float,
        noise_alpha: float,
    ) -> None:
        self._tree = tree
        self._rng_states = rng_states
        self._temperature = temperature
        self._min_q_range = float(min_q_range)
        self._c1 = float(prior_weight)
        visits = np.arange(len(tree.nodes) + 1)
        # [N, 2] the square root and the logarithm in the formula
        self._visit_terms = np.stack([np.sqrt(visits), np.log((visits + _C2 + 1) / _C2)], axis=1)
        if temperature is not None:
            priors = tree.edges["prior"][0]
            priors += noise_share * (dirichlet(legal, noise_alpha, rng_states) - priors)

    def select(self, simulation: int, parents: Array, actions: Array) -> None:
        _select(self._tree, self._min_q_range, self._c1, self._visit_terms, parents, actions)

    def finish(self) -> tuple[Array, Array]:
        policies, actions = _visit_policies(self._tree.edges, self._tree.nodes)
        if self._temperature:
            weights = (policies / policies.max(1, keepdims=True)) ** (1 / self._temperature)
            actions = sample_categorical(weights, self._rng_states)
        return policies, actions


@lean_kernel
def _select(
    tree: Tree, min_q_range: float, c1: float, visit_terms: Array, parents: Array, actions: Array
) -> None:
    edges, nodes, values, q_bounds, active = tree[:5]
    count = begin_descent(active, parents)
    while count:
        for i in range(count):
            root = active[i]
            node = np.uintp(parents[root])  # An unsigned index needs no check for wrapping round.
            here = nodes[node, root]
            if here["visits"] == 1:  # With no Q-value yet, only the prior counts.
                actions[root] = likeliest(edges[node, root])
                continue
            seat, visits = np.uintp(here["mover"]), np.uintp(here["visits"])
            mean_value = values[node, root, seat]["value_sum"] / here["visits"]
            # Scaling the bonus up by the range is the same as normalising every Q-value.
            scale = q_range(q_bounds, root, seat, min_q_range)
            bonus_weight = scale * visit_terms[visits, 0] * (c1 + visit_terms[visits, 1])
            actions[root] = _action(edges[node, root], mean_value, bonus_weight)
        count = descend(tree, count, parents, actions)


@lean_inline
def _action(edges: Array, mean_value: float, bonus_weight: float) -> int:
    best = no_best()
    for first in range(0, len(edges), LANES):
        visits, logits, priors, q_values = load_edges(edges, first)
        scores = where(visits, q_values, mean_value) + bonus_weight * priors / (1 + visits)
        best = better(best, if_legal(scores, logits), first)
    return best_action(best)


@kernel
def _visit_policies(edges: Array, nodes: Array) -> tuple[Array, Array]:
    """Each action's share of its root's visits [root, action], and the most visited [root]."""
    _, roots, num_actions = edges.shape
    policies = np.zeros((roots, num_actions), np.float32)
    best = np.zeros(roots, np.intp)
    for root in range(roots):
        best[root] = most_visited(edges[0, root])
        simulations = nodes[0, root]["visits"] - 1
        for action in range(num_actions):
            policies[root, action] = edges[0, root, action]["visits"] / simulations
    return policies, best
