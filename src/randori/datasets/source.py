"""A `Source` that deals out a store's frames, epoch after epoch, through a shuffle buffer.

Each epoch puts the shards in a new order. The buffer takes as many as it has room for, and is
shuffled and dealt out before it takes more. So its content follows from a few counts, and a
checkpoint in mid-epoch needs only those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from randori.agents.policy import Policy
from randori.base.errors import UsageError
from randori.base.memory import Need, require_memory
from randori.base.types import Array, State
from randori.collect.actor import Fragment
from randori.collect.episode_stats import Report
from randori.collect.source import ActorTasks, WorkerStats
from randori.datasets.examples import DatasetBatch, Examples, examples_of, turn_some
from randori.datasets.frames import lives_of
from randori.datasets.settings import LoaderSettings
from randori.datasets.store import Store
from randori.envs.env import EnvSpec
from randori.envs.symmetries import Symmetries
from randori.learning.outliers import OutlierGuard
from randori.maths.rng import Purpose, derive

_FRAMES, _BYTES = 200_000, 512 * 2**20  # Of the buffer.
_ROW_BYTES = 50  # Roughly what an example takes besides its view, mask and sample.
_MIN_STEPS = 25_000  # Between validations. A small dataset's epoch is too few updates to judge.


class LoaderConfig(NamedTuple):
    """The settings that a stream follows."""

    dealing: LoaderSettings
    size: int  # Frames in an iteration.
    epochs: int
    gamma: float
    max_reward: float | None
    seats: Sequence[int] | None


@dataclass(frozen=True)
class _Place:
    epoch: int = 0
    shard: int = 0  # In this epoch's order, the first that is in the buffer.
    shards: int = 0  # In the buffer, or 0 if it has yet to be filled.
    part: int = 0  # The next to be dealt.
    parts: int = 0
    unvalidated: int = 0  # Frames since the last validation.


class DatasetSource:
    """Its experience is a `DatasetBatch`, or a tuple of one for each of `policies`."""

    def __init__(
        self,
        store: Store,
        layout: EnvSpec,
        policies: Sequence[Policy],
        symmetries: Symmetries | None,
        manner: LoaderConfig,
        seed: int,
    ) -> None:
        self._store, self._layout, self._policies = store, layout, policies
        self._symmetries, self._seed, self._place = symmetries, seed, _Place()
        self._outliers = OutlierGuard(layout.seats)
        self.retune(manner)

    def retune(self, manner: LoaderConfig) -> None:
        """Go on in this `manner`, or raise `UsageError` and change nothing."""
        row = max(
            p.preprocessor.form.bytes + p.head.logits + 4 * p.head.parts for p in self._policies
        )
        row += _ROW_BYTES
        room = manner.dealing.shuffle_frames or min(_FRAMES, _BYTES // row)
        wanted = [[s for s in p.group.seats if s in (manner.seats or [s])] for p in self._policies]
        entries = self._store.manifest.training
        counts, sizes = np.array([e.frames for e in entries]), np.array([e.rows for e in entries])
        self._mean_weight = sum(each.weight for each in entries) / int(counts.sum())
        for seats in (each for each in wanted if not counts[:, each].any()):
            raise UsageError(
                f"The data has no training frames for seats {seats}. Name those that it has in "
                f"`seats`: {np.flatnonzero(counts.any(axis=0)).tolist()}."
            )
        size = min(room, int(sizes.sum())) * row
        require_memory(Need("The shuffle buffer", size, "Lower `shuffle_frames`."))
        self._manner, self._room, self._wanted, self._sizes = manner, room, wanted, sizes
        self._buffers: list[_Buffer] = []

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        place, manner = self._place, self._manner
        order = self._generator(place.epoch).permutation(len(self._sizes))
        sizes = self._sizes[order]
        if not place.shards:
            place, self._buffers = self._planned(place, sizes[place.shard :]), []
        held = slice(place.shard, place.shard + place.shards)
        self._buffers = self._buffers or self._fill(order[held], place)
        dealt = [each.deal(place.part, place.parts) for each in self._buffers]
        steps = sum(int(np.count_nonzero(each.weights)) for each in dealt)

        place = replace(place, part=place.part + 1, unvalidated=place.unvalidated + steps)
        done = sizes[: place.shard].sum() + sizes[held].sum() * place.part / place.parts
        epoch = place.epoch + float(done / sizes.sum())
        if place.part == place.parts:
            place = replace(place, shard=held.stop, shards=0, part=0)
        if ended := place.shard == len(order):
            place = replace(place, epoch=place.epoch + 1, shard=0)
        due = ended and (place.epoch in (1, manner.epochs) or place.unvalidated >= _MIN_STEPS)
        if (every := manner.dealing.validation_steps) is not None:
            due = place.unvalidated >= every or (ended and place.epoch == manner.epochs)
        self._place = replace(place, unvalidated=0) if due else place

        skipped = self._store.manifest.skipped
        readings = tuple(
            DatasetBatch(each, epoch, self._validation(number) if due else None, skipped)
            for number, each in enumerate(dealt)
        )
        report = Report(steps=steps, agent_steps=steps)
        return [Fragment(readings[0] if len(readings) == 1 else readings, report)]

    def worker_stats(self) -> WorkerStats:
        return WorkerStats()

    def state(self) -> State:
        return {"place": asdict(self._place), "digest": self._store.digest}

    def restore(self, state: State, same_task: bool = True) -> bool:
        if state["digest"] != self._store.digest:
            raise UsageError(
                f"The frames in {self._store.folder} are not those that this run began with. "
                "Delete that folder and put the data back as it was, or begin a run with --init."
            )
        self._place, self._buffers = _Place(**state["place"]), []
        return True

    def _planned(self, place: _Place, sizes: Array) -> _Place:
        """`place` with the next filling. Fillings are near-equal, so the last is not a scrap."""
        totals = sizes.cumsum()
        goal = totals[-1] / max(-(-totals[-1] // self._room), 1)
        enough, most = np.searchsorted(totals, goal) + 1, np.count_nonzero(totals <= self._room)
        shards = len(sizes) if most == len(sizes) else max(int(min(enough, most)), 1)
        parts = max(-(-int(totals[shards - 1]) // self._manner.size), 1)
        return replace(place, shards=shards, parts=parts)

    def _fill(self, shards: Array, place: _Place) -> list["_Buffer"]:
        generator = self._generator(place.epoch, place.shard)
        rate = self._manner.dealing.symmetry_rate
        parts = []
        for number in shards.tolist():
            frames = self._store.read(self._store.manifest.training[number])
            if rate and self._symmetries is not None:
                turn_some(frames[0], self._layout.groups[0], self._symmetries, rate, generator)
            parts.append([self._examples(frames, n) for n in range(len(self._policies))])
        return [
            _Buffer(Examples.join(own), bool(policy.network_memory), generator)
            for policy, own in zip(self._policies, zip(*parts, strict=True), strict=True)
        ]

    def _validation(self, number: int) -> Iterator[Examples]:
        entries = self._store.manifest.validation
        return (self._examples(self._store.read(entry), number) for entry in entries)

    def _examples(self, frames: Sequence[Array], number: int) -> Examples:
        policy, manner = self._policies[number], self._manner
        own = frames[self._layout.place_of(policy.group.seats[0])[0]]
        if not (wanted := np.isin(own["seat"], self._wanted[number])).all():
            own = own.take(np.flatnonzero(wanted))
        found = examples_of(
            own, policy, manner.gamma, manner.dealing.td_steps, manner.max_reward, self._outliers
        )
        return replace(found, weights=found.weights / self._mean_weight)

    def _generator(self, *path: int) -> np.random.Generator:
        return np.random.default_rng(derive(self._seed, Purpose.DATA, *path))


class _Buffer:
    """Shuffles single examples, or for a policy with memory `whole` lives."""

    def __init__(self, examples: Examples, whole: bool, generator: np.random.Generator) -> None:
        self._examples, self._lives = examples, lives_of(examples.first) if whole else None
        count = len(examples if self._lives is None else self._lives[0])
        self._order = generator.permutation(count)

    def deal(self, part: int, parts: int) -> Examples:
        first, end = (len(self._order) * each // parts for each in (part, part + 1))
        chosen = self._order[first:end]
        if self._lives is None:
            return self._examples.picked(chosen)
        return self._examples.lives(*(each[chosen] for each in self._lives))
