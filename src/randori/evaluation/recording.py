"""Plays episodes at a table, and takes down all that happens in them."""

from collections.abc import Iterator, Sequence

import numpy as np

from randori.collect.runner import Decision, EnvRunner
from randori.datasets.frames import EpisodeRecorder, RecordedEpisode
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.env import Pausable
from randori.envs.game_state import HasRules
from randori.evaluation.games import Games, StepObserver, play_games
from randori.evaluation.openings import RandomOpenings
from randori.maths.rng import Purpose, derive

_FIRST_BATCH = 20


def record_episodes(
    table: EnvRunner,
    episodes: int,
    seed: int,
    max_steps: int | None,
    observers: Sequence[StepObserver],
    opening: int,
) -> Iterator[list[RecordedEpisode]]:
    """Batches of episodes, each played to its end. No evaluation has their seeds.

    Batches double up to the number of copies, so that a stop loses at most about half the work.
    """
    seed, first = derive(seed, Purpose.DATA), 0
    while first < episodes:
        size = table.env.copies
        if isinstance(table.env, Pausable):
            size = min(size, max(first, _FIRST_BATCH))
        numbers = range(first, min(first + size, episodes))
        camera = _Camera(table, len(numbers), opening, seed)
        games = play_games(table, numbers, seed, max_steps, [camera, *observers])
        yield camera.takes(numbers, games)
        first = numbers.stop


class _Camera(StepObserver):
    """Also plays the random opening, so as to note where that differs from the players' choice."""

    def __init__(self, table: EnvRunner, count: int, opening: int, seed: int) -> None:
        self._table, env = table, table.env
        shows_ends = env.layout.seats == 1 and not isinstance(env, PythonGameVector | HasRules)
        self._tracer = EpisodeRecorder(env.layout, env.copies, every_end=shows_ends)
        self._playing = np.arange(env.copies) < count
        self._opener, self._opening = RandomOpenings(table, opening, seed), opening
        self._steps = np.zeros(env.copies, np.int64)
        self._random_steps: list[list[int]] = [[] for _ in range(env.copies)]

    def begin(self, table: EnvRunner, first: int) -> None:
        self._opener.begin(table, first)

    def before(self, table: EnvRunner, decisions: list[Decision]) -> None:
        if (self._playing & (self._steps < self._opening)).any():
            chosen = [each.copy() for each in table.actions]
            self._opener.before(table, decisions)
            pairs = zip(chosen, table.actions, strict=True)
            replaced = np.hstack([(old != new).reshape(len(old), -1) for old, new in pairs])
            for copy in np.flatnonzero(replaced.any(axis=1) & self._playing):
                self._random_steps[copy].append(int(self._steps[copy]))
            self._steps += table.step.acting.any(axis=1)
        self._tracer.decide(table.step, table.actions, self._playing)

    def after(self, table: EnvRunner, decisions: list[Decision], so_far: Games) -> None:
        self._tracer.observe(table.step, self._playing)
        self._playing = so_far.unfinished

    def takes(self, numbers: range, games: Games) -> list[RecordedEpisode]:
        self._tracer.cut(self._table.step, self._playing)
        by_group = []
        for own in self._tracer.finish():
            own["episode"] += numbers.start
            by_group.append(np.split(own, np.searchsorted(own["episode"], numbers[1:])))
        frames, seeds = map(list, zip(*by_group, strict=True)), self._table.env_seeds.tolist()
        outcomes = games.returns, games.own, (~games.unfinished).tolist()
        return list(map(RecordedEpisode, numbers, seeds, frames, *outcomes, self._random_steps))
