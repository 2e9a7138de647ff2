"""Asynchronous sampling: workers play on while the learner learns, until their queue is full.

Experience from workers on Ray: all but the matter of who plays when.

Synchronous sampling: workers play only when the learner asks, in whole fragments.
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
from randori.distributed.actor_pool import POLL_SECONDS, ActorPool, WorkerEvent, WorkerHandle
from randori.distributed.inference import Agents, InferenceClient, InferenceService, memory_sizes
from randori.distributed.placement import Placement
from randori.distributed.queue_actor import AGAIN, FragmentQueue
from randori.distributed.worker import HasActor, Worker, WorkerCommand, WorkerResult

_STATE_SECONDS = 20  # A checkpoint waits no longer for a worker's episodes in progress.


class RemoteSource(abc.ABC):
    """Starts a worker for each stand that `build` is to make, and waits for them. Close it.

    `weights` show an inference service what form the agent has, and it holds `teachers` too.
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
        self._seeds, self._guard = Seeds(seed), StallGuard()
        self._notice = WorkerCommand(0, None, 0, None, None, {})
        self._unemployed = set(range(placement.workers))  # Those that need another errand.
        self._weights: Any = None
        self._in_play: set[WorkerHandle] = set()  # Those whose episodes go on.
        self._in_first: dict[int, bool] = {}  # Each worker's latest `first_episodes`.
        self._pending: dict[int, bool] = {}  # And its latest `outcomes_pending`.
        self._own_from = 0  # Fragments from before this revision are another learner's or task's.
        self._trouble: RandoriError | None = None  # Met while saving, and yet to be raised.
        self._lags: list[int] = []
        self._depth = self._turn = 0
        agents: Agents = dict([(None, weights), *teachers.items()])
        memories = memory_sizes(agents) if options.inference else None
        parcel = CodeBundle.pack(functools.partial(Worker, build, memories), options.files)
        with contextlib.ExitStack() as held:
            held.enter_context(cluster.connected(placement))
            self._service = None
            if options.inference:
                self._service = held.enter_context(
                    contextlib.closing(InferenceService(placement, agents))
                )
            self._actor_pool = ActorPool(options.worker, parcel, placement)
            held.callback(self._actor_pool.close)
            self._prepare(held)
            self._actor_pool.assemble()
            if self._service is not None:
                self._service.actor_pool.assemble()
            self._held = held.pop_all()

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        trouble, self._trouble = self._trouble, None
        if trouble is not None:
            raise trouble
        cluster.require_connection()
        self._weights = cluster.library().put(pickle.dumps(weights))
        own = self._weights if self._service is None else None
        self._notice = self._notice._replace(version=self._notice.version + 1, weights=own)
        if actor_tasks is not None:
            self._hand_out(actor_tasks)
        self._poll(0)
        deliveries: list[WorkerResult] = []
        while (missing := min_steps - sum(each.steps for each in deliveries)) > 0:
            gathered = self._gather(missing)
            self._unemployed |= {each.worker for each in gathered}
            deliveries += [each for each in gathered if each.revision >= self._own_from]
        self._lags = [self._notice.version - each.version for each in deliveries]
        return self._unpack(deliveries)

    def reconfigure(self, fitting: Any, restart: bool, new_task: bool) -> None:
        """Have each worker's stand take `fitting` before it plays again."""
        cluster.require_connection()
        pickled = cluster.library().put(pickle.dumps(fitting))
        self._notice = self._notice._replace(revision=self._notice.revision + 1, fitting=pickled)
        if restart:
            self._in_play.clear()
        if new_task:
            self._disown_earlier_play()

    def worker_stats(self) -> WorkerStats:
        lags, actor_pool = self._lags or [0], self._actor_pool
        return WorkerStats(
            len(actor_pool.ready),
            actor_pool.restarts,
            sum(lags) / len(lags),
            max(lags),
            self._depth,
        )

    def state(self) -> State:
        settled = [member for member in self._actor_pool.idle if self._is_settled(member)]
        found: dict[WorkerHandle, Any] = {}
        try:
            found = self._ask_all(dict.fromkeys(settled, ("state",)), _STATE_SECONDS)
        except RandoriError as error:  # What has been learned must be saved all the same.
            self._trouble = error
        actors = [pickle.loads(found[m]) if m in found else None for m in self._actor_pool.members]
        return self._seeds.saved_with(actors, self._turn)

    def restore(self, state: State, same_task: bool = True) -> bool:
        self._seeds, self._turn = Seeds(**state["seeds"]), state["turn"]
        self._disown_earlier_play()
        pairs = zip(self._actor_pool.members, state["actors"] if same_task else [], strict=False)
        calls = {
            member: ("restore", self._notice, pickle.dumps(saved))
            for member, saved in pairs
            if saved and member in self._actor_pool.idle
        }
        self._in_play = {member for member, done in self._ask_all(calls).items() if done}
        return len(self._in_play) == len(self._actor_pool.members) or not self._seeds.starts

    def close(self) -> None:
        """End the workers, and a private Ray that nothing else is using."""
        self._held.close()

    def _prepare(self, held: contextlib.ExitStack) -> None:  # noqa: B027
        """Start anything more, to be closed before the workers are."""

    @abc.abstractmethod
    def _gather(self, min_steps: int) -> list[WorkerResult]:
        """An iteration's fragments."""

    @abc.abstractmethod
    def _receive(self, member: WorkerHandle, answer: Any) -> None:
        """Take what came of a member's play."""

    def _is_settled(self, member: WorkerHandle) -> bool:
        """Whether an idle member stands just where the learner believes it to."""
        return member in self._in_play

    def _disown_earlier_play(self) -> None:
        """Drop the fragments and errands that are on their way."""
        self._own_from, self._pending = self._notice.revision, {}
        self._notice = self._notice._replace(actor_tasks={})

    def _hand_out(self, actor_tasks: Callable[[int], Sequence[Any]]) -> None:
        """A worker is given one for each fragment of its own that is learned from, at most."""
        given, version = dict(self._notice.actor_tasks), self._notice.version
        workers = sorted(self._unemployed)
        for worker, actor_task in zip(workers, actor_tasks(len(workers)), strict=False):
            given[worker] = version, cluster.library().put(pickle.dumps(actor_task))
            self._unemployed.remove(worker)
        self._notice = self._notice._replace(actor_tasks=given)

    def _send(self, member: WorkerHandle, method: str, *more: Any) -> None:
        """Set a member playing, with the latest weights."""
        seed = None if member in self._in_play else self._seeds.next(member.number)
        self._in_play.add(member)
        self._actor_pool.ask(member, method, member.number, self._notice, seed, *more)

    def _poll(self, seconds: float = POLL_SECONDS, also: Sequence[Any] = ()) -> None:
        """Wait a little, and then see that anyone who is idle can be sent to play."""
        try:
            news = self._actor_pool.poll(seconds, also)
        except BaseException:
            self._in_play.clear()  # An error must never be mistaken for an episode's end.
            raise
        for member, answer, *_ in news:
            if answer is None:
                self._drop(member)
            else:
                self._receive(member, answer)
        if self._service is not None:
            doubted = any(each.answer is None and each.lost is None for each in news)
            actor = self._service.loaded(self._notice.version, self._weights, doubted)
            self._notice = self._notice._replace(service=actor)

    def _accept(self, delivery: WorkerResult) -> None:
        self._guard.count(delivery.steps)
        self._actor_pool.forgive(delivery.worker)
        if self._service is not None:
            self._service.actor_pool.forgive(0)

    def _drop(self, member: WorkerHandle) -> None:
        self._in_play.discard(member)
        self._in_first.pop(member.number, None)

    def _ask_all(
        self, calls: dict[WorkerHandle, tuple[Any, ...]], seconds: float = math.inf
    ) -> dict[WorkerHandle, Any]:
        """The answers of those idle members that give one within `seconds`."""
        waiting = dict(calls) if cluster.is_connected() else {}
        for member, call in waiting.items():
            self._actor_pool.ask(member, *call)
        deadline = time.monotonic() + seconds
        answers: dict[WorkerHandle, Any] = {}
        try:
            while waiting and time.monotonic() < deadline:
                for each in self._actor_pool.poll(only=waiting):
                    del waiting[each.member]
                    answers |= self._answer_in(each)
        finally:
            for member in waiting:  # A late answer must not be taken for fragments.
                member.call = None
        return answers

    def _answer_in(self, news: WorkerEvent) -> dict[WorkerHandle, Any]:
        if news.lost is not None:
            self._drop(news.member)
        return {} if news.lost else {news.member: news.answer}

    def _unpack(self, deliveries: Sequence[WorkerResult]) -> list[Fragment[Any]]:
        fragments: list[Fragment[Any]] = [pickle.loads(each.pickled) for each in deliveries]
        chosen = self._options.metrics_workers
        for each, fragment in zip(deliveries, fragments, strict=True):
            self._pending[each.worker] = fragment.report.outcomes_pending
            if chosen is None or each.worker in chosen:
                self._in_first[each.worker] = fragment.report.first_episodes
            else:
                fragment.report.keep_only_counts()
        # The games of a worker that has failed will never end.
        pending = any(self._pending.get(member.number) for member in self._actor_pool.ready)
        for fragment in fragments:
            fragment.report.outcomes_pending = pending
            fragment.report.first_episodes = any(self._in_first.values())
        return fragments


class SyncSampler(RemoteSource):
    """Every worker plays a fragment, and then only as many more are played as the batch needs.

    With no `patience` all of them are waited for, and are dealt in a fixed order, so a run repeats
    itself. Otherwise a worker that is that many seconds later than the batch is left to finish, and
    its fragment goes in the next one.
    """

    def __init__(self, patience: float | None, *arguments: Any) -> None:
        self.patience = patience
        self._arrived: list[WorkerResult] = []
        super().__init__(*arguments)

    def _gather(self, min_steps: int) -> list[WorkerResult]:
        early = {each.worker for each in self._arrived}
        for member in self._actor_pool.idle:
            if member.number not in early:
                self._send(member, "play")
        if self.patience is None:
            self._wait_for_all(min_steps)
            taken, self._arrived = sorted(self._arrived, key=lambda each: each.worker), []
        else:
            self._wait_for_enough(min_steps, self.patience)
            taken, self._arrived = _oldest(self._arrived, min_steps, everyone=self.patience > 0)
        self._depth = len(self._arrived)
        return taken

    def _receive(self, member: WorkerHandle, answer: WorkerResult) -> None:
        self._arrived.append(answer)
        self._accept(answer)

    def _is_settled(self, member: WorkerHandle) -> bool:
        unread = any(each.worker == member.number for each in self._arrived)
        return member in self._in_play and not unread

    def _wait_for_all(self, min_steps: int) -> None:
        owed: collections.Counter[WorkerHandle] = collections.Counter()
        while True:
            idle = self._actor_pool.idle
            if not self._anyone_plays() and not any(owed[member] for member in idle):
                if self._steps() >= min_steps:
                    return
                owed = self._deal(min_steps - self._steps(), idle)
            for member in (member for member in idle if owed[member]):
                owed[member] -= 1  # One at a time, so that a crash loses no more.
                self._send(member, "play")
            self._poll()

    def _deal(self, steps: int, members: list[WorkerHandle]) -> collections.Counter[WorkerHandle]:
        """How many more fragments each should play, taking turns, to make up `steps`."""
        if not members:
            return collections.Counter()
        largest = max((each.steps for each in self._arrived), default=0)
        first, self._turn = self._turn, self._turn + (-(-steps // largest) if largest else 1)
        return collections.Counter(members[n % len(members)] for n in range(first, self._turn))

    def _wait_for_enough(self, min_steps: int, patience: float) -> None:
        while self._steps() < min_steps:
            for member in self._actor_pool.idle:
                self._send(member, "play")
            self._poll()
        deadline = time.monotonic() + patience
        while self._anyone_plays() and (left := deadline - time.monotonic()) > 0:
            self._poll(min(left, POLL_SECONDS))

    def _anyone_plays(self) -> bool:
        return any(member.call is not None for member in self._actor_pool.ready)

    def _steps(self) -> int:
        return sum(each.steps for each in self._arrived)


def _oldest(
    arrived: list[WorkerResult], min_steps: int, everyone: bool
) -> tuple[list[WorkerResult], list[WorkerResult]]:
    """The fewest that hold `min_steps`, with one from `everyone` if so asked; and the rest."""
    taken, left, steps, heard = [], [], 0, set()
    for each in arrived:
        if steps < min_steps or (everyone and each.worker not in heard):
            taken.append(each)
            steps += each.steps
            heard.add(each.worker)
        else:
            left.append(each)
    return taken, left


class AsyncSampler(RemoteSource):
    """A batch is the oldest fragments in a queue of `capacity`.

    A worker that finds the queue full waits with its fragment. It hears of new weights when it
    hands one in, and fetches them only then.
    """

    def __init__(self, capacity: int, *arguments: Any) -> None:
        self._capacity = capacity
        self._drawn: list[WorkerResult] = []
        self._drawing: Any = None  # The call that is waiting for more.
        self._largest = 0
        super().__init__(*arguments)

    def _prepare(self, held: contextlib.ExitStack) -> None:
        self._exchange = cluster.start_here(FragmentQueue, self._capacity, 1)
        held.callback(cluster.kill, self._exchange)  # That also ends the workers' streams.

    def _gather(self, min_steps: int) -> list[WorkerResult]:
        ray, posted, depths = cluster.library(), None, []
        while (missing := min_steps - sum(each.steps for each in self._drawn)) > 0:
            if posted is not self._notice:
                posted = self._notice
                # As a bare tuple, so that the exchange need not import what workers need.
                self._exchange.post.remote(posted.version, tuple(posted))
            for member in self._actor_pool.idle:
                self._send(member, "stream", self._exchange)
            if self._drawing is None:
                count = -(-missing // self._largest) if self._largest else 1
                self._drawing = self._exchange.draw.remote(min(count, self._capacity))
            self._poll(also=[self._drawing])
            if ray.wait([self._drawing], timeout=0)[0]:
                depths.append(self._draw())
        self._depth = depths[0] if depths else 0
        taken, self._drawn = self._drawn, []
        return taken

    def _receive(self, member: WorkerHandle, answer: Any) -> None:
        """A stream has ended, and will be begun again."""

    def _is_settled(self, member: WorkerHandle) -> bool:
        return False  # What it last played may still be in the queue.

    def _draw(self) -> int:
        ray = cluster.library()
        drawing, self._drawing = self._drawing, None
        try:
            items, depth = ray.get(drawing)
        except ray.exceptions.RayActorError:
            raise RandoriError(
                "The process that holds the queue has died. Resume the run."
            ) from None
        for item in () if items == AGAIN else items:
            self._drawn.append(delivery := WorkerResult(*item))
            self._largest = max(self._largest, delivery.steps)
            self._accept(delivery)
        return int(depth)
