"""Tic-tac-toe and Connect Four."""

from collections.abc import Sequence
from typing import ClassVar, cast

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.boards import Board
from randori.envs.builtin import canvas
from randori.envs.env import Env, EnvSpec, Pausing, SeatGroup, Step, Symmetry
from randori.envs.game_state import OVER, Rules


class BoardGame(Pausing, Env):
    """The base class of two-player games that are won by making a line.

    A seat observes two planes [2, row, column]: its own pieces, then the opponent's. The reward is
    1 for a win and -1 for a loss.
    """

    empty: ClassVar[Board]
    frames_per_second = 2.0

    def __init__(self, copies: int) -> None:
        empty = self.empty
        planes = Box(0, 1, (2, empty.rows, empty.columns), np.int8)
        self.layout = EnvSpec((SeatGroup((0, 1), planes, Discrete(empty.actions()), masked=True),))
        self.copies = copies
        self.rules = Rules(empty, least=-1.0, most=1.0)
        self._step = Step.allocate(self.layout, copies)
        self._masks = cast(Array, self._step.masks[0])
        self._boards = np.zeros((copies, 4), np.int64)  # The last four fields of each `Board`.
        self._restarts = True

    def reset(self, seeds: Array) -> Step:
        return self.restore({"boards": 0})

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        illegal = _advance(
            self.empty,
            self._boards,
            actions[0],
            self._restarts,
            (step.rewards, step.terminated, step.finished),
            (step.observations[0], self._masks, step.alive, step.acting),
        )
        if illegal >= 0:
            raise ValueError(f"The action in copy {illegal} is illegal.")
        return step

    def snapshot(self) -> State:
        return {"boards": self._boards.copy()}

    def restore(self, snapshot: State) -> Step:
        step, empty, masks = self._step, self.empty, self._masks
        self._boards[:] = snapshot["boards"]
        self._restarts = True
        step.clear_outcome()
        # Begin with empty boards, then fill in those on which a move has been made.
        step.observations[0][:] = 0
        masks[:] = True
        step.alive[:] = True
        step.acting[:] = True, False
        for copy in np.flatnonzero(self._boards[:, 2]).tolist():
            board = self.position(copy)
            for seat in (0, 1):
                board.draw(step.observations[0][copy, seat], seat)
                step.acting[copy, seat] = board.mover() == seat
            masks[copy] = np.isin(range(empty.actions()), board.legal())
            step.alive[copy] = board.mover() != OVER
        return step

    def position(self, copy: int) -> Board:
        return Board(*self.empty[:4], *self._boards[copy].tolist())

    def symmetries(self) -> list[Symmetry]:
        empty = self.empty
        cells = np.arange(2 * empty.rows * empty.columns).reshape(2, empty.rows, empty.columns)
        # With gravity only the mirror image is equivalent; without it, the rotations are too.
        rotations = [np.rot90(cells, turns, (1, 2)) for turns in range(1 if empty.falls else 4)]
        permutations = [
            each.ravel() for planes in rotations for each in (planes, planes[:, :, ::-1])
        ]
        return [Symmetry(each, each[: empty.actions()]) for each in permutations]

    def text(self, copy: int, seat: int | None) -> str:
        empty, owners = self.empty, self._owners(copy)
        free = "." * owners.size if empty.falls else "".join(map(str, range(owners.size)))
        marks = [(free[cell], "X", "O")[owner] for cell, owner in enumerate(owners.flat)]
        rows = np.reshape(marks, owners.shape).tolist()
        if empty.falls:
            rows.append(range(empty.columns))
        return "\n".join(" ".join(map(str, row)) for row in rows)

    def action_name(self, copy: int, seat: int, action: int) -> None:
        return None

    def render(self, copy: int) -> Array:
        image = canvas.Canvas((0, -self.empty.rows), (self.empty.columns, 0), 48)
        for (row, column), owner in np.ndenumerate(self._owners(copy)):
            colour = (canvas.FAINT, canvas.RED, canvas.BLUE)[owner]
            image.disc((column + 0.5, -row - 0.5), 0.42, colour)
        return image.picture()

    def _owners(self, copy: int) -> Array:
        """The owner of each cell [row, column]: 0 if it is empty, and otherwise the seat plus 1."""
        first, second = self._step.observations[0][copy, 0]
        return np.asarray(first + 2 * second)


class TicTacToe(BoardGame):
    """Three in a row. The cells are numbered 0 to 8 by rows."""

    empty = Board(rows=3, columns=3, line=3, falls=0)
    expert_name = "minimax:9"


class Connect4(BoardGame):
    """Four in a row, with pieces that fall. The columns are numbered 0 to 6."""

    empty = Board(rows=6, columns=7, line=4, falls=1)
    expert_name = "mcts:5000"


@kernel
def _advance(
    empty: Board,
    boards: Array,
    actions: Array,
    restarts: bool,
    outcome: tuple[Array, Array, Array],
    outputs: tuple[Array, Array, Array, Array],
) -> int:
    """Move in each copy that is in play. Returns -1, or the first copy whose action is illegal."""
    rewards, terminated, finished = outcome
    planes, masks, alive, acting = outputs
    rows, columns, line, falls = empty[:4]
    for copy in range(len(boards)):
        mine, theirs, moves = boards[copy, 0], boards[copy, 1], boards[copy, 2]
        board = Board(rows, columns, line, falls, mine, theirs, moves, 0)
        seat = moves & 1
        playing = acting[copy, seat]
        action = actions[copy, seat]
        if playing:
            if not (0 <= action < board.actions() and board.cell(action)):
                return copy
            # Find the cell that is filled, and update only it in both seats' observations.
            column = action if falls else action % columns
            row = 0
            while board.bit(row, column) != board.cell(action):
                row += 1
            planes[copy, seat, 0, row, column] = planes[copy, 1 - seat, 1, row, column] = 1
            board = board.after(action)
            masks[copy, 0, action] = masks[copy, 1, action] = board.cell(action) != 0
        # Write the outcome. A finished game is reset at once, unless restarts are off.
        finished[copy] = over = playing and board.mover() == OVER
        for each in range(2):
            rewards[copy, each] = board.payoff(each)
            terminated[copy, each] = over
        if over and restarts:
            board = empty
            planes[copy] = 0
            masks[copy] = True
        # Pass the turn, and store the board.
        if playing:
            for each in range(2):
                alive[copy, each] = board.mover() != OVER
                acting[copy, each] = board.mover() == each
            boards[copy, 0], boards[copy, 1] = board.mine, board.theirs
            boards[copy, 2], boards[copy, 3] = board.moves, board.won
    return -1
