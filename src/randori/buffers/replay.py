"""A window of the latest experience, for any algorithm that learns from it more than once.

It holds rows of one structured type, in items: whole episodes, or pieces of them. Rows are numbered
from the run's start, so a number stays good for as long as its row is held, and an item's rows have
numbers that follow each other.
"""

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array, Shard, State
from randori.buffers.columns import columns, from_columns
from randori.maths.sum_tree import SumTree

_SHARD_BYTES = 4 * 2**20
_UPKEEP_BYTES = 36  # For each row: its count of followers, and at most four entries of the tree.
_FOLLOWERS = "$followers"

log = logging.getLogger(__name__)


class Episodes(NamedTuple):
    """Items laid end to end."""

    rows: Array  # [row] of a structured type
    lengths: Array  # [item]
    starts: Array  # [item] how many of its first rows may be drawn. The rest are there to be read.

    @classmethod
    def join(cls, parts: Sequence["Episodes"]) -> "Episodes":
        """The items of all of `parts`."""
        # Without the type, NumPy would repack the fields.
        return cls._make(np.concatenate(a, dtype=a[0].dtype) for a in zip(*parts, strict=True))

    def offsets(self) -> Array:
        """[row] how far into its item each is."""
        firsts: Array = self.lengths.cumsum() - self.lengths
        return np.arange(len(self.rows)) - firsts.repeat(self.lengths)

    def halves(self) -> list["Episodes"]:
        """Views of the first half of the items, and of the rest."""
        half = len(self.lengths) // 2
        edges = self.lengths[:half].sum(), half, half
        return list(
            map(Episodes, *(np.split(a, [edge]) for a, edge in zip(self, edges, strict=True)))
        )

    def take(self, chosen: Array) -> "Episodes":
        """The items where `chosen` [item] is true."""
        return Episodes(self.rows[chosen.repeat(self.lengths)], *(a[chosen] for a in self[1:]))


def capacity(kind: np.dtype[Any], megabytes: float) -> int:
    """How many rows of this type a replay of that size holds."""
    return int(megabytes * 2**20) // (kind.itemsize + _UPKEEP_BYTES)


def require_capacity(kind: np.dtype[Any], megabytes: float, needed: int, lower: str) -> None:
    """Refuse a replay that could not hold the `needed` rows, which the setting `lower` may set."""
    if (rows := capacity(kind, megabytes)) < needed:
        raise UsageError(
            f"A replay of {megabytes:g} MiB holds {rows:,} steps of this environment, and needs "
            f"room for {needed:,}. Raise `replay_megabytes`, or lower `replay_fill` or `{lower}`."
        )


class ReplayBuffer:
    """The latest `max_items` items, or as many as fit in `megabytes`."""

    def __init__(self, kind: np.dtype[Any], max_items: float, megabytes: float) -> None:
        self.limits = max_items, megabytes
        self._max_items, self._size = max_items, capacity(kind, megabytes)
        try:
            self.rows: Array = np.zeros(self._size, kind)  # Row n is at n modulo their count.
            self.steps_remaining: Array = np.zeros(
                self._size, np.int32
            )  # After each row, in its item.
            self._priorities = SumTree(self._size)
        except MemoryError:
            raise UsageError(
                f"This machine cannot hold a replay of {megabytes:,.0f} MiB. Lower "
                "`replay_megabytes`."
            ) from None
        self.first = self.end = 0  # The numbers of the rows that it holds.
        self.task_from = 0  # The number of the present task's first row.
        self.items = self.starts = 0  # How many it holds, and how many rows may be drawn.
        self._fresh = 1.0  # The priority of a new row.
        self._block = max(_SHARD_BYTES // kind.itemsize, 1)
        self._shards: dict[int, Shard] = {}  # Of the blocks that have not changed since `state`.

    @property
    def megabytes(self) -> float:
        """The size of what it holds now."""
        return (self.end - self.first) * (self.rows.itemsize + _UPKEEP_BYTES) / 2**20

    def add(self, items: Episodes, generator: np.random.Generator, admit: float = 1.0) -> None:
        """Take each item with the probability `admit`, and drop the oldest to make room."""
        if admit < 1:
            items = items.take(generator.random(len(items.lengths)) < admit)
        offsets = items.offsets()
        priorities = self._fresh * (offsets < items.starts.repeat(items.lengths))
        self._append(items.rows, items.lengths.repeat(items.lengths) - 1 - offsets, priorities)

    def begin_task(self) -> None:
        """Drop every row, since they are of another task."""
        if self.awaits_new_task:
            log.warning(
                "The task has changed again before any of its steps reached the replay, so nothing "
                "was learned from it. Change it less often, or lower `sequence`."
            )
        self._drop_before(self.end)
        self.task_from, self._fresh, self._shards = self.end, 1.0, {}

    @property
    def awaits_new_task(self) -> bool:
        """Whether it has had no row since it dropped those of an earlier task."""
        return self.end == self.task_from > 0

    def draw(
        self, count: int, generator: np.random.Generator, correction: float = 1.0
    ) -> tuple[Array, Array]:
        """Rows' numbers, drawn in proportion to their priorities, and weights with a mean of 1.

        A `correction` of 1 undoes all the bias of those priorities, and 0 none.
        """
        places = self._priorities.find((np.arange(count) + generator.random(count)) / count)
        places = generator.permutation(places)  # So that any part of them is a fair sample too.
        weights = self._priorities.weights[places] ** -correction
        return self.first + (places - self.first) % self._size, weights / weights.mean()

    def draw_items(self, count: int, generator: np.random.Generator) -> Episodes:
        """Drawn rows, each with all that follow it in its item."""
        numbers, _ = self.draw(count, generator)
        lengths = self.steps_remaining[numbers % self._size].astype(np.int64) + 1
        rows = np.arange(lengths.sum()) + (numbers - lengths.cumsum() + lengths).repeat(lengths)
        return Episodes(self.read(rows), lengths, np.ones_like(lengths))

    def within(self, max_items: float, megabytes: float) -> "ReplayBuffer":
        """Itself if it has these limits, or else one that does, with as much of it as fits."""
        if self.limits == (max_items, megabytes):
            return self
        resized = ReplayBuffer(self.rows.dtype, max_items, megabytes)
        resized.restore(self.state())
        return resized

    def read(self, numbers: Array) -> Array:
        """A copy of the rows with these `numbers` [...]."""
        return self.rows.take(numbers % self._size)

    def prioritise(self, numbers: Array, priorities: Array) -> None:
        """Give positive `priorities` to those drawn rows that it still holds.

        New rows get the largest of them.
        """
        held, rounded = numbers >= self.first, priorities.astype(np.float32)  # As they are saved.
        self._priorities.set(numbers[held] % self._size, rounded[held])
        self._fresh = float(rounded.max())

    def level(self) -> None:
        """Forget any priorities, so that draws are uniform again."""
        if self._fresh != 1:
            places = np.flatnonzero(self._priorities.weights)
            self._priorities.set(places, np.ones(len(places)))
            self._fresh = 1.0

    def revise(self, numbers: Array, **fields: Array) -> None:
        """Replace some `fields` [row, ...] of those rows that it still holds."""
        held = numbers >= self.first
        for name, values in fields.items():
            self.rows[name][numbers[held] % self._size] = values[held]
        self._touch(numbers[held])

    def state(self) -> State:
        """All that it holds. Its shards must be stored before it changes again."""
        blocks = range(self.first // self._block, -(-self.end // self._block))
        self._shards = {b: self._shards.get(b) or Shard(self._reader(b)) for b in blocks}
        held = np.arange(self.first, self.end) % self._size
        return {
            "first": self.first,
            "task_from": self.task_from,
            "block": self._block,
            "fresh": self._fresh,
            "priorities": self._priorities.weights[held].astype(np.float32),
            "shards": list(self._shards.values()),
        }

    def restore(self, state: State) -> None:
        """Fill an empty replay, of any size, with as much of `state` as it can hold."""
        self.first = self.end = state["first"]
        self.task_from = state.get("task_from", 0)
        self._fresh, kept = state["fresh"], {}
        rows, steps_remaining = (
            self.rows[:0],
            self.steps_remaining[:0],
        )  # Of an item that is not yet whole.
        for shard in state["shards"]:
            if not (arrays := shard.arrays()):
                rows, steps_remaining = rows[:0], steps_remaining[:0]
                continue
            first = int(arrays["$first"][0])
            if first > self.end + len(rows):  # Rows have been lost, and all before them go too.
                self._drop_before(self.end)
                self.first = self.end = first
            skipped = max(self.end - first, 0)
            more = from_columns(self.rows.dtype, len(arrays[_FOLLOWERS]), arrays)
            rows = np.concatenate([rows, more[skipped:]], dtype=self.rows.dtype)
            steps_remaining = np.concatenate([steps_remaining, arrays[_FOLLOWERS][skipped:]])
            whole = 1 + int(np.flatnonzero(steps_remaining == 0).max(initial=-1))
            priorities = state["priorities"][self.end - state["first"] :][:whole]
            self._append(rows[:whole], steps_remaining[:whole], priorities)
            rows, steps_remaining = rows[whole:], steps_remaining[whole:]
            kept[first // self._block] = shard
        if len(kept) == len(state["shards"]) and state["block"] == self._block:
            self._shards = kept
            for block, shard in kept.items():
                shard.arrays = self._reader(block)

    def _append(self, rows: Array, steps_remaining: Array, priorities: Array) -> None:
        """Add whole items. If they alone overfill it, only the last are kept."""
        edges = np.append(0, np.flatnonzero(steps_remaining == 0) + 1)
        unwanted = int(max(len(edges) - 1 - self._max_items, 0))
        unwanted = max(unwanted, int(np.searchsorted(edges, len(rows) - self._size)))
        if unwanted:
            self._drop_before(self.end)
            self.first = self.end = self.end + int(edges[unwanted])
        rows, steps_remaining, priorities = (
            a[edges[unwanted] :] for a in (rows, steps_remaining, priorities)
        )
        count, first, items = len(edges) - 1 - unwanted, self.first, self.items
        while items + count > self._max_items or self.end + len(rows) - first > self._size:
            first, items = first + int(self.steps_remaining[first % self._size]) + 1, items - 1
        self._drop_before(first)
        numbers = self.end + np.arange(len(rows))
        places = numbers % self._size
        self.rows.put(places, rows)
        self.steps_remaining[places] = steps_remaining
        self._priorities.set(places, priorities)
        self._touch(numbers)
        self.end, self.items = self.end + len(rows), self.items + count
        self.starts += int(np.count_nonzero(priorities))

    def _drop_before(self, first: int) -> None:
        places = np.arange(self.first, first) % self._size
        self.items -= int(np.count_nonzero(self.steps_remaining[places] == 0))
        self.starts -= int(np.count_nonzero(self._priorities.weights[places]))
        self._priorities.set(places, np.zeros(len(places)))
        self.first = first

    def _touch(self, numbers: Array) -> None:
        for block in np.unique(numbers // self._block).tolist():
            self._shards.pop(block, None)

    def _reader(self, block: int) -> "functools.partial[dict[str, Array]]":
        return functools.partial(self._arrays, block)

    def _arrays(self, block: int) -> dict[str, Array]:
        first = max(block * self._block, self.first)
        numbers = np.arange(first, min((block + 1) * self._block, self.end))
        return {
            "$first": np.array([first]),
            _FOLLOWERS: self.steps_remaining[numbers % self._size],
            **dict(columns(self.read(numbers))),
        }
