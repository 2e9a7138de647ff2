"""Who has beaten whom, from which side, and by how much."""

from typing import NamedTuple

import numpy as np

from randori.base.types import Array, State
from randori.experience.outcomes import margins

FEW_GAMES = 8  # With fewer, a win rate is taken to be a half.
_LONG_MEMORY = 1000  # Games.
COLUMNS = "wins", "draws", "losses", "returns", "their_returns"  # Of the first side's player.


class Record(NamedTuple):
    """How players have done against others. Both sides count alike. Arrays are [own, other]."""

    games: Array
    scores: Array  # The share of games won, with a draw as half.
    margins: Array  # The mean of `outcomes.margins`.
    stake: float  # The largest margin of any game.

    def win_rates(self, by_returns: bool) -> Array:
        """From 0 to 1. Where every win pays the same, the two kinds are equal."""
        rates = 0.5 + self.margins / (2 * self.stake or 1) if by_returns else self.scores
        return np.where(self.games < FEW_GAMES, 0.5, rates.clip(0, 1))


class Payoffs:
    """Only pairs that have met take any room."""

    def __init__(self) -> None:
        self.pairs: Array = np.zeros((0, 2), np.int32)  # [cell, side] who sat there
        self.sums: Array = np.zeros((0, len(COLUMNS)))  # [cell, column]
        self._stake = 0.0

    def add(self, games: Array) -> None:
        """Count these `OUTCOME`s."""
        leads = margins(games)
        self._stake = float(np.abs(leads).max(initial=self._stake))
        keys, which = np.unique(_keys(games["players"]), return_inverse=True)
        new = np.setdiff1d(keys, known := _keys(self.pairs), assume_unique=True)
        places = np.searchsorted(known, new)
        self.pairs = np.insert(self.pairs, places, np.column_stack(np.divmod(new, 2**32)), axis=0)
        self.sums = np.insert(self.sums, places, 0, axis=0)
        cells = np.searchsorted(_keys(self.pairs), keys)
        for column, values in enumerate([leads > 0, leads == 0, leads < 0, *games["returns"].T]):
            self.sums[cells, column] += np.bincount(which, values, len(keys))

    def fade(self, player: int, share: float, games: int) -> None:
        """Forget `share` of the record of `player`, who has just played so many more `games`.

        A cell with only a few games fades by those instead, if that is slower. Otherwise a league
        whose turns hold few games would never know a win rate.
        """
        counts, own = self.sums[:, :3].sum(axis=1), (self.pairs == player).any(axis=1)
        left = 1 - own * np.where(counts > FEW_GAMES, share, min(share, games / _LONG_MEMORY))
        self.sums *= left[:, None]
        self._keep(counts * left >= 0.5)

    def erase(self, player: int) -> None:
        """Forget every game that `player` was in."""
        self._keep((self.pairs != player).all(axis=1))

    def record(self, own: Array, others: Array) -> Record:
        """Of the players `own` against `others`."""
        sums = np.zeros((2, len(own), len(others), len(COLUMNS)))
        size = 1 + max(each.max(initial=0) for each in (self.pairs, own, others))
        rows, columns = np.full((2, size), -1)
        rows[own], columns[others] = np.arange(len(own)), np.arange(len(others))
        for side in (0, 1):
            row, column = rows[self.pairs[:, side]], columns[self.pairs[:, 1 - side]]
            wanted = (row >= 0) & (column >= 0)
            sums[side, row[wanted], column[wanted]] = self.sums[wanted]
        wins, draws, losses, returns, their_returns = np.moveaxis(sums, -1, 0)
        games = wins + draws + losses

        def mean(leads: Array) -> Array:
            first, second = leads / np.where(games > 0, games, 1)
            return np.asarray((first - second) / np.maximum((games > 0).sum(axis=0), 1))

        scores, leads = 0.5 + mean(wins - losses) / 2, mean(returns - their_returns) / 2
        return Record(games.sum(axis=0), scores, leads, self._stake)

    def state(self) -> State:
        """The table."""
        return {"pairs": self.pairs.copy(), "sums": self.sums.copy(), "stake": self._stake}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.pairs, self.sums = state["pairs"].copy(), state["sums"].copy()
        self._stake = state["stake"]

    def _keep(self, cells: Array) -> None:
        self.pairs, self.sums = self.pairs[cells], self.sums[cells]


def _keys(pairs: Array) -> Array:
    """One number for each pair. The table is kept in their order."""
    return np.asarray(pairs[:, 0].astype(np.int64) * 2**32 + pairs[:, 1])
