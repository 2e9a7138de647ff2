"""What every format of recorded play is read into, and the rules that they all follow."""

import math
from typing import NamedTuple

import numpy as np

from randori.base.types import Array
from randori.datasets.settings import ExtractionSettings
from randori.envs.env import EnvSpec

LOT_BYTES = 2 * 2**20  # Of frames. Small lots mix well in a shuffle buffer.


class BadReplayError(Exception):
    """Its message follows the name of a file and a row."""


class Problem(NamedTuple):
    """Why a replay was left out."""

    file: str
    place: str
    why: str

    def __str__(self) -> str:
        return f"{self.file}, {self.place}: {self.why}."


class ExtractedChunk(NamedTuple):
    """What a lot of episodes gave."""

    frames: list[Array]  # Of each group, or none at all.
    held_out: Array  # The numbers of those that are for validation.
    problems: list[Problem]


def is_held_out(numbers: Array, share: float) -> Array:
    """Whether the episodes with these numbers are for validation.

    Multiples of the golden ratio give very nearly the share in any stretch, and unlike every tenth
    episode they cannot fall in step with the rotation of seats.
    """
    return np.asarray((numbers + 1) * (math.sqrt(5) - 1) / 2 % 1 < share)


def weight_for(rating: float | None, options: ExtractionSettings) -> float:
    """The weight of a seat with this rating, which is None if it is unknown."""
    if not options.rating_weights:
        return 1.0
    known = options.default_rating if rating is None else rating
    ratings, weights = zip(*options.rating_weights, strict=True)
    return float(np.interp(known, ratings, weights))


def winners_by(returns: Array, layout: EnvSpec) -> Array:
    """[episode, seat] true where a seat's side was paid the most, unless all were paid alike."""
    paid = returns.copy()
    for team in layout.teams:
        paid[:, team] = returns[:, team].mean(axis=1, keepdims=True)
    best = np.isclose(paid, paid.max(axis=1, keepdims=True), rtol=1e-9, atol=0)
    return np.asarray(best & ~best.all(axis=1, keepdims=True))
