"""A trained policy, with everything that it needs in order to act."""

import math
import secrets
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from randori.agents import saving
from randori.agents.agent import Agent, one_mask, one_row
from randori.agents.network_config import NetworkConfig, build_network, offered_for, seeded
from randori.agents.player import ActInput, PolicyValue
from randori.agents.policy import InferenceRequest, InferenceResult, Policy
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.statistics import Moments
from randori.nets.network import Inputs


class PolicyAgent(Policy, Agent):
    """One policy and its value function, for seats with equal spaces."""

    kind = "actor-critic"
    design: NetworkConfig
    aid: State | None = None  # What helped to train it, such as a central critic. It never acts.

    def __init__(self, group: SeatGroup, design: NetworkConfig, seed: int = 0) -> None:
        super().__init__(group, design)
        self.returns = Moments.initial(1)  # The network's values are standardised by these.
        # A policy that fills several seats is told which one it is in.
        self._seat_features = np.zeros((max(group.seats) + 1, len(group.seats)), np.float32)
        self._seat_features[group.seats, range(len(group.seats))] = 1
        seats = len(group.seats) if len(group.seats) > 1 else 0
        offered = offered_for(self.observations, group)
        with seeded(seed):
            self.network = build_network(design, self.observations, seats, self.head, offered)
        self._remember(self.network.memory_size)
        self.seed(secrets.randbits(64))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        observations, memories, seats = self._one_row(observation, memory, seat)
        legal = one_mask(self.group, mask, observations)
        _, found = self._consult(observations, memories, seats, legal, self._stream, greedy)
        after = found.memory[0] if self.memory_size else None
        return self.group.actions.read(self.actions.decode(found.samples), 0), after

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        if not self.group.actions.choices:
            raise UsageError("This agent's actions are continuous, so have no probabilities.")
        observations, memories, seats = self._one_row(observation, memory, seat)
        inputs = self._read(observations, memories, seats)
        return self.actions.by_choice(
            self._odds(inputs, one_mask(self.group, mask, observations))[0]
        )

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        return float(self.values(self._read(*self._one_row(observation, memory, seat)))[0])

    def draw(self, question: InferenceRequest) -> InferenceResult:
        views, memory, seats, legal, streams, greedy, wants_odds = question
        outputs, after = self._outputs(self.inputs(views, memory, seats), legal)
        odds = self.head.odds(outputs, legal) if wants_odds else outputs[:, :0]
        samples, log_probs = self.head.sample(outputs, legal, streams, greedy)
        return InferenceResult(samples, log_probs, after, odds)

    def analyse(self, turn: ActInput) -> PolicyValue:
        inputs = self._read(turn.observations, turn.memory, turn.seats)
        odds = self._odds(inputs, turn.masks)
        return PolicyValue(odds, odds.argmax(axis=1), self.values(inputs))

    def inputs(self, views: Array, memory: Array, seats: Array) -> Inputs:
        """What the network reads. Only its own first columns of `memory` are used."""
        numbers, images = self.observations.encode(views)
        if len(self.group.seats) > 1:
            numbers = np.concatenate([numbers, self._seat_features[seats]], axis=1)
        return Inputs(numbers, images, memory[:, : self.network_memory])

    def values(self, inputs: Inputs) -> Array:
        """Values [row] in the environment's reward units."""
        return self.returns.unstandardised(self.network.infer_values(inputs))

    def state(self, std: float | None = None, /) -> State:
        weights = saving.weights_of(self.network)
        if std is not None:
            weights["head.log_stds"].fill(math.log(std))
        return {
            "kind": self.kind,
            "teams": list(map(list, self.teams)),
            "aid": self.aid,
            "cloned": self.cloned,
            **saving.describe(self.group),
            "design": asdict(self.design),
            "weights": weights,
            "observation_moments": self.observations.state(),
            "max_action_bound": self.actions.max_bound,
            "return_moments": asdict(self.returns),
        }

    def restore(self, state: State) -> None:
        """Take the weights and statistics of an agent of the same form."""
        saving.load_weights(self.network, state["weights"], self.design.code)
        self.observations.restore(state["observation_moments"])
        self.actions = self.actions.with_max_bound(state.get("max_action_bound"))
        self.returns = Moments(**state["return_moments"])

    @classmethod
    def from_state(cls, state: State, trust_code: bool = False) -> Self:
        """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
        design = NetworkConfig(**{**state["design"], "hidden": tuple(state["design"]["hidden"])})
        saving.require_trust(design.code, trust_code)
        agent = cls(saving.group_of(state), design)
        agent.restore(state)
        agent.teams, agent.aid = tuple(map(tuple, state["teams"])), state["aid"]
        agent.cloned = state.get("cloned", False)
        return agent

    def _read(self, observations: Array, memory: Array, seats: Array) -> Inputs:
        return self.inputs(self.look(observations, memory)[0], memory, seats)

    def _outputs(self, inputs: Inputs, legal: Array | None) -> tuple[Array, Array]:
        """What the head samples from, and the next memory."""
        return self.network.infer_policy(inputs)

    def _odds(self, inputs: Inputs, legal: Array | None) -> Array:
        outputs, _ = self._outputs(inputs, legal)
        log_probs = self.network.head.log_probs(
            torch.from_numpy(outputs).double(), None if legal is None else torch.from_numpy(legal)
        )
        return log_probs.exp().numpy()

    def _one_row(self, observation: Any, memory: Any, seat: int) -> tuple[Array, Array, Array]:
        return one_row(self.group, self.memory_size, observation, memory, seat)
