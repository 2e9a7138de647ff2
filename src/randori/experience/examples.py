"""Frames as a policy reads them, with their returns, ready to be learned from in any order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from randori.base.types import Array
from randori.envs.shape import Group
from randori.envs.symmetries import Symmetries
from randori.experience.frames import lives_of
from randori.maths.returns import clipped_rewards, discounted_sums
from randori.players.policy import Policy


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


class Reading(NamedTuple):
    """What a dataset gives one policy in an iteration."""

    examples: Examples
    epoch: float  # How many passes over the data these complete.
    validation: Iterable[Examples] | None  # If one is due. It is read as it is needed.
    skipped: int  # Replays that were left out of the dataset as bad.


def examples_of(
    frames: Array, policy: Policy, gamma: float, horizon: int, max_reward: float | None
) -> Examples:
    """What `policy` is to learn from the whole lives in `frames`.

    A return has the rewards of `horizon` frames, and then a value, unless the life ends first.
    """
    starts, ends = lives_of(frames["first"])
    rows, lasts = np.arange(len(frames)), np.repeat(ends - 1, ends - starts)
    cut = (rows == lasts) & ~frames["terminated"]
    rewards = clipped_rewards(frames["reward"], max_reward)
    decays = np.where(rows == lasts, 0, gamma ** frames["span"].astype(float))
    to_the_end = discounted_sums(np.where(cut, 0, rewards), decays)
    later, times = np.minimum(rows + horizon, lasts), frames["span"].cumsum() - frames["span"]
    ended = (rows + horizon > lasts) & frames["terminated"][lasts]
    discounts = np.where(ended, 0, gamma ** (times[later] - times).astype(float))
    return Examples(
        seats=frames["seat"].copy(),
        views=_views(np.ascontiguousarray(frames["observation"]), starts, ends, policy),
        masks=frames["mask"] | (frames["span"] == 0)[:, None],
        samples=policy.actions.encode(frames["action"]),
        weights=frames["weight"].copy(),
        first=frames["first"].copy(),
        returns=to_the_end - discounts * to_the_end[later],
        discounts=discounts,
        ahead=later - rows,
    )


def turn_some(
    frames: Array, group: Group, symmetries: Symmetries, rate: float, generator: np.random.Generator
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
    lens = policy.lens
    if lens.form is policy.group.observations:
        return observations
    views = lens.form.zeros(len(observations))
    rows, memory = starts, np.zeros((len(starts), lens.memory_size), np.float32)
    while len(rows):
        views[rows], memory = lens.look(observations[rows], memory)
        going = rows + 1 < ends
        rows, ends, memory = rows[going] + 1, ends[going], memory[going]
    return views
