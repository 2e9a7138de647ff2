"""The chunk of frames that every format is read into, and the rules that all formats share."""

import math
from typing import NamedTuple

import numpy as np

from randori.base.types import Array
from randori.datasets.settings import ExtractionSettings
from randori.envs.env import EnvSpec

CHUNK_BYTES = 2 * 2**20  # Of frames. Small chunks mix well in a shuffle buffer.


class BadReplayError(Exception):
    """A recorded episode that cannot be used. Its message follows a file's name and a row."""


class Problem(NamedTuple):
    """The reason why a recorded episode was skipped, and where it is."""

    file: str
    place: str
    why: str

    def __str__(self) -> str:
        return f"{self.file}, {self.place}: {self.why}."


class ExtractedChunk(NamedTuple):
    """The frames of a chunk of consecutive episodes."""

    frames: list[Array]  # Of each group, or none at all.
    held_out: Array  # The numbers of the episodes that are for validation.
    problems: list[Problem]


class ReadChunk(NamedTuple):
    """Frames that have been read and checked, since a worker may not see the file."""

    extracted: ExtractedChunk
    episodes: int  # Or whatever else its `unit` is.
    unit: str = "replays"


def is_held_out(episodes: Array, share: float) -> Array:
    """Whether each of the numbered `episodes` is for validation.

    Multiples of the golden ratio give very nearly the share in any stretch, and unlike every tenth
    episode they cannot fall in step with the rotation of seats.
    """
    return np.asarray((episodes + 1) * (math.sqrt(5) - 1) / 2 % 1 < share)


def weight_for(rating: float | None, settings: ExtractionSettings) -> float:
    """The weight of a seat with this rating, which is None if it is unknown."""
    if not settings.rating_weights:
        return 1.0
    known = settings.default_rating if rating is None else rating
    ratings, weights = zip(*settings.rating_weights, strict=True)
    return float(np.interp(known, ratings, weights))


def winners_by(returns: Array, env_spec: EnvSpec) -> Array:
    """[episode, seat] true where a seat's team had the highest return, unless all are equal."""
    team_returns = returns.copy()
    for team in env_spec.teams:
        team_returns[:, team] = returns[:, team].mean(axis=1, keepdims=True)
    best = np.isclose(team_returns, team_returns.max(axis=1, keepdims=True), rtol=1e-9, atol=0)
    return np.asarray(best & ~best.all(axis=1, keepdims=True))
