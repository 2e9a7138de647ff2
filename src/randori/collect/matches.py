"""The games of a league's turn: their outcomes for the payoff table, and rows for the ledger.

A row is floats, so that checkpoints hold it as it is: the league's steps at the game's start and
end, then the player on each side, and then each side's return. A game with no outcome has NaN.
"""

import numpy as np

from randori.base.types import Array, State
from randori.collect.outcomes import PendingOutcomes, outcomes
from randori.players.opponent_sampler import SELF_PLAY, OpponentSampler

START, END, _PLAYERS = range(3)


def match_rows(starts: Array, end: float, games: Array) -> Array:
    """The rows of these outcomes."""
    return np.column_stack([starts, np.full(len(games), end), games["players"], games["returns"]])


def players_and_returns(rows: Array) -> list[Array]:
    """Views [match, side] of `rows`."""
    return np.split(rows[:, _PLAYERS:], 2, axis=1)


class MatchTracker:
    """The games that are played against the opponents of `sampler`, in so many `copies`.

    In what it gives, the learner is `SELF_PLAY`.
    """

    def __init__(self, sampler: OpponentSampler, copies: int, state: State | None) -> None:
        """`state` is that of an `EpisodeTracker`, if the games go on from one."""
        self._sampler = sampler
        self._pending = PendingOutcomes(copies, len(sampler.sides))
        self._pending.begin(np.arange(copies), sampler.counts)
        self._starts = np.full(copies, float(sampler.clock))
        self._ended: list[Array] = []
        if state is not None and "pending" in state:
            self._pending.restore(state["pending"])
            self._starts[:] = state.get("match_starts", self._starts)

    @property
    def waiting(self) -> bool:
        """Whether a game that counts is still in play."""
        return self._pending.waiting

    def count(self, steps: int) -> None:
        """Note one step of the runner, which was so many `steps` of its copies."""
        self._pending.now += 1
        self._sampler.clock += steps

    def end(self, copies: Array, players: Array, seat_returns: Array) -> None:
        """Note that `copies` [row] have ended the games of `players` [row, side]."""
        sampler = self._sampler
        games = outcomes(players, seat_returns, sampler.sides)
        self._ended.append(match_rows(self._starts[copies], sampler.clock, games))
        self._starts[copies] = sampler.clock
        has_opponent = (players != SELF_PLAY).any(axis=1)
        self._pending.end(copies[has_opponent], games[has_opponent])
        self._pending.begin(copies, sampler.counts)

    def release(self) -> tuple[Array, list[Array]]:
        """The outcomes that now count, and the rows of the games that ended since the last call."""
        ended, self._ended = self._ended, []
        return self._pending.release(), ended

    def unfinished(self, players: Array) -> Array:
        """The rows of the games in play, between `players` [copy, side]."""
        sides = self._sampler.sides
        games = outcomes(players, np.full((len(players), sides.shape[1]), np.nan), sides)
        return match_rows(self._starts, self._sampler.clock, games)

    def state(self) -> State:
        """Its entries in an `EpisodeTracker`'s state."""
        return {"pending": self._pending.state(), "match_starts": self._starts.copy()}
