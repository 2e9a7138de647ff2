"""An agent made of several policies, each for its own seats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from randori.agents.agent import Agent
from randori.agents.dispatch import analyse_by, choose_by
from randori.agents.player import ActInput, ActOutput, NamedPlayer, PolicyValue
from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.rng import Purpose, derive

KIND = "squad"


class MultiPolicyAgent(Agent):
    """Hands each call to the policy for its seat."""

    def __init__(self, policies: Sequence[PolicyAgent]) -> None:
        self.policies = policies
        self.design, self.teams = policies[0].design, policies[0].teams
        self.cloned = policies[0].cloned
        self.memory_size = max(policy.memory_size for policy in policies)
        self._entrants = [NamedPlayer("agent", policy) for policy in policies]
        self._numbers = np.zeros(1 + max(max(each.group.seats) for each in policies), np.intp)
        for number, policy in enumerate(policies):
            self._numbers[list(policy.group.seats)] = number

    @property
    def is_separate(self) -> bool:
        """Whether each seat has a policy of its own."""
        return all(len(policy.group.seats) == 1 for policy in self.policies)

    def seed(self, seed: int) -> None:
        for number, policy in enumerate(self.policies):
            policy.seed(derive(seed, Purpose.PLAYERS, number))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        return self._policy(seat).act(observation, self._own(memory, seat), mask, seat, greedy)

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        return self._policy(seat).probabilities(observation, self._own(memory, seat), mask, seat)

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        return self._policy(seat).value(observation, self._own(memory, seat), seat)

    def check_fit(self, group: SeatGroup) -> None:
        for seat in group.seats:
            self._policy(seat).check_fit(replace(group, seats=(seat,)))

    def choose(self, turn: ActInput) -> ActOutput:
        return choose_by(turn, self._numbers[turn.seats], self._entrants)

    def analyse(self, turn: ActInput) -> PolicyValue:
        return analyse_by(replace(turn, greedy=False), self._numbers[turn.seats], self._entrants)

    def state(self, spread: float | None = None) -> State:
        return joined([policy.state(spread) for policy in self.policies])

    def _own(self, memory: Array | None, seat: int) -> Array | None:
        """A mixture keeps room for the largest memory, whatever the seat."""
        if isinstance(memory, np.ndarray) and memory.shape == (self.memory_size,):
            return memory[: self._policy(seat).memory_size]
        return memory

    def _policy(self, seat: int) -> PolicyAgent:
        for policy in self.policies:
            if seat in policy.group.seats:
                return policy
        seats = tuple(sorted(seat for policy in self.policies for seat in policy.group.seats))
        raise UsageError(f"The agent plays seats {seats}, not {brief(seat)}.")


def policies_of(player: object) -> Sequence[PolicyAgent]:
    """The policies of a player, if that is all that it is."""
    if isinstance(player, MultiPolicyAgent):
        return player.policies
    return [player] if isinstance(player, PolicyAgent) else []


def joined(policies: Sequence[State]) -> State:
    """The saved form of an agent with these saved policies."""
    return policies[0] if len(policies) == 1 else {"kind": KIND, "policies": list(policies)}


def policies_in(state: State) -> list[State]:
    """The saved policies that `joined` was given."""
    return list(state["policies"]) if state["kind"] == KIND else [state]
