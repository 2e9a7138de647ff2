"""A player's returns over a set number of fresh episodes."""

import collections
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.collect.episode_stats import MAX_FIELDS, SUCCESS
from randori.collect.outcomes import MAX_GAME_STEPS
from randori.collect.runner import Decision, EnvRunner
from randori.collect.user_metrics import MetricsFn, MetricsHook
from randori.envs.env import Pausable
from randori.evaluation.episode_info import EpisodeInfo, InfoObserver, summarise_info
from randori.evaluation.games import GameResults, StepObserver, play_games
from randori.evaluation.openings import RandomOpenings
from randori.maths.intervals import Interval, are_equal, difference_interval, mean_interval
from randori.maths.rng import Purpose, derive

_MAX_RECORDS = 10_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """One player's episodes. A return is the sum over the seats that it filled."""

    player: str
    episodes: int
    return_mean: float
    return_ci95: Interval | None  # None if the episodes are too few, or do not vary.
    returns: list[float] = field(repr=False)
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
    info: dict[str, dict[str, float]] = field(default_factory=dict)  # See `summarise_info`.
    success_rate: float | None = None  # The share of episodes whose last `is_success` was true.
    baseline: str | None = None  # The rest are None without one.
    baseline_mean: float | None = None
    difference: float | None = None  # The mean of its return less the baseline's.
    difference_ci95: Interval | None = None  # Paired by episode.


def compared(evaluation: Evaluation, baseline: Evaluation | None) -> Evaluation:
    """`evaluation` with its difference from any `baseline`, which played the same episodes."""
    if baseline is None:
        return evaluation
    differences = np.subtract(evaluation.returns, baseline.returns)
    return replace(
        evaluation,
        baseline=baseline.player,
        baseline_mean=baseline.return_mean,
        difference=float(differences.mean()),
        difference_ci95=difference_interval(differences),
    )


class EpisodeBatch(NamedTuple):
    """Some episodes, and the results of a metrics function on them."""

    games: GameResults
    sums: dict[str, Array]  # Each is a total and a count.
    records: list[Any]
    infos: list[EpisodeInfo]
    options_read: set[str]  # The keys of the cases that the environment looked at.


def play_batch(
    runner: EnvRunner,
    episodes: range,
    seed: int,
    max_steps: int | None,
    metrics_fn: MetricsFn | None,
    observers: Sequence[StepObserver] = (),
    opening: int = 0,
) -> EpisodeBatch:
    """Play some episodes to evaluate the runner's first player. Any second is its opponent."""
    openings = RandomOpenings(runner, opening, seed) if opening else None
    metrics = _MetricsObserver(metrics_fn, openings)
    every_observer = [openings, *observers] if openings else [*observers]
    info = InfoObserver(episodes)
    every_observer.append(info)
    if metrics_fn is not None:
        every_observer.append(metrics)
    games = play_games(runner, episodes, seed, max_steps, every_observer)
    return EpisodeBatch(
        games, metrics.sums, list(metrics.records), info.episodes, info.options_read
    )


def summarise(runner: EnvRunner, batches: Sequence[EpisodeBatch], opening: int = 0) -> Evaluation:
    """The evaluation made up of `batches`, which were played by runners like this one."""
    _check_options_read(runner.cases, set().union(*(each.options_read for each in batches)))
    games = GameResults.join([batch.games for batch in batches])
    infos = [each for batch in batches for each in batch.infos]
    successes = [each[SUCCESS][0] != 0 for each in infos if SUCCESS in each]
    metrics = _MetricsObserver(None)
    for batch in batches:
        metrics.records.extend(batch.records)
        for key, sums in batch.sums.items():
            metrics.add(key, sums)
    returns = games.own_returns
    own, *others = runner.named_players
    seats = zip(games.returns.T, games.own.T, strict=True)
    versus: dict[str, Any] = {"opponent": others[0].name, **games.record()} if others else {}
    size = len(runner.lineups)  # Lineups take turns, so what only they change is not noise.
    varies = not all(are_equal(returns[first::size]) for first in range(min(size, len(returns))))
    return Evaluation(
        player=own.name,
        episodes=len(returns),
        return_mean=float(returns.mean()),
        return_ci95=mean_interval(returns) if varies else None,
        returns=returns.tolist(),
        length_mean=float(games.lengths.mean()),
        metrics={key: float(total / count) for key, (total, count) in metrics.sums.items()},
        records=list(metrics.records),
        seat_returns=[
            float(rewards[is_seated].mean()) if is_seated.any() else None
            for rewards, is_seated in seats
        ],
        opening=opening,
        info=summarise_info(infos),
        success_rate=sum(successes) / len(infos) if successes else None,
        **versus,
    )


def _check_options_read(cases: Sequence[Mapping[str, Any]], read: set[str]) -> None:
    """Refuse cases that the environment ignored, and name any column that it did."""
    unread = [
        key for key in dict.fromkeys(key for case in cases for key in case) if key not in read
    ]
    if unread and not read:
        raise UsageError(
            f"The environment's reset() never looked at {brief(unread)} in its `options`, so it "
            "did not play these cases. Check their spelling, and have any wrapper pass them on."
        )
    if unread:
        _warn_unread(brief(unread))


@functools.lru_cache(1)  # So that it is not said again for each player.
def _warn_unread(keys: str) -> None:
    log.warning("The environment never looked at %s in the cases. Check their spelling.", keys)


def first_episode(
    runner: EnvRunner, seed: int, max_steps: int | None, opening: int = 0
) -> Iterator[int]:
    """Play the first episode of an evaluation, pausing for it to be drawn.

    That is before each step, and at a game's last position, which shows who won. Each pause gives
    the number of steps so far.
    """
    env = runner.env
    steps = 0
    runner.reset(derive(seed, Purpose.EVALUATION))
    openings = RandomOpenings(runner, opening, seed)
    openings.begin(runner, 0)
    shows_end = False
    if env.layout.seats > 1 and isinstance(env, Pausable):
        shows_end = True
        env.stop_restarting()
    while steps < (max_steps or MAX_GAME_STEPS):
        yield steps
        openings.before(runner, runner.choose())
        steps += 1
        if runner.advance().finished[0]:
            break
    if shows_end:
        yield steps


class _MetricsObserver(StepObserver):
    """An observer that passes the first player's steps to the user's metrics function."""

    def __init__(
        self, metrics_fn: MetricsFn | None, openings: RandomOpenings | None = None
    ) -> None:
        self._metrics_fn = metrics_fn
        self._openings = openings
        self.records: collections.deque[Any] = collections.deque(maxlen=_MAX_RECORDS)
        self.sums: dict[str, Array] = {}

    def add(self, key: str, sums: Array) -> None:
        if key in self.sums or len(self.sums) < MAX_FIELDS:
            self.sums[key] = self.sums.get(key, 0) + sums

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        assert self._metrics_fn is not None
        chosen = decisions if self._openings is None else self._openings.unreplaced
        own = [each for each in chosen if each.player_index == 0]
        hook = MetricsHook(self._metrics_fn, self.records.append)
        for values in hook.watch(own, runner.step, so_far.own_returns, so_far.lengths):
            for key, value in values.items():
                if np.isfinite(value):
                    self.add(key, np.array([value, 1]))
