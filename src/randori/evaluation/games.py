"""Plays a set number of episodes at a table, each to its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.collect.outcomes import ENDLESS, lead
from randori.collect.runner import Decision, EnvRunner
from randori.envs.env import Pausable
from randori.maths.rng import Purpose, derive


@dataclass(frozen=True)
class Games:
    """Episodes, as they went for entrant 0."""

    returns: Array  # [episode, seat]
    own: Array  # [episode, seat] true where it sat
    lengths: Array  # [episode]
    unfinished: Array  # [episode]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """All of `parts`, in order."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def take(self, rows: slice | Array) -> Self:
        """Some of the episodes."""
        return type(self)(*(array[rows] for array in vars(self).values()))

    @property
    def own_returns(self) -> Array:
        """[episode] summed over its seats."""
        return np.asarray((self.returns * self.own).sum(axis=1))

    @property
    def outcomes(self) -> Array:
        """[episode] 1, 0 or -1 as its seats were paid more, the same or less, on average."""
        own, others = (self.returns.mean(axis=1, where=side) for side in (self.own, ~self.own))
        return np.asarray(np.sign(lead(own, others)))

    def record(self) -> dict[str, int]:
        """Its wins, draws and losses."""
        outcomes, names = self.outcomes, {"wins": 1, "draws": 0, "losses": -1}
        return {name: int(np.sum(outcomes == outcome)) for name, outcome in names.items()}


class StepObserver:
    """Is shown each step. In `so_far`, a copy that is not in play has a length of 0."""

    def begin(self, table: EnvRunner, first: int) -> None:
        """The copies are about to play the episodes from number `first` on."""

    def before(self, table: EnvRunner, decisions: list[Decision]) -> None:
        """The `decisions` are about to be applied."""

    def after(self, table: EnvRunner, decisions: list[Decision], so_far: Games) -> None:
        """They have been."""


def play_games(
    table: EnvRunner,
    episodes: range,
    seed: int,
    max_steps: int | None = None,
    observers: Sequence[StepObserver] = (),
    paired: bool = False,
) -> Games:
    """Play the episodes with these numbers, cutting each at `max_steps` if that is given.

    Each has its own seeds and lineup, and is played to its end. Taking the first ones to finish
    would favour short episodes. `paired` is as in `EnvRunner.reset`.
    """
    parts = []
    for first in episodes[:: table.env.copies]:
        table.reset(derive(seed, Purpose.EVALUATION), first, paired=paired)
        for spectator in observers:
            spectator.begin(table, first)
        left = episodes.stop - first
        playing = np.arange(table.env.copies) < left
        parts.append(_one_each(table, playing, max_steps, observers).take(slice(left)))
    return Games.join(parts)


def _one_each(
    table: EnvRunner, playing: Array, max_steps: int | None, observers: Sequence[StepObserver]
) -> Games:
    returns, own = np.zeros(table.seating.shape), table.seating == 0
    lengths = np.zeros(len(playing), np.int64)
    if isinstance(table.env, Pausable):
        table.env.pause(~playing)
        table.env.stop_restarting()
    for _ in range(max_steps or ENDLESS):
        lengths += playing & table.step.acting.any(axis=1)
        decisions = table.choose()
        for spectator in observers:
            spectator.before(table, decisions)
        step = table.advance()
        returns += playing[:, None] * step.rewards
        for spectator in observers:
            spectator.after(
                table, decisions, Games(returns, own, lengths * playing, playing & ~step.finished)
            )
        playing = playing & ~step.finished
        if not playing.any():
            return Games(returns, own, lengths, playing)
    if max_steps is None:
        raise UsageError(
            f"An episode did not end within {ENDLESS:,} steps. Give the environment a time limit, "
            "or pass --max-steps (max_steps=) to score episodes up to that length."
        )
    return Games(returns, own, lengths, playing)
