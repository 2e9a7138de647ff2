"""Hex, in Python and compiled. Run it as: python examples/hex_game.py

The seats take turns to claim a cell. Seat 0 must join the top to the bottom, and seat 1 the left to
the right. `Hex` is the plain statement of the rules, and `check` holds `CompiledHex` to it.
"""

import numpy as np

import randori
from randori.toolkit import CompiledGame

GAME = f"{__file__}:CompiledHex"
DIRECTIONS = (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0)


class HexBoard:
    """What the two forms share. `cells` [row, column] is 0, or the owner's seat plus 1."""

    perfect_information = True

    def __init__(self, size=7):
        self.size, self.actions = size, size * size
        self.observation_shape = 3, size, size  # Own stones, the other's, and the seat to move.

    def to_move(self):
        return self.seat

    def symmetries(self):  # A half turn.
        planes = np.arange(3 * self.actions).reshape(3, self.actions)
        return [(planes[:, ::-1].ravel(), planes[0, ::-1])]

    def action_name(self, action):
        return f"{chr(ord('a') + action % self.size)}{action // self.size + 1}"

    def draw_board(self):
        return randori.Board(self.cells - 1, shape="hex")

    def render(self):
        rows = np.array(list(".XO"))[self.cells]
        return "\n".join(" " * number + " ".join(row) for number, row in enumerate(rows))


class Hex(HexBoard, randori.Game):
    def reset(self):
        self.cells, self.seat = np.zeros((self.size, self.size), np.int8), 0
        return self.observe()

    def step(self, action):
        mover, cell = self.seat, divmod(action, self.size)
        self.cells[cell], self.seat = mover + 1, 1 - mover
        chain, waiting = {cell}, [cell]
        while waiting:
            row, column = waiting.pop()
            for near in ((row + down, column + across) for down, across in DIRECTIONS):
                on_board = min(near) >= 0 and max(near) < self.size
                if on_board and self.cells[near] == mover + 1 and near not in chain:
                    chain.add(near)
                    waiting.append(near)
        won = {0, self.size - 1} <= {place[mover] for place in chain}
        return self.observe(), [won * (1 if seat == mover else -1) for seat in (0, 1)], won

    def legal_actions(self):
        return np.flatnonzero(self.cells == 0).tolist()

    def observe(self):
        own, other = self.cells == self.seat + 1, self.cells == 2 - self.seat
        return np.array([own, other, np.full(own.shape, self.seat)], np.float32)


class CompiledHex(HexBoard, CompiledGame):
    twin = Hex
    return_range = (-1, 1)

    def reset(self):
        self.cells, self.seat = np.zeros((self.size, self.size), np.int8), 0
        # A union-find of the cells, and then of the top, bottom, left and right edges.
        self.leaders = np.arange(self.actions + 4, dtype=np.int16)

    def step(self, action, rewards):
        mover, row, column = self.seat, action // self.size, action % self.size
        self.cells[row, column], self.seat = mover + 1, 1 - mover
        for down, across in DIRECTIONS:
            near_row, near_column = row + down, column + across
            on_board = 0 <= near_row < self.size and 0 <= near_column < self.size
            if on_board and self.cells[near_row, near_column] == mover + 1:
                self.join(action, near_row * self.size + near_column)
        edge, distance = self.actions + 2 * mover, column if mover else row
        if distance == 0:
            self.join(action, edge)
        if distance == self.size - 1:
            self.join(action, edge + 1)
        won = self.leader(edge) == self.leader(edge + 1)
        if won:
            rewards[mover], rewards[1 - mover] = 1, -1
        return won

    def leader(self, cell):
        while self.leaders[cell] != cell:
            cell = self.leaders[cell]
        return cell

    def join(self, cell, other):
        self.leaders[self.leader(cell)] = self.leader(other)

    def legal_actions(self, mask):
        for row in range(self.size):
            for column in range(self.size):
                mask[row * self.size + column] = self.cells[row, column] == 0

    def observe(self, observation):
        for row in range(self.size):
            for column in range(self.size):
                observation[0, row, column] = self.cells[row, column] == self.seat + 1
                observation[1, row, column] = self.cells[row, column] == 2 - self.seat
                observation[2, row, column] = self.seat


def main(size=5, steps=200_000, games=100):
    arguments = {"size": size}
    checkup = randori.check(GAME, steps=2000, env_args=arguments)
    print(*checkup.problems, *checkup.notes, sep="\n")
    with randori.Trainer("alphazero", GAME, env_args=arguments) as trainer:
        trainer.fit(steps)
    found = randori.evaluate(
        GAME, trainer.agent, opponent="mcts:100", episodes=games, env_args=arguments
    )
    print(f"Against mcts:100 it won {found.wins} and lost {found.losses}.")
    print(f'Your turn: randori play "{GAME}" "{trainer.result["run"]}" --env-arg size={size}')
    return checkup, found


if __name__ == "__main__":
    main()
