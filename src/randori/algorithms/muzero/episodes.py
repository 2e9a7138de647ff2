"""Records games in which one seat moves at a time, as items for a replay."""

from typing import Any

import numpy as np

from randori.agents.muzero_model import MuZeroModel
from randori.base.types import Array, State
from randori.buffers.columns import columns, from_columns
from randori.buffers.replay import Episodes


def row_type(guide: MuZeroModel) -> np.dtype[Any]:
    """One turn of a game."""
    moves, seats = (guide.moves.count,), (guide.seats,)
    fields: Any = [
        ("sight", guide.sight_type),
        ("legal", "?", moves),
        ("policy", "f4", moves),  # The search's, or all zeros where there was none.
        ("values", "f4", seats),  # The search's, or else the network's.
        ("move", "i4"),
        ("strayed", "?"),  # The move was drawn at random, so what follows says nothing of `values`.
        ("rewards", "f4", seats),  # For the move.
        ("ended", "?"),  # The move ended the game. An item's last row has no move unless it did.
    ]
    kind: np.dtype[Any] = np.dtype(fields, align=True)
    return kind


class GameRecorder:
    """Keeps each copy's game until it is over.

    A long game is given in pieces of `sequence` rows, each followed by the `overlap` rows that its
    targets look ahead to. The next piece begins with those.
    """

    def __init__(self, kind: np.dtype[Any], copies: int, sequence: int, overlap: int) -> None:
        self._sequence, self._overlap = sequence, overlap
        self._rows = np.zeros((copies, sequence + overlap + 1), kind)
        self._lengths = np.zeros(copies, np.intp)
        self._done: list[Episodes] = []

    def add(self, copies: Array, rows: Array) -> None:
        """Add a row to each of these `copies`."""
        self._rows.put(copies * self._rows.shape[1] + self._lengths[copies], rows)
        self._lengths[copies] += 1

    def pay(self, rewards: Array) -> None:
        """Add `rewards` [copy, seat] to each game's latest move."""
        copies = np.flatnonzero(self._lengths)
        self._rows["rewards"][copies, self._lengths[copies] - 1] += rewards[copies]

    def close(self, ended: Array, cut: Array) -> None:
        """Call after each step, with the copies whose games are over.

        A game that was `cut` short must have been given one more row, for where it stood.
        """
        ended = ended[self._lengths[ended] > 0]
        self._rows["ended"][ended, self._lengths[ended] - 1] = True
        for copies, unplayed in ((ended, 0), (cut[self._lengths[cut] > 1], 1)):
            self._give(copies, self._lengths[copies] - unplayed)
        self._lengths[ended] = self._lengths[cut] = 0
        if len(full := np.flatnonzero(self._lengths == self._sequence + self._overlap)):
            self._give(full, np.full(len(full), self._sequence))
            self._rows[full, : self._overlap] = self._rows[full, self._sequence : -1]
            self._lengths[full] = self._overlap

    def take(self) -> Episodes:
        """The items that have been finished since the last call."""
        none = np.zeros(0, np.intp)
        done, self._done = self._done, []
        return Episodes.join(done or [Episodes(self._rows[0, :0], none, none)])

    def state(self) -> State:
        """The games in progress."""
        rows = self._held(np.arange(len(self._lengths)))
        return {"lengths": self._lengths.copy(), "rows": dict(columns(rows))}

    def restore(self, state: State | None) -> bool:
        """Continue the games of `state` if they fit, or begin new ones."""
        self._lengths[:], self._done = 0, []
        if state is None or state["lengths"].max() >= self._sequence + self._overlap:
            return False
        self._lengths[:] = state["lengths"]
        places = np.flatnonzero(np.arange(self._rows.shape[1]) < self._lengths[:, None])
        self._rows.put(places, from_columns(self._rows.dtype, len(places), state["rows"]))
        return True

    def _give(self, copies: Array, starts: Array) -> None:
        if len(copies):
            self._done.append(Episodes(self._held(copies), self._lengths[copies], starts))

    def _held(self, copies: Array) -> Array:
        which, times = np.nonzero(np.arange(self._rows.shape[1]) < self._lengths[copies, None])
        held: Array = self._rows.take(copies[which] * self._rows.shape[1] + times)
        return held
