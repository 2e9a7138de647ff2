"""The `Model` that AlphaZero's search looks ahead with in a compiled game."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from randori.agents.search_models import Simulator
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.boards import Board


class BoardSimulator(Simulator):
    """A simulator of the built-in boards, on which all the roots move in one kernel."""

    def __init__(self, boards: Sequence[Board], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._template = boards[0]
        self._boards = np.empty((self._nodes, len(boards), 4), np.int64)
        self._boards[0] = [board[4:] for board in boards]

    def _move(self, parents: Array, actions: Array, draws: Array, node: int) -> None:
        outputs = self._observations, self._legal, self._rewards, self._movers
        _move_on_boards(self._template, self._boards, parents, actions, node, *outputs)
        self._rewards *= self._own_weight


@kernel
def _move_on_boards(
    template: Board,
    boards: Array,
    parents: Array,
    actions: Array,
    node: int,
    planes: Array,
    legal: Array,
    rewards: Array,
    movers: Array,
) -> None:
    """Make each root's move, and write the new boards and the last four arrays."""
    rows, columns, line, falls = template[:4]
    for root in range(len(parents)):
        mine, theirs, moves, won = boards[parents[root], root]
        board = Board(rows, columns, line, falls, mine, theirs, moves, won).after(actions[root])
        boards[node, root] = board[4:]
        board.draw(planes[root], board.moves & 1)
        for action in range(board.actions()):
            legal[root, action] = board.cell(action) != 0
        rewards[root, 0], rewards[root, 1] = board.payoff(0), board.payoff(1)
        movers[root] = board.mover()
