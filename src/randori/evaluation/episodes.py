"""A player's returns over a set number of fresh episodes."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.shape import Pausable, Renderable
from randori.experience.tally import MOST_FIELDS
from randori.experience.watching import Measure, Watcher
from randori.maths.statistics import mean_interval
from randori.maths.streams import Purpose, derive
from randori.players.table import Table

ENDLESS = 200_000  # Steps after which an episode is taken to have no end.
MOST_RECORDS = 10_000


@dataclass(frozen=True)
class Evaluation:
    """One player's episodes. A return is the sum over all seats."""

    player: str
    episodes: int
    return_mean: float
    return_ci95: tuple[float, float]  # A bootstrap interval for the mean.
    returns: list[float]
    length_mean: float
    metrics: dict[str, float]  # The mean of each number that a metrics function gave.
    records: list[Any] = field(repr=False)  # The latest that it logged.


def play_episodes(
    table: Table,
    name: str,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    measure: Measure | None = None,
) -> Evaluation:
    """Play `episodes` episodes, cutting each at `max_steps` if that is given.

    Each episode has its own seeds and is played to its end. Taking the first ones to finish
    would favour short episodes.
    """
    returns: list[float] = []
    lengths: list[int] = []
    records: collections.deque[Any] = collections.deque(maxlen=MOST_RECORDS)
    sums: dict[str, Array] = {}  # Each is a total and a count.

    def watch(*shown: Any) -> None:
        for values in () if measure is None else Watcher(measure, records.append).watch(*shown):
            for key, value in values.items():
                if np.isfinite(value) and (key in sums or len(sums) < MOST_FIELDS):
                    sums[key] = sums.get(key, 0) + np.array([value, 1])

    while (left := episodes - len(returns)) > 0:
        table.reset(derive(seed, Purpose.EVALUATION), first_copy=len(returns))
        playing = np.arange(table.env.copies) < left
        totals, counts = _one_episode_each(table, playing, max_steps, watch)
        returns += totals[:left].tolist()
        lengths += counts[:left].tolist()
    return Evaluation(
        player=name,
        episodes=episodes,
        return_mean=float(np.mean(returns)),
        return_ci95=mean_interval(np.array(returns)),
        returns=returns,
        length_mean=float(np.mean(lengths)),
        metrics={key: float(total / count) for key, (total, count) in sums.items()},
        records=list(records),
    )


def first_episode_frames(table: Table, seed: int, max_steps: int | None) -> Iterator[Array]:
    """A picture before each step of the first episode that `play_episodes` would play."""
    assert isinstance(table.env, Renderable)
    table.reset(derive(seed, Purpose.EVALUATION))
    for _ in range(max_steps or ENDLESS):
        yield table.env.render(0)
        table.choose()
        if table.advance().finished[0]:
            return


def _one_episode_each(
    table: Table, playing: Array, max_steps: int | None, watch: Callable[..., None]
) -> tuple[Array, Array]:
    totals, lengths = np.zeros(len(playing)), np.zeros(len(playing), np.int64)
    pausable = table.env if isinstance(table.env, Pausable) else None
    for _ in range(max_steps or ENDLESS):
        if pausable is not None:
            pausable.pause(~playing)
        lengths += playing & table.step.acting.any(axis=1)
        decisions = table.choose()
        step = table.advance()
        totals += playing * step.rewards.sum(axis=1)
        watch(decisions, step, totals, lengths * playing)
        playing = playing & ~step.finished
        if not playing.any():
            return totals, lengths
    if max_steps is None:
        raise UsageError(
            f"An episode did not end within {ENDLESS:,} steps. Give the environment a time limit, "
            "or pass --max-steps (max_steps=) to score episodes up to that length."
        )
    return totals, lengths
