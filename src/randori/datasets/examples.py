"""Frames as a policy reads them, with their returns, ready to be learned from in any order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from randori.agents.policy import Policy
from randori.base.types import Array
from randori.datasets.frames import lives_of
from randori.envs.env import SeatGroup
from randori.envs.symmetries import Symmetries
from randori.learning.outliers import REWARDS, OutlierGuard, Where
from randori.maths.returns import clipped_rewards, discounted_sums

_ACTIONS = REWARDS._replace(known=(-1, 1))  # Only an unbounded action can be an outlier.


@dataclass(frozen=True)
class Examples:
    """The arrays are [row, ...]. A row with no weight is there only for its value.

    A row's return is `returns`, plus `discounts` times the value of the row that is `ahead` of it.
    That is in the same life. The last row of a life that was cut short leans on itself.
    """

    seats: Array
    views: Array
    masks: Array  # With no columns, if there are none.
    samples: Array
    weights: Array
    first: Array  # It begins a life. This means something only while lives are whole.
    returns: Array
    discounts: Array
    ahead: Array
    origins: Array  # [row, 2] its episode in the dataset, and its step in that.

    def __len__(self) -> int:
        return len(self.seats)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """All of `parts`, in order."""
        return cls(*map(np.concatenate, zip(*(vars(each).values() for each in parts), strict=True)))

    def lives(self, starts: Array, ends: Array) -> Self:
        """The whole lives that run from `starts` [life] up to `ends`."""
        lengths = ends - starts
        shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return self._take(shifts + np.arange(len(shifts)))

    def picked(self, rows: Array) -> Self:
        """Any `rows`, followed by those whose values they need."""
        cut = self.discounts[rows] > 0
        needed, places = np.unique((rows + self.ahead[rows])[cut], return_inverse=True)
        found = self._take(np.concatenate([rows, needed]))
        found.weights[len(rows) :] = found.ahead[:] = 0
        found.ahead[: len(rows)][cut] = len(rows) + places - np.flatnonzero(cut)
        return found

    def _take(self, rows: Array) -> Self:
        return replace(self, **{name: each.take(rows, 0) for name, each in vars(self).items()})


class DatasetBatch(NamedTuple):
    """What a dataset gives one policy in an iteration."""

    examples: Examples
    epoch: float  # How many passes over the data these complete.
    validation: Iterable[Examples] | None  # If one is due. It is read as it is needed.
    skipped: int  # Replays that were left out of the dataset as bad.


def in_dataset(origins: Array) -> Where:
    """Names a row by its `origins`, as in `Examples`."""
    return lambda row: f"at step {origins[row, 1]:,} of episode {origins[row, 0]:,} of the data"


def examples_of(
    frames: Array,
    policy: Policy,
    gamma: float,
    horizon: int,
    max_reward: float | None,
    outliers: OutlierGuard,
) -> Examples:
    """What `policy` is to learn from the whole lives in `frames`.

    A return has the rewards of `horizon` frames, and then a value, unless the life ends first.
    Outliers are judged among these frames alone, so every epoch has the same examples.
    """
    starts, ends = lives_of(frames["first"])
    rows, lasts = np.arange(len(frames)), np.repeat(ends - 1, ends - starts)
    cut = (rows == lasts) & ~frames["terminated"]
    origins = np.column_stack([frames["episode"], frames["step"]])
    outliers.forget_ranges()
    where = in_dataset(origins)
    rewards = outliers.clip_rewards(clipped_rewards(frames["reward"], max_reward), where)
    samples = policy.actions.encode(frames["action"])
    if policy.actions.gaussians:
        continuous = samples[:, -policy.actions.gaussians :]
        continuous[:] = outliers.clip("action", continuous, _ACTIONS, where)
    decays = np.where(rows == lasts, 0, gamma ** frames["span"].astype(float))
    to_the_end = discounted_sums(np.where(cut, 0, rewards), decays)
    later, times = np.minimum(rows + horizon, lasts), frames["span"].cumsum() - frames["span"]
    ended = (rows + horizon > lasts) & frames["terminated"][lasts]
    discounts = np.where(ended, 0, gamma ** (times[later] - times).astype(float))
    return Examples(
        seats=frames["seat"].copy(),
        views=_views(np.ascontiguousarray(frames["observation"]), starts, ends, policy),
        masks=frames["mask"] | (frames["span"] == 0)[:, None],
        samples=samples,
        weights=frames["weight"].copy(),
        first=frames["first"].copy(),
        returns=to_the_end - discounts * to_the_end[later],
        discounts=discounts,
        ahead=later - rows,
        origins=origins,
    )


def turn_some(
    frames: Array,
    group: SeatGroup,
    symmetries: Symmetries,
    rate: float,
    generator: np.random.Generator,
) -> None:
    """With a chance of `rate`, put each life under one symmetry other than the identity."""
    life, (of_cells, of_moves) = frames["first"].cumsum() - 1, symmetries
    count = np.count_nonzero(frames["first"])
    which = generator.integers(1, len(of_cells), count) * (generator.random(count) < rate)
    for number in np.unique(which[which > 0]).tolist():
        rows = np.flatnonzero(which[life] == number)
        seen = frames["observation"][rows]
        flat = seen.reshape(len(rows), -1)
        frames["observation"][rows] = flat[:, of_cells[number]].reshape(seen.shape)
        start = group.actions.leaves[0].starts
        frames["action"][rows] = (
            np.argsort(of_moves[number])[frames["action"][rows] - start] + start
        )
        if frames["mask"].size:
            frames["mask"][rows] = frames["mask"][rows][:, of_moves[number]]


def _views(observations: Array, starts: Array, ends: Array, policy: Policy) -> Array:
    preprocessor = policy.preprocessor
    if preprocessor.form is policy.group.observations:
        return observations
    views = preprocessor.form.zeros(len(observations))
    rows, memory = starts, np.zeros((len(starts), preprocessor.memory_size), np.float32)
    while len(rows):
        views[rows], memory = preprocessor.look(observations[rows], memory)
        going = rows + 1 < ends
        rows, ends, memory = rows[going] + 1, ends[going], memory[going]
    return views
