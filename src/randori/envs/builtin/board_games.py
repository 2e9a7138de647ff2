"""Tic-tac-toe and Connect Four, on bitboards.

A cell's bit is `column * (rows + 1) + height`. An extra bit above each column stays empty, so a
line never wraps round.
"""

import numpy as np
from gymnasium.spaces import Box

from randori.base.types import Array
from randori.envs.board import Board
from randori.envs.builtin import canvas
from randori.envs.compiled_games.game import CompiledGame


class BoardGame(CompiledGame):
    """The base class of two-player games that are won by making a line.

    A seat observes two planes [2, row, column]: its own pieces, then the opponent's. The reward is
    1 for a win and -1 for a loss.
    """

    rows: int
    columns: int
    line: int  # The length that wins.
    falls: bool  # Whether an action is a column to drop into, or else a cell, counted by rows.
    perfect_information = True
    return_range = (-1, 1)

    def __init__(self) -> None:
        self.actions = self.columns if self.falls else self.rows * self.columns
        self.observation_space = Box(0, 1, (2, self.rows, self.columns), np.int8)

    def reset(self) -> None:
        self.mine = self.theirs = 0  # The cells of the seat to move, and its opponent's.
        self.moves = 0

    def step(self, action: int, rewards: Array) -> bool:
        seat, mine = self.to_move(), self.mine | self.cell(action)
        self.mine, self.theirs = self.theirs, mine
        self.moves += 1
        won = 0
        # The strides are vertical, diagonal, horizontal and the other diagonal. Each shift keeps
        # the cells that start a run that is one longer.
        for stride in (1, self.rows, self.rows + 1, self.rows + 2):
            starts = mine
            for _ in range(self.line - 1):
                starts &= starts >> stride
            won |= starts
        if won:
            rewards[seat], rewards[1 - seat] = 1, -1
        return won != 0 or self.moves == self.rows * self.columns

    def legal_actions(self, mask: Array) -> None:
        taken = self.mine | self.theirs
        for action in range(self.actions):  # A column is open if its cell in row 0 is empty.
            mask[action] = taken & self.bit(action // self.columns, action % self.columns) == 0

    def to_move(self) -> int:
        return self.moves & 1

    def observe(self, observation: Array) -> None:
        mine, theirs = self.mine, self.theirs
        for row in range(self.rows):
            for column in range(self.columns):
                observation[0, row, column] = mine & self.bit(row, column) != 0
                observation[1, row, column] = theirs & self.bit(row, column) != 0

    def bit(self, row: int, column: int) -> int:
        """The bit of a cell. Row 0 is at the top."""
        return 1 << (column * (self.rows + 1) + self.rows - 1 - row)

    def cell(self, action: int) -> int:
        """The bit that `action` fills."""
        if not self.falls:
            return self.bit(action // self.columns, action % self.columns)
        # Adding the column's bottom bit carries up to its lowest empty cell.
        taken = self.mine | self.theirs
        return (taken + self.bit(self.rows - 1, action)) & ~taken

    def symmetries(self) -> list[tuple[list[int], list[int]]]:
        cells = np.arange(2 * self.rows * self.columns).reshape(2, self.rows, self.columns)
        # With gravity only the mirror image is equivalent; without it, the rotations are too.
        rotations = [np.rot90(cells, turns, (1, 2)) for turns in range(1 if self.falls else 4)]
        permutations = [
            each.ravel().tolist() for planes in rotations for each in (planes, planes[:, :, ::-1])
        ]
        return [(each, each[: self.actions]) for each in permutations]

    def render(self) -> str:
        owners = self._owners()
        free = "." * owners.size if self.falls else "".join(map(str, range(owners.size)))
        marks = [(free[cell], "X", "O")[owner] for cell, owner in enumerate(owners.flat)]
        rows = np.reshape(marks, owners.shape).tolist()
        if self.falls:
            rows.append(range(self.columns))
        return "\n".join(" ".join(map(str, row)) for row in rows)

    def draw_board(self) -> Board:
        return Board(self._owners() - 1, "columns" if self.falls else "cells")

    def picture(self) -> Array:
        image = canvas.Canvas((0, -self.rows), (self.columns, 0), 48)
        for (row, column), owner in np.ndenumerate(self._owners()):
            colour = (canvas.FAINT, canvas.RED, canvas.BLUE)[owner]
            image.disc((column + 0.5, -row - 0.5), 0.42, colour)
        return image.picture()

    def _owners(self) -> Array:
        """The owner of each cell [row, column]: 0 if it is empty, and otherwise the seat plus 1."""
        planes = np.zeros((2, self.rows, self.columns), np.int8)
        self.observe(planes)
        return np.asarray(planes[self.to_move()] + 2 * planes[1 - self.to_move()])


class TicTacToe(BoardGame):
    """Three in a row. The cells are numbered 0 to 8 by rows."""

    rows = columns = line = 3
    falls = False
    expert = "minimax:9"


class Connect4(BoardGame):
    """Four in a row, with pieces that fall. The columns are numbered 0 to 6."""

    rows, columns, line = 6, 7, 4
    falls = True
    expert = "mcts:5000"
