"""The loop that plays a set number of episodes, each to its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.collect.outcomes import MAX_GAME_STEPS, lead
from randori.collect.runner import Decision, EnvRunner
from randori.envs.env import Pausable
from randori.maths.rng import Purpose, derive


@dataclass(frozen=True)
class GameResults:
    """The results of some episodes, from the side of the runner's first player."""

    returns: Array  # [episode, seat]
    own: Array  # [episode, seat] true where the player sat
    lengths: Array  # [episode]
    unfinished: Array  # [episode]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The episodes of all `parts`, in order."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: slice | Array) -> Self:
        """Some of the episodes."""
        return type(self)(*(array[rows] for array in vars(self).values()))

    @property
    def own_returns(self) -> Array:
        """The player's return [episode], summed over its seats."""
        return np.asarray((self.returns * self.own).sum(axis=1))

    @property
    def outcomes(self) -> Array:
        """The outcome [episode]: 1, 0 or -1 as the player's seats got more, the same or less."""
        return self.outcomes_against(~self.own)

    def outcomes_against(self, others: Array) -> Array:
        """As `outcomes`, against only the seats that are true in `others` [episode, seat]."""
        means = (self.returns.mean(axis=1, where=side) for side in (self.own, others))
        return np.asarray(np.sign(lead(*means)))

    def record(self) -> dict[str, int]:
        """The player's wins, draws and losses."""
        return count_outcomes(self.outcomes)


def count_outcomes(outcomes: Array) -> dict[str, int]:
    """The wins, draws and losses among `outcomes` of 1, 0 and -1."""
    names = {"wins": 1, "draws": 0, "losses": -1}
    return {name: int(np.sum(outcomes == outcome)) for name, outcome in names.items()}


class StepObserver:
    """A hook that sees each step. In `so_far`, a copy that is not in play has a length of 0."""

    def begin(self, runner: EnvRunner, first: int) -> None:
        """Called as the copies start the episodes from number `first` on."""

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        """Called before `decisions` are applied."""

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        """Called after `decisions` are applied."""


def play_games(
    runner: EnvRunner,
    episodes: range,
    seed: int,
    max_steps: int | None = None,
    observers: Sequence[StepObserver] = (),
    paired: bool = False,
) -> GameResults:
    """Play the episodes with these numbers, cutting each at `max_steps` if that is given.

    Each has its own seeds and lineup, and is played to its end. Taking the first ones to finish
    would favour short episodes. `paired` is as in `EnvRunner.reset`.
    """
    parts = []
    for first in episodes[:: runner.env.copies]:
        runner.reset(derive(seed, Purpose.EVALUATION), first, paired=paired)
        for observer in observers:
            observer.begin(runner, first)
        remaining = episodes.stop - first
        playing = np.arange(runner.env.copies) < remaining
        parts.append(
            _play_one_per_copy(runner, playing, max_steps, observers).take(slice(remaining))
        )
    return GameResults.join(parts)


def _play_one_per_copy(
    runner: EnvRunner, playing: Array, max_steps: int | None, observers: Sequence[StepObserver]
) -> GameResults:
    returns = np.zeros(runner.seating.shape)
    own = runner.seating == 0
    lengths = np.zeros(len(playing), np.int64)
    if isinstance(runner.env, Pausable):
        runner.env.pause(~playing)
        runner.env.stop_restarting()
    for _ in range(max_steps or MAX_GAME_STEPS):
        lengths += playing & runner.step.acting.any(axis=1)
        decisions = runner.choose()
        for observer in observers:
            observer.before(runner, decisions)
        step = runner.advance()
        returns += playing[:, None] * step.rewards
        unfinished = playing & ~step.finished
        for observer in observers:
            observer.after(
                runner, decisions, GameResults(returns, own, lengths * playing, unfinished)
            )
        playing = unfinished
        if not playing.any():
            return GameResults(returns, own, lengths, playing)
    if max_steps is None:
        raise UsageError(
            f"An episode did not end within {MAX_GAME_STEPS:,} steps. Give the environment a time "
            "limit, "
            "or pass --max-steps to score episodes up to that length."
        )
    return GameResults(returns, own, lengths, playing)
