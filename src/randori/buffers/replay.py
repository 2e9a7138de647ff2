"""A replay buffer: a ring of the latest experience, with optional priorities.

It holds rows of one structured dtype and knows nothing of their fields, so it serves any algorithm.
Rows come and go as whole episodes, where a piece of a long episode counts as one. A row's index
counts from the start of the run, so it stays valid for as long as the row is held, and the rows of
an episode have consecutive indices.

The buffer is saved in shards of consecutive rows, and a checkpoint writes only those that changed.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array, Shard, State
from randori.buffers.columns import columns, from_columns
from randori.maths.sum_tree import SumTree

_SHARD_BYTES = 4 * 2**20
OVERHEAD_BYTES = 36  # For each row: its `steps_remaining`, and up to four entries of the sum tree.
# The keys in a shard, beside the rows' own columns.
_FIRST_KEY = "$first"
_STEPS_REMAINING_KEY = "$followers"

log = logging.getLogger(__name__)


class Episodes(NamedTuple):
    """Episodes, or pieces of them, laid end to end."""

    rows: Array  # [row] of a structured dtype
    lengths: Array  # [episode]
    starts: Array  # [episode] how many of its first rows may be sampled. The rest are only read.

    @classmethod
    def join(cls, parts: Sequence["Episodes"]) -> "Episodes":
        """The episodes of all of `parts`."""
        # Without the dtype, NumPy would repack the fields.
        return cls._make(np.concatenate(a, dtype=a[0].dtype) for a in zip(*parts, strict=True))

    def offsets(self) -> Array:
        """The position [row] of each row in its episode."""
        first_rows: Array = self.lengths.cumsum() - self.lengths
        return np.arange(len(self.rows)) - first_rows.repeat(self.lengths)

    def halves(self) -> list["Episodes"]:
        """Views of the first half of the episodes, and of the rest."""
        half = len(self.lengths) // 2
        row = self.lengths[:half].sum()
        return [
            Episodes(self.rows[:row], self.lengths[:half], self.starts[:half]),
            Episodes(self.rows[row:], self.lengths[half:], self.starts[half:]),
        ]

    def take(self, mask: Array) -> "Episodes":
        """The episodes where `mask` [episode] is true."""
        return Episodes(self.rows[mask.repeat(self.lengths)], self.lengths[mask], self.starts[mask])


def capacity(dtype: np.dtype[Any], megabytes: float) -> int:
    """The number of rows of `dtype` that a replay buffer of this size holds."""
    return int(megabytes * 2**20) // (dtype.itemsize + OVERHEAD_BYTES)


def require_capacity(
    dtype: np.dtype[Any], megabytes: float, min_rows: int, setting: str | None
) -> None:
    """Refuse a buffer that could not hold `min_rows`, and suggest lowering `setting`, if any."""
    rows = capacity(dtype, megabytes)
    if rows < min_rows:
        lower = f"`replay_fill` or `{setting}`" if setting else "`replay_fill`"
        raise UsageError(
            f"A replay buffer of {megabytes:g} MiB holds {rows:,} steps of this environment, and "
            f"needs room for {min_rows:,}. Raise `replay_megabytes`, or lower {lower}."
        )


class ReplayBuffer:
    """The latest `max_episodes` episodes, or as many as fit in `megabytes`.

    It holds the rows with indices from `first` up to `end`. Row i is in slot i % capacity.
    """

    def __init__(self, dtype: np.dtype[Any], max_episodes: float, megabytes: float) -> None:
        self._max_episodes = max_episodes
        self._max_megabytes = megabytes
        self._capacity = capacity(dtype, megabytes)
        try:
            self.rows: Array = np.zeros(self._capacity, dtype)  # [slot]
            # [slot] the rows that follow it in its episode
            self.steps_remaining: Array = np.zeros(self._capacity, np.int32)
            self._priorities = SumTree(self._capacity)  # 0 where a row may not be sampled.
        except MemoryError:
            raise UsageError(
                f"This machine cannot hold a replay buffer of {megabytes:,.0f} MiB. Lower "
                "`replay_megabytes`."
            ) from None
        self.first = self.end = 0
        self.task_start = 0  # The index of the present task's first row.
        self.num_episodes = 0
        self.num_starts = 0  # Rows that may be sampled.
        self._new_priority = 1.0
        self._shard_rows = max(_SHARD_BYTES // dtype.itemsize, 1)
        self._shards: dict[int, Shard] = {}  # By number, those unchanged since the last `state`.

    @property
    def num_rows(self) -> int:
        """The number of rows that it holds."""
        return self.end - self.first

    @property
    def megabytes(self) -> float:
        """The size of what it holds."""
        return self.num_rows * (self.rows.itemsize + OVERHEAD_BYTES) / 2**20

    @property
    def awaits_new_task(self) -> bool:
        """Whether it has had no row since it dropped those of an earlier task."""
        return self.end == self.task_start > 0

    def add(self, episodes: Episodes, generator: np.random.Generator, admit: float = 1.0) -> None:
        """Add each episode with the probability `admit`, and drop the oldest to make room."""
        if admit < 1:
            episodes = episodes.take(generator.random(len(episodes.lengths)) < admit)
        lengths, offsets = episodes.lengths, episodes.offsets()
        priorities = np.where(offsets < episodes.starts.repeat(lengths), self._new_priority, 0.0)
        self._append(episodes.rows, lengths.repeat(lengths) - 1 - offsets, priorities)

    def begin_task(self) -> None:
        """Drop every row, since they are of another task."""
        if self.awaits_new_task:
            log.warning(
                "The task has changed again before any of its steps reached the replay buffer, so "
                "nothing was learned from it. Change it less often, or lower `sequence` if the "
                "algorithm has that setting."
            )
        self._drop_before(self.end)
        self.task_start = self.end
        self._new_priority = 1.0
        self._shards = {}

    def sample(
        self, count: int, generator: np.random.Generator, correction: float = 1.0
    ) -> tuple[Array, Array]:
        """Indices [count], sampled in proportion to priority, and importance weights of mean 1.

        `correction` is prioritised replay's β: 1 undoes all the priorities' bias, and 0 none.
        """
        slots = self._priorities.find((np.arange(count) + generator.random(count)) / count)
        slots = generator.permutation(slots)  # So that any part of them is a fair sample too.
        weights = self._priorities.weights[slots] ** -correction
        return self.first + (slots - self.first) % self._capacity, weights / weights.mean()

    def sample_episodes(self, count: int, generator: np.random.Generator) -> Episodes:
        """Sampled rows, each with all that follow it in its episode."""
        starts, _ = self.sample(count, generator)
        lengths = self.steps_remaining[starts % self._capacity].astype(np.int64) + 1
        indices = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        return Episodes(self.read(indices), lengths, np.ones_like(lengths))

    def read(self, indices: Array) -> Array:
        """A copy of the rows with these `indices` [...]."""
        return self.rows.take(indices % self._capacity)

    def update_rows(self, indices: Array, **fields: Array) -> None:
        """Replace some `fields` [row, ...] of those rows that it still holds."""
        is_held = indices >= self.first
        for name, values in fields.items():
            self.rows[name][indices[is_held] % self._capacity] = values[is_held]
        self._mark_changed(indices[is_held])

    def update_priorities(self, indices: Array, priorities: Array) -> None:
        """Give positive `priorities` to the rows that it still holds. New rows get the largest."""
        is_held = indices >= self.first
        priorities = priorities.astype(np.float32)  # As they are saved, so that a resume is exact.
        self._priorities.set(indices[is_held] % self._capacity, priorities[is_held])
        self._new_priority = float(priorities.max())

    def reset_priorities(self) -> None:
        """Make sampling uniform again."""
        if self._new_priority != 1:
            slots = np.flatnonzero(self._priorities.weights)
            self._priorities.set(slots, np.ones(len(slots)))
            self._new_priority = 1.0

    def within(self, max_episodes: float, megabytes: float) -> "ReplayBuffer":
        """A buffer with these limits: itself, or a new one with as much of it as fits."""
        if (max_episodes, megabytes) == (self._max_episodes, self._max_megabytes):
            return self
        other = ReplayBuffer(self.rows.dtype, max_episodes, megabytes)
        other.restore(self.state())
        return other

    def state(self) -> State:
        """All that it holds. Shards are read lazily, so store them before it changes again."""
        numbers = range(self.first // self._shard_rows, math.ceil(self.end / self._shard_rows))
        self._shards = {n: self._shards.get(n) or Shard(self._shard_reader(n)) for n in numbers}
        slots = np.arange(self.first, self.end) % self._capacity
        return {
            "first": self.first,
            "task_from": self.task_start,
            "block": self._shard_rows,
            "fresh": self._new_priority,
            "priorities": self._priorities.weights[slots].astype(np.float32),
            "shards": list(self._shards.values()),
        }

    def restore(self, state: State) -> None:
        """Fill an empty buffer, of any size, with as much of `state` as it can hold."""
        self.first = self.end = state["first"]
        self.task_start = state.get("task_from", 0)
        self._new_priority = state["fresh"]
        intact = {}
        # An episode may span shards. These hold its beginning until its end has been read.
        rows, steps_remaining = self.rows[:0], self.steps_remaining[:0]
        for shard in state["shards"]:
            arrays = shard.arrays()
            if not arrays:  # Its file is damaged or missing.
                rows, steps_remaining = rows[:0], steps_remaining[:0]
                continue
            first = int(arrays[_FIRST_KEY][0])
            if first > self.end + len(rows):  # Rows have been lost, and all before them go too.
                self._drop_before(self.end)
                self.first = self.end = first
            skipped = max(self.end - first, 0)
            new_remaining = arrays[_STEPS_REMAINING_KEY]
            new_rows = from_columns(self.rows.dtype, len(new_remaining), arrays)
            rows = np.concatenate([rows, new_rows[skipped:]], dtype=self.rows.dtype)
            steps_remaining = np.concatenate([steps_remaining, new_remaining[skipped:]])
            whole = 1 + int(np.flatnonzero(steps_remaining == 0).max(initial=-1))
            priorities = state["priorities"][self.end - state["first"] :][:whole]
            self._append(rows[:whole], steps_remaining[:whole], priorities)
            rows, steps_remaining = rows[whole:], steps_remaining[whole:]
            intact[first // self._shard_rows] = shard
        if len(intact) == len(state["shards"]) and state["block"] == self._shard_rows:
            self._shards = intact  # The next checkpoint can link to their files.
            for number, shard in intact.items():
                shard.arrays = self._shard_reader(number)

    def _append(self, rows: Array, steps_remaining: Array, priorities: Array) -> None:
        """Add whole episodes. If they alone overfill the buffer, only the last are kept."""
        boundaries = np.append(0, np.flatnonzero(steps_remaining == 0) + 1)
        given = len(boundaries) - 1
        over_count = int(max(given - self._max_episodes, 0))
        over_size = int(np.searchsorted(boundaries, len(rows) - self._capacity))
        skipped = max(over_count, over_size)
        if skipped:
            self._drop_before(self.end)
            self.first = self.end = self.end + int(boundaries[skipped])
        kept = slice(boundaries[skipped], None)
        rows, steps_remaining, priorities = rows[kept], steps_remaining[kept], priorities[kept]
        self._make_room(given - skipped, len(rows))

        indices = self.end + np.arange(len(rows))
        slots = indices % self._capacity
        self.rows.put(slots, rows)
        self.steps_remaining[slots] = steps_remaining
        self._priorities.set(slots, priorities)
        self._mark_changed(indices)
        self.end += len(rows)
        self.num_episodes += given - skipped
        self.num_starts += int(np.count_nonzero(priorities))

    def _make_room(self, new_episodes: int, new_rows: int) -> None:
        first = self.first
        episodes = self.num_episodes + new_episodes
        while episodes > self._max_episodes or self.end + new_rows - first > self._capacity:
            first += int(self.steps_remaining[first % self._capacity]) + 1
            episodes -= 1
        self._drop_before(first)

    def _drop_before(self, first: int) -> None:
        slots = np.arange(self.first, first) % self._capacity
        self.num_episodes -= int(np.count_nonzero(self.steps_remaining[slots] == 0))
        self.num_starts -= int(np.count_nonzero(self._priorities.weights[slots]))
        self._priorities.set(slots, np.zeros(len(slots)))
        self.first = first

    def _mark_changed(self, indices: Array) -> None:
        for number in np.unique(indices // self._shard_rows).tolist():
            self._shards.pop(number, None)

    def _shard_reader(self, number: int) -> Callable[[], dict[str, Array]]:
        return functools.partial(self._shard_arrays, number)

    def _shard_arrays(self, number: int) -> dict[str, Array]:
        first = max(number * self._shard_rows, self.first)
        indices = np.arange(first, min((number + 1) * self._shard_rows, self.end))
        return {
            _FIRST_KEY: np.array([first]),
            _STEPS_REMAINING_KEY: self.steps_remaining[indices % self._capacity],
            **dict(columns(self.read(indices))),
        }
