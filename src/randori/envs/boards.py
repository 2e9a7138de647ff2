"""Two-player games of making a line, on bitboards. The same rules run in Python and in kernels.

A cell's bit is `column * (rows + 1) + height`. An extra bit above each column stays empty, so a
line never wraps round.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from randori.base.kernels import share_methods
from randori.base.types import Array
from randori.envs.chance import CERTAIN, Span
from randori.envs.game_state import OVER
from randori.maths.rng import uniform


class Board(NamedTuple):
    """An immutable board position, which implements `GameState`. Seat 0 moves first."""

    rows: int
    columns: int
    line: int  # The length that wins.
    falls: int  # 1 if an action is a column to drop into, and 0 if it is a cell, counted by rows.
    mine: int = 0  # The cells of the seat whose turn it is.
    theirs: int = 0  # The opponent's cells.
    moves: int = 0  # The number of moves made so far.
    won: int = 0  # 1 if the last move made a line.

    def actions(self) -> int:
        """The size of the action space."""
        return self.columns if self.falls else self.rows * self.columns

    def bit(self, row: int, column: int) -> int:
        """The bit of a cell. Row 0 is at the top."""
        return 1 << (column * (self.rows + 1) + self.rows - 1 - row)

    def cell(self, action: int) -> int:
        """The bit that `action` would fill, or 0 if it is illegal."""
        taken = self.mine | self.theirs
        if not self.falls:
            return self.bit(action // self.columns, action % self.columns) & ~taken
        # Adding the column's bottom bit carries up to its lowest empty cell.
        bottom = self.bit(self.rows - 1, action)
        return (taken + bottom) & ((bottom << self.rows) - bottom)

    def mover(self) -> int:
        return OVER if self.won or self.moves == self.rows * self.columns else self.moves & 1

    def legal(self) -> list[int]:
        return [action for action in range(self.actions()) if self.cell(action)]

    def chances(self) -> list[float]:
        return [1.0]

    def after(self, action: int) -> "Board":
        mine = self.mine | self.cell(action)
        won = 0
        # The strides are vertical, diagonal, horizontal and the other diagonal. Each shift keeps
        # the cells that start a run that is one longer.
        for stride in (1, self.rows, self.rows + 1, self.rows + 2):
            starts = mine
            for _ in range(self.line - 1):
                starts &= starts >> stride
            won |= starts
        rows, columns, line, falls = self[:4]
        return Board(rows, columns, line, falls, self.theirs, mine, self.moves + 1, int(won != 0))

    def sample(self, action: int, draw: float) -> "Board":
        return self.after(action)

    def span(self) -> Span:
        return CERTAIN

    def payoff(self, seat: int) -> float:
        return float(-self.won if seat == self.moves & 1 else self.won)

    def playout(self, rng_states: Array, row: int) -> "Board":
        board = self
        while board.mover() != OVER:
            action = int(uniform(rng_states, row) * board.actions())
            if board.cell(action):  # An illegal action is sampled again.
                board = board.after(action)
        return board

    def draw(self, planes: Array, seat: int) -> None:
        """Write `planes` [2, row, column]: the cells of `seat`, then the other's."""
        mover_plane = int(seat != self.moves & 1)
        for row in range(self.rows):
            for column in range(self.columns):
                planes[mover_plane, row, column] = self.mine & self.bit(row, column) != 0
                planes[1 - mover_plane, row, column] = self.theirs & self.bit(row, column) != 0

    def observation(self) -> Array:
        planes = np.zeros((2, self.rows, self.columns), np.int8)
        self.draw(planes, self.moves & 1)
        return planes

    def knowledge(self) -> Hashable:
        return self.mine, self.theirs


share_methods(Board, "actions", "bit", "cell", "draw")
share_methods(Board, "mover", "legal", "after", "sample", "span", "payoff", "playout")
