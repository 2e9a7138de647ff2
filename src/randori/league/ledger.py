"""A league's ledger: its most recent matches, those that were dropped included."""

from collections.abc import Sequence

import numpy as np

from randori.base.types import Array, State
from randori.collect.matches import END, START, players_and_returns
from randori.collect.outcomes import lead
from randori.players.opponent_sampler import SELF_PLAY

# What a match was for, or else why it has no outcome. Checkpoints store an index into these.
KINDS = TRAINING, RATING, RESET, NEW_TASK, NOT_RESTORED = (
    *("training", "rating"),
    *("its lineage took other weights", "the task changed", "it could not be restored"),
)


class Ledger:
    """At most `size` matches, the oldest first. `sides` [side, seat] is as in `MatchSpec`."""

    def __init__(self, sides: Array, size: int) -> None:
        self._sides, self.size = sides, size
        self._rows: Array = np.zeros((0, 2 + 2 * len(sides)))  # As in `collect/matches.py`.
        self._kinds: Array = np.zeros(0, np.int8)
        self.played = self.dropped = 0  # In the whole run.

    def add(self, parts: Sequence[Array], kind: str, learner: int = SELF_PLAY) -> None:
        """Enter some matches, in which `learner` is the player that is given as `SELF_PLAY`."""
        new = np.concatenate([self._rows[:0], *parts])
        if kind in (TRAINING, RATING):
            self.played += len(new)
        else:
            self.dropped += len(new)
        new = new[max(len(new) - self.size, 0) :]
        players, _ = players_and_returns(new)
        players[players == SELF_PLAY] = learner
        first = max(len(self._rows) + len(new) - self.size, 0)
        self._rows = np.concatenate([self._rows[first:], new])
        self._kinds = np.append(self._kinds[first:], np.full(len(new), KINDS.index(kind), np.int8))

    def entries(self, names: Array) -> list[State]:
        """The matches as plain data, given the players' `names`."""
        seats = [np.flatnonzero(side).tolist() for side in self._sides]
        players, returns = players_and_returns(self._rows)
        placings = 1 + (lead(returns[:, None], returns[:, :, None]) > 0).sum(axis=2)
        entries = []
        for index, (row, code) in enumerate(zip(self._rows, self._kinds, strict=True)):
            is_dropped = KINDS[code] not in (TRAINING, RATING)
            entries.append(
                {
                    "players": names[players[index].astype(int)].tolist(),
                    "seats": seats,
                    "start": int(row[START]),
                    "end": int(row[END]),
                    "purpose": TRAINING if is_dropped else KINDS[code],
                    "returns": None if is_dropped else returns[index].tolist(),
                    "placings": None if is_dropped else placings[index].tolist(),
                    "dropped": KINDS[code] if is_dropped else None,
                }
            )
        return entries

    def state(self) -> State:
        """The ledger as plain data."""
        counts = {"played": self.played, "dropped": self.dropped}
        return {"sides": self._sides, "rows": self._rows, "kinds": self._kinds, **counts}

    @classmethod
    def from_state(cls, state: State) -> "Ledger":
        """The ledger that gave `state`."""
        ledger = cls(state["sides"], len(state["rows"]))
        ledger._rows, ledger._kinds = state["rows"].copy(), state["kinds"].copy()
        ledger.played, ledger.dropped = state["played"], state["dropped"]
        return ledger
