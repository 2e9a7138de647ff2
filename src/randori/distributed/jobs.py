"""Independent jobs, leased to workers so that none is lost with the worker that held it."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError
from randori.distributed import cluster
from randori.distributed.actor_pool import ActorPool
from randori.distributed.placement import Placement
from randori.distributed.queue_actor import AGAIN, JobQueue
from randori.distributed.ray_actor import Failure, Heartbeat, failure
from randori.envs.env import Env

Opener = Callable[[], contextlib.AbstractContextManager[Env]]
# From a worker's environment to the function that does a job in it.
Method = Callable[[Env], Callable[[Any], Any]]


def step_back(finished: int) -> int:
    """How many jobs go before one whose worker has died, once so many have `finished`.

    Workers are killed in bursts, for reasons that are no job's fault, and a job that soon came
    round again would take the blame. While none finishes, those that do kill are found out soon.
    """
    return 8 + 2 * finished


class Jobs(contextlib.ExitStack):
    """Workers that each keep an environment from `opener`. Use it in a `with` block."""

    def __init__(self, opener: Opener, placement: Placement) -> None:
        super().__init__()
        self._options = options = placement.options
        self._ray, self._round = cluster.library(), 0
        self._packed: tuple[Method, Any] | None = None
        parcel = CodeBundle.pack(functools.partial(_Hand, opener), options.files)
        with contextlib.ExitStack() as held:
            held.enter_context(cluster.connected(placement))
            self._actor_pool = ActorPool(options.worker, parcel, placement, excuses=True)
            held.callback(self._actor_pool.close)
            self._board = cluster.start_here(JobQueue, options.retries + 1)
            held.callback(cluster.kill, self._board)  # That also ends the workers' loops.
            self._results = self._board.results.remote()
            self._actor_pool.assemble()
            self.enter_context(held.pop_all())

    def map(self, method: Method, jobs: Sequence[Any]) -> list[Any]:
        """The result of each job, in order. One that uses up its `retries` is an error."""
        if self._packed is None or self._packed[0] is not method:
            self._packed = method, self._ray.put(CodeBundle.pack(method, self._options.files))
        self._round += 1
        items = [(self._round, i, self._packed[1], pickle.dumps(job)) for i, job in enumerate(jobs)]
        self._board.put.remote(items, None)
        done: dict[int, Any] = {}
        try:
            while len(done) < len(jobs):
                self._supervise(len(done))
                done |= self._read()
        finally:
            if len(done) < len(jobs) and cluster.is_connected():
                self._board.clear.remote()
        return [done[index] for index in range(len(jobs))]

    def _supervise(self, finished: int) -> None:
        for member in self._actor_pool.idle:
            self._actor_pool.ask(member, "work", self._board, member.key)
        for member, _, lost, died in self._actor_pool.poll(also=[self._results]):
            if lost is not None:
                self._board.forget.remote(member.key, lost, step_back(finished) * died)

    def _read(self) -> dict[int, Any]:
        if not self._ray.wait([self._results], timeout=0)[0]:
            return {}
        try:
            ended = self._ray.get(self._results)
        except self._ray.exceptions.RayActorError:
            raise RandoriError("The process that holds the jobs has died. Try again.") from None
        self._results, done = self._board.results.remote(), {}
        for (round_, index, *_), pickled, reason in ended:
            if round_ != self._round:
                continue
            if reason is not None:
                attempts = self._options.retries + 1
                raise RandoriError(
                    f"A job was set aside after {attempts} attempt{'s' * (attempts > 1)}. "
                    f"`retries` in --cluster allows more. On the last, its worker failed: {reason}"
                )
            if isinstance(result := pickle.loads(pickled), Failure):
                raise result.deliberate or RandoriError(result.trace)
            done[index] = result
        return done


class _Hand:
    """A crew's tenant."""

    def __init__(self, opener: Opener, heartbeat: Heartbeat) -> None:
        self._held, self._heartbeat = contextlib.ExitStack(), heartbeat
        self._env = self._held.enter_context(opener())
        heartbeat.watch(self._env)
        self._parcel: Any = None

    def work(self, board: Any, holder: str) -> None:
        """Do the jobs on `board` until it closes."""
        ray = cluster.library()
        while True:
            try:
                with self._heartbeat.working(False):
                    lease = ray.get(board.lease.remote(None, holder, None))
            except ray.exceptions.RayActorError:
                return
            if lease != AGAIN:
                ticket, (_, _, parcel, job), _ = lease
                result = cloudpickle.dumps(self._do(parcel, pickle.loads(job)))
                # Waited for, so that a death in the next job cannot cost this one an attempt.
                ray.wait([board.finish.remote(ticket, result)])

    def close(self) -> None:
        self._held.close()

    def _do(self, parcel: Any, job: Any) -> Any:
        try:
            if parcel != self._parcel:
                self._method = cluster.library().get(parcel).open(cluster.scratch())(self._env)
                self._parcel = parcel
            return self._method(job)
        except RandoriError as error:  # Any other ends this process, and the job is tried again.
            return failure(error)
