"""The recording of games in which one seat moves at a time, as episodes for a replay buffer."""

from typing import Any

import numpy as np

from randori.agents.muzero_model import MuZeroModel
from randori.base.types import Array, State
from randori.buffers.columns import columns, from_columns
from randori.buffers.replay import Episodes


def row_type(model: MuZeroModel) -> np.dtype[Any]:
    """The dtype of one turn of a game. Checkpoints store its fields by these names."""
    moves, seats = (model.moves.count,), (model.seats,)
    fields: Any = [
        ("sight", model.input_dtype),  # The model input.
        ("legal", "?", moves),
        ("policy", "f4", moves),  # The search's, or all zeros where there was none.
        ("values", "f4", seats),  # The search's, or else the network's.
        ("move", "i4"),
        ("strayed", "?"),  # The move was drawn at random, so what follows says nothing of `values`.
        ("rewards", "f4", seats),  # For the move.
        ("ended", "?"),  # The move ended the game. An episode's last row has a move only if so.
    ]
    dtype: np.dtype[Any] = np.dtype(fields, align=True)
    return dtype


class GameRecorder:
    """A buffer of each copy's game in progress, which is emitted once it is over.

    A long game leaves in pieces of `sequence` rows, each followed by the `overlap` rows that its
    targets look ahead to. The next piece begins with those.
    """

    def __init__(self, dtype: np.dtype[Any], copies: int, sequence: int, overlap: int) -> None:
        self._sequence = sequence
        self._overlap = overlap
        self._rows = np.zeros((copies, sequence + overlap + 1), dtype)
        self._lengths = np.zeros(copies, np.intp)
        self._finished: list[Episodes] = []

    def add(self, copies: Array, rows: Array) -> None:
        """Add a row to each of these `copies`."""
        self._rows.put(copies * self._rows.shape[1] + self._lengths[copies], rows)
        self._lengths[copies] += 1

    def add_rewards(self, rewards: Array) -> None:
        """Add `rewards` [copy, seat] to each game's latest move."""
        copies = np.flatnonzero(self._lengths)
        self._rows["rewards"][copies, self._lengths[copies] - 1] += rewards[copies]

    def end_step(self, terminated: Array, truncated: Array) -> None:
        """Emit the games of the copies that are over, and a piece of any game that has grown long.

        A `truncated` game must have been given one more row, for the position in which it stopped.
        """
        ended = terminated[self._lengths[terminated] > 0]
        self._rows["ended"][ended, self._lengths[ended] - 1] = True
        self._emit(ended, self._lengths[ended])
        stopped = truncated[self._lengths[truncated] > 1]
        self._emit(stopped, self._lengths[stopped] - 1)
        self._lengths[ended] = self._lengths[truncated] = 0
        full = np.flatnonzero(self._lengths == self._sequence + self._overlap)
        if len(full):
            self._emit(full, np.full(len(full), self._sequence))
            self._rows[full, : self._overlap] = self._rows[full, self._sequence : -1]
            self._lengths[full] = self._overlap

    def pop_episodes(self) -> Episodes:
        """The episodes that have been finished since the last call."""
        none = np.zeros(0, np.intp)
        finished, self._finished = self._finished, []
        return Episodes.join(finished or [Episodes(self._rows[0, :0], none, none)])

    def state(self) -> State:
        """The games in progress."""
        rows = self._rows_of(np.arange(len(self._lengths)))
        return {"lengths": self._lengths.copy(), "rows": dict(columns(rows))}

    def restore(self, state: State | None) -> bool:
        """Continue the games of `state` if they fit, or begin new ones."""
        self._lengths[:] = 0
        self._finished = []
        if state is None or state["lengths"].max() >= self._sequence + self._overlap:
            return False
        self._lengths[:] = state["lengths"]
        indices = np.flatnonzero(np.arange(self._rows.shape[1]) < self._lengths[:, None])
        self._rows.put(indices, from_columns(self._rows.dtype, len(indices), state["rows"]))
        return True

    def _emit(self, copies: Array, starts: Array) -> None:
        if len(copies):
            self._finished.append(Episodes(self._rows_of(copies), self._lengths[copies], starts))

    def _rows_of(self, copies: Array) -> Array:
        which, times = np.nonzero(np.arange(self._rows.shape[1]) < self._lengths[copies, None])
        held: Array = self._rows.take(copies[which] * self._rows.shape[1] + times)
        return held
