"""A slowly moving copy of a policy, as in magnetic mirror descent (Sokota et al., 2023).

Self-play circles an equilibrium. A pull towards any fixed policy turns the circle into an inward
spiral, whose centre is off by as much as that policy is. Letting it follow removes the offset.

The paper's magnet is an average of log-probabilities. This one is an average of weights.
"""

import math

import numpy as np
import torch

from randori.agents import saving
from randori.agents.policy_agent import PolicyAgent
from randori.base.types import Array, State
from randori.nets.network import Inputs, max_rows


class Magnet:
    """It begins as `agent` now is. It reads that agent's inputs, memories included."""

    def __init__(self, agent: PolicyAgent) -> None:
        self._leader = agent.network
        self._network = PolicyAgent(agent.group, agent.design).network.to(self._leader.device)
        self._network.load_state_dict(self._leader.state_dict())

    def odds(self, inputs: Inputs, masks: Array | None) -> Array:
        """Its whole distribution for each of these single steps."""
        parts = -(-len(inputs) // max_rows(bool(inputs.images)))
        lots = np.array_split(np.arange(len(inputs)), parts)
        outputs = [self._network.infer_policy(inputs.take(rows))[0] for rows in lots]
        return self._network.head.odds(np.concatenate(outputs), masks)

    def follow(self, lags: float) -> None:
        """Close the gap to the agent as an exponential average would, in so many of its lags."""
        pairs = zip(self._network.parameters(), self._leader.parameters(), strict=True)
        with torch.no_grad():
            for own, leading in pairs:
                own.lerp_(leading, -math.expm1(-lags))

    def state(self) -> State:
        """Its weights."""
        return saving.weights_of(self._network)

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        saving.load_weights(self._network, state, None)
