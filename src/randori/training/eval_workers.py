"""Evaluation on processes of its own, while training goes on."""

import contextlib
import functools
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from randori.agents.loading import agent_from
from randori.base.arguments import resolve
from randori.base.code_bundle import CodeBundle
from randori.base.errors import UsageError
from randori.base.types import State
from randori.distributed import cluster
from randori.distributed.actor_pool import POLL_SECONDS, ActorPool, WorkerHandle
from randori.distributed.placement import Placement
from randori.distributed.ray_actor import Heartbeat
from randori.registry import env_ids, environments
from randori.storage.checkpoints import Rank
from randori.storage.run import RunRecord
from randori.training.curriculum import Curriculum
from randori.training.periodic_evaluation import PeriodicEvaluator
from randori.training.setup import TrainingSetup
from randori.training.warm_start import settings_class


class EvalOrder(NamedTuple):
    """An agent to evaluate, and any that it must also play for the title of best."""

    weights: State
    values: State  # Of the settings.
    env_changes: State
    rival: State | None


class EvalResult(NamedTuple):
    """What a worker found."""

    evaluation: State
    video: bytes | None
    lost_to_rival: bool


@dataclass
class EvalJob:
    """The evaluation of one iteration's weights."""

    iteration: int
    steps: int
    rank: Rank  # Of that iteration's checkpoint, with no score yet.
    rival_folder: Path | None
    order: EvalOrder
    handle: WorkerHandle | None = None  # The worker that has it, if one has.
    result: EvalResult | None = None


class EvalWorkers:
    """The evaluation workers of a run, each with one job at a time. Close it.

    Jobs come back in the order in which they were given. A failed worker's job goes to another.
    """

    def __init__(self, setup: TrainingSetup, record: RunRecord, placement: Placement) -> None:
        self.jobs: list[EvalJob] = []  # That have yet to come back.
        own = setup.periodic_evaluator
        stages = (Curriculum(n).settings_over(setup.base) for n in range(len(setup.base.stages)))
        if all(own.conditions(each, {}) is None for each in (setup.settings, *stages)):
            raise UsageError("`eval_workers` have nothing to evaluate. Set `eval_steps` too.")
        env = env_ids.portable(environments.require_factory(own.env))
        evaluator = PeriodicEvaluator(
            env, resolve(own.env_args), own.evaluator, own.env_spec, own.trust_code
        )
        # The settings go too, so that the files of any players that they name are sent.
        arguments = evaluator, record.algorithm, record.league, setup.base.plain()
        bundle = CodeBundle.pack(functools.partial(_Worker, *arguments), placement.options.files)
        with contextlib.ExitStack() as stack:
            stack.enter_context(cluster.connected(placement))
            self._pool = ActorPool(placement.options.evaluator, bundle, placement)
            stack.callback(self._pool.close)
            self._pool.wait_until_ready()
            self._stack = stack.pop_all()

    @property
    def has_room(self) -> bool:
        """Whether a new job would not have to wait for another."""
        return len(self.jobs) < len(self._pool.handles)

    def submit(self, job: EvalJob) -> None:
        """Begin `job`."""
        self.jobs.append(job)
        self._poll(0)

    def take(self, wait: bool) -> EvalJob | None:
        """The oldest job, if it is done. With `wait`, None means that there are no more."""
        while self.jobs and self.jobs[0].result is None:
            self._poll(POLL_SECONDS if wait else 0)
            if not wait:
                break
        return self.jobs.pop(0) if self.jobs and self.jobs[0].result is not None else None

    def close(self) -> None:
        """End the processes. Unfinished jobs are dropped."""
        self._stack.close()

    def _poll(self, seconds: float) -> None:
        pool = self._pool
        try:
            for handle, result, failure, _ in pool.poll(seconds):
                for job in self.jobs:
                    if job.handle is handle and job.result is None and failure is None:
                        job.result = pickle.loads(result)
                        pool.reset_failures(handle.index)
        finally:
            for job in self.jobs:
                if job.handle not in pool.ready or job.handle in pool.idle:
                    job.handle = None
        waiting = [job for job in self.jobs if job.handle is None and job.result is None]
        for job, handle in zip(waiting, pool.idle, strict=False):
            job.handle = handle
            pool.submit(handle, "evaluate", pickle.dumps(job.order))


class _Worker:
    """The worker object of an evaluation process."""

    def __init__(
        self,
        evaluator: PeriodicEvaluator,
        algorithm: str,
        is_league: bool,
        _: State,
        heartbeat: Heartbeat,
    ) -> None:
        self._evaluator, self._heartbeat = evaluator, heartbeat
        self._settings_class = settings_class(algorithm, is_league)

    def evaluate(self, pickled: bytes) -> bytes:
        order: EvalOrder = pickle.loads(pickled)
        evaluator, agent = self._evaluator, agent_from(order.weights, trust_code=True)
        conditions = self._settings_class.parse(order.values), order.env_changes
        with self._heartbeat.working(False):  # A user's evaluator may take any time.
            evaluation = evaluator.evaluate(agent, *conditions)
            has_lost = False
            if order.rival is not None and "opponent" in evaluation:
                rival = agent_from(order.rival, trust_code=True)
                has_lost = evaluator.loses_to(agent, rival, *conditions)
            result = EvalResult(evaluation, evaluator.record_video(agent, *conditions), has_lost)
        return bytes(cloudpickle.dumps(result))

    def close(self) -> None:
        """Do nothing, as each evaluation closes its own environments."""
