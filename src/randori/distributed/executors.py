"""Those who do tasks that carry all that they need: one in this process, or several on Ray."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Collection, Hashable
from typing import Any, Protocol

import cloudpickle

from randori.base.code_bundle import CodeBundle
from randori.distributed import cluster
from randori.distributed.actor_pool import ActorPool, WorkerHandle
from randori.distributed.placement import Placement
from randori.distributed.ray_actor import Heartbeat


class TaskRunner(Protocol):
    """Does tasks."""

    def do(self, task: Any) -> Any:
        """The result of `task`."""

    def close(self) -> None:
        """Release what it holds."""


# Given the keys of the tasks in hand: the next key and task, if there is one.
Dealer = Callable[[Collection[Hashable]], tuple[Hashable, Any] | None]


class LocalExecutor:
    """One hand, here."""

    def __init__(self, do: Callable[[Any], Any]) -> None:
        self._do = do

    def next_result(self, deal: Dealer) -> Any:
        """Do one task."""
        dealt = deal(())
        assert dealt is not None
        return self._do(dealt[1])


class RayExecutor:
    """A hand from `hire` in a process for each of the `learners` of `placement`. Close it.

    The task of one that fails is no longer in hand, and so can be dealt again.
    """

    def __init__(self, hire: Callable[[Heartbeat], TaskRunner], placement: Placement) -> None:
        self._keys: dict[WorkerHandle, Hashable] = {}  # Of the tasks in hand.
        self._done: list[bytes] = []
        with contextlib.ExitStack() as held:
            held.enter_context(cluster.connected(placement))
            tenant = functools.partial(_Tenant, hire, cluster.is_private())
            parcel = CodeBundle.pack(tenant, placement.options.files)
            self.actor_pool = ActorPool(placement.learners[0], parcel, placement)
            held.callback(self.actor_pool.close)
            self.actor_pool.assemble()
            self._held = held.pop_all()

    def next_result(self, deal: Dealer) -> Any:
        """Keep every hand busy until one has a result."""
        # A result is booked before its hand is dealt another, which may well be its sequel.
        while not self._done:
            for member in self.actor_pool.idle:
                if (dealt := deal(self._keys.values())) is not None:
                    self.actor_pool.ask(member, "do", cloudpickle.dumps(dealt[1]))
                    self._keys[member] = dealt[0]
            self._listen()
        return pickle.loads(self._done.pop(0))

    def close(self) -> None:
        """End the processes, and a private Ray that nothing else is using."""
        self._held.close()

    def _listen(self) -> None:
        try:
            for member, answer, lost, _ in self.actor_pool.poll():
                if lost is None:
                    self.actor_pool.forgive(member.number)
                    self._done.append(answer)
        finally:
            busy = {member for member in self.actor_pool.ready if member.call is not None}
            self._keys = {member: key for member, key in self._keys.items() if member in busy}


class _Tenant:
    def __init__(
        self, hire: Callable[[Heartbeat], TaskRunner], private: bool, heartbeat: Heartbeat
    ) -> None:
        cluster.note_private(private)
        self._heartbeat = heartbeat
        with heartbeat.working(False):  # It may be waiting for workers of its own.
            self._hand = hire(heartbeat)

    def do(self, pickled: bytes) -> bytes:
        with self._heartbeat.working(False):  # The hand marks the work that could hang.
            return bytes(cloudpickle.dumps(self._hand.do(pickle.loads(pickled))))

    def close(self) -> None:
        self._hand.close()
