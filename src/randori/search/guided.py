"""Tree search that a model guides, for a batch of roots at once.

There is one search. A `Model` gives it priors, values and rewards, and is all that it knows of the
game. A `SearchRule` picks the actions at decision nodes, and makes the improved policy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from randori.base.errors import DivergedError
from randori.base.types import Array
from randori.maths.sampling import NO_MASKS, softmax
from randori.search.gumbel import Gumbel
from randori.search.puct import PUCT
from randori.search.tree import (
    Tree,
    expand_and_backup,
    principal_variation,
    root_values,
    write_draws,
)

NO_SPANS = np.zeros((0, 2))


class ModelOutput(NamedTuple):
    """One new node for each root. The floats are float32."""

    logits: Array  # [root, action] of the prior, with -inf where an action is known to be illegal
    values: Array  # [root, seat] the expected return from the node on
    rewards: Array  # [root, seat] for reaching it
    movers: Array  # [root] the seat to move at a decision node, or OVER at a terminal one
    # [root, 2] float64: the draws that give the same node, as in `randori.envs.chance`. A model
    # with no chance in it gives no rows.
    spans: Array = NO_SPANS


class Model(Protocol):
    """A game as a search sees it, by its real rules or learned ones. It keeps the nodes' states."""

    has_chance: bool  # Whether it may. If not, its `draws` mean nothing.

    def roots(self) -> ModelOutput:
        """Node 0 of each tree."""

    def expand(self, parents: Array, actions: Array, draws: Array, node: int) -> ModelOutput:
        """The nodes that `actions` lead to from `parents`, to be kept as `node`.

        `draws`, from [0, 1), settle any chance in the moves. All three are [root].
        """


class SearchRule(Protocol):
    """A way to pick actions, made for one batch of trees."""

    def select(self, simulation: int, parents: Array, actions: Array) -> None:
        """Descend each tree, and write the node [root] and the action [root] to expand."""

    def finish(self) -> tuple[Array, Array]:
        """The improved policies [root, action], and the actions to play [root]."""


@dataclass(frozen=True)
class SearchConfig:
    """The settings of a search, under their own names. An agent stores them."""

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
    """The results of a batch of searches. Actions are counted from 0."""

    actions: Array  # [root] to play
    policies: Array  # [root, action] the improved policy
    values: Array  # [root, seat] of following that policy
    visits: Array  # [root, action]
    depths: Array  # [root] of the deepest node
    lines: Array  # [root, move] the principal variation up to any chance, and then -1

    @classmethod
    def join(cls, parts: Sequence["SearchOutput"]) -> "SearchOutput":
        """The roots of all of `parts`."""
        *columns, lines = zip(*parts, strict=True)
        longest = max(each.shape[1] for each in lines)
        padded = [np.pad(a, [(0, 0), (0, longest - a.shape[1])], constant_values=-1) for a in lines]
        return cls._make(map(np.concatenate, [*columns, padded]))


def search(
    model: Model,
    config: SearchConfig,
    min_q_range: float,
    rng_states: Array,
    temperature: float | None = None,
) -> SearchOutput:
    """Search from each of the model's roots, with one call to it for each simulation.

    Normalising never divides Q-values by less than `min_q_range`. With a `temperature` the search
    explores, drawing from each root's own entry of `rng_states`. With none it is random only if
    the model has chance, and `rng_states` do not change.
    """
    roots = model.roots()
    num_roots, num_actions = roots.logits.shape
    tree = Tree.allocate(num_roots, config.simulations + 1, num_actions, roots.values.shape[1])
    tree.seeds[:] = rng_states.view(np.int64)
    parents, actions = np.zeros((2, num_roots), np.intp)
    gamma = float(config.gamma)
    action_edges = np.array([0, num_actions])

    def add(output: ModelOutput, node: int) -> None:
        priors, _ = softmax(output.logits, NO_MASKS, action_edges)
        if not expand_and_backup(tree, priors, *output, parents, actions, node, gamma):
            raise DivergedError("the network's output")

    add(roots, 0)
    rule = _make_rule(config, tree, roots.logits > -np.inf, rng_states, temperature, min_q_range)
    for simulation in range(config.simulations):
        rule.select(simulation, parents, actions)
        if model.has_chance:
            write_draws(tree, parents, actions)
        add(model.expand(parents, actions, tree.draws, simulation + 1), simulation + 1)

    policies, best = rule.finish()
    depths, lines = principal_variation(tree.edges, tree.nodes, best)
    visits = tree.edges["visits"][0].copy()
    return SearchOutput(best, policies, root_values(tree, policies), visits, depths, lines)


def _make_rule(
    config: SearchConfig,
    tree: Tree,
    legal: Array,
    rng_states: Array,
    temperature: float | None,
    min_q_range: float,
) -> SearchRule:
    common = tree, legal, rng_states, temperature
    if config.search == "gumbel":
        return Gumbel(
            *common, min_q_range=min_q_range, q_weight=config.q_weight, considered=config.considered
        )
    return PUCT(
        *common,
        min_q_range=min_q_range,
        prior_weight=config.prior_weight,
        noise_share=config.noise_share,
        noise_alpha=config.noise_alpha,
    )
