"""The worker's side of distributed sampling, and the messages that it exchanges."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import cloudpickle

from randori.base.errors import UsageError
from randori.collect.actor import Actor, RunsTasks
from randori.collect.source import ActorStart
from randori.distributed import cluster
from randori.distributed.inference import InferenceClient, MemorySizes, ServiceLostError
from randori.distributed.ray_actor import Heartbeat
from randori.envs.env import Env


class HasActor(Protocol):
    """A rollout worker: an environment and the actor that acts in it."""

    env: Env
    actor: Actor[Any]

    def reconfigure(self, update: Any, /) -> object:
        """Apply `update`, with a new environment or actor if it needs one."""

    def close(self) -> None:
        """Close the environment."""


class WorkerCommand(NamedTuple):
    """The learner's instructions. A worker fetches the large parts only if its own are stale."""

    version: int  # Of the weights.
    weights: Any  # An object reference to their pickle, or None with central inference.
    revision: int  # Of the update.
    update: Any  # An object reference to the pickle of the latest update, for `reconfigure`.
    service: Any  # The inference service's actor, if there is one.
    # By worker: the version of the weights when it was assigned, and a reference to its pickle.
    actor_tasks: dict[int, tuple[int, Any]]


class WorkerResult(NamedTuple):
    """A fragment on its way to the learner.

    Episode statistics travel inside it, since a separate call could lose them or count them twice.
    """

    worker: int
    version: int  # Of the weights that it began with.
    revision: int
    steps: int
    pickled: bytes  # Ray's serialiser gives read-only arrays, for which kernels compile again.


class Worker:
    """The worker object for sampling. `build` makes its environment and actor.

    `hidden_sizes` is given only with central inference, and `build` then gets a client. In the
    methods, a `start` begins fresh episodes, and a result of None means that the inference service
    was lost.
    """

    def __init__(
        self,
        build: Callable[[InferenceClient | None], HasActor],
        hidden_sizes: MemorySizes | None,
        heartbeat: Heartbeat,
    ) -> None:
        self._heartbeat = heartbeat
        self._client = None if hidden_sizes is None else InferenceClient(hidden_sizes, heartbeat)
        self._rollout_worker = build(self._client)
        if self._client is not None and not self._client.is_used:
            self._rollout_worker.close()
            raise UsageError(
                "This algorithm's actors need their own copy of the weights. Leave `inference` out."
            )
        heartbeat.watch(self._rollout_worker.env)
        self._version = -1
        self._revision = 0
        self._task_version = 0

    def sample(
        self, index: int, command: WorkerCommand, start: ActorStart | None
    ) -> WorkerResult | None:
        """One fragment, collected as the worker at `index`."""
        self._apply_command(command)
        self._assign_task(*command.actor_tasks.get(index, (0, None)))
        try:
            if start is not None:
                start.apply(self._rollout_worker.actor)
            return self._collect(index)
        except ServiceLostError:
            return None

    def stream(
        self, index: int, command: WorkerCommand, start: ActorStart | None, queue: Any
    ) -> bool | None:
        """Put fragments in `queue` until it is killed or there is a new update."""
        ray = cluster.import_ray()
        while (result := self.sample(index, command, start)) is not None:
            try:
                with self._heartbeat.working(False):
                    latest = ray.get(queue.put_fragment.remote(tuple(result), command.version))
            except ray.exceptions.RayActorError:
                return True
            start = None
            if latest is not None:
                command = WorkerCommand(*latest)
            if command.revision != self._revision:
                return True
        return None

    def state(self) -> bytes:
        """The actor's pickled state."""
        return pickle.dumps(self._rollout_worker.actor.state())

    def restore(self, command: WorkerCommand, pickled: bytes) -> bool:
        """Continue from an actor's state if possible, and say whether it was."""
        self._apply_update(command)
        return self._rollout_worker.actor.restore(pickle.loads(pickled))

    def close(self) -> None:
        """Close the environment."""
        self._rollout_worker.close()

    def _apply_update(self, command: WorkerCommand) -> None:
        if command.revision != self._revision:
            self._rollout_worker.reconfigure(self._fetch(command.update))
            self._heartbeat.watch(self._rollout_worker.env)
            self._version = -1  # A new actor needs the weights again.
            self._revision = command.revision

    def _apply_command(self, command: WorkerCommand) -> None:
        self._apply_update(command)
        if self._client is not None:
            self._client.service = command.service
        elif command.version != self._version:
            self._rollout_worker.actor.load(self._fetch(command.weights))
        self._version = command.version

    def _assign_task(self, version: int, reference: Any) -> None:
        if version > self._task_version:
            self._task_version = version
            cast(RunsTasks, self._rollout_worker.actor).assign(self._fetch(reference))

    def _fetch(self, reference: Any) -> Any:
        return pickle.loads(self._heartbeat.fetch(reference))

    def _collect(self, index: int) -> WorkerResult:
        fragment = self._rollout_worker.actor.collect()
        self._heartbeat.beat()
        pickled = cloudpickle.dumps(fragment)
        return WorkerResult(index, self._version, self._revision, fragment.report.steps, pickled)
