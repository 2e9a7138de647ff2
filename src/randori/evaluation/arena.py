"""A round robin, and the ratings that follow from it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.collect.lineups import lineups_both_ways, with_trained_teams
from randori.collect.runner import EnvRunner
from randori.envs.env import Env
from randori.evaluation.games import GameResults, StepObserver, play_games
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
    by_seat: list[dict[str, Any]]  # For each lineup: a's `seats`, `wins`, `draws` and `losses`.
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
    """Some of the games between the players with the indices `a` and `b`."""

    a: int
    b: int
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

    def lineups(self, a: int, b: int) -> Array:
        """The lineups of one round between players `a` and `b`."""
        pair = [self.named_players[a], self.named_players[b]]
        lineups = lineups_both_ways(
            with_trained_teams(self.env.layout, self.named_players), pair, self.config.seats
        )
        if {tuple(each) for each in lineups} != {tuple(each) for each in 1 - lineups}:
            raise UsageError(
                f"{pair[0].name} and {pair[1].name} cannot swap seats, so a rating would measure "
                "the seats as much as the players. Compare them with `randori eval --opponent`."
            )
        return lineups

    def play(self, pairing: Pairing) -> PairingResult:
        """Play one pairing in this process."""
        a, b, games, opening, trial = pairing
        runner = EnvRunner(
            self.env, [self.named_players[a], self.named_players[b]], self.lineups(a, b)
        )
        seed = derive(self.config.seed, Purpose.ARENA, a, b)  # One seed would correlate the pairs.
        trajectories = TrajectoryLog()
        openings = RandomOpenings(runner, opening, seed, paired=True)
        observers = [trajectories] if trial else [openings, *self.observers]
        return PairingResult(
            play_games(runner, games, seed, self.config.max_steps, observers, True), trajectories
        )


def round_robin(
    matches: MatchRunner,
    progress: Callable[[Pair], object] | None = None,
    play_all: Callable[[list[Pairing]], list[PairingResult]] | None = None,
) -> Standings:
    """Play every pair: one after another, or many at a time if there is `play_all` to do so."""
    named_players = matches.named_players
    config = matches.config
    indices = list(itertools.combinations(range(len(named_players)), 2))
    lineups = {(a, b): matches.lineups(a, b) for a, b in indices}
    at_once = 1 if play_all is None else MAX_PARALLEL_PAIRS
    pairs, rows = [], []
    for start in range(0, len(indices), at_once):
        sizes = {pair: len(lineups[pair]) for pair in indices[start : start + at_once]}
        found = _play_pairs(
            matches, sizes, play_all or (lambda pairings: [*map(matches.play, pairings)])
        )
        for (a, b), (games, opening) in found.items():
            pairs.append(
                _describe(named_players[a], named_players[b], lineups[a, b], games, opening)
            )
            if progress is not None:
                progress(pairs[-1])
            rounds = np.arange(config.games) // sizes[a, b]
            played = np.bincount(rounds)
            points = np.bincount(rounds, (games.outcomes + 1) / 2)
            rows.append((np.full(len(played), a), np.full(len(played), b), played, points))
    first, second, played, points = map(np.concatenate, zip(*rows, strict=True))
    results = {"first": first, "second": second, "games": played, "points": points}
    elos, half_widths = elo(**results)
    no_floor, no_ceiling = unbounded(**results)
    lows = np.where(no_floor, -np.inf, elos - half_widths).tolist()
    highs = np.where(no_ceiling, np.inf, elos + half_widths).tolist()
    names = (named_player.name for named_player in named_players)
    ratings = map(Rating, names, elos.tolist(), zip(lows, highs, strict=True))
    return Standings(pairs, sorted(ratings, key=lambda rating: -rating.elo))


def _play_pairs(
    matches: MatchRunner,
    sizes: dict[tuple[int, int], int],
    play_all: Callable[[list[Pairing]], list[PairingResult]],
) -> dict[tuple[int, int], tuple[GameResults, int]]:
    """The games and opening of each pair. `sizes` are those of their rounds."""
    config = matches.config
    watched = bool(matches.observers)
    # Random moves would blur good play, so they are used only where a trial shows a need.
    rounds = WATCHED_TRIAL_ROUNDS if watched else TRIAL_ROUNDS
    trials = [
        Pairing(*pair, range(min(config.games, rounds * size)), trial=True)
        for pair, size in sizes.items()
        if config.opening is None
        and config.games > size
        and not any(isinstance(matches.named_players[n].player, HumanPlayer) for n in pair)
    ]
    pairings = {pair: Pairing(*pair, range(config.games), config.opening or 0) for pair in sizes}
    parts: dict[tuple[int, int], list[GameResults]] = {pair: [] for pair in sizes}
    for (a, b, tried, *_), (games, trajectories) in zip(trials, play_all(trials), strict=True):
        opening = trajectories.opening_needed(sizes[a, b], config.games, int(games.lengths.min()))
        if opening or watched:
            pairings[a, b] = Pairing(a, b, range(config.games), opening)
        else:  # The trial games count.
            pairings[a, b] = Pairing(a, b, range(tried.stop, config.games))
            parts[a, b].append(games)
    remaining = [pairing for pairing in pairings.values() if pairing.games]
    for pairing, played in zip(remaining, play_all(remaining), strict=True):
        parts[pairing.a, pairing.b].append(played.games)
    return {pair: (GameResults.join(parts[pair]), pairings[pair].opening) for pair in sizes}


def _describe(
    a: NamedPlayer, b: NamedPlayer, lineups: Array, games: GameResults, opening: int
) -> Pair:
    size = len(lineups)
    returns = games.own_returns / games.own.sum(axis=1)
    # A few rounds say little of their own variance. Single games overstate it, which is safer.
    rounds = np.arange(len(returns)) // (size if len(returns) >= _FEW_ROUNDS * size else 1)
    record: dict[str, Any] = games.record()
    return Pair(
        a=a.name,
        b=b.name,
        **record,
        return_mean=float(returns.mean()),
        return_ci95=mean_interval(np.bincount(rounds, returns), np.bincount(rounds)),
        by_seat=[
            {"seats": np.flatnonzero(lineup == 0).tolist()}
            | games.take(slice(n, None, size)).record()
            for n, lineup in enumerate(lineups)
        ],
        opening=opening,
        unfinished=int(games.unfinished.sum()),
    )
