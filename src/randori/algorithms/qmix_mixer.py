"""QMIX's networks: a Q-network for each policy, and the mixer that makes the team's Q-value.

A slot is a member's place in the team, among those of all the policies.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.q_agent import QAgent
from randori.buffers.global_state import GlobalStateSpec
from randori.envs.teams import Slots
from randori.learning.central_critic import CentralNetwork
from randori.learning.fused_mixing import FusedMixing
from randori.nets.network import Inputs

_OUTPUT_GAIN = 0.1  # Of the hypernetwork's last layer, at first.


class Mixer(CentralNetwork):
    """The monotonic mixing network, Q = |w2| . elu(|w1| q + b1) + b2.

    Its own layers are the hypernetwork, which gives w1, b1, w2 and b2 from the global state.
    """

    def __init__(
        self,
        state_spec: GlobalStateSpec,
        slots: int,
        size: int,
        hidden: Sequence[int],
        normalise: bool,
    ) -> None:
        self._output_sizes = slots * size, size, size, 1  # w1, b1, w2, b2
        super().__init__(state_spec, (*hidden, sum(self._output_sizes)), "relu", normalise)

    def initialise(self, generator: np.random.Generator, zero_last_layer: bool = False) -> None:
        """Begin near the plain sum. Weights of exactly 0 would get no gradient."""
        super().initialise(generator, zero_last_layer)
        *_, (matrix, bias) = self.mlp.layers()
        with torch.no_grad():
            matrix.mul_(_OUTPUT_GAIN)
            w1, _, w2, _ = bias.split(self._output_sizes)
            for weights in (w1, w2):
                weights.fill_(len(w2) ** -0.5)

    def mix(self, q_values: Tensor, states: Inputs) -> Tensor:
        """The team's Q-value [row], from its members' `q_values` [row, slot]."""
        outputs = self(states)
        if self.mlp.fused and q_values.dtype == torch.float32:
            fused_q: Tensor = FusedMixing.apply(outputs, q_values)  # type: ignore[no-untyped-call]
            return fused_q
        w1, b1, w2, b2 = outputs.split(self._output_sizes, dim=1)
        weighted = w1.abs().unflatten(1, (q_values.shape[1], -1)) * q_values[:, :, None]
        hidden = nn.functional.elu(weighted.sum(dim=1) + b1)
        team_q: Tensor = (hidden * w2.abs()).sum(dim=1) + b2[:, 0]
        return team_q


class Team(nn.Module):
    """A team's agents, whose Q-values are combined by a `mixer`, by a sum, or not at all."""

    def __init__(
        self, agents: Sequence[QAgent], slots: Slots, mixer: Mixer | None, summed: bool
    ) -> None:
        super().__init__()
        self.agents = list(agents)
        self.slots = slots
        self.summed = summed
        self.networks = nn.ModuleList(agent.network for agent in agents)
        self.mixer = mixer

    def q_values(
        self, member_qs: Sequence[Tensor], cells: Tensor, rows: int, states: Inputs | None
    ) -> Tensor:
        """The team's Q-value [row, 1], or for independent learners each member's [row, slot].

        `member_qs` are each policy's [decision], and `cells` are their flat indices in [row, slot].
        A member that made no decision in a row counts as 0.
        """
        flat = torch.cat(list(member_qs))
        by_slot = flat.new_zeros(rows * self.slots.count).index_put((cells,), flat).view(rows, -1)
        if self.mixer is not None and states is not None:
            return self.mixer.mix(by_slot, states)[:, None]
        return by_slot.sum(dim=1, keepdim=True) if self.summed else by_slot
