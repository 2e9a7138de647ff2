"""Outcomes of games between sides, as a league counts them."""

from typing import Any

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array, State

MAX_GAME_STEPS = 200_000  # Steps after which an episode is taken to have no end.
_MIN_EPISODES = 20  # For their variance to mean anything.


def outcome_type(sides: int) -> np.dtype[Any]:
    """The record of one game: who sat on each side, and the mean return of that side's seats."""
    return np.dtype([("players", "i8", (sides,)), ("returns", "f8", (sides,))])


def outcomes(players: Array, returns: Array, sides: Array) -> Array:
    """The outcomes of some games. One that a time limit ended counts as it then stood.

    `players` is [game, side], `returns` is [game, seat], and `sides` is [side, seat].
    """
    games = np.empty(len(players), outcome_type(len(sides)))
    games["players"], games["returns"] = players, returns @ (sides.T / sides.sum(axis=1))
    return games


def pairwise(games: Array) -> Array:
    """An outcome for each two sides of `games` that different players had, in the sides' order."""
    pairs = np.column_stack(np.triu_indices(games["players"].shape[1], 1))
    split = np.empty(len(games) * len(pairs), outcome_type(2))
    for name in ("players", "returns"):
        split[name] = games[name][:, pairs].reshape(-1, 2)
    return np.asarray(split[split["players"][:, 0] != split["players"][:, 1]])


def margins(games: Array) -> Array:
    """Half of the first side's lead [game] of two, which in a zero-sum game is its return."""
    return lead(*games["returns"].T) / 2


def lead(first: Array, second: Array) -> Array:
    """The `first` returns minus the `second`, or 0 where rounding could explain the gap."""
    return np.where(np.abs(first - second) <= 1e-9 * np.abs(second), 0, first - second)


def looks_zero_sum(returns: Array) -> bool:
    """Whether these `returns` [episode, seat] look like those of a zero-sum game.

    That is so if they always add up to 0, or if their total varies much less than they do.
    """
    totals, sizes = returns.sum(axis=1), np.abs(returns).sum(axis=1)
    if sizes.any() and (np.abs(totals) <= 1e-9 * sizes).all():
        return True
    if len(returns) < _MIN_EPISODES or not lead(returns, returns[0]).any():
        return False
    return bool(totals.var() < returns.var(axis=0).sum() / 3)


class PendingOutcomes:
    """A buffer that holds each outcome until every game that began no later has ended too.

    Short games end first, so the games that have ended are a biased sample. Those that began before
    some time are not. Times are in steps of the runner.
    """

    def __init__(self, copies: int, sides: int = 2) -> None:
        self._start_times: Array = np.zeros(copies)  # Infinite for a game that does not count.
        self._held: list[Array] = [np.zeros(0, outcome_type(sides))]
        self._held_start_times: list[Array] = [np.zeros(0)]
        self.now = 0

    @property
    def waiting(self) -> bool:
        """Whether a game that counts is still in play."""
        return bool(np.isfinite(self._start_times).any())

    def begin(self, copies: Array, counts: bool) -> None:
        """Note that new games have begun in `copies` [row]."""
        self._start_times[copies] = self.now if counts else np.inf

    def end(self, copies: Array, games: Array) -> None:
        """Note that the games in `copies` [row] have ended with the outcomes `games` [row]."""
        counted = np.isfinite(self._start_times[copies])
        self._held.append(games[counted])
        self._held_start_times.append(self._start_times[copies][counted])

    def release(self) -> Array:
        """The outcomes that need wait no longer."""
        if self.now - self._start_times.min() > MAX_GAME_STEPS:
            raise UsageError(
                f"An episode did not end within {MAX_GAME_STEPS:,} steps. Give the environment a "
                "time limit."
            )
        games, start_times = np.concatenate(self._held), np.concatenate(self._held_start_times)
        ready = start_times < self._start_times.min()
        self._held, self._held_start_times = [games[~ready]], [start_times[~ready]]
        return np.asarray(games[ready])

    def state(self) -> State:
        """The games in play and the held outcomes, with times counted back from now."""
        games = np.concatenate(self._held)
        return {
            "ages": self.now - self._start_times,
            "held_ages": self.now - np.concatenate(self._held_start_times),
            "players": games["players"].copy(),
            "returns": games["returns"].copy(),
        }

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        games = np.empty(len(state["players"]), self._held[0].dtype)
        games["players"], games["returns"] = state["players"], state["returns"]
        self._start_times = self.now - state["ages"]
        self._held, self._held_start_times = [games], [self.now - state["held_ages"]]
