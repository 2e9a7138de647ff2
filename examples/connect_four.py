"""Connect Four as a compiled game. Train on it with:

randori train alphazero examples/connect_four.py:ConnectFour --seconds 90
"""

import numpy as np
from gymnasium.spaces import Box

from randori import Board
from randori.toolkit import CompiledGame


class ConnectFour(CompiledGame):
    perfect_information = True
    return_range = (-1, 1)

    def __init__(self, rows=6, columns=7):
        self.rows, self.columns = rows, columns
        self.actions = columns
        self.observation_space = Box(0, 1, (2, rows, columns), np.int8)

    def reset(self):
        self.discs = np.zeros((2, self.rows, self.columns), np.int8)  # [seat, row, column]
        self.moves = 0

    def step(self, column, rewards):
        seat, row = self.to_move(), self.rows - 1  # Row 0 is at the top.
        while self.discs[0, row, column] or self.discs[1, row, column]:
            row -= 1
        self.discs[seat, row, column] = 1
        self.moves += 1
        for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
            ahead = self.run(seat, row, column, down, across)
            if ahead + 1 + self.run(seat, row, column, -down, -across) >= 4:
                rewards[seat], rewards[1 - seat] = 1, -1
                return True
        return self.moves == self.rows * self.columns

    def run(self, seat, row, column, down, across):
        """How many of the seat's discs follow a cell in one direction."""
        for count in range(3):
            row, column = row + down, column + across
            on_board = 0 <= row < self.rows and 0 <= column < self.columns
            if not (on_board and self.discs[seat, row, column]):
                return count
        return 3

    def legal_actions(self, mask):
        for column in range(self.columns):
            mask[column] = self.discs[0, 0, column] + self.discs[1, 0, column] == 0

    def to_move(self):
        return self.moves % 2

    def observe(self, observation):
        seat = self.to_move()
        for row in range(self.rows):
            for column in range(self.columns):
                observation[0, row, column] = self.discs[seat, row, column]
                observation[1, row, column] = self.discs[1 - seat, row, column]

    def symmetries(self):
        cells = np.arange(self.discs.size).reshape(self.discs.shape)
        return [(cells[:, :, ::-1], np.arange(self.columns)[::-1])]

    def draw_board(self):
        return Board(self.discs[0] + 2 * self.discs[1] - 1, clicks="columns")

    def render(self):
        rows = np.array(list(".XO"))[self.discs[0] + 2 * self.discs[1]]
        return "\n".join(" ".join(map(str, row)) for row in [*rows, range(self.columns)])
