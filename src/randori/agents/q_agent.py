"""An agent that takes the action with the greatest Q-value."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from randori.agents.network_config import NetworkConfig, torso_input
from randori.agents.player import ActInput, PolicyValue
from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs import spaces
from randori.maths.sampling import NO_MASKS, epsilon_greedy
from randori.nets.duelling import DuellingNetwork
from randori.nets.network import Inputs

KIND = "action-values"
_LOGITS_PER_STD = 2.0


class QAgent(PolicyAgent):
    """A `PolicyAgent` whose network gives Q-values, and not logits. In training it is ε-greedy."""

    kind = KIND
    epsilon = 0.0  # The probability that each choice is made at random.

    @property
    def samples_actions(self) -> bool:
        return False

    def analyse_preferences(self, turn: ActInput) -> PolicyValue:
        inputs = self._raw_inputs(turn.observations, turn.memory, turn.seats)
        q_values, _ = self.network.infer_policy(inputs)
        # Q-values have the task's own scale, so their spread among the legal actions is the unit.
        std = q_values.std(axis=1, keepdims=True, where=True if turn.masks is None else turn.masks)
        preferences = _LOGITS_PER_STD * q_values / (std + 1e-8)
        return replace(self.analyse(turn), preferences=preferences, is_policy=False)

    def state(self, std: float | None = None, /) -> State:
        return super().state(std) | {"epsilon": self.epsilon}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.epsilon = state["epsilon"]

    @classmethod
    def from_state(cls, state: State, trust_code: bool = False) -> Self:
        return super().from_state(state | {"epsilon": 0.0}, trust_code)

    def _outputs(self, inputs: Inputs, legal: Array | None) -> tuple[Array, Array]:
        q_values, hidden_state = self.network.infer_policy(inputs)
        masks = NO_MASKS if legal is None else legal
        return epsilon_greedy(q_values, masks, self.head.edges, float(self.epsilon)), hidden_state


@dataclass(frozen=True)
class DuellingConfig(NetworkConfig):
    """The architecture of a `DuellingNetwork`."""

    quantiles: int = 1


class DuellingAgent(QAgent):
    """DQN's agent."""

    kind = "duelling-action-values"
    config_type = DuellingConfig
    design: DuellingConfig
    network: DuellingNetwork

    def _build_network(self, seat_features: int, offered: Mapping[str, Any]) -> DuellingNetwork:
        config, head = self.design, self.head
        if head.size > head.logits:
            raise UsageError(
                f"`dqn` needs discrete actions, not {spaces.show(self.group.action_space)}. Use "
                "`sac` for continuous ones, or `ppo` for a mixture."
            )
        outputs = head.logits * config.quantiles
        encoder, features = torso_input(config, self.observations, seat_features, offered, outputs)
        return DuellingNetwork(
            features,
            head,
            config.hidden,
            config.activation,
            config.quantiles,
            config.core,
            encoder,
            self.group.masked,
        )
