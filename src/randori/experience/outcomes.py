"""How games between two sides ended, as a league counts them."""

import numpy as np

from randori.base.types import Array

# Who sat on each side, and what that side's seats were paid on average.
OUTCOME = np.dtype([("players", "i8", (2,)), ("returns", "f8", (2,))])


def outcomes(players: Array, returns: Array, cut: Array, sides: Array) -> Array:
    """Those of some games that have an outcome.

    `players` is [game, side], `returns` is [game, seat], and `sides` is [side, seat]. A game that
    was `cut` [game] short with the sides level has none: it is no draw.
    """
    games = np.empty(len(players), OUTCOME)
    games["players"], games["returns"] = players, returns @ (sides.T / sides.sum(axis=1))
    decided: Array = games[~(cut & (margins(games) == 0))]
    return decided


def margins(games: Array) -> Array:
    """[game] half of the first side's lead: its return, in a game whose returns add up to 0."""
    return lead(*games["returns"].T) / 2


def lead(first: Array, second: Array) -> Array:
    """By how much the `first` returns are above the `second`. What rounding could explain is 0."""
    return np.where(np.abs(first - second) <= 1e-9 * np.abs(second), 0, first - second)
