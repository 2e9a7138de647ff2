"""The numbers in `info`, summarised by episode."""

import math
from typing import TypeAlias

import numpy as np

from randori.collect.episode_stats import MAX_FIELDS
from randori.collect.runner import Decision, EnvRunner
from randori.envs.env import TakesOptions
from randori.evaluation.games import GameResults, StepObserver

EpisodeInfo: TypeAlias = dict[str, list[float]]  # Each name's last value, sum and count.


class InfoObserver(StepObserver):
    """An observer that adds up each episode's `info`, and notes which `options` were read."""

    def __init__(self, episodes: range) -> None:
        self.episodes: list[EpisodeInfo] = [{} for _ in episodes]
        self.options_read: set[str] = set()
        self._start, self._first = episodes.start, 0

    def begin(self, runner: EnvRunner, first: int) -> None:
        self._first = first - self._start

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        if runner.cases and isinstance(runner.env, TakesOptions):
            self.options_read |= runner.env.options_read
        for copy, info in enumerate(runner.step.infos):
            if not (info and so_far.lengths[copy]):
                continue
            episode = self.episodes[self._first + copy]
            for name, value in info.items():
                if math.isfinite(value) and (name in episode or len(episode) < MAX_FIELDS):
                    _, total, count = episode.get(name, (0, 0, 0))
                    episode[name] = [value, total + value, count + 1]


def summarise_info(episodes: list[EpisodeInfo]) -> dict[str, dict[str, float]]:
    """Each name's `last` value, `sum` and `mean` within an episode, as means over the episodes.

    An episode that never had it has a sum of 0, and is left out of the other two.
    """
    found = {}
    for name in list(dict.fromkeys(name for each in episodes for name in each))[:MAX_FIELDS]:
        last, sums, counts = np.array([each[name] for each in episodes if name in each]).T
        means = last.mean(), sums.sum() / len(episodes), (sums / counts).mean()
        found[name] = dict(zip(("last", "sum", "mean"), map(float, means), strict=True))
    return found
