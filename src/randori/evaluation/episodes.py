"""A player's returns over a set number of fresh episodes."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from randori.base.types import Array
from randori.collect.episode_stats import MAX_FIELDS
from randori.collect.outcomes import ENDLESS
from randori.collect.runner import Decision, EnvRunner
from randori.collect.user_metrics import MetricsFn, MetricsHook
from randori.envs.env import Pausable
from randori.evaluation.games import Games, StepObserver, play_games
from randori.evaluation.openings import RandomOpenings
from randori.maths.intervals import Interval, are_equal, mean_interval
from randori.maths.rng import Purpose, derive

_MAX_RECORDS = 10_000


@dataclass(frozen=True)
class Evaluation:
    """One player's episodes. A return is the sum over the seats that it filled."""

    player: str
    episodes: int
    return_mean: float
    return_ci95: Interval | None  # None if the episodes are too few, or do not vary.
    returns: list[float]
    length_mean: float
    metrics: dict[str, float]  # The mean of each number that a metrics function gave.
    records: list[Any] = field(repr=False)  # The latest that it logged.
    seat_returns: list[float | None]  # Its mean in each seat, or None where it never sat.
    opponent: str | None = None  # The rest are None without one.
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    opening: int = 0  # Steps that were played at random at the start of each episode.
    env_args: dict[str, Any] = field(default_factory=dict)  # As they are shown, with no secret.


class EpisodeBatch(NamedTuple):
    """Some episodes, and what a metrics function made of them."""

    games: Games
    sums: dict[str, Array]  # Each is a total and a count.
    records: list[Any]


def play_batch(
    table: EnvRunner,
    episodes: range,
    seed: int,
    max_steps: int | None,
    measure: MetricsFn | None,
    observers: Sequence[StepObserver] = (),
    opening: int = 0,
) -> EpisodeBatch:
    """Play some episodes to evaluate the table's first entrant. Any second is its opponent."""
    opener = RandomOpenings(table, opening, seed) if opening else None
    meter = _Meter(measure, opener)
    watching = [*filter(None, [opener]), *observers, *[meter] * (measure is not None)]
    games = play_games(table, episodes, seed, max_steps, watching)
    return EpisodeBatch(games, meter.sums, list(meter.records))


def summarise(table: EnvRunner, lots: Sequence[EpisodeBatch], opening: int = 0) -> Evaluation:
    """The evaluation that is made up of `lots`, which were played at tables like this one."""
    games, meter = Games.join([lot.games for lot in lots]), _Meter(None)
    for lot in lots:
        meter.records.extend(lot.records)
        for key, sums in lot.sums.items():
            meter.add(key, sums)
    returns, (own, *others) = games.own_returns, table.named_players
    seats = zip(games.returns.T, games.own.T, strict=True)
    contest: dict[str, Any] = {"opponent": others[0].name, **games.record()} if others else {}
    size = len(table.lineups)  # Seatings take turns, so what only they change is no luck.
    varies = not all(are_equal(returns[first::size]) for first in range(min(size, len(returns))))
    return Evaluation(
        player=own.name,
        episodes=len(returns),
        return_mean=float(returns.mean()),
        return_ci95=mean_interval(returns) if varies else None,
        returns=returns.tolist(),
        length_mean=float(games.lengths.mean()),
        metrics={key: float(total / count) for key, (total, count) in meter.sums.items()},
        records=list(meter.records),
        seat_returns=[float(paid[sat].mean()) if sat.any() else None for paid, sat in seats],
        opening=opening,
        **contest,
    )


def first_episode(
    table: EnvRunner, seed: int, max_steps: int | None, opening: int = 0
) -> Iterator[int]:
    """Play the first episode of an evaluation, pausing for it to be drawn.

    That is before each step, and at a game's last position, which shows who won. Each pause gives
    the number of steps so far.
    """
    env, steps = table.env, 0
    table.reset(derive(seed, Purpose.EVALUATION))
    opener = RandomOpenings(table, opening, seed)
    opener.begin(table, 0)
    if lingers := env.layout.seats > 1 and isinstance(env, Pausable):
        env.stop_restarting()
    while steps < (max_steps or ENDLESS):
        yield steps
        opener.before(table, table.choose())
        steps += 1
        if table.advance().finished[0]:
            break
    if lingers:
        yield steps


class _Meter(StepObserver):
    """Shows the first entrant's steps to the user's metrics function."""

    def __init__(self, measure: MetricsFn | None, opener: RandomOpenings | None = None) -> None:
        self._measure, self._opener = measure, opener
        self.records: collections.deque[Any] = collections.deque(maxlen=_MAX_RECORDS)
        self.sums: dict[str, Array] = {}

    def add(self, key: str, sums: Array) -> None:
        if key in self.sums or len(self.sums) < MAX_FIELDS:
            self.sums[key] = self.sums.get(key, 0) + sums

    def after(self, table: EnvRunner, decisions: list[Decision], so_far: Games) -> None:
        assert self._measure is not None
        chosen = decisions if self._opener is None else self._opener.standing
        own = [each for each in chosen if each.named_player == 0]
        watcher = MetricsHook(self._measure, self.records.append)
        for values in watcher.watch(own, table.step, so_far.own_returns, so_far.lengths):
            for key, value in values.items():
                if np.isfinite(value):
                    self.add(key, np.array([value, 1]))
