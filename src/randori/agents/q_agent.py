"""An agent that takes the action which it values most."""

from typing import Self

from randori.agents.policy_agent import PolicyAgent
from randori.base.types import Array, State
from randori.maths.sampling import NO_MASKS, epsilon_greedy
from randori.nets.network import Inputs

KIND = "action-values"


class QAgent(PolicyAgent):
    """Its network's outputs are utilities, and not logits. It explores only while it trains."""

    kind = KIND
    epsilon = 0.0  # The chance that each choice is made at random.

    @property
    def samples_actions(self) -> bool:
        return False

    def state(self, spread: float | None = None) -> State:
        return super().state(spread) | {"epsilon": self.epsilon}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.epsilon = state["epsilon"]

    @classmethod
    def from_state(cls, state: State, trust_code: bool = False) -> Self:
        return super().from_state(state | {"epsilon": 0.0}, trust_code)

    def _outputs(self, inputs: Inputs, legal: Array | None) -> tuple[Array, Array]:
        utilities, after = self.network.infer_policy(inputs)
        masks = NO_MASKS if legal is None else legal
        return epsilon_greedy(utilities, masks, self.head.edges, float(self.epsilon)), after
