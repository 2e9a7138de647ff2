"""A league's payoff table: who has beaten whom, from which side, and by how much."""

from typing import NamedTuple

import numpy as np

from randori.base.types import Array, State
from randori.collect.outcomes import margins, pairwise

FEW_GAMES = 8  # With fewer, a win rate is taken to be a half.
_LONG_MEMORY = 1000  # Games.
# Sums for the first side's player. A game's stake is the size of its margin.
COLUMNS = "wins", "draws", "losses", "returns", "their_returns", "stakes"


class Record(NamedTuple):
    """Results of players against others. Both sides count alike. Arrays are [own, other]."""

    games: Array
    scores: Array  # The share of games won, with a draw as half.
    margins: Array  # The mean of `outcomes.margins`.
    stakes: Array  # The mean size of the margin, in the games that were not drawn.

    def win_rates(self, by_returns: bool) -> Array:
        """Win rates from 0 to 1. With `by_returns`, each win or loss weighs as much as its margin.

        Where every win pays the same, the two kinds are equal.
        """
        rates = 0.5 + _ratio(self.margins, 2 * self.stakes) if by_returns else self.scores
        return np.where(self.games < FEW_GAMES, 0.5, rates.clip(0, 1))


class Payoffs:
    """A sparse table of sums over games. Only pairs that have met take any room."""

    def __init__(self) -> None:
        self.pairs: Array = np.zeros((0, 2), np.int32)  # [cell, side] who sat there
        self.sums: Array = np.zeros((0, len(COLUMNS)))  # [cell, column]

    def add(self, games: Array) -> None:
        """Count these outcomes. One of three or more sides counts for each two of its players."""
        games = pairwise(games)
        leads = margins(games)
        keys, which = np.unique(_keys(games["players"]), return_inverse=True)
        known = _keys(self.pairs)
        new = np.setdiff1d(keys, known, assume_unique=True)
        places = np.searchsorted(known, new)
        self.pairs = np.insert(self.pairs, places, np.column_stack(np.divmod(new, 2**32)), axis=0)
        self.sums = np.insert(self.sums, places, 0, axis=0)
        cells = np.searchsorted(_keys(self.pairs), keys)
        columns = leads > 0, leads == 0, leads < 0, *games["returns"].T, np.abs(leads)
        for column, values in enumerate(columns):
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

    def erase(self, player: int, among: Array | None = None) -> None:
        """Forget the games that `player` was in: all, or those against a player `among` these."""
        is_against = True if among is None else np.isin(self.pairs, among).any(axis=1)
        self._keep(~((self.pairs == player).any(axis=1) & is_against))

    def inherit(self, heir: int, player: int, opponents: Array) -> None:
        """Give `heir`, who has played no game, the record of `player` against `opponents`."""
        is_own = self.pairs == player
        cells = is_own.any(axis=1) & np.isin(self.pairs, opponents).any(axis=1)
        pairs = np.concatenate([self.pairs, np.where(is_own, heir, self.pairs)[cells]])
        order = np.argsort(_keys(pairs))
        self.pairs, self.sums = pairs[order], np.concatenate([self.sums, self.sums[cells]])[order]

    def record(self, own: Array, others: Array) -> Record:
        """The record of the players `own` against `others`."""
        sums = np.zeros((2, len(own), len(others), len(COLUMNS)))
        size = 1 + max(each.max(initial=0) for each in (self.pairs, own, others))
        rows, columns = np.full((2, size), -1)
        rows[own], columns[others] = np.arange(len(own)), np.arange(len(others))
        for side in (0, 1):
            row, column = rows[self.pairs[:, side]], columns[self.pairs[:, 1 - side]]
            wanted = (row >= 0) & (column >= 0)
            sums[side, row[wanted], column[wanted]] = self.sums[wanted]
        wins, draws, losses, returns, their_returns, stakes = np.moveaxis(sums, -1, 0)
        games = wins + draws + losses  # [side, own, other]
        signs = np.array([1, -1])[:, None, None]  # The sums are those of whoever sat first.

        def mean(totals: Array) -> Array:
            return _ratio(_ratio(totals, games).sum(axis=0), (games > 0).sum(axis=0))

        return Record(
            games=games.sum(axis=0),
            scores=0.5 + mean(signs * (wins - losses)) / 2,
            margins=mean(signs * (returns - their_returns)) / 2,
            stakes=_ratio(mean(stakes), mean(wins + losses)),
        )

    def state(self) -> State:
        """The table as plain data."""
        sums, stakes = self.sums[:, :-1].copy(), self.sums[:, -1].copy()
        return {"pairs": self.pairs.copy(), "sums": sums, "stakes": stakes}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        sums = state["sums"]
        stakes = state["stakes"] if "stakes" in state else _estimated_stakes(sums, state["stake"])
        self.pairs, self.sums = state["pairs"].copy(), np.column_stack([sums, stakes])

    def _keep(self, cells: Array) -> None:
        self.pairs, self.sums = self.pairs[cells], self.sums[cells]


def _estimated_stakes(sums: Array, max_stake: float) -> Array:
    """[cell] for a table that was stored with only the largest stake of any game.

    This is exact where every win paid the same, or one player won them all.
    """
    wins, _, losses, returns, their_returns = sums.T
    net = np.abs(returns - their_returns) / 2
    uneven = ~np.isclose(wins, losses)
    per_win = net[uneven] / np.abs(wins - losses)[uneven]
    usual = np.quantile(per_win, 0.5, method="lower") if uneven.any() else max_stake
    both_won = np.minimum(wins, losses) > 0
    estimates = np.maximum(net, min(usual, max_stake) * (wins + losses))
    return np.asarray(np.where(both_won, estimates, net))


def _ratio(numerators: Array, denominators: Array) -> Array:
    """The ratios, with 0 where the denominator is 0."""
    known = denominators > 0
    return np.asarray(np.where(known, numerators, 0) / np.where(known, denominators, 1))


def _keys(pairs: Array) -> Array:
    """One number for each pair. The table is kept in their order."""
    return np.asarray(pairs[:, 0].astype(np.int64) * 2**32 + pairs[:, 1])
