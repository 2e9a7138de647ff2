"""Central inference: one process holds the weights, and acts for every worker in batches."""

import asyncio
import functools
import pickle
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from randori.base.errors import RandoriError
from randori.base.types import State
from randori.envs.shape import Group
from randori.nets.network import find_device
from randori.players.design import Design
from randori.players.policy import Draw, Question, ServedPolicy
from randori.players.policy_agent import PolicyAgent
from randori.players.squad import policies_in
from randori.runtime import cluster
from randori.runtime.batching import Batcher
from randori.runtime.crew import Crew, Member
from randori.runtime.host import Failure, Host, Pulse, failure
from randori.runtime.parcels import Parcel
from randori.runtime.placement import Placement


class ServiceLostError(Exception):
    """The service died while a worker was waiting for it."""


def memory_sizes(weights: State) -> list[int]:
    """Of each policy's network, which a worker cannot tell without building one."""
    return [policy.network.memory_size for policy in _policies(weights)]


class Service:
    """The trainer's end. Close it."""

    def __init__(self, placement: Placement, weights: State) -> None:
        options = placement.options
        parcel = Parcel.pack(functools.partial(Oracle, placement, weights), options.files)
        self.crew = Crew(options.service, parcel, placement, _OracleHost)
        self._holds: tuple[Member, int] | None = None

    def loaded(self, version: int, weights: Any, doubted: bool) -> Any:
        """The actor, once it has this `version`. If it is `doubted`, see that it still answers."""
        self.crew.poll(0)
        if doubted:
            self._holds = None
        while self._holds != (member := self.crew.members[0], version):
            if member in self.crew.idle:
                self.crew.ask(member, "load", version, weights)
            for news in self.crew.poll():
                self._holds = None if news.lost else (news.member, news.answer)
        return member.actor

    def close(self) -> None:
        """End its process."""
        self.crew.close()


class Client:
    """A worker's end."""

    service: Any  # The actor.

    def __init__(self, memories: Sequence[int], pulse: Pulse) -> None:
        self._memories, self._pulse = memories, pulse
        self.used = False

    def policy(self, number: int, group: Group, design: Design) -> ServedPolicy:
        """What stands in for the service's policy with this `number`."""
        self.used = True
        ask = functools.partial(self._ask, number)
        return ServedPolicy(group, design, self._memories[number], ask)

    def _ask(self, number: int, question: Question) -> Draw:
        ray = cluster.library()
        try:
            with self._pulse.working(False):  # The service has a pulse of its own.
                answer = ray.get(self.service.draw.remote(number, pickle.dumps(question)))
        except ray.exceptions.RayActorError:
            raise ServiceLostError from None
        if isinstance(answer, Failure):
            raise answer.deliberate or RuntimeError(
                f"The inference service raised:\n{answer.trace}"
            )
        draw: Draw = pickle.loads(answer)
        return draw


class Oracle:
    """The service's tenant."""

    def __init__(self, placement: Placement, weights: State, pulse: Pulse) -> None:
        options = placement.options
        device = find_device(options.inference or "cpu")
        self._policies, self._pulse = _policies(weights), pulse
        for policy in self._policies:
            policy.network.to(device)
        limits = options.inference_rows, placement.workers, options.inference_seconds
        self.batcher = Batcher(self._answer, *limits)

    def load(self, version: int, pickled: bytes) -> int:
        """Act with these weights from now on."""
        for policy, state in zip(self._policies, policies_in(pickle.loads(pickled)), strict=True):
            policy.restore(state)
        return version

    def close(self) -> None:
        """It holds nothing that needs closing."""

    def _answer(self, requests: Sequence[tuple[int, Question]]) -> list[Draw]:
        draws: dict[int, Draw] = {}
        with self._pulse.working():
            for number, policy in enumerate(self._policies):
                own = {i: question for i, (to, question) in enumerate(requests) if to == number}
                if own:
                    edges = np.cumsum([len(question.seats) for question in own.values()])[:-1]
                    whole = policy.draw(Question.join(list(own.values())))
                    parts = zip(*(np.split(array, edges) for array in whole), strict=True)
                    draws |= zip(own, map(Draw._make, parts), strict=True)
        return [draws[i] for i in range(len(requests))]


class _OracleHost(Host):
    ray_options: ClassVar[dict[str, int]] = {"max_concurrency": cluster.MOST_CALLS}

    async def draw(self, number: int, pickled: bytes) -> bytes | Failure:
        try:
            question = pickle.loads(pickled)
            answer = await self._tenant.batcher.ask((number, question), len(question.seats))
            return pickle.dumps(answer)
        except (Exception, asyncio.CancelledError) as error:
            return failure(error)


def _policies(weights: State) -> list[PolicyAgent]:
    try:
        return [PolicyAgent.from_state(each, trust_code=True) for each in policies_in(weights)]
    except KeyError:
        raise RandoriError("Only a policy can be served. Leave `inference` out.") from None
