"""The base class for a user's own kind of agent."""

import abc
import copy
import secrets
from typing import Any, Self

from randori.agents import saving
from randori.agents.agent import Agent
from randori.agents.dispatch import analyse_choice
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.envs.env import SeatGroup


class CustomAgent(Agent):
    """An agent of your own kind, for the seats and spaces of `group`.

    A subclass supplies `choose`, `to_data` and `from_data`, and may supply `probabilities` and
    `value`. A saved one names its class, so loading it runs that file and needs `trust_code`.
    """

    kind = "custom"
    memory_size = 0  # How many floats it carries from one step of an episode to the next.

    def __init__(self, group: SeatGroup) -> None:
        self.group = group
        self.seed(secrets.randbits(64))

    @abc.abstractmethod
    def choose(self, turn: ActInput) -> ActOutput:
        """An action and the next memory for every row of `turn`. The agent must not change."""

    @abc.abstractmethod
    def to_data(self) -> State:
        """All that `from_data` needs, as a dict of JSON values and NumPy arrays."""

    @classmethod
    @abc.abstractmethod
    def from_data(cls, group: SeatGroup, data: State) -> Self:
        """The agent whose `to_data` gave `data`."""

    def state(self, std: float | None = None, /) -> State:
        """The whole agent as plain data, which is what a learner's `weights` returns."""
        return {
            "kind": CustomAgent.kind,
            "class": user_code.hold(type(self)),
            **saving.describe(self.group),
            "data": copy.deepcopy(self.to_data()),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The agent that gave `state`, as this class. It runs no code that `state` names."""
        name = user_code.short_name(state.get("class") or state["kind"])
        if state["kind"] != CustomAgent.kind or name != cls.__name__:
            raise UsageError(
                f"The agent is of the kind {brief(name)}, and this needs a {cls.__name__}. Give "
                "one from the same algorithm."
            )
        return cls.from_data(saving.group_of(state), copy.deepcopy(state["data"]))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        return self._act_by_choosing(observation, memory, mask, seat, greedy)

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        raise UsageError(f"{type(self).__name__} has no probabilities(). Define it, or use act().")

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        raise UsageError(f"{type(self).__name__} has no value(). Define it, or use act().")

    def analyse(self, turn: ActInput) -> PolicyValue:
        return analyse_choice(type(self).__name__, self, turn)

    @property
    def reports_probs(self) -> bool:
        return False


def load_custom_agent(state: State, trust_code: bool) -> CustomAgent:
    """The agent that gave `state`, as the class that it names. This runs that class's file."""
    reference = state["class"]
    saving.require_trust(reference, trust_code)
    cls = user_code.find_nearby(reference)
    if not (isinstance(cls, type) and issubclass(cls, CustomAgent)):
        raise UsageError(f"{reference} must be a randori.toolkit.CustomAgent, not {brief(cls)}.")
    return cls.from_state(state)
