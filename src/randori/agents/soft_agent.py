"""SAC's agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from randori.agents.network_config import torso_input
from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import UsageError
from randori.base.types import State
from randori.envs import spaces
from randori.nets.soft_actor_critic import SoftActorCritic, SquashedGaussian

UNBOUNDED_LIMIT = 100.0  # The largest size of an action that has no bounds.


class SoftAgent(PolicyAgent):
    """A `PolicyAgent` with a squashed Gaussian policy, which keeps its critics."""

    kind = "soft-actor-critic"
    network: SoftActorCritic
    head: SquashedGaussian

    def state(self, std: float | None = None, /) -> State:
        return super().state()  # Its spread is an output, and no weight.

    def _build_network(self, seat_features: int, offered: Mapping[str, Any]) -> SoftActorCritic:
        if self.group.actions.choices:
            raise UsageError(
                f"`sac` needs continuous actions, not {spaces.show(self.group.action_space)}. Use "
                "`dqn` for discrete ones, or `ppo` for a mixture."
            )
        is_bounded = np.abs(self.actions.bounds()).max(axis=0) < 1.001
        self.head = SquashedGaussian(np.where(is_bounded, 1, UNBOUNDED_LIMIT))
        config = self.design
        encoder, features = torso_input(
            config, self.observations, seat_features, offered, self.head.size
        )
        return SoftActorCritic(features, self.head, config.hidden, config.activation, encoder)
