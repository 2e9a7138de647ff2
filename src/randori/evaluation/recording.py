"""The recording of a player's episodes, frame by frame."""

from collections.abc import Iterator, Sequence

import numpy as np

from randori.collect.runner import Decision, EnvRunner
from randori.datasets.frames import EpisodeRecorder, RecordedEpisode
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.env import Pausable
from randori.envs.game_state import HasRules
from randori.evaluation.games import GameResults, StepObserver, play_games
from randori.evaluation.openings import RandomOpenings
from randori.maths.rng import Purpose, derive

_FIRST_BATCH = 20


def record_episodes(
    runner: EnvRunner,
    episodes: int,
    seed: int,
    max_steps: int | None,
    observers: Sequence[StepObserver],
    opening: int,
) -> Iterator[list[RecordedEpisode]]:
    """Batches of episodes, each played to its end. No evaluation has their seeds.

    Batches double up to the number of copies, so that a stop loses at most about half the work.
    """
    seed = derive(seed, Purpose.DATA)
    first = 0
    while first < episodes:
        size = runner.env.copies
        if isinstance(runner.env, Pausable):
            size = min(size, max(first, _FIRST_BATCH))
        numbers = range(first, min(first + size, episodes))
        recorder = _RecordingObserver(runner, len(numbers), opening, seed)
        games = play_games(runner, numbers, seed, max_steps, [recorder, *observers])
        yield recorder.episodes(numbers, games)
        first = numbers.stop


class _RecordingObserver(StepObserver):
    """An observer that records frames.

    It also plays the random opening, so as to note where that differs from the players' choice.
    """

    def __init__(self, runner: EnvRunner, count: int, opening: int, seed: int) -> None:
        self._runner = runner
        env = runner.env
        shows_ends = env.layout.seats == 1 and not isinstance(env, PythonGameVector | HasRules)
        self._recorder = EpisodeRecorder(env.layout, env.copies, every_end=shows_ends)
        self._playing = np.arange(env.copies) < count
        self._openings = RandomOpenings(runner, opening, seed)
        self._opening = opening
        self._steps = np.zeros(env.copies, np.int64)
        self._random_steps: list[list[int]] = [[] for _ in range(env.copies)]

    def begin(self, runner: EnvRunner, first: int) -> None:
        self._openings.begin(runner, first)

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        if (self._playing & (self._steps < self._opening)).any():
            chosen = [each.copy() for each in runner.actions]
            self._openings.before(runner, decisions)
            pairs = zip(chosen, runner.actions, strict=True)
            replaced = np.hstack([(old != new).reshape(len(old), -1) for old, new in pairs])
            for copy in np.flatnonzero(replaced.any(axis=1) & self._playing):
                self._random_steps[copy].append(int(self._steps[copy]))
            self._steps += runner.step.acting.any(axis=1)
        self._recorder.decide(runner.step, runner.actions, self._playing)

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        self._recorder.observe(runner.step, self._playing)
        self._playing = so_far.unfinished

    def episodes(self, numbers: range, games: GameResults) -> list[RecordedEpisode]:
        self._recorder.cut(self._runner.step, self._playing)
        by_group = []
        for frames_of_group in self._recorder.finish():
            frames_of_group["episode"] += numbers.start
            by_group.append(
                np.split(frames_of_group, np.searchsorted(frames_of_group["episode"], numbers[1:]))
            )
        frames = map(list, zip(*by_group, strict=True))
        seeds = self._runner.env_seeds.tolist()
        outcomes = games.returns, games.own, (~games.unfinished).tolist()
        return list(map(RecordedEpisode, numbers, seeds, frames, *outcomes, self._random_steps))
