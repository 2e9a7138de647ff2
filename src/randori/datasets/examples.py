"""Training examples: frames preprocessed for a policy, with their n-step returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from randori.agents.policy import Policy
from randori.base.types import Array
from randori.datasets.frames import trajectory_bounds
from randori.envs.env import SeatGroup
from randori.envs.symmetries import Symmetries
from randori.learning.outliers import REWARDS, OutlierGuard, RowLocator
from randori.maths.returns import clipped_rewards, discounted_sums

_ACTIONS = REWARDS._replace(known=(-1, 1))  # Only an unbounded action can be an outlier.


@dataclass(frozen=True)
class Examples:
    """A batch of examples, as arrays [row, ...]. A row with no weight is only bootstrapped from.

    A row's value target is `returns`, plus `discounts` times the value of the row that is `ahead`
    rows later in the same trajectory. The last row of a truncated trajectory bootstraps from
    itself.
    """

    seats: Array
    preprocessed_obs: Array  # Preprocessed observations.
    masks: Array  # With no columns, if there are none.
    samples: Array  # Actions, as the policy's distribution encodes them.
    weights: Array
    first: Array  # It begins a trajectory. This holds only while trajectories are whole.
    returns: Array
    discounts: Array
    ahead: Array
    origins: Array  # [row, 2] its episode in the dataset, and its step in that.

    def __len__(self) -> int:
        return len(self.seats)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The concatenation of `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(each).values() for each in parts), strict=True)))

    def trajectories(self, starts: Array, ends: Array) -> Self:
        """The whole trajectories that run from `starts` up to `ends`."""
        lengths = ends - starts
        shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return self._take(shifts + np.arange(len(shifts)))

    def with_bootstrap_rows(self, rows: Array) -> Self:
        """The given `rows`, followed by those that they bootstrap from."""
        bootstraps = self.discounts[rows] > 0
        needed, places = np.unique((rows + self.ahead[rows])[bootstraps], return_inverse=True)
        found = self._take(np.concatenate([rows, needed]))
        found.weights[len(rows) :] = found.ahead[:] = 0
        found.ahead[: len(rows)][bootstraps] = len(rows) + places - np.flatnonzero(bootstraps)
        return found

    def _take(self, rows: Array) -> Self:
        return replace(self, **{name: each.take(rows, 0) for name, each in vars(self).items()})


class DatasetBatch(NamedTuple):
    """One policy's data for an iteration."""

    examples: Examples
    epoch: float  # How many passes over the data these complete.
    validation: Iterable[Examples] | None  # If one is due. It is read as it is needed.
    skipped: int  # Replays that were left out of the dataset as bad.


def in_dataset(origins: Array) -> RowLocator:
    """A function that says where a row is in the dataset, for messages."""
    return lambda row: f"at step {origins[row, 1]:,} of episode {origins[row, 0]:,} of the data"


def examples_of(
    frames: Array,
    policy: Policy,
    gamma: float,
    horizon: int,
    max_reward: float | None,
    outliers: OutlierGuard,
) -> Examples:
    """The examples for `policy` in the whole trajectories of `frames`.

    A return has the rewards of `horizon` frames and then a value, unless the trajectory ends first.
    Outliers are judged among these frames alone, so every epoch has the same examples.
    """
    starts, ends = trajectory_bounds(frames["first"])
    rows = np.arange(len(frames))
    last_rows = np.repeat(ends - 1, ends - starts)
    bootstraps = (rows == last_rows) & ~frames["terminated"]
    origins = np.column_stack([frames["episode"], frames["step"]])
    outliers.forget_ranges()
    where = in_dataset(origins)
    rewards = outliers.clip_rewards(clipped_rewards(frames["reward"], max_reward), where)
    samples = policy.actions.encode(frames["action"])
    if policy.actions.gaussians:
        continuous = samples[:, -policy.actions.gaussians :]
        continuous[:] = outliers.clip("action", continuous, _ACTIONS, where)
    decays = np.where(rows == last_rows, 0, gamma ** frames["span"].astype(float))
    returns_to_go = discounted_sums(np.where(bootstraps, 0, rewards), decays)
    bootstrap_rows = np.minimum(rows + horizon, last_rows)
    times = frames["span"].cumsum() - frames["span"]
    ended = (rows + horizon > last_rows) & frames["terminated"][last_rows]
    discounts = np.where(ended, 0, gamma ** (times[bootstrap_rows] - times).astype(float))
    return Examples(
        seats=frames["seat"].copy(),
        preprocessed_obs=_preprocess(
            np.ascontiguousarray(frames["observation"]), starts, ends, policy
        ),
        masks=frames["mask"] | (frames["span"] == 0)[:, None],
        samples=samples,
        weights=frames["weight"].copy(),
        first=frames["first"].copy(),
        returns=returns_to_go - discounts * returns_to_go[bootstrap_rows],
        discounts=discounts,
        ahead=bootstrap_rows - rows,
        origins=origins,
    )


def apply_symmetries(
    frames: Array,
    group: SeatGroup,
    symmetries: Symmetries,
    rate: float,
    rng: np.random.Generator,
) -> None:
    """Augment `frames` in place: with probability `rate`, mirror or turn each trajectory."""
    cell_permutations, action_permutations = symmetries
    trajectory = frames["first"].cumsum() - 1
    count = np.count_nonzero(frames["first"])
    choices = rng.integers(1, len(cell_permutations), count)
    choices[rng.random(count) >= rate] = 0  # The identity.
    for number in np.unique(choices[choices > 0]).tolist():
        rows = np.flatnonzero(choices[trajectory] == number)
        obs = frames["observation"][rows]
        flat = obs.reshape(len(rows), -1)
        frames["observation"][rows] = flat[:, cell_permutations[number]].reshape(obs.shape)
        start = group.actions.leaves[0].starts
        frames["action"][rows] = (
            np.argsort(action_permutations[number])[frames["action"][rows] - start] + start
        )
        if frames["mask"].size:
            frames["mask"][rows] = frames["mask"][rows][:, action_permutations[number]]


def _preprocess(observations: Array, starts: Array, ends: Array, policy: Policy) -> Array:
    preprocessor = policy.preprocessor
    if preprocessor.form is policy.group.observations:
        return observations
    model_inputs = preprocessor.form.zeros(len(observations))
    # All trajectories advance together, since frame stacking needs each one's earlier frames.
    rows = starts
    memory = np.zeros((len(starts), preprocessor.memory_size), np.float32)
    while len(rows):
        model_inputs[rows], memory = preprocessor.preprocess(observations[rows], memory)
        continues = rows + 1 < ends
        rows, ends, memory = rows[continues] + 1, ends[continues], memory[continues]
    return model_inputs
