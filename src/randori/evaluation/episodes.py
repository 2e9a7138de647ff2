"""A player's returns over a set number of fresh episodes."""

from dataclasses import dataclass

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.shape import Pausable
from randori.maths.statistics import mean_interval
from randori.maths.streams import Purpose, derive
from randori.players.table import Table

ENDLESS = 200_000  # Steps after which an episode is taken to have no end.


@dataclass(frozen=True)
class Evaluation:
    """One player's episodes. A return is the sum over all seats."""

    player: str
    episodes: int
    return_mean: float
    return_ci95: tuple[float, float]  # A bootstrap interval for the mean.
    returns: list[float]
    length_mean: float


def play_episodes(
    table: Table, name: str, episodes: int, seed: int, max_steps: int | None = None
) -> Evaluation:
    """Play `episodes` episodes, cutting each at `max_steps` if that is given.

    Each episode has its own seeds and is played to its end. Taking the first ones to finish
    would favour short episodes.
    """
    returns: list[float] = []
    lengths: list[int] = []
    while (left := episodes - len(returns)) > 0:
        table.reset(derive(seed, Purpose.EVALUATION), first_copy=len(returns))
        totals, counts = _one_episode_each(table, np.arange(table.env.copies) < left, max_steps)
        returns += totals[:left].tolist()
        lengths += counts[:left].tolist()
    return Evaluation(
        player=name,
        episodes=episodes,
        return_mean=float(np.mean(returns)),
        return_ci95=mean_interval(np.array(returns)),
        returns=returns,
        length_mean=float(np.mean(lengths)),
    )


def _one_episode_each(table: Table, playing: Array, max_steps: int | None) -> tuple[Array, Array]:
    totals, lengths = np.zeros(len(playing)), np.zeros(len(playing), np.int64)
    pausable = table.env if isinstance(table.env, Pausable) else None
    for _ in range(max_steps or ENDLESS):
        if pausable is not None:
            pausable.pause(~playing)
        lengths += playing & table.step.acting.any(axis=1)
        table.choose()
        step = table.advance()
        totals += playing * step.rewards.sum(axis=1)
        playing = playing & ~step.finished
        if not playing.any():
            return totals, lengths
    if max_steps is None:
        raise UsageError(
            f"An episode did not end within {ENDLESS:,} steps. Give the environment a time limit, "
            "or pass --max-steps (max_steps=) to score episodes up to that length."
        )
    return totals, lengths
