"""Executors of self-contained tasks, such as a league's: in this process, or on Ray actors."""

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
    """An object that runs tasks, one at a time."""

    def do(self, task: Any) -> Any:
        """The result of `task`."""

    def close(self) -> None:
        """Release what it holds."""


# Takes the keys of the running tasks, and returns the next key and task, if there is one.
NextTask = Callable[[Collection[Hashable]], tuple[Hashable, Any] | None]


class LocalExecutor:
    """An executor that runs each task in this process, with the function `do`."""

    def __init__(self, do: Callable[[Any], Any]) -> None:
        self._do = do

    def next_result(self, next_task: NextTask) -> Any:
        """Run the next task, and return its result."""
        keyed_task = next_task(())
        assert keyed_task is not None
        return self._do(keyed_task[1])


class RayExecutor:
    """An executor with a Ray actor for each of `placement.learners`. Close it.

    Each actor gets a runner from `make_runner`. The task of an actor that fails no longer counts as
    running, so it can be given out again.
    """

    def __init__(
        self, make_runner: Callable[[Heartbeat], TaskRunner], placement: Placement
    ) -> None:
        self._running: dict[WorkerHandle, Hashable] = {}  # The key of each actor's task.
        self._results: list[bytes] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(cluster.connected(placement))
            factory = functools.partial(_RemoteRunner, make_runner, cluster.is_private())
            bundle = CodeBundle.pack(factory, placement.options.files)
            self.actor_pool = ActorPool(placement.learners[0], bundle, placement)
            stack.callback(self.actor_pool.close)
            self.actor_pool.wait_until_ready()
            self._stack = stack.pop_all()

    def next_result(self, next_task: NextTask) -> Any:
        """Keep every actor busy, and return the first result."""
        # A result is returned before more tasks are taken, since the next may depend on it.
        while not self._results:
            for handle in self.actor_pool.idle:
                if (keyed_task := next_task(self._running.values())) is not None:
                    self.actor_pool.submit(handle, "do", cloudpickle.dumps(keyed_task[1]))
                    self._running[handle] = keyed_task[0]
            self._collect_results()
        return pickle.loads(self._results.pop(0))

    def close(self) -> None:
        """End the processes, and a private Ray that nothing else is using."""
        self._stack.close()

    def _collect_results(self) -> None:
        try:
            for handle, result, failure, _ in self.actor_pool.poll():
                if failure is None:
                    self.actor_pool.reset_failures(handle.index)
                    self._results.append(result)
        finally:
            busy = {handle for handle in self.actor_pool.ready if handle.pending_call is not None}
            self._running = {handle: key for handle, key in self._running.items() if handle in busy}


class _RemoteRunner:
    """The worker object that wraps a `TaskRunner`, and pickles its tasks and results."""

    def __init__(
        self, make_runner: Callable[[Heartbeat], TaskRunner], private: bool, heartbeat: Heartbeat
    ) -> None:
        cluster.set_private(private)
        self._heartbeat = heartbeat
        with heartbeat.working(False):  # It may be waiting for workers of its own.
            self._runner = make_runner(heartbeat)

    def do(self, pickled: bytes) -> bytes:
        with self._heartbeat.working(False):  # The runner marks the work that could hang.
            return bytes(cloudpickle.dumps(self._runner.do(pickle.loads(pickled))))

    def close(self) -> None:
        self._runner.close()
