"""The positions of a batch of search trees in a game that runs in Python, stepped into arrays."""

import contextlib
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.types import Array
from randori.envs.env import SeatGroup
from randori.envs.game_state import OVER, GameState
from randori.envs.reward_components import own_weight
from randori.envs.space_spec import SpaceSpec


class Leaves(NamedTuple):
    """The newest position of each tree."""

    observations: Array  # [root, ...] or zeros where the game is over
    legal: Array  # [root, action]
    rewards: Array  # [root, seat] for reaching it
    movers: Array  # [root] a seat, or OVER
    spans: Array  # [root, 2] as in `randori.envs.chance`


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off Python's garbage collector, which would scan a growing tree again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def observations_of(positions: Sequence[GameState], spec: SpaceSpec) -> Array:
    """The movers' observations [position, ...]."""
    observations = spec.zeros(len(positions))
    if spec.nested:
        for row, position in enumerate(positions):
            spec.write(observations[row, ...], position.observation())
    else:
        spec.write(observations, [each.observation() for each in positions])
    return observations


class StateBatch:
    """A batch of trees, to each of which a step adds one node. Node 0 is the root.

    Besides a `GameState`'s methods, a position has `returns` [seat], and `expand`, which is a
    `sample` that keeps the child for the next search. Rewards are weighted by `reward_weights`.
    """

    def __init__(
        self,
        roots: Sequence[GameState],
        nodes: int,
        group: SeatGroup,
        reward_weights: Mapping[str, float],
    ) -> None:
        self._group = group
        self._weights = reward_weights
        self._trees: list[list[Any]] = [[each] for each in roots]
        self._payoffs = np.empty((nodes, len(roots), len(group.seats)))
        self._payoffs[0] = self._payoffs_of(roots)

    def step(self, parents: Array, actions: Array, draws: Array) -> Leaves:
        """Make `actions` with `draws` in the positions of `parents`. All three are [root]."""
        count = len(parents)
        rows = zip(self._trees, parents.tolist(), actions.tolist(), draws.tolist(), strict=True)
        positions = [tree[parent].expand(action, draw) for tree, parent, action, draw in rows]
        for tree, position in zip(self._trees, positions, strict=True):
            tree.append(position)

        movers = np.array([each.mover() for each in positions], np.intp)
        in_play = np.flatnonzero(movers != OVER)
        playing = [positions[row] for row in in_play.tolist()]
        observations = self._group.observations.zeros(count)
        legal = np.zeros((count, *self._group.actions.choices), bool)
        if playing:
            observations[in_play] = observations_of(playing, self._group.observations)
            listed = [each.legal() for each in playing]
            columns = np.fromiter(itertools.chain.from_iterable(listed), np.intp)
            legal[in_play.repeat(list(map(len, listed))), columns] = True

        payoffs = self._payoffs[len(self._trees[0]) - 1] = self._payoffs_of(positions)
        rewards = payoffs - self._payoffs[parents, np.arange(count)]
        spans = np.fromiter(itertools.chain.from_iterable([p.span() for p in positions]), float)
        return Leaves(observations, legal, rewards, movers, spans.reshape(-1, 2))

    def _payoffs_of(self, positions: Sequence[Any]) -> Array:
        listed = itertools.chain.from_iterable([each.returns for each in positions])
        payoffs = np.fromiter(listed, float).reshape(len(positions), -1)
        if self._weights:
            payoffs *= own_weight(self._weights)
            for row, position in enumerate(positions):
                for name, sums in getattr(position, "components", dict)().items():
                    payoffs[row] += self._weights.get(name, 0.0) * sums
        return payoffs
