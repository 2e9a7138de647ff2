"""An agent made of several policies, each for its own seats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from randori.agents.agent import Agent, unpacked
from randori.agents.dispatch import analyse_by, choose_by
from randori.agents.player import ActInput, ActOutput, NamedPlayer, PolicyValue
from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.rng import Purpose, derive


class MultiPolicyAgent(Agent):
    """An agent that passes each call on to the policy for its seat."""

    kind = "squad"

    def __init__(self, policies: Sequence[PolicyAgent]) -> None:
        self.policies = policies
        self.design = policies[0].design
        self.teams = policies[0].teams
        self.cloned = policies[0].cloned
        self.memory_size = max(policy.memory_size for policy in policies)
        self._players = [NamedPlayer("agent", policy) for policy in policies]
        last_seat = max(max(policy.group.seats) for policy in policies)
        self._policy_of_seat = np.zeros(last_seat + 1, np.intp)
        for index, policy in enumerate(policies):
            self._policy_of_seat[list(policy.group.seats)] = index

    def seed(self, seed: int) -> None:
        for index, policy in enumerate(self.policies):
            policy.seed(derive(seed, Purpose.PLAYERS, index))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        observation, mask, seat, _ = unpacked(self, observation, mask, seat)
        return self._policy(seat).act(observation, self._trimmed(memory, seat), mask, seat, greedy)

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        observation, mask, seat, _ = unpacked(self, observation, mask, seat)
        policy = self._policy(seat)
        return policy.probabilities(observation, self._trimmed(memory, seat), mask, seat)

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        observation, _, seat, _ = unpacked(self, observation, None, seat)
        return self._policy(seat).value(observation, self._trimmed(memory, seat), seat)

    def check_fit(self, group: SeatGroup) -> None:
        for seat in group.seats:
            self._policy(seat).check_fit(replace(group, seats=(seat,)))

    def choose(self, turn: ActInput) -> ActOutput:
        return choose_by(turn, self._policy_of_seat[turn.seats], self._players)

    def analyse(self, turn: ActInput) -> PolicyValue:
        sampling = replace(turn, greedy=False)
        return analyse_by(sampling, self._policy_of_seat[turn.seats], self._players)

    def state(self, std: float | None = None, /) -> State:
        return join_policies([policy.state(std) for policy in self.policies])

    @property
    def groups(self) -> Sequence[SeatGroup]:
        return [policy.group for policy in self.policies]

    @property
    def samples_actions(self) -> bool:
        return all(policy.samples_actions for policy in self.policies)

    def default_settings(self) -> State:
        is_separate = all(len(group.seats) == 1 for group in self.groups)
        return {"policies": "separate"} if is_separate else {}

    def _trimmed(self, memory: Array | None, seat: int) -> Array | None:
        """The part of `memory` that the seat's policy uses. A mixture pads it to the largest."""
        if isinstance(memory, np.ndarray) and memory.shape == (self.memory_size,):
            return memory[: self._policy(seat).memory_size]
        return memory

    def _policy(self, seat: int) -> PolicyAgent:
        for policy in self.policies:
            if seat in policy.group.seats:
                return policy
        seats = tuple(sorted(seat for group in self.groups for seat in group.seats))
        raise UsageError(f"The agent plays seats {seats}, not {brief(seat)}.")


def policies_of(player: object) -> Sequence[PolicyAgent]:
    """The policy networks that make up `player`, or none if it is anything else."""
    if isinstance(player, MultiPolicyAgent):
        return player.policies
    return [player] if isinstance(player, PolicyAgent) else []


def join_policies(policies: Sequence[State]) -> State:
    """The saved agent that is made of these saved policies."""
    if len(policies) == 1:
        return policies[0]
    return {"kind": MultiPolicyAgent.kind, "policies": list(policies)}


def policies_in(state: State) -> list[State]:
    """The saved policies that `joined` was given."""
    return list(state["policies"]) if state["kind"] == MultiPolicyAgent.kind else [state]
