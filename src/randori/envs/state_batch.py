"""The positions of a batch of search trees in a game that runs in Python, stepped into arrays."""

import contextlib
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from randori.base.types import Array
from randori.envs.env import SeatGroup
from randori.envs.game_state import OVER, GameState
from randori.envs.reward_components import own_weight


class Leaves(NamedTuple):
    """The newest position of each tree."""

    observations: Array  # [root, ...] or zeros where the game is over
    legal: Array  # [root, action]
    rewards: Array  # [root, seat] for reaching it
    movers: Array  # [root] a seat, or OVER
    spans: Array  # [root, 2] as in `randori.envs.chance`


class StepsStates(Protocol):
    """A batch of trees, to each of which a step adds one node. Node 0 is the root."""

    def step(self, parents: Array, actions: Array, draws: Array) -> Leaves:
        """Make `actions` with `draws` in the positions of `parents`. All three are [root]."""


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


class StateBatch:
    """`StepsStates` in this process. Rewards are weighted by `reward_weights`."""

    def __init__(
        self, roots: Sequence[GameState], group: SeatGroup, reward_weights: Mapping[str, float]
    ) -> None:
        self._group = group
        self._weights = reward_weights
        self._trees: list[list[Any]] = [[each] for each in roots]
        self._payoffs = [self._payoffs_of(roots)]  # [node][root, seat]
        # A user's game can keep its children for the next search.
        self._move = getattr(type(roots[0]), "expand", type(roots[0]).sample)

    def step(self, parents: Array, actions: Array, draws: Array) -> Leaves:
        move, count = self._move, len(parents)
        rows = zip(self._trees, parents.tolist(), actions.tolist(), draws.tolist(), strict=True)
        positions = [move(tree[parent], action, draw) for tree, parent, action, draw in rows]
        for tree, position in zip(self._trees, positions, strict=True):
            tree.append(position)

        movers = np.array([each.mover() for each in positions], np.intp)
        in_play = np.flatnonzero(movers != OVER)
        playing = [positions[row] for row in in_play.tolist()]
        observations = self._group.observations.zeros(count)
        legal = np.zeros((count, *self._group.actions.choices), bool)
        if playing:
            observations[in_play] = self._observations_of(playing)
            listed = [each.legal() for each in playing]
            columns = np.fromiter(itertools.chain.from_iterable(listed), np.intp)
            legal[in_play.repeat(list(map(len, listed))), columns] = True

        payoffs = self._payoffs_of(positions)
        before = np.array([self._payoffs[node][row] for row, node in enumerate(parents.tolist())])
        self._payoffs.append(payoffs)
        spans = np.fromiter(itertools.chain.from_iterable([p.span() for p in positions]), float)
        return Leaves(observations, legal, np.array(payoffs) - before, movers, spans.reshape(-1, 2))

    def _observations_of(self, positions: list[Any]) -> Array:
        spec = self._group.observations
        observations = spec.zeros(len(positions))
        if spec.nested:
            for row, position in enumerate(positions):
                spec.write(observations[row, ...], position.observation())
        else:
            spec.write(observations, [each.observation() for each in positions])
        return observations

    def _payoffs_of(self, positions: Sequence[Any]) -> list[list[float]]:
        seats = range(len(self._group.seats))
        payoffs = [list(map(each.payoff, seats)) for each in positions]
        if not self._weights:
            return payoffs
        weighted = own_weight(self._weights) * np.array(payoffs, float)
        for row, position in enumerate(positions):
            for name, sums in getattr(position, "components", dict)().items():
                weighted[row] += self._weights.get(name, 0.0) * sums
        return list(weighted.tolist())
