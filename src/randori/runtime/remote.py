"""Experience from workers on Ray: all but the matter of who plays when."""

import abc
import contextlib
import functools
import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from randori.base.errors import RandoriError
from randori.base.types import State
from randori.experience.actor import Fragment
from randori.runtime import cluster
from randori.runtime.crew import POLL_SECONDS, Crew, Member, News
from randori.runtime.inference import Agents, Client, Service, memory_sizes
from randori.runtime.parcels import Parcel
from randori.runtime.placement import Placement
from randori.runtime.source import Errands, Gauges, Seeds, StallGuard
from randori.runtime.worker import Delivery, Notice, Stand, Worker

_STATE_SECONDS = 20  # A checkpoint waits no longer for a worker's episodes in progress.


class RemoteSource(abc.ABC):
    """Starts a worker for each stand that `build` is to make, and waits for them. Close it.

    `weights` show an inference service what form the agent has, and it holds `teachers` too.
    """

    def __init__(
        self,
        build: Callable[[Client | None], Stand],
        placement: Placement,
        seed: int,
        weights: State,
        teachers: Mapping[str, State],
    ) -> None:
        self._options = options = placement.options
        self._seeds, self._guard = Seeds(seed), StallGuard()
        self._notice = Notice(0, None, 0, None, None, {})
        self._unemployed = set(range(placement.workers))  # Those that need another errand.
        self._weights: Any = None
        self._in_play: set[Member] = set()  # Those whose episodes go on.
        self._in_first: dict[int, bool] = {}  # Each worker's latest `first_episodes`.
        self._pending: dict[int, bool] = {}  # And its latest `outcomes_pending`.
        self._own_from = 0  # Fragments from before this revision are another learner's or task's.
        self._trouble: RandoriError | None = None  # Met while saving, and yet to be raised.
        self._lags: list[int] = []
        self._depth = self._turn = 0
        agents: Agents = dict([(None, weights), *teachers.items()])
        memories = memory_sizes(agents) if options.inference else None
        parcel = Parcel.pack(functools.partial(Worker, build, memories), options.files)
        with contextlib.ExitStack() as held:
            held.enter_context(cluster.connected(placement))
            self._service = None
            if options.inference:
                self._service = held.enter_context(contextlib.closing(Service(placement, agents)))
            self._crew = Crew(options.worker, parcel, placement)
            held.callback(self._crew.close)
            self._prepare(held)
            self._crew.assemble()
            if self._service is not None:
                self._service.crew.assemble()
            self._held = held.pop_all()

    def collect(
        self, weights: State, least_steps: int, errands: Errands = None
    ) -> list[Fragment[Any]]:
        trouble, self._trouble = self._trouble, None
        if trouble is not None:
            raise trouble
        cluster.require_connection()
        self._weights = cluster.library().put(pickle.dumps(weights))
        own = self._weights if self._service is None else None
        self._notice = self._notice._replace(version=self._notice.version + 1, weights=own)
        if errands is not None:
            self._hand_out(errands)
        self._poll(0)
        deliveries: list[Delivery] = []
        while (missing := least_steps - sum(each.steps for each in deliveries)) > 0:
            gathered = self._gather(missing)
            self._unemployed |= {each.worker for each in gathered}
            deliveries += [each for each in gathered if each.revision >= self._own_from]
        self._lags = [self._notice.version - each.version for each in deliveries]
        return self._unpack(deliveries)

    def refit(self, fitting: Any, restart: bool, new_task: bool) -> None:
        """Have each worker's stand take `fitting` before it plays again."""
        cluster.require_connection()
        pickled = cluster.library().put(pickle.dumps(fitting))
        self._notice = self._notice._replace(revision=self._notice.revision + 1, fitting=pickled)
        if restart:
            self._in_play.clear()
        if new_task:
            self._disown_earlier_play()

    def gauges(self) -> Gauges:
        lags, crew = self._lags or [0], self._crew
        return Gauges(len(crew.ready), crew.restarts, sum(lags) / len(lags), max(lags), self._depth)

    def state(self) -> State:
        settled = [member for member in self._crew.idle if self._is_settled(member)]
        found: dict[Member, Any] = {}
        try:
            found = self._ask_all(dict.fromkeys(settled, ("state",)), _STATE_SECONDS)
        except RandoriError as error:  # What has been learned must be saved all the same.
            self._trouble = error
        actors = [pickle.loads(found[m]) if m in found else None for m in self._crew.members]
        return self._seeds.saved_with(actors, self._turn)

    def restore(self, state: State, same_task: bool = True) -> bool:
        self._seeds, self._turn = Seeds(**state["seeds"]), state["turn"]
        self._disown_earlier_play()
        pairs = zip(self._crew.members, state["actors"] if same_task else [], strict=False)
        calls = {
            member: ("restore", self._notice, pickle.dumps(saved))
            for member, saved in pairs
            if saved and member in self._crew.idle
        }
        self._in_play = {member for member, done in self._ask_all(calls).items() if done}
        return len(self._in_play) == len(self._crew.members) or not self._seeds.starts

    def close(self) -> None:
        """End the workers, and a private Ray that nothing else is using."""
        self._held.close()

    def _prepare(self, held: contextlib.ExitStack) -> None:  # noqa: B027
        """Start anything more, to be closed before the workers are."""

    @abc.abstractmethod
    def _gather(self, least_steps: int) -> list[Delivery]:
        """An iteration's fragments."""

    @abc.abstractmethod
    def _receive(self, member: Member, answer: Any) -> None:
        """Take what came of a member's play."""

    def _is_settled(self, member: Member) -> bool:
        """Whether an idle member stands just where the learner believes it to."""
        return member in self._in_play

    def _disown_earlier_play(self) -> None:
        """Drop the fragments and errands that are on their way."""
        self._own_from, self._pending = self._notice.revision, {}
        self._notice = self._notice._replace(errands={})

    def _hand_out(self, errands: Callable[[int], Sequence[Any]]) -> None:
        """A worker is given one for each fragment of its own that is learned from, at most."""
        given, version = dict(self._notice.errands), self._notice.version
        workers = sorted(self._unemployed)
        for worker, errand in zip(workers, errands(len(workers)), strict=False):
            given[worker] = version, cluster.library().put(pickle.dumps(errand))
            self._unemployed.remove(worker)
        self._notice = self._notice._replace(errands=given)

    def _send(self, member: Member, method: str, *more: Any) -> None:
        """Set a member playing, with the latest weights."""
        seed = None if member in self._in_play else self._seeds.next(member.number)
        self._in_play.add(member)
        self._crew.ask(member, method, member.number, self._notice, seed, *more)

    def _poll(self, seconds: float = POLL_SECONDS, also: Sequence[Any] = ()) -> None:
        """Wait a little, and then see that anyone who is idle can be sent to play."""
        try:
            news = self._crew.poll(seconds, also)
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

    def _accept(self, delivery: Delivery) -> None:
        self._guard.count(delivery.steps)
        self._crew.forgive(delivery.worker)
        if self._service is not None:
            self._service.crew.forgive(0)

    def _drop(self, member: Member) -> None:
        self._in_play.discard(member)
        self._in_first.pop(member.number, None)

    def _ask_all(
        self, calls: dict[Member, tuple[Any, ...]], seconds: float = math.inf
    ) -> dict[Member, Any]:
        """The answers of those idle members that give one within `seconds`."""
        waiting = dict(calls) if cluster.is_connected() else {}
        for member, call in waiting.items():
            self._crew.ask(member, *call)
        deadline = time.monotonic() + seconds
        answers: dict[Member, Any] = {}
        try:
            while waiting and time.monotonic() < deadline:
                for each in self._crew.poll(only=waiting):
                    del waiting[each.member]
                    answers |= self._answer_in(each)
        finally:
            for member in waiting:  # A late answer must not be taken for fragments.
                member.call = None
        return answers

    def _answer_in(self, news: News) -> dict[Member, Any]:
        if news.lost is not None:
            self._drop(news.member)
        return {} if news.lost else {news.member: news.answer}

    def _unpack(self, deliveries: Sequence[Delivery]) -> list[Fragment[Any]]:
        fragments: list[Fragment[Any]] = [pickle.loads(each.pickled) for each in deliveries]
        chosen = self._options.metrics_workers
        for each, fragment in zip(deliveries, fragments, strict=True):
            self._pending[each.worker] = fragment.report.outcomes_pending
            if chosen is None or each.worker in chosen:
                self._in_first[each.worker] = fragment.report.first_episodes
            else:
                fragment.report.keep_only_counts()
        # The games of a worker that has failed will never end.
        pending = any(self._pending.get(member.number) for member in self._crew.ready)
        for fragment in fragments:
            fragment.report.outcomes_pending = pending
            fragment.report.first_episodes = any(self._in_first.values())
        return fragments
