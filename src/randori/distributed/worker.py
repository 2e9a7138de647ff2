"""What a worker does in training: it keeps an actor, and plays as it is told."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import cloudpickle

from randori.base.errors import UsageError
from randori.collect.actor import Actor, RunsTasks
from randori.distributed import cluster
from randori.distributed.inference import InferenceClient, Memories, ServiceLostError
from randori.distributed.ray_actor import Heartbeat
from randori.envs.env import Env


class HasActor(Protocol):
    """An environment and the actor that plays in it."""

    env: Env
    actor: Actor[Any]

    def reconfigure(self, fitting: Any) -> object:
        """Go on as `fitting` says, with a new environment or actor where it must."""

    def close(self) -> None:
        """Close the environment."""


class WorkerCommand(NamedTuple):
    """What is in force. A worker fetches the large parts only when its own are stale."""

    version: int  # Of the weights.
    weights: Any  # A reference to their pickle, or None if a service acts.
    revision: int  # Of the fitting.
    fitting: Any  # A reference to its pickle.
    service: Any  # The inference service's actor, if there is one.
    actor_tasks: dict[
        int, tuple[int, Any]
    ]  # By worker: the version then, and a reference to a pickle.


class WorkerResult(NamedTuple):
    """A fragment on its way to the learner."""

    worker: int
    version: int  # Of the weights that it began with.
    revision: int
    steps: int
    pickled: bytes  # Ray's own way would give read-only arrays.


class Worker:
    """A crew's tenant. `build` makes its stand, with the way to any service.

    A `seed` begins fresh episodes. If the service is lost, play is broken off with None.
    """

    def __init__(
        self,
        build: Callable[[InferenceClient | None], HasActor],
        memories: Memories | None,
        heartbeat: Heartbeat,
    ) -> None:
        self._heartbeat = heartbeat
        self._client = None if memories is None else InferenceClient(memories, heartbeat)
        self._stand = build(self._client)
        if self._client is not None and not self._client.used:
            self._stand.close()
            raise UsageError("This algorithm's actors need their weights. Leave `inference` out.")
        heartbeat.watch(self._stand.env)
        self._version, self._revision, self._errand = -1, 0, 0

    def play(self, number: int, notice: WorkerCommand, seed: int | None) -> WorkerResult | None:
        """A fragment, as the worker with this `number`."""
        self._heed(notice)
        self._take_errand(*notice.actor_tasks.get(number, (0, None)))
        try:
            if seed is not None:
                self._stand.actor.start(seed)
            return self._deliver(number)
        except ServiceLostError:
            return None

    def stream(
        self, number: int, notice: WorkerCommand, seed: int | None, exchange: Any
    ) -> bool | None:
        """Hand fragments in at `exchange` until it closes or the fitting changes."""
        ray = cluster.library()
        while (played := self.play(number, notice, seed)) is not None:
            try:
                with self._heartbeat.working(False):
                    latest = ray.get(exchange.hand_in.remote(tuple(played), notice.version))
            except ray.exceptions.RayActorError:
                return True
            notice, seed = notice if latest is None else WorkerCommand(*latest), None
            if notice.revision != self._revision:
                return True
        return None

    def state(self) -> bytes:
        """The actor's."""
        return pickle.dumps(self._stand.actor.state())

    def restore(self, notice: WorkerCommand, pickled: bytes) -> bool:
        """Continue from an actor's state if possible, and say whether it was."""
        self._refit(notice)
        return self._stand.actor.restore(pickle.loads(pickled))

    def close(self) -> None:
        """Close the environment."""
        self._stand.close()

    def _refit(self, notice: WorkerCommand) -> None:
        ray, stand = cluster.library(), self._stand
        if notice.revision != self._revision:
            stand.reconfigure(pickle.loads(ray.get(notice.fitting)))
            self._heartbeat.watch(stand.env)
            self._version, self._revision = -1, notice.revision

    def _heed(self, notice: WorkerCommand) -> None:
        self._refit(notice)
        ray, stand = cluster.library(), self._stand
        if self._client is not None:
            self._client.service = notice.service
        elif notice.version != self._version:
            with self._heartbeat.working(False):
                weights = ray.get(notice.weights)
            stand.actor.load(pickle.loads(weights))
        self._version = notice.version

    def _take_errand(self, version: int, reference: Any) -> None:
        if version > self._errand:
            self._errand = version
            with self._heartbeat.working(False):
                pickled = cluster.library().get(reference)
            cast(RunsTasks, self._stand.actor).assign(pickle.loads(pickled))

    def _deliver(self, number: int) -> WorkerResult:
        fragment = self._stand.actor.collect()
        self._heartbeat.beat()
        pickled = cloudpickle.dumps(fragment)
        return WorkerResult(number, self._version, self._revision, fragment.report.steps, pickled)
