"""Central inference: one process holds the weights, and acts for every worker in batches."""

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
from randori.distributed.placement import Placement
from randori.distributed.ray_actor import Failure, Heartbeat, RayActor, failure
from randori.envs.env import SeatGroup
from randori.nets.network import find_device

Agents: TypeAlias = Mapping[str | None, State]  # By the first part of a `PolicyKey`.
Memories: TypeAlias = Mapping[PolicyKey, int]
Answer: TypeAlias = tuple[
    InferenceResult, float
]  # With the `max_bound` by which its samples are decoded.


class ServedPolicy(Policy):
    """Holds no weights, and puts its questions to `ask`."""

    def __init__(
        self,
        group: SeatGroup,
        design: NetworkConfig,
        network_memory: int,
        ask: Callable[[InferenceRequest], Answer],
    ) -> None:
        super().__init__(group, design)
        self._remember(network_memory)
        self._ask = ask

    def draw(self, question: InferenceRequest) -> InferenceResult:
        draw, max_bound = self._ask(question)
        self.actions = self.actions.with_max_bound(max_bound)
        return draw

    def restore(self, state: State) -> None:
        raise TypeError("A served policy takes no weights.")


class ServiceLostError(Exception):
    """The service died while a worker was waiting for it."""


def memory_sizes(agents: Agents) -> Memories:
    """Of each policy's network, which a worker cannot tell without building one."""
    return {key: policy.network.memory_size for key, policy in _policies(agents).items()}


class InferenceService:
    """The trainer's end. Close it."""

    def __init__(self, placement: Placement, agents: Agents) -> None:
        options = placement.options
        parcel = CodeBundle.pack(
            functools.partial(InferenceServer, placement, agents), options.files
        )
        self.actor_pool = ActorPool(options.service, parcel, placement, _OracleHost)
        self._holds: tuple[WorkerHandle, int] | None = None

    def loaded(self, version: int, weights: Any, doubted: bool) -> Any:
        """The actor, once it has this `version`. If it is `doubted`, see that it still answers."""
        self.actor_pool.poll(0)
        if doubted:
            self._holds = None
        while self._holds != (member := self.actor_pool.members[0], version):
            if member in self.actor_pool.idle:
                self.actor_pool.ask(member, "load", version, weights)
            for news in self.actor_pool.poll():
                self._holds = None if news.lost else (news.member, news.answer)
        return member.actor

    def close(self) -> None:
        """End its process."""
        self.actor_pool.close()


class InferenceClient:
    """A worker's end."""

    service: Any  # The actor.

    def __init__(self, memories: Memories, heartbeat: Heartbeat) -> None:
        self._memories, self._heartbeat = memories, heartbeat
        self.used = False

    def policy(self, key: PolicyKey, group: SeatGroup, design: NetworkConfig) -> ServedPolicy:
        """What stands in for the service's policy with this `key`."""
        self.used |= key[0] is None
        return ServedPolicy(group, design, self._memories[key], functools.partial(self._ask, key))

    def _ask(self, key: PolicyKey, question: InferenceRequest) -> Answer:
        ray = cluster.library()
        try:
            with self._heartbeat.working(False):  # The service has a pulse of its own.
                answer = ray.get(self.service.draw.remote(key, pickle.dumps(question)))
        except ray.exceptions.RayActorError:
            raise ServiceLostError from None
        if isinstance(answer, Failure):
            raise answer.deliberate or RuntimeError(
                f"The inference service raised:\n{answer.trace}"
            )
        loaded: Answer = pickle.loads(answer)
        return loaded


class InferenceServer:
    """The service's tenant."""

    def __init__(self, placement: Placement, agents: Agents, heartbeat: Heartbeat) -> None:
        options = placement.options
        device = find_device(options.inference or "cpu")
        self._policies, self._heartbeat = _policies(agents), heartbeat
        for policy in self._policies.values():
            policy.network.to(device)
        limits = options.inference_rows, placement.workers, options.inference_seconds
        self.batcher = Batcher(self._answer, *limits)

    def load(self, version: int, pickled: bytes) -> int:
        """Act with these weights from now on."""
        for number, state in enumerate(policies_in(pickle.loads(pickled))):
            self._policies[None, number].restore(state)
        return version

    def close(self) -> None:
        """It holds nothing that needs closing."""

    def _answer(self, requests: Sequence[tuple[PolicyKey, InferenceRequest]]) -> list[Answer]:
        draws: dict[int, InferenceResult] = {}
        with self._heartbeat.working():
            for key, policy in self._policies.items():
                own = {i: question for i, (to, question) in enumerate(requests) if to == key}
                if own:
                    edges = np.cumsum([len(question.seats) for question in own.values()])[:-1]
                    whole = policy.draw(InferenceRequest.join(list(own.values())))
                    parts = zip(*(np.split(array, edges) for array in whole), strict=True)
                    draws |= zip(own, map(InferenceResult._make, parts), strict=True)
        return [
            (draws[i], self._policies[key].actions.max_bound) for i, (key, _) in enumerate(requests)
        ]


class _OracleHost(RayActor):
    ray_options: ClassVar[dict[str, int]] = {"max_concurrency": cluster.MAX_CALLS}

    async def draw(self, key: PolicyKey, pickled: bytes) -> bytes | Failure:
        try:
            question = pickle.loads(pickled)
            answer = await self._tenant.batcher.ask((key, question), len(question.seats))
            return pickle.dumps(answer)
        except (Exception, asyncio.CancelledError) as error:
            return failure(error)


def _policies(agents: Agents) -> dict[PolicyKey, PolicyAgent]:
    try:
        return {
            (name, number): policy_from(each, trust_code=True)
            for name, state in agents.items()
            for number, each in enumerate(policies_in(state))
        }
    except (KeyError, UsageError):
        raise RandoriError("Only a policy can be served. Leave `inference` out.") from None
