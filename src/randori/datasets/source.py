"""The data loader: a `Source` of a store's frames, epoch after epoch, through a shuffle buffer.

Each epoch puts the shards in a new order. The buffer takes as many as it has room for, and is
shuffled and emptied before it takes more. So its content follows from a few counts, and a
checkpoint in mid-epoch needs only those.
"""

import math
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
from randori.datasets.examples import DatasetBatch, Examples, apply_symmetries, examples_of
from randori.datasets.frames import trajectory_bounds
from randori.datasets.settings import LoaderSettings
from randori.datasets.store import FrameStore
from randori.envs.env import EnvSpec
from randori.envs.symmetries import Symmetries
from randori.learning.outliers import OutlierGuard
from randori.maths.rng import Purpose, derive

_BUFFER_FRAMES, _BUFFER_BYTES = 200_000, 512 * 2**20  # Its default size.
_ROW_BYTES = 50  # Roughly what an example takes besides its observation, mask and sample.
_MIN_VALIDATION_STEPS = (
    25_000  # Between validations. A small dataset's epoch is too few updates to judge.
)


class LoaderConfig(NamedTuple):
    """The settings that a `DatasetSource` follows."""

    settings: LoaderSettings
    size: int  # Frames in an iteration.
    epochs: int
    gamma: float
    max_reward: float | None
    seats: Sequence[int] | None


@dataclass(frozen=True)
class _Position:
    """The loader's position in the data. Checkpoints store these field names."""

    epoch: int = 0
    shard: int = 0  # In this epoch's order, the first that is in the buffer.
    shards: int = 0  # In the buffer, or 0 if it has yet to be filled.
    part: int = 0  # The next batch to take from the buffer.
    parts: int = 0  # Batches in the buffer.
    unvalidated: int = 0  # Frames since the last validation.


class DatasetSource:
    """A `Source` whose experience is a `DatasetBatch`, or a tuple of one for each of `policies`."""

    def __init__(
        self,
        store: FrameStore,
        env_spec: EnvSpec,
        policies: Sequence[Policy],
        symmetries: Symmetries | None,
        config: LoaderConfig,
        seed: int,
    ) -> None:
        self._store = store
        self._env_spec = env_spec
        self._policies = policies
        self._symmetries = symmetries
        self._seed = seed
        self._position = _Position()
        self._outliers = OutlierGuard(env_spec.seats)
        self.retune(config)

    def retune(self, config: LoaderConfig) -> None:
        """Go on with `config`, or raise `UsageError` and change nothing."""
        row_bytes = max(
            p.preprocessor.form.bytes + p.head.logits + 4 * p.head.parts for p in self._policies
        )
        row_bytes += _ROW_BYTES
        capacity = config.settings.shuffle_frames or min(_BUFFER_FRAMES, _BUFFER_BYTES // row_bytes)
        seats_of_policies = [
            [s for s in p.group.seats if s in (config.seats or [s])] for p in self._policies
        ]
        entries = self._store.manifest.training
        counts = np.array([entry.frames for entry in entries])  # [shard, seat]
        sizes = np.array([entry.rows for entry in entries])
        self._mean_weight = sum(each.weight for each in entries) / int(counts.sum())
        for seats in (each for each in seats_of_policies if not counts[:, each].any()):
            raise UsageError(
                f"The data has no training frames for seats {seats}. Name those that it has in "
                f"`seats`: {np.flatnonzero(counts.any(axis=0)).tolist()}."
            )
        size = min(capacity, int(sizes.sum())) * row_bytes
        require_memory(Need("The shuffle buffer", size, "Lower `shuffle_frames`."))
        self._config = config
        self._capacity = capacity
        self._seats = seats_of_policies
        self._shard_rows = sizes
        self._buffers: list[_ShuffleBuffer] = []

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        position = self._position
        config = self._config
        order = self._rng(position.epoch).permutation(len(self._shard_rows))
        sizes = self._shard_rows[order]
        if not position.shards:
            position = self._plan_refill(position, sizes[position.shard :])
            self._buffers = []
        buffered = slice(position.shard, position.shard + position.shards)
        self._buffers = self._buffers or self._fill(order[buffered], position)
        batches = [each.batch(position.part, position.parts) for each in self._buffers]
        steps = sum(int(np.count_nonzero(each.weights)) for each in batches)

        position = replace(
            position, part=position.part + 1, unvalidated=position.unvalidated + steps
        )
        done = (
            sizes[: position.shard].sum() + sizes[buffered].sum() * position.part / position.parts
        )
        epoch = position.epoch + float(done / sizes.sum())
        if position.part == position.parts:
            position = replace(position, shard=buffered.stop, shards=0, part=0)
        ended = position.shard == len(order)
        if ended:
            position = replace(position, epoch=position.epoch + 1, shard=0)
        due = ended and (
            position.epoch in (1, config.epochs) or position.unvalidated >= _MIN_VALIDATION_STEPS
        )
        if (every := config.settings.validation_steps) is not None:
            due = position.unvalidated >= every or (ended and position.epoch == config.epochs)
        self._position = replace(position, unvalidated=0) if due else position

        skipped = self._store.manifest.skipped
        dataset_batches = tuple(
            DatasetBatch(each, epoch, self._validation(index) if due else None, skipped)
            for index, each in enumerate(batches)
        )
        report = Report(steps=steps, agent_steps=steps)
        return [
            Fragment(dataset_batches[0] if len(dataset_batches) == 1 else dataset_batches, report)
        ]

    def worker_stats(self) -> WorkerStats:
        return WorkerStats()

    def state(self) -> State:
        return {"place": asdict(self._position), "digest": self._store.digest}

    def restore(self, state: State, same_task: bool = True) -> bool:
        if state["digest"] != self._store.digest:
            raise UsageError(
                f"The frames in {self._store.folder} are not those that this run began with. "
                "Delete that folder and put the data back as it was, or start a new run with "
                "--init."
            )
        self._position = _Position(**state["place"])
        self._buffers = []
        return True

    def _plan_refill(self, position: _Position, sizes: Array) -> _Position:
        """`position` with the buffer's next shards. Refills are near-equal, so none is tiny."""
        totals = sizes.cumsum()
        goal = totals[-1] / max(math.ceil(totals[-1] / self._capacity), 1)
        enough = np.searchsorted(totals, goal) + 1
        fitting = np.count_nonzero(totals <= self._capacity)
        shards = len(sizes) if fitting == len(sizes) else max(int(min(enough, fitting)), 1)
        parts = max(math.ceil(totals[shards - 1] / self._config.size), 1)
        return replace(position, shards=shards, parts=parts)

    def _fill(self, shards: Array, position: _Position) -> list["_ShuffleBuffer"]:
        rng = self._rng(position.epoch, position.shard)
        rate = self._config.settings.symmetry_rate
        parts = []
        for index in shards.tolist():
            frames = self._store.read(self._store.manifest.training[index])
            if rate and self._symmetries is not None:
                apply_symmetries(frames[0], self._env_spec.groups[0], self._symmetries, rate, rng)
            parts.append([self._examples(frames, n) for n in range(len(self._policies))])
        return [
            _ShuffleBuffer(Examples.join(own), bool(policy.network_memory), rng)
            for policy, own in zip(self._policies, zip(*parts, strict=True), strict=True)
        ]

    def _validation(self, index: int) -> Iterator[Examples]:
        entries = self._store.manifest.validation
        return (self._examples(self._store.read(entry), index) for entry in entries)

    def _examples(self, frames: Sequence[Array], index: int) -> Examples:
        policy = self._policies[index]
        config = self._config
        own = frames[self._env_spec.place_of(policy.group.seats[0])[0]]
        is_wanted = np.isin(own["seat"], self._seats[index])
        if not is_wanted.all():
            own = own.take(np.flatnonzero(is_wanted))
        found = examples_of(
            own, policy, config.gamma, config.settings.td_steps, config.max_reward, self._outliers
        )
        return replace(found, weights=found.weights / self._mean_weight)

    def _rng(self, *path: int) -> np.random.Generator:
        return np.random.default_rng(derive(self._seed, Purpose.DATA, *path))


class _ShuffleBuffer:
    """Shuffled examples: single rows, or whole trajectories for a recurrent policy."""

    def __init__(self, examples: Examples, by_trajectory: bool, rng: np.random.Generator) -> None:
        self._examples = examples
        self._bounds = trajectory_bounds(examples.first) if by_trajectory else None
        count = len(examples if self._bounds is None else self._bounds[0])
        self._order = rng.permutation(count)

    def batch(self, part: int, parts: int) -> Examples:
        first, end = (len(self._order) * each // parts for each in (part, part + 1))
        chosen = self._order[first:end]
        if self._bounds is None:
            return self._examples.with_bootstrap_rows(chosen)
        return self._examples.trajectories(*(each[chosen] for each in self._bounds))
