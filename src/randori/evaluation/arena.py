"""A round robin, and the ratings that follow from it.

Two players meet at a time, unless the game has more sides and there are more players. Each table
then seats a different player on each side, and each two are compared by their placings.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.collect.lineups import (
    lineups_at_table,
    lineups_both_ways,
    playable_lineups,
    sides,
    with_trained_teams,
)
from randori.collect.runner import EnvRunner
from randori.envs.env import Env
from randori.evaluation.games import GameResults, StepObserver, count_outcomes, play_games
from randori.evaluation.openings import (
    TRIAL_ROUNDS,
    WATCHED_TRIAL_ROUNDS,
    RandomOpenings,
    TrajectoryLog,
)
from randori.maths.intervals import Interval, mean_interval
from randori.maths.ratings import elo, unbounded
from randori.maths.rng import Purpose, derive
from randori.players.human import HumanPlayer

_FEW_ROUNDS = 25
MAX_PARALLEL_PAIRS = 64  # Pairs that are played side by side, where they can be.


@dataclass(frozen=True)
class Pair:
    """The games between two players, from `a`'s side."""

    a: str
    b: str
    wins: int
    draws: int
    losses: int
    return_mean: float  # Of one of its seats.
    return_ci95: Interval | None  # None if the games are too few or all alike.
    by_seat: list[dict[str, Any]]  # For each seating: a's `seats`, `wins`, `draws` and `losses`.
    opening: int  # Steps that were played at random at the start of each game.
    unfinished: int  # Games that `max_steps` cut, which count as they stood.


@dataclass(frozen=True)
class Rating:
    """A player's Elo, where the mean over the players is 0."""

    player: str
    elo: float
    elo_ci95: Interval  # An end on which the games put no bound is infinite.


@dataclass(frozen=True)
class Standings:
    """The results of an arena. `ratings` has the strongest first."""

    pairs: list[Pair]
    ratings: list[Rating]


@dataclass(frozen=True)
class ArenaConfig:
    """The settings for each pair's games. The fields are `randori.arena`'s arguments."""

    games: int
    seed: int
    seats: Sequence[int] | None
    opening: int | None
    max_steps: int | None


class Pairing(NamedTuple):
    """Some of the games at one table."""

    players: tuple[int, ...]  # Their indices.
    games: range
    opening: int = 0
    trial: bool = False  # Whether to log trajectories, and show nothing.


class PairingResult(NamedTuple):
    """The results of a pairing's games."""

    games: GameResults
    trajectories: TrajectoryLog

    @classmethod
    def join(cls, parts: Sequence["PairingResult"]) -> "PairingResult":
        """One pairing's result, from the parts that it was played in."""
        trajectories = TrajectoryLog()
        for part in parts:
            trajectories.merge(part.trajectories)
        return cls(GameResults.join([part.games for part in parts]), trajectories)


@dataclass(frozen=True)
class MatchRunner:
    """A runner of pairings. A round is one game in each lineup, with one seed and opening."""

    env: Env
    named_players: Sequence[NamedPlayer]
    config: ArenaConfig
    observers: Sequence[StepObserver] = ()

    def tables(self) -> list[tuple[int, ...]]:
        """Groups of players, in which every two meet at least once."""
        count = len(self.named_players)
        size = min(len(self._sides()), count) if self.config.seats is None else 2
        pairs = list(itertools.combinations(range(count), 2))
        if size <= 2:
            return list(pairs)
        tables, has_met = [], np.eye(count, dtype=bool)
        for pair in (each for each in pairs if not has_met[each]):
            table = list(pair)
            while len(table) < size:  # The player who has met the fewest of them joins.
                meetings = has_met[table].sum(axis=0) + has_met.mean(axis=0) / 2
                meetings[table] = np.inf
                table.append(int(meetings.argmin()))
            has_met[np.ix_(table, table)] = True
            tables.append(tuple(sorted(table)))
        return tables

    def lineups(self, players: Sequence[int]) -> Array:
        """The lineups of one round at a table, as places in `players`."""
        seated = [self.named_players[each] for each in players]
        spec = with_trained_teams(self.env.layout, self.named_players)
        if len(seated) > 2:
            lineups = lineups_at_table(self._sides(), len(seated))
            if len(playable_lineups(spec, seated, lineups)) < len(lineups):
                raise UsageError(
                    "Not every player can take every seat, so a rating would measure the seats as "
                    "much as the players. Compare them with `randori eval --opponent`."
                )
            return lineups
        pair = seated
        lineups = lineups_both_ways(spec, pair, self.config.seats)
        if {tuple(each) for each in lineups} != {tuple(each) for each in 1 - lineups}:
            raise UsageError(
                f"{pair[0].name} and {pair[1].name} cannot swap seats, so a rating would measure "
                "the seats as much as the players. Compare them with `randori eval --opponent`."
            )
        return lineups

    def play(self, pairing: Pairing) -> PairingResult:
        """Play one pairing in this process."""
        players, games, opening, trial = pairing
        seated = [self.named_players[each] for each in players]
        runner = EnvRunner(self.env, seated, self.lineups(players))
        seed = derive(self.config.seed, Purpose.ARENA, *players)  # One seed would correlate tables.
        trajectories = TrajectoryLog()
        openings = RandomOpenings(runner, opening, seed, paired=True)
        observers = [trajectories] if trial else [openings, *self.observers]
        return PairingResult(
            play_games(runner, games, seed, self.config.max_steps, observers, True), trajectories
        )

    def _sides(self) -> Array:
        return sides(with_trained_teams(self.env.layout, self.named_players), None)


def round_robin(
    matches: MatchRunner,
    progress: Callable[[Pair], object] | None = None,
    play_all: Callable[[list[Pairing]], list[PairingResult]] | None = None,
) -> Standings:
    """Play every table: one after another, or many at a time if there is `play_all` to do so."""
    names = [named_player.name for named_player in matches.named_players]
    tables = matches.tables()
    lineups = {table: matches.lineups(table) for table in tables}
    tables_left = collections.Counter(pair for t in tables for pair in itertools.combinations(t, 2))
    meetings: dict[tuple[int, int], list[_Meeting]] = collections.defaultdict(list)
    at_once = 1 if play_all is None else MAX_PARALLEL_PAIRS
    pairs, rows = {}, []
    for start in range(0, len(tables), at_once):
        sizes = {table: len(lineups[table]) for table in tables[start : start + at_once]}
        found = _play_tables(
            matches, sizes, play_all or (lambda pairings: [*map(matches.play, pairings)])
        )
        for table, (games, opening) in found.items():
            for (place, a), (other, b) in itertools.combinations(enumerate(table), 2):
                meeting = _meeting(games, lineups[table], place, other, opening)
                meetings[a, b].append(meeting)
                rounds = np.arange(len(meeting.outcomes)) // sizes[table]
                played = np.bincount(rounds)
                points = np.bincount(rounds, (meeting.outcomes + 1) / 2)
                rows.append((np.full(len(played), a), np.full(len(played), b), played, points))
                tables_left[a, b] -= 1
                if not tables_left[a, b]:
                    pairs[a, b] = _describe(names[a], names[b], meetings.pop((a, b)))
                    if progress is not None:
                        progress(pairs[a, b])
    first, second, played, points = map(np.concatenate, zip(*rows, strict=True))
    results = {"first": first, "second": second, "games": played, "points": points}
    elos, half_widths = elo(**results)
    # One game's comparisons are correlated, by a half where the winner takes all.
    half_widths *= math.sqrt(len(tables[0]) / 2)
    no_floor, no_ceiling = unbounded(**results)
    lows = np.where(no_floor, -np.inf, elos - half_widths).tolist()
    highs = np.where(no_ceiling, np.inf, elos + half_widths).tolist()
    ratings = map(Rating, names, elos.tolist(), zip(lows, highs, strict=True))
    return Standings(
        [pairs[each] for each in sorted(pairs)], sorted(ratings, key=lambda rating: -rating.elo)
    )


def _play_tables(
    matches: MatchRunner,
    sizes: dict[tuple[int, ...], int],
    play_all: Callable[[list[Pairing]], list[PairingResult]],
) -> dict[tuple[int, ...], tuple[GameResults, int]]:
    """The games and opening of each table. `sizes` are those of their rounds."""
    config = matches.config
    watched = bool(matches.observers)
    # Random moves would blur good play, so they are used only where a trial shows a need.
    rounds = WATCHED_TRIAL_ROUNDS if watched else TRIAL_ROUNDS
    trials = [
        Pairing(table, range(min(config.games, rounds * size)), trial=True)
        for table, size in sizes.items()
        if config.opening is None
        and config.games > size
        and not any(isinstance(matches.named_players[n].player, HumanPlayer) for n in table)
    ]
    pairings = {table: Pairing(table, range(config.games), config.opening or 0) for table in sizes}
    parts: dict[tuple[int, ...], list[GameResults]] = {table: [] for table in sizes}
    for (table, tried, *_), (games, trajectories) in zip(trials, play_all(trials), strict=True):
        opening = trajectories.opening_needed(sizes[table], config.games, int(games.lengths.min()))
        if opening or watched:
            pairings[table] = Pairing(table, range(config.games), opening)
        else:  # The trial games count.
            pairings[table] = Pairing(table, range(tried.stop, config.games))
            parts[table].append(games)
    remaining = [pairing for pairing in pairings.values() if pairing.games]
    for pairing, played in zip(remaining, play_all(remaining), strict=True):
        parts[pairing.players].append(played.games)
    return {table: (GameResults.join(parts[table]), pairings[table].opening) for table in sizes}


class _Meeting(NamedTuple):
    """The games of two players at one table, from the side of the first."""

    games: GameResults
    outcomes: Array  # [game] 1, 0 or -1 as it placed above, level with or below the other
    seatings: Array  # [lineup, seat] true where it sat, through one round
    opening: int


def _meeting(games: GameResults, lineups: Array, own: int, other: int, opening: int) -> _Meeting:
    seating = np.resize(lineups, games.returns.shape)
    games = replace(games, own=seating == own)
    return _Meeting(games, games.outcomes_against(seating == other), lineups == own, opening)


def _describe(a: str, b: str, meetings: Sequence[_Meeting]) -> Pair:
    games = GameResults.join([each.games for each in meetings])
    outcomes = np.concatenate([each.outcomes for each in meetings])
    returns = games.own_returns / games.own.sum(axis=1)
    # A few rounds say little of their own variance. Single games overstate it, which is safer.
    size = len(meetings[0].seatings)
    rounds = np.arange(len(returns)) // (size if len(returns) >= _FEW_ROUNDS * size else 1)
    record: dict[str, Any] = count_outcomes(outcomes)
    return Pair(
        a=a,
        b=b,
        **record,
        return_mean=float(returns.mean()),
        return_ci95=mean_interval(np.bincount(rounds, returns), np.bincount(rounds)),
        by_seat=[
            {"seats": np.flatnonzero(own).tolist()}
            | count_outcomes(outcomes[(games.own == own).all(axis=1)])
            for own in dict.fromkeys(tuple(own) for each in meetings for own in each.seatings)
        ],
        opening=max(each.opening for each in meetings),
        unfinished=int(games.unfinished.sum()),
    )
