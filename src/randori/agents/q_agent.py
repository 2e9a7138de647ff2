"""An agent that takes the action with the greatest Q-value."""

from typing import Self

from randori.agents.policy_agent import PolicyAgent
from randori.base.types import Array, State
from randori.maths.sampling import NO_MASKS, epsilon_greedy
from randori.nets.network import Inputs

KIND = "action-values"


class QAgent(PolicyAgent):
    """A `PolicyAgent` whose network gives Q-values, and not logits. In training it is ε-greedy."""

    kind = KIND
    epsilon = 0.0  # The probability that each choice is made at random.

    @property
    def samples_actions(self) -> bool:
        return False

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
