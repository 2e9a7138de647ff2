"""A round robin, and the ratings that follow from it."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.shape import Env
from randori.evaluation.games import Games, Spectator, play_games
from randori.maths.ratings import elo
from randori.maths.statistics import mean_interval
from randori.maths.streams import Purpose, derive, spawn
from randori.players.human import HumanPlayer
from randori.players.lineups import both_ways
from randori.players.openings import Openings
from randori.players.player import Entrant
from randori.players.table import Decision, Table

# Rounds that show whether a pair only repeats itself. Fewer could miss chance in a one-sided pair.
_TRIAL_ROUNDS = 100
_FEW_ROUNDS = 25
_WATCHED_TRIAL_ROUNDS = 8  # These are played unseen, while someone waits.


@dataclass(frozen=True)
class Pair:
    """The games between two players, from `a`'s side."""

    a: str
    b: str
    wins: int
    draws: int
    losses: int
    return_mean: float  # Of one of its seats.
    return_ci95: tuple[float, float]
    by_seat: list[dict[str, Any]]  # For each lineup: a's `seats`, `wins`, `draws` and `losses`.
    opening: int  # Steps that were played at random at the start of each game.
    unfinished: int  # Games that `max_steps` cut, which count as they stood.


@dataclass(frozen=True)
class Rating:
    """A player's Elo, where the mean over the players is 0."""

    player: str
    elo: float
    elo_ci95: tuple[float, float]


@dataclass(frozen=True)
class Standings:
    """What an arena found. `ratings` has the strongest first."""

    pairs: list[Pair]
    ratings: list[Rating]


@dataclass(frozen=True)
class Format:
    """How each pair plays. The fields are `randori.arena`'s arguments."""

    games: int
    seed: int
    seats: Sequence[int] | None
    opening: int | None
    max_steps: int | None


def round_robin(
    env: Env,
    entrants: Sequence[Entrant],
    form: Format,
    spectators: Sequence[Spectator] = (),
    progress: Callable[[Pair], object] | None = None,
) -> Standings:
    """Play every pair. A round is one game in each lineup, all with the same luck and opening."""
    numbers = list(itertools.combinations(range(len(entrants)), 2))
    lineups = [_lineups(env, [entrants[a], entrants[b]], form) for a, b in numbers]
    pairs, rows = [], []
    for (a, b), own in zip(numbers, lineups, strict=True):
        table = Table(env, [entrants[a], entrants[b]], own)
        seed = derive(form.seed, Purpose.ARENA, a, b)  # Shared luck would tie the pairs together.
        games, opening = _play_pair(table, replace(form, seed=seed), spectators)
        pairs.append(_describe(table, games, opening))
        if progress is not None:
            progress(pairs[-1])
        rounds = np.arange(form.games) // len(own)
        played, points = np.bincount(rounds), np.bincount(rounds, (games.outcomes + 1) / 2)
        rows.append((np.full(len(played), a), np.full(len(played), b), played, points))
    first, second, played, points = map(np.concatenate, zip(*rows, strict=True))
    centres, reaches = elo(first=first, second=second, games=played, points=points)
    ratings = [
        Rating(entrant.name, centre, (centre - reach, centre + reach))
        for entrant, centre, reach in zip(entrants, centres.tolist(), reaches.tolist(), strict=True)
    ]
    return Standings(pairs, sorted(ratings, key=lambda rating: -rating.elo))


def _lineups(env: Env, pair: Sequence[Entrant], form: Format) -> Array:
    lineups = both_ways(env.layout, pair, form.seats)
    if {tuple(each) for each in lineups} != {tuple(each) for each in 1 - lineups}:
        raise UsageError(
            f"{pair[0].name} and {pair[1].name} cannot swap seats, so a rating would measure the "
            "seats as much as the players. Compare them with `randori eval --opponent`."
        )
    return lineups


def _play_pair(table: Table, form: Format, spectators: Sequence[Spectator]) -> tuple[Games, int]:
    def play(first: int, end: int, *watching: Spectator) -> Games:
        return play_games(
            table, range(first, end), form.seed, form.max_steps, watching, paired=True
        )

    opening, size = form.opening, len(table.lineups)
    people = any(isinstance(entrant.player, HumanPlayer) for entrant in table.entrants)
    if opening is None and not people and form.games > size:
        # Random moves would blur good play, so they are used only where they are needed.
        tried = min(form.games, (_WATCHED_TRIAL_ROUNDS if spectators else _TRIAL_ROUNDS) * size)
        trial = play(0, tried, diary := _Diary())
        opening = diary.opening_needed(size, form.games, int(trial.lengths.min()))
        if not (opening or spectators):
            rest = [play(tried, form.games)] if tried < form.games else []
            return Games.join([trial, *rest]), 0
    return play(0, form.games, _Opening(table, opening or 0, form.seed), *spectators), opening or 0


def _describe(table: Table, games: Games, opening: int) -> Pair:
    size = len(table.lineups)
    returns = games.own_returns / games.own.sum(axis=1)
    # A few rounds say little of their own scatter. Single games overstate it, which is safer.
    rounds = np.arange(len(returns)) // (size if len(returns) >= _FEW_ROUNDS * size else 1)
    record: dict[str, Any] = games.record()
    return Pair(
        a=table.entrants[0].name,
        b=table.entrants[1].name,
        **record,
        return_mean=float(returns.mean()),
        return_ci95=mean_interval(np.bincount(rounds, returns), np.bincount(rounds)),
        by_seat=[
            {"seats": np.flatnonzero(lineup == 0).tolist()}
            | games.take(slice(n, None, size)).record()
            for n, lineup in enumerate(table.lineups)
        ],
        opening=opening,
        unfinished=int(games.unfinished.sum()),
    )


class _Diary(Spectator):
    """Notes all that is seen and done in each game."""

    def __init__(self) -> None:
        self._games: dict[int, int] = collections.defaultdict(int)  # A hash, by number.
        self._options: list[float] = []

    def begin(self, table: Table, first: int) -> None:
        self._first = first

    def after(self, table: Table, decisions: list[Decision], so_far: Games) -> None:
        for turn, choice, _ in decisions:
            group = turn.group
            parts = [
                *group.observations.parts(turn.observations),
                *group.actions.parts(choice.actions),
            ]
            for row in np.flatnonzero(so_far.lengths[turn.copies]).tolist():
                number = self._first + int(turn.copies[row])
                self._games[number] = hash(
                    (self._games[number], *(p[row].tobytes() for p in parts))
                )
                options = (
                    sum(group.actions.choices) if turn.masks is None else turn.masks[row].sum()
                )
                self._options.append(max(options, 2))
        # Chance that no one sees, such as a card that is never shown, makes games differ too.
        for copy in np.flatnonzero(so_far.lengths * table.step.finished).tolist():
            number = self._first + copy
            self._games[number] = hash((self._games[number], so_far.returns[copy].tobytes()))

    def opening_needed(self, lineups: int, games: int, shortest: int) -> int:
        """Enough random steps to vary `games`, if each lineup played just one game; else 0."""
        if len({(number % lineups, game) for number, game in self._games.items()}) > lineups:
            return 0
        steps = math.log(games) / math.log(np.mean(self._options or [2]))
        return min(math.ceil(steps), max(shortest - 1, 0) // 2)


class _Opening(Spectator):
    """Replaces the first `steps` of each game with random ones, the same throughout a round."""

    def __init__(self, table: Table, steps: int, seed: int) -> None:
        self._openings, self._steps = Openings(table), steps
        self._seed = derive(seed, Purpose.OPENINGS)

    def begin(self, table: Table, first: int) -> None:
        copies, seats = table.seating.shape
        rounds = (first + np.arange(copies)) // len(table.lineups)
        streams = spawn(self._seed, copies * seats, rounds[0] * seats).reshape(copies, seats)
        self._openings.restore({"left": self._steps, "streams": streams[rounds - rounds[0]]})

    def before(self, table: Table, decisions: list[Decision]) -> None:
        self._openings.apply(decisions)
