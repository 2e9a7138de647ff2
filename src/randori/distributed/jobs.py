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
from randori.distributed.ray_actor import Failure, Heartbeat, as_failure
from randori.envs.env import Env

Opener = Callable[[], contextlib.AbstractContextManager[Env]]
# Takes a worker's environment, and returns the function that runs a job in it.
JobFactory = Callable[[Env], Callable[[Any], Any]]


def requeue_position(finished: int) -> int:
    """The place in the queue for a job whose worker died, after `finished` jobs have finished.

    Workers are killed in bursts, for reasons that are no job's fault, and a job that soon came
    round again would use up its attempts. While no job finishes the position stays small, so jobs
    that do kill their workers are soon found.
    """
    return 8 + 2 * finished


class JobPool(contextlib.ExitStack):
    """A pool of workers, each with an environment from `opener`. Use it in a `with` block."""

    def __init__(self, opener: Opener, placement: Placement) -> None:
        super().__init__()
        self._options = options = placement.options
        self._ray = cluster.import_ray()
        self._round = (
            0  # Counts calls to `map`, so that late results of an earlier one are ignored.
        )
        self._bundled: tuple[JobFactory, Any] | None = None
        bundle = CodeBundle.pack(functools.partial(_JobWorker, opener), options.files)
        with contextlib.ExitStack() as stack:
            stack.enter_context(cluster.connected(placement))
            self._actor_pool = ActorPool(options.worker, bundle, placement, blame_jobs=True)
            stack.callback(self._actor_pool.close)
            self._queue = cluster.start_here(JobQueue, options.retries + 1)
            stack.callback(cluster.kill, self._queue)  # That also ends the workers' loops.
            self._results = self._queue.results.remote()
            self._actor_pool.wait_until_ready()
            self.enter_context(stack.pop_all())

    def map(self, method: JobFactory, jobs: Sequence[Any]) -> list[Any]:
        """The result of each job, in order. One that uses up its `retries` is an error."""
        if self._bundled is None or self._bundled[0] is not method:
            self._bundled = method, self._ray.put(CodeBundle.pack(method, self._options.files))
        self._round += 1
        items = [
            (self._round, i, self._bundled[1], pickle.dumps(job)) for i, job in enumerate(jobs)
        ]
        self._queue.put.remote(items, None)
        done: dict[int, Any] = {}
        try:
            while len(done) < len(jobs):
                self._poll_workers(len(done))
                done |= self._read_results()
        finally:
            if len(done) < len(jobs) and cluster.is_connected():
                self._queue.clear.remote()
        return [done[index] for index in range(len(jobs))]

    def _poll_workers(self, finished: int) -> None:
        for handle in self._actor_pool.idle:
            self._actor_pool.submit(handle, "work", self._queue, handle.key)
        for handle, _, reason, died in self._actor_pool.poll(also=[self._results]):
            if reason is not None:
                position = requeue_position(finished) if died else 0
                self._queue.release_all.remote(handle.key, reason, position)

    def _read_results(self) -> dict[int, Any]:
        if not self._ray.wait([self._results], timeout=0)[0]:
            return {}
        try:
            finished = self._ray.get(self._results)
        except self._ray.exceptions.RayActorError:
            raise RandoriError("The process that holds the jobs has died. Try again.") from None
        self._results = self._queue.results.remote()
        done = {}
        for (round_, index, *_), pickled, reason in finished:
            if round_ != self._round:
                continue
            if reason is not None:
                attempts = self._options.retries + 1
                noun = "attempts" if attempts > 1 else "attempt"
                raise RandoriError(
                    f"A job was set aside after {attempts} {noun}. "
                    f"`retries` in --cluster allows more. On the last, its worker failed: {reason}"
                )
            if isinstance(result := pickle.loads(pickled), Failure):
                raise result.error or RandoriError(result.trace)
            done[index] = result
        return done


class _JobWorker:
    """The worker object that leases jobs and runs them in its environment."""

    def __init__(self, opener: Opener, heartbeat: Heartbeat) -> None:
        self._stack = contextlib.ExitStack()
        self._heartbeat = heartbeat
        self._env = self._stack.enter_context(opener())
        heartbeat.watch(self._env)
        self._bundle: Any = None

    def work(self, queue: Any, holder: str) -> None:
        """Run jobs from `queue` until it is killed. `holder` identifies this worker's leases."""
        ray = cluster.import_ray()
        while True:
            try:
                with self._heartbeat.working(False):
                    lease = ray.get(queue.lease.remote(None, holder, None))
            except ray.exceptions.RayActorError:
                return
            if lease != AGAIN:
                lease_id, (_, _, bundle, job), _ = lease
                result = cloudpickle.dumps(self._run_job(bundle, pickle.loads(job)))
                # Waited for, so that a death in the next job cannot cost this one an attempt.
                ray.wait([queue.finish.remote(lease_id, result)])

    def close(self) -> None:
        self._stack.close()

    def _run_job(self, bundle: Any, job: Any) -> Any:
        try:
            if bundle != self._bundle:
                factory = self._heartbeat.fetch(bundle).open(cluster.session_folder())
                self._method = factory(self._env)
                self._bundle = bundle
            return self._method(job)
        except RandoriError as error:  # Any other ends this process, and the job is tried again.
            return as_failure(error)
