"""Sources of experience from rollout workers on Ray.

`RemoteSource` has what all of them share: workers, weights, failures and checkpoints. In
`SyncSampler`, workers sample only when the learner asks. In `AsyncSampler`, they keep sampling
while it learns, until their queue is full.
"""

import abc
import collections
import contextlib
import functools
import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError
from randori.base.types import State
from randori.collect.actor import Fragment
from randori.collect.source import ActorTasks, Seeds, StallGuard, WorkerStats
from randori.distributed import cluster
from randori.distributed.actor_pool import POLL_SECONDS, ActorPool, WorkerHandle
from randori.distributed.inference import (
    AgentStates,
    InferenceClient,
    InferenceService,
    memory_sizes,
)
from randori.distributed.placement import Placement
from randori.distributed.queue_actor import AGAIN, FragmentQueue
from randori.distributed.worker import HasActor, Worker, WorkerCommand, WorkerResult

_STATE_SECONDS = 20  # A checkpoint waits no longer for a worker's episodes in progress.


class RemoteSource(abc.ABC):
    """A `Source` with `placement.workers` rollout workers, each made by `build`. Close it.

    An inference service, if there is one, builds its policies from `weights` and `teachers`.
    """

    def __init__(
        self,
        build: Callable[[InferenceClient | None], HasActor],
        placement: Placement,
        seed: int,
        weights: State,
        teachers: Mapping[str, State],
    ) -> None:
        self._options = options = placement.options
        self._seeds = Seeds(seed)
        self._guard = StallGuard()
        self._command = WorkerCommand(0, None, 0, None, None, {})
        self._needs_task = set(range(placement.workers))  # Workers that can take an actor task.
        self._weights: Any = None
        self._mid_episode: set[WorkerHandle] = set()  # Workers that need no new seed.
        self._first_episodes: dict[int, bool] = {}  # Each worker's latest report of it.
        self._outcomes_pending: dict[int, bool] = {}  # Each worker's latest report of it.
        self._min_revision = 0  # Older fragments belong to another learner or task.
        self._deferred_error: RandoriError | None = None  # From `state`, for `collect` to raise.
        self._lags: list[int] = []
        self._queue_depth = 0
        self._turn = 0  # The position in the round robin of extra fragments.
        agents: AgentStates = dict([(None, weights), *teachers.items()])
        hidden_sizes = memory_sizes(agents) if options.inference else None
        bundle = CodeBundle.pack(functools.partial(Worker, build, hidden_sizes), options.files)
        with contextlib.ExitStack() as stack:
            stack.enter_context(cluster.connected(placement))
            self._service = None
            if options.inference:
                self._service = stack.enter_context(
                    contextlib.closing(InferenceService(placement, agents))
                )
            self._actor_pool = ActorPool(options.worker, bundle, placement)
            stack.callback(self._actor_pool.close)
            self._start_extras(stack)
            self._actor_pool.wait_until_ready()
            if self._service is not None:
                self._service.actor_pool.wait_until_ready()
            self._stack = stack.pop_all()

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        """Publish `weights`, and return fragments with at least `min_steps` steps in all."""
        deferred, self._deferred_error = self._deferred_error, None
        if deferred is not None:
            raise deferred
        cluster.require_connection()
        self._weights = cluster.import_ray().put(pickle.dumps(weights))
        worker_weights = self._weights if self._service is None else None
        self._command = self._command._replace(
            version=self._command.version + 1, weights=worker_weights
        )
        if actor_tasks is not None:
            self._assign_tasks(actor_tasks)
        self._poll(0)
        results: list[WorkerResult] = []
        while (missing := min_steps - sum(each.steps for each in results)) > 0:
            gathered = self._gather(missing)
            self._needs_task |= {each.worker for each in gathered}
            results += [each for each in gathered if each.revision >= self._min_revision]
        self._lags = [self._command.version - each.version for each in results]
        return self._unpack(results)

    def reconfigure(self, update: Any, restart: bool, new_task: bool) -> None:
        """Have each worker apply `update` before it samples again."""
        cluster.require_connection()
        pickled = cluster.import_ray().put(pickle.dumps(update))
        self._command = self._command._replace(revision=self._command.revision + 1, update=pickled)
        if restart:
            self._mid_episode.clear()
        if new_task:
            self._discard_in_flight()

    def worker_stats(self) -> WorkerStats:
        """The workers' health, and the policy lag of the last batch."""
        lags = self._lags or [0]
        actor_pool = self._actor_pool
        return WorkerStats(
            len(actor_pool.ready),
            actor_pool.restarts,
            sum(lags) / len(lags),
            max(lags),
            self._queue_depth,
        )

    def state(self) -> State:
        """The seeds, and the episodes in progress of each worker that can be saved now."""
        saveable = [handle for handle in self._actor_pool.idle if self._is_saveable(handle)]
        states: dict[WorkerHandle, Any] = {}
        try:
            states = self._call_all(dict.fromkeys(saveable, ("state",)), _STATE_SECONDS)
        except RandoriError as error:  # What has been learned must be saved all the same.
            self._deferred_error = error
        actors = [
            pickle.loads(states[m]) if m in states else None for m in self._actor_pool.handles
        ]
        return self._seeds.source_state(actors, self._turn)

    def restore(self, state: State, same_task: bool = True) -> bool:
        """Continue from `state`, and return whether no episode in progress was lost."""
        self._seeds = Seeds(**state["seeds"])
        self._turn = state["turn"]
        self._discard_in_flight()
        pairs = zip(self._actor_pool.handles, state["actors"] if same_task else [], strict=False)
        calls = {
            handle: ("restore", self._command, pickle.dumps(saved))
            for handle, saved in pairs
            if saved and handle in self._actor_pool.idle
        }
        self._mid_episode = {handle for handle, done in self._call_all(calls).items() if done}
        return len(self._mid_episode) == len(self._actor_pool.handles) or not self._seeds.starts

    def close(self) -> None:
        """End the workers, and a private Ray that nothing else is using."""
        self._stack.close()

    def _start_extras(self, stack: contextlib.ExitStack) -> None:  # noqa: B027
        """Start any other actors. They are closed before the workers."""

    @abc.abstractmethod
    def _gather(self, min_steps: int) -> list[WorkerResult]:
        """The fragments of one iteration."""

    @abc.abstractmethod
    def _receive(self, handle: WorkerHandle, result: Any) -> None:
        """Handle the result of a worker's sampling call."""

    def _is_saveable(self, handle: WorkerHandle) -> bool:
        """Whether the learner has consumed all that an idle worker has sampled."""
        return handle in self._mid_episode

    def _discard_in_flight(self) -> None:
        """Drop the fragments and actor tasks that are on their way."""
        self._min_revision = self._command.revision
        self._outcomes_pending = {}
        self._command = self._command._replace(actor_tasks={})

    def _assign_tasks(self, actor_tasks: Callable[[int], Sequence[Any]]) -> None:
        """Give each worker at most one actor task for each fragment that it has delivered."""
        tasks = dict(self._command.actor_tasks)
        version = self._command.version
        workers = sorted(self._needs_task)
        for worker, actor_task in zip(workers, actor_tasks(len(workers)), strict=False):
            tasks[worker] = version, cluster.import_ray().put(pickle.dumps(actor_task))
            self._needs_task.remove(worker)
        self._command = self._command._replace(actor_tasks=tasks)

    def _start_sampling(self, handle: WorkerHandle, method: str, *args: Any) -> None:
        """Call a worker's sampling `method`, with the latest command."""
        start = None if handle in self._mid_episode else self._seeds.next(handle.index)
        self._mid_episode.add(handle)
        self._actor_pool.submit(handle, method, handle.index, self._command, start, *args)

    def _poll(self, seconds: float = POLL_SECONDS, also: Sequence[Any] = ()) -> None:
        """Handle the workers' events, and bring any inference service up to date."""
        try:
            events = self._actor_pool.poll(seconds, also)
        except BaseException:
            self._mid_episode.clear()  # An error must never be mistaken for an episode's end.
            raise
        for handle, result, *_ in events:
            if result is None:
                self._drop(handle)
            else:
                self._receive(handle, result)
        if self._service is not None:
            service_lost = any(each.result is None and each.failure is None for each in events)
            actor = self._service.ready_actor(self._command.version, self._weights, service_lost)
            self._command = self._command._replace(service=actor)

    def _accept(self, result: WorkerResult) -> None:
        self._guard.count(result.steps)
        self._actor_pool.reset_failures(result.worker)
        if self._service is not None:
            self._service.actor_pool.reset_failures(0)

    def _drop(self, handle: WorkerHandle) -> None:
        self._mid_episode.discard(handle)
        self._first_episodes.pop(handle.index, None)

    def _call_all(
        self, calls: dict[WorkerHandle, tuple[Any, ...]], seconds: float = math.inf
    ) -> dict[WorkerHandle, Any]:
        """Make a call on each of some idle workers, and return the results within `seconds`."""
        waiting = dict(calls) if cluster.is_connected() else {}
        for handle, call in waiting.items():
            self._actor_pool.submit(handle, *call)
        deadline = time.monotonic() + seconds
        results: dict[WorkerHandle, Any] = {}
        try:
            while waiting and time.monotonic() < deadline:
                for event in self._actor_pool.poll(only=waiting):
                    del waiting[event.handle]
                    if event.failure is None:
                        results[event.handle] = event.result
                    else:
                        self._drop(event.handle)
        finally:
            for handle in waiting:  # A late result must not be taken for fragments.
                handle.pending_call = None
        return results

    def _unpack(self, results: Sequence[WorkerResult]) -> list[Fragment[Any]]:
        """The fragments in `results`, with flags in their reports that cover all workers."""
        fragments: list[Fragment[Any]] = [pickle.loads(each.pickled) for each in results]
        chosen = self._options.metrics_workers
        for each, fragment in zip(results, fragments, strict=True):
            self._outcomes_pending[each.worker] = fragment.report.outcomes_pending
            if chosen is None or each.worker in chosen:
                self._first_episodes[each.worker] = fragment.report.first_episodes
            else:
                fragment.report.keep_only_counts()
        # The games of a worker that has failed will never end.
        pending = any(self._outcomes_pending.get(handle.index) for handle in self._actor_pool.ready)
        for fragment in fragments:
            fragment.report.outcomes_pending = pending
            fragment.report.first_episodes = any(self._first_episodes.values())
        return fragments


class SyncSampler(RemoteSource):
    """Synchronous sampling: a fragment from every worker, then as many as the batch still needs.

    If `patience` is None, every worker is waited for and extra fragments are shared in a fixed
    order, so a run is reproducible. Otherwise a straggler gets that many seconds once the batch is
    full, and after that its fragment goes in the next batch.
    """

    def __init__(self, patience: float | None, *args: Any) -> None:
        self.patience = patience
        self._arrived: list[WorkerResult] = []
        super().__init__(*args)

    def _gather(self, min_steps: int) -> list[WorkerResult]:
        early = {each.worker for each in self._arrived}
        for handle in self._actor_pool.idle:
            if handle.index not in early:
                self._start_sampling(handle, "sample")
        if self.patience is None:
            self._wait_for_all(min_steps)
            taken = sorted(self._arrived, key=lambda each: each.worker)
            self._arrived = []
        else:
            self._wait_for_enough(min_steps, self.patience)
            taken, self._arrived = _oldest(
                self._arrived, min_steps, from_every_worker=self.patience > 0
            )
        self._queue_depth = len(self._arrived)
        return taken

    def _receive(self, handle: WorkerHandle, result: WorkerResult) -> None:
        self._arrived.append(result)
        self._accept(result)

    def _is_saveable(self, handle: WorkerHandle) -> bool:
        unread = any(each.worker == handle.index for each in self._arrived)
        return handle in self._mid_episode and not unread

    def _wait_for_all(self, min_steps: int) -> None:
        owed: collections.Counter[WorkerHandle] = collections.Counter()
        while True:
            idle = self._actor_pool.idle
            if not self._any_busy() and not any(owed[handle] for handle in idle):
                if self._steps() >= min_steps:
                    return
                owed = self._share_fragments(min_steps - self._steps(), idle)
            for handle in (handle for handle in idle if owed[handle]):
                owed[handle] -= 1  # One at a time, so that a crash loses no more.
                self._start_sampling(handle, "sample")
            self._poll()

    def _share_fragments(
        self, steps: int, handles: list[WorkerHandle]
    ) -> collections.Counter[WorkerHandle]:
        """The number of extra fragments for each worker, in round robin, to make up `steps`."""
        if not handles:
            return collections.Counter()
        largest = max((each.steps for each in self._arrived), default=0)
        first = self._turn
        self._turn += math.ceil(steps / largest) if largest else 1
        return collections.Counter(handles[n % len(handles)] for n in range(first, self._turn))

    def _wait_for_enough(self, min_steps: int, patience: float) -> None:
        while self._steps() < min_steps:
            for handle in self._actor_pool.idle:
                self._start_sampling(handle, "sample")
            self._poll()
        deadline = time.monotonic() + patience
        while self._any_busy() and (left := deadline - time.monotonic()) > 0:
            self._poll(min(left, POLL_SECONDS))

    def _any_busy(self) -> bool:
        return any(handle.pending_call is not None for handle in self._actor_pool.ready)

    def _steps(self) -> int:
        return sum(each.steps for each in self._arrived)


def _oldest(
    arrived: list[WorkerResult], min_steps: int, from_every_worker: bool
) -> tuple[list[WorkerResult], list[WorkerResult]]:
    """The oldest results that make up `min_steps`, and the rest.

    With `from_every_worker`, each worker's first result is taken too.
    """
    taken, left = [], []
    steps = 0
    seen_workers = set()
    for each in arrived:
        if steps < min_steps or (from_every_worker and each.worker not in seen_workers):
            taken.append(each)
            steps += each.steps
            seen_workers.add(each.worker)
        else:
            left.append(each)
    return taken, left


class AsyncSampler(RemoteSource):
    """Asynchronous sampling: a batch is the oldest fragments in a queue of `capacity`.

    A worker that finds the queue full waits with its fragment. It learns of new weights when it
    adds a fragment, and fetches them only then.
    """

    def __init__(self, capacity: int, *args: Any) -> None:
        self._capacity = capacity
        self._taken: list[WorkerResult] = []
        self._take_call: Any = None  # The unfinished call to `take_fragments`, if any.
        self._max_fragment_steps = 0
        super().__init__(*args)

    def _start_extras(self, stack: contextlib.ExitStack) -> None:
        self._queue = cluster.start_here(FragmentQueue, self._capacity, 1)
        stack.callback(cluster.kill, self._queue)  # That also ends the workers' streams.

    def _gather(self, min_steps: int) -> list[WorkerResult]:
        ray = cluster.import_ray()
        published = None
        depths = []
        while (missing := min_steps - sum(each.steps for each in self._taken)) > 0:
            if published is not self._command:
                published = self._command
                # As a bare tuple, so that the queue's actor need not import what workers need.
                self._queue.publish.remote(published.version, tuple(published))
            for handle in self._actor_pool.idle:
                self._start_sampling(handle, "stream", self._queue)
            if self._take_call is None:
                count = (
                    math.ceil(missing / self._max_fragment_steps) if self._max_fragment_steps else 1
                )
                self._take_call = self._queue.take_fragments.remote(min(count, self._capacity))
            self._poll(also=[self._take_call])
            if ray.wait([self._take_call], timeout=0)[0]:
                depths.append(self._read_take_call())
        self._queue_depth = depths[0] if depths else 0
        taken, self._taken = self._taken, []
        return taken

    def _receive(self, handle: WorkerHandle, result: Any) -> None:
        """Do nothing: a stream has ended, and `_gather` will restart it."""

    def _is_saveable(self, handle: WorkerHandle) -> bool:
        return False  # Its last fragment may still be in the queue.

    def _read_take_call(self) -> int:
        ray = cluster.import_ray()
        take_call, self._take_call = self._take_call, None
        try:
            items, depth = ray.get(take_call)
        except ray.exceptions.RayActorError:
            raise RandoriError(
                "The process that holds the queue has died. Resume the run."
            ) from None
        for item in () if items == AGAIN else items:
            result = WorkerResult(*item)
            self._taken.append(result)
            self._max_fragment_steps = max(self._max_fragment_steps, result.steps)
            self._accept(result)
        return int(depth)
