"""Tree search that a model guides, for a batch of roots at once.

There are two rules. PUCT is MuZero's (Schrittwieser et al., 2020), but for an untried action, which
is worth its node's mean and not the least that has been seen. Gumbel (Danihelka et al., 2022) draws
a few root actions without replacement and halves them until two are left, which improves the policy
even with very few simulations. Here it scales worths by the tree's span, as PUCT does.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from randori.base.errors import DivergedError
from randori.base.types import Array
from randori.maths.sampling import NO_MASKS, dirichlet, draw_from, gumbels, softmax
from randori.search.tree import Tree, expand_and_backup, principal_variation, root_summary, select


class ModelOutput(NamedTuple):
    """One new node for each root. The floats are float32."""

    logits: Array  # [root, action] of the prior, with -inf where an action is known to be illegal
    values: Array  # [root, seat] all that is to come after it
    rewards: Array  # [root, seat] for reaching it
    movers: Array  # [root] the seat that is to move, or OVER


class Model(Protocol):
    """What a search knows of a game: its real rules, or learned ones. It keeps nodes' states."""

    def roots(self) -> ModelOutput:
        """Node 0 of each tree."""

    def expand(self, parents: Array, actions: Array, node: int) -> ModelOutput:
        """Where `actions` [root] lead from the nodes `parents` [root]. Keep that as `node`."""


@dataclass(frozen=True)
class SearchConfig:
    """How to search. Each field is the setting of the same name."""

    search: str = "gumbel"
    simulations: int = 16
    gamma: float = 1.0
    considered: int = 16
    q_weight: float = 0.1
    prior_weight: float = 1.25
    noise_share: float = 0.25
    noise_alpha: float = 1.0
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # For real rules' rewards.


class SearchOutput(NamedTuple):
    """What searches found. Actions are counted from 0."""

    actions: Array  # [root] to play
    policies: Array  # [root, action] better than the priors
    values: Array  # [root, seat]
    visits: Array  # [root, action]
    depths: Array  # [root] of the deepest node
    lines: Array  # [root, move] the play that it expects, and then -1

    @classmethod
    def join(cls, parts: Sequence["SearchOutput"]) -> "SearchOutput":
        """The roots of all of `parts`."""
        *columns, lines = zip(*parts, strict=True)
        longest = max(each.shape[1] for each in lines)
        padded = [np.pad(a, [(0, 0), (0, longest - a.shape[1])], constant_values=-1) for a in lines]
        return cls._make(map(np.concatenate, [*columns, padded]))


def search(
    model: Model,
    style: SearchConfig,
    min_span: float,
    streams: Array,
    temperature: float | None = None,
) -> SearchOutput:
    """Search from each of the model's roots, with one call to it for each simulation.

    Worths that span less than `min_span` are not magnified further. With a `temperature` the
    search explores, drawing from each root's own entry of `streams`. With none it draws nothing.
    """
    first = model.roots()
    (roots, width), legal = first.logits.shape, first.logits > -np.inf
    tree = Tree.allocate(roots, style.simulations + 1, width, first.values.shape[1])
    gamma, start = float(style.gamma), np.zeros(roots, np.intp)
    _require_finite(expand_and_backup(tree, _priors(first), *first, start, start, 0, gamma))

    if style.search == "gumbel":
        noise = temperature * gumbels(streams, width) if temperature else np.zeros((roots, width))
        rule = float(min_span), float(style.q_weight), noise
        counts, which = np.unique(legal.sum(axis=1).clip(max=style.considered), return_inverse=True)
        rounds = np.stack([halving(int(count), style.simulations) for count in counts], axis=1)
        wanted = np.ascontiguousarray(rounds[:, which])
    else:
        if temperature is not None:
            priors = tree.edges["prior"][0]
            priors += style.noise_share * (dirichlet(legal, style.noise_alpha, streams) - priors)
        rule = float(min_span), float(style.prior_weight), np.zeros((0, 0))
        wanted = np.zeros((style.simulations, 0), np.intp)

    parents, actions = np.zeros((2, roots), np.intp)
    for node in range(1, style.simulations + 1):
        select(tree, *rule, wanted[node - 1], parents, actions)
        leaves = model.expand(parents, actions, node)
        _require_finite(
            expand_and_backup(tree, _priors(leaves), *leaves, parents, actions, node, gamma)
        )

    policies, best, values = root_summary(tree, *rule, gamma)
    if temperature and style.search == "puct":
        best = draw_from((policies / policies.max(1, keepdims=True)) ** (1 / temperature), streams)
    visits = tree.edges["visits"][0].copy()
    return SearchOutput(
        best, policies, values, visits, *principal_variation(tree.edges, tree.nodes, best)
    )


@functools.lru_cache(256)
def halving(actions: int, simulations: int) -> Array:
    """Sequential halving: how many visits the action of each simulation must have had before it.

    Each phase has an equal part of the simulations, and half the actions of the one before.
    """
    phases, left, done = max(math.ceil(math.log2(actions)), 1), actions, 0
    wanted: list[int] = []
    while len(wanted) < simulations:
        for _ in range(max(simulations // (phases * left), 1)):
            wanted, done = wanted + [done] * left, done + 1
        left = max(left // 2, min(left, 2))
    return np.array(wanted[:simulations], np.intp)


def _priors(leaves: ModelOutput) -> Array:
    return softmax(leaves.logits, NO_MASKS, np.array([0, leaves.logits.shape[1]]))[0]


def _require_finite(finite: bool) -> None:
    if not finite:
        raise DivergedError("the network's output")
