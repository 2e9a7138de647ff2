"""The `Model` that AlphaZero's search looks ahead with in a compiled game."""

from typing import Any

import numpy as np

from randori.agents.search_models import Simulator
from randori.base.kernels import lean_kernel
from randori.base.types import Array
from randori.envs.chance import span_of
from randori.envs.compiled_games import kernels
from randori.envs.compiled_games.position import Line, PositionBatch, explaining
from randori.envs.game_state import OVER


class CompiledSimulator(Simulator):
    """A simulator of a `CompiledGame`, in which all the roots move in one kernel."""

    def __init__(self, positions: PositionBatch, *arguments: Any) -> None:
        self._definition = positions.definition
        self.has_chance = self._definition.has_chance
        super().__init__(*arguments)
        self._positions = positions
        roots = len(positions.records)
        self._records = np.empty((self._nodes, roots), self._definition.record)
        self._records[0] = positions.records
        self._moves = np.zeros((self._nodes, roots, 2), np.int32)  # Parent and action.
        self._current = np.zeros(1, np.int64)  # The root that the kernel is at.

    def _move(self, parents: Array, actions: Array, draws: Array, node: int) -> None:
        inputs = parents, actions, draws, node, self._own_weight
        outputs = self._observations, self._legal, self._rewards, self._movers, self._spans
        with explaining(self._definition, lambda: self._line(node, int(self._current[0]))):
            _move_roots(self._records, self._moves, *inputs, *outputs, self._current)

    def _line(self, node: int, root: int) -> Line:
        actions = []
        while node:
            node, action = self._moves[node, root].tolist()
            actions.append(action)
        return Line(actions[::-1], self._positions.line(root))


@lean_kernel
def _move_roots(
    records: Array,
    moves: Array,
    parents: Array,
    actions: Array,
    draws: Array,
    node: int,
    reward_weight: float,
    observations: Array,
    legal: Array,
    rewards: Array,
    movers: Array,
    spans: Array,
    current: Array,
) -> None:
    """Make each root's move, keep it as `node`, and write `observations` to `spans`."""
    for root in range(len(parents)):
        current[0] = root
        moves[node, root, 0], moves[node, root, 1] = parents[root], actions[root]
        records[node, root] = records[parents[root], root]
        record = records[node, root]
        kernels.move(record, actions[root], draws[root])
        movers[root] = record["mover"]
        if record["mover"] != OVER:
            kernels.observe(record, observations[root])
        for action in range(legal.shape[1]):
            legal[root, action] = record["mask"][action]
        for seat in range(rewards.shape[1]):
            rewards[root, seat] = reward_weight * record["rewards"][seat]
        if len(spans):
            spans[root, 0], spans[root, 1] = span_of(record["chance"])
