"""The setup of a run in which several learner processes train one agent."""

import contextlib
import functools
from dataclasses import replace

from randori.base.arguments import resolve
from randori.base.code_bundle import CodeBundle
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.distributed import cluster
from randori.distributed.actor_pool import ActorPool
from randori.distributed.placement import Placement, device_under_ray
from randori.registry import env_ids, environments
from randori.registry.algorithms import ALGORITHMS, find_algorithm
from randori.storage.run import Run
from randori.training.learner_group import LearnerGroup, ReplicaSource
from randori.training.offline import OfflineSetup
from randori.training.online import OnlineSetup
from randori.training.replica import Conditions, Replica
from randori.training.replica_pool import ReplicaPool
from randori.training.setup import NO_EVALUATION, OpenRun, RunSpec, TrainingSetup


class DataParallelSetup(TrainingSetup):
    """Replicas on Ray, which the loop trains as one learner with one source.

    Each has an ordinary setup. So has this process, to derive defaults and check settings, and it
    needs no GPU.
    """

    def __init__(self, spec: RunSpec, open_run: OpenRun) -> None:
        record, count = spec.record, spec.placement.options.learners or 1
        _require_data_parallel(record.algorithm)
        is_cuda = record.device.startswith("cuda")
        here = record.model_copy(update={"device": "cpu"}) if is_cuda else record
        super().__init__(replace(spec, record=here))
        self._record = record
        environments.require_factory(spec.worker.env)
        placement = spec.placement if record.data is None else spec.placement._replace(workers=0)
        placement.split_among_learners(count, 0)  # A mistake shows before anything opens.

        def open_from(local: TrainingSetup) -> Run:
            self._local = local
            self._task_defaults = local._task_defaults
            self.periodic_evaluator = local.periodic_evaluator
            self.base, self.settings, self.placement = local.base, local.settings, placement
            record.defaults = here.defaults
            if local.device.type not in ("cpu", "cuda"):
                raise UsageError("Several `learners` need the device cpu or cuda.")
            return open_run(self)

        with contextlib.ExitStack() as resources:
            local: TrainingSetup
            if record.data is None:
                local = OnlineSetup(replace(spec, record=here, placement=Placement()))
            else:
                local = OfflineSetup(replace(spec, record=here), open_from)
            resources.callback(local.close)
            on_gpu = is_cuda or local.device.type == "cuda"
            whole, each = placement.split_among_learners(count, count if on_gpu else 0)
            if on_gpu and whole.learners[0].gpus < 1:
                raise UsageError("NCCL needs a GPU for each learner. Leave `learner_gpus` out.")
            resources.enter_context(cluster.connected(whole))
            folder = open_from(local).folder

            device = device_under_ray("cuda" if on_gpu else "cpu", whole.learners[0].gpus)
            remote = record.model_copy(update={"device": device, "initial_data": None})
            env = env_ids.portable(spec.worker.env)
            worker = replace(spec.worker, env=env, env_args=resolve(self.env_args))
            arguments = remote, worker, self._conditions(), each, folder, cluster.is_private()
            bundle = CodeBundle.pack(functools.partial(Replica, *arguments), whole.options.files)
            actor_pool = ActorPool(whole.learners[0], bundle, whole)
            resources.callback(actor_pool.close)
            actor_pool.wait_until_ready()

            replicas = ReplicaPool(actor_pool, whole.options.retries)
            steps = spec.checkpoint.parts["trainer"]["ledger"]["steps"] if spec.checkpoint else 0
            self.learner = group = LearnerGroup(local.learner, replicas, self._conditions, steps)
            position = None if record.data is None else local.source.state()
            self.source = ReplicaSource(group, replicas, record.seed, each.workers, position)
            self._resources = resources.pop_all()

    @property
    def is_self_play(self) -> bool | None:
        return self._local.is_self_play

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        return self._local.evaluation_is_due(result, report)

    def reconfigure(self, settings: Settings, env_changes: State) -> None:
        self._local.reconfigure(settings, env_changes)
        self.settings, self.env_changes = settings, env_changes

    def _conditions(self) -> Conditions:
        return Conditions(self.settings.plain() | NO_EVALUATION, self.env_changes)


def _require_data_parallel(algorithm: str) -> None:
    if not find_algorithm(algorithm).is_data_parallel:
        names = ", ".join(name for name, each in ALGORITHMS.items() if each.is_data_parallel)
        raise UsageError(
            f"This algorithm has one learner. Leave `learners` out, or use one of: {names}."
        )
