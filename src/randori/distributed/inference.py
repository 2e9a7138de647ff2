"""Central inference: one process holds the weights, and runs every worker's requests in batches."""

import asyncio
import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from randori.agents.loading import policy_from
from randori.agents.multi_policy import policies_in
from randori.agents.network_config import NetworkConfig
from randori.agents.policy import InferenceRequest, InferenceResult, Policy
from randori.agents.policy_agent import PolicyAgent
from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError, UsageError
from randori.base.types import State
from randori.collect.actor import PolicyKey
from randori.distributed import cluster
from randori.distributed.actor_pool import ActorPool, WorkerHandle
from randori.distributed.batching import Batcher
from randori.distributed.placement import Placement, device_under_ray
from randori.distributed.ray_actor import Failure, Heartbeat, RayActor, as_failure
from randori.envs.env import SeatGroup
from randori.nets.network import find_device

AgentStates: TypeAlias = Mapping[str | None, State]  # By the first part of a `PolicyKey`.
MemorySizes: TypeAlias = Mapping[PolicyKey, int]
# A result, and the `max_bound` with which its samples are decoded.
Response: TypeAlias = tuple[InferenceResult, float]


class ServedPolicy(Policy):
    """A policy with no weights, which passes each request to `send_request`."""

    def __init__(
        self,
        group: SeatGroup,
        network_config: NetworkConfig,
        network_memory: int,
        send_request: Callable[[InferenceRequest], Response],
    ) -> None:
        super().__init__(group, network_config)
        self._set_memory_size(network_memory)
        self._send_request = send_request

    def draw(self, request: InferenceRequest) -> InferenceResult:
        result, max_bound = self._send_request(request)
        self.actions = self.actions.with_max_bound(max_bound)
        return result

    def restore(self, state: State) -> None:
        raise TypeError("A served policy takes no weights.")


class ServiceLostError(Exception):
    """The service died while a worker was waiting for it."""


def memory_sizes(agents: AgentStates) -> MemorySizes:
    """The hidden state size of each policy, which a worker cannot tell without a network."""
    return {key: policy.network.memory_size for key, policy in _policies(agents).items()}


class InferenceService:
    """The trainer's handle on the inference process. Close it."""

    def __init__(self, placement: Placement, agents: AgentStates) -> None:
        options = placement.options
        bundle = CodeBundle.pack(
            functools.partial(InferenceServer, placement, agents), options.files
        )
        self.actor_pool = ActorPool(options.service, bundle, placement, _InferenceActor)
        self._loaded: tuple[WorkerHandle, int] | None = None

    def ready_actor(self, version: int, weights: Any, check_alive: bool) -> Any:
        """The Ray actor, once it has loaded this `version` of the weights.

        With `check_alive` they are loaded again, which shows whether the actor has died.
        """
        self.actor_pool.poll(0)
        if check_alive:
            self._loaded = None
        while True:
            handle = self.actor_pool.handles[0]
            if self._loaded == (handle, version):
                break
            if handle in self.actor_pool.idle:
                self.actor_pool.submit(handle, "load", version, weights)
            for event in self.actor_pool.poll():
                self._loaded = None if event.failure else (event.handle, event.result)
        return handle.actor

    def close(self) -> None:
        """End its process."""
        self.actor_pool.close()


class InferenceClient:
    """A worker's connection to the service."""

    service: Any  # The actor.

    def __init__(self, sizes: MemorySizes, heartbeat: Heartbeat) -> None:
        self._memory_sizes = sizes
        self._heartbeat = heartbeat
        self.is_used = False  # Whether the actor has asked for the learner's own policy.

    def policy(
        self, key: PolicyKey, group: SeatGroup, network_config: NetworkConfig
    ) -> ServedPolicy:
        """A proxy for the service's policy with this `key`."""
        self.is_used |= key[0] is None
        return ServedPolicy(
            group, network_config, self._memory_sizes[key], functools.partial(self._infer, key)
        )

    def _infer(self, key: PolicyKey, request: InferenceRequest) -> Response:
        ray = cluster.import_ray()
        try:
            with self._heartbeat.working(False):  # The service has its own heartbeat.
                response = ray.get(self.service.draw.remote(key, pickle.dumps(request)))
        except ray.exceptions.RayActorError:
            raise ServiceLostError from None
        if isinstance(response, Failure):
            raise response.error or RuntimeError(f"The inference service raised:\n{response.trace}")
        unpickled: Response = pickle.loads(response)
        return unpickled


class InferenceServer:
    """The worker object of the inference process, which holds the policies."""

    def __init__(self, placement: Placement, agents: AgentStates, heartbeat: Heartbeat) -> None:
        options = placement.options
        device = find_device(device_under_ray(options.inference or "cpu", options.service.gpus))
        self._policies = _policies(agents)
        self._heartbeat = heartbeat
        for policy in self._policies.values():
            policy.network.to(device)
        self.batcher = Batcher(
            self._infer_batch, options.inference_rows, placement.workers, options.inference_seconds
        )

    def load(self, version: int, pickled: bytes) -> int:
        """Use these weights from now on, and return their `version`."""
        for number, state in enumerate(policies_in(pickle.loads(pickled))):
            self._policies[None, number].restore(state)
        return version

    def close(self) -> None:
        """Do nothing, as it holds no resources."""

    def _infer_batch(
        self, requests: Sequence[tuple[PolicyKey, InferenceRequest]]
    ) -> list[Response]:
        results: dict[int, InferenceResult] = {}
        with self._heartbeat.working():
            for key, policy in self._policies.items():
                matching = {i: request for i, (to, request) in enumerate(requests) if to == key}
                if matching:
                    edges = np.cumsum([len(request.seats) for request in matching.values()])[:-1]
                    batched = policy.draw(InferenceRequest.join(list(matching.values())))
                    parts = zip(*(np.split(array, edges) for array in batched), strict=True)
                    results |= zip(matching, map(InferenceResult._make, parts), strict=True)
        return [
            (results[i], self._policies[key].actions.max_bound)
            for i, (key, _) in enumerate(requests)
        ]


class _InferenceActor(RayActor):
    """A `RayActor` that also takes concurrent inference requests."""

    ray_options: ClassVar[dict[str, int]] = {"max_concurrency": cluster.MAX_CALLS}

    async def draw(self, key: PolicyKey, pickled: bytes) -> bytes | Failure:
        try:
            request = pickle.loads(pickled)
            response = await self._worker.batcher.submit((key, request), len(request.seats))
            return pickle.dumps(response)
        except (Exception, asyncio.CancelledError) as error:
            return as_failure(error)


def _policies(agents: AgentStates) -> dict[PolicyKey, PolicyAgent]:
    try:
        return {
            (name, number): policy_from(each, trust_code=True)
            for name, state in agents.items()
            for number, each in enumerate(policies_in(state))
        }
    except (KeyError, UsageError):
        raise RandoriError(
            "The inference service can run only policy networks. Leave `inference` out."
        ) from None
