"""A team's networks, and how their outputs become its value.

From the members' utilities to their team's value.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.policy import Policy
from randori.agents.q_agent import QAgent
from randori.base.errors import UsageError
from randori.buffers.global_state import GlobalStateSpec
from randori.envs import spaces
from randori.envs.env import EnvSpec
from randori.envs.teams import Slots
from randori.learning.central_critic import CentralNetwork, global_state_spec
from randori.learning.factory import init_agent, policy_groups
from randori.maths.rng import Purpose, derive
from randori.nets.network import Inputs

_FIRST_GAIN = 0.1  # Of the hypernetwork's last layer.

if TYPE_CHECKING:
    from randori.algorithms.qmix import QMIXSettings


class Mixer(CentralNetwork):
    """value = |w2| . elu(|w1| utilities + b1) + b2, where the state gives w1, b1, w2 and b2."""

    def __init__(
        self,
        state_spec: GlobalStateSpec,
        slots: int,
        size: int,
        hidden: Sequence[int],
        normalise: bool,
    ) -> None:
        self._parts = slots * size, size, size, 1
        super().__init__(state_spec, (*hidden, sum(self._parts)), "relu", normalise)

    def initialise(self, generator: np.random.Generator, blind: bool = False) -> None:
        """It begins near the plain sum. Weights of exactly 0 would get no gradient."""
        super().initialise(generator, blind)
        *_, (matrix, bias) = self.mlp.layers()
        with torch.no_grad():
            matrix.mul_(_FIRST_GAIN)
            first, _, second, _ = bias.split(self._parts)
            for weights in (first, second):
                weights.fill_(len(second) ** -0.5)

    def mix(self, utilities: Tensor, states: Inputs) -> Tensor:
        """The value [row] of `utilities` [row, slot]."""
        first, shift, second, last = self(states).split(self._parts, dim=1)
        weighted = first.abs().unflatten(1, (utilities.shape[1], -1)) * utilities[:, :, None]
        hidden = nn.functional.elu(weighted.sum(dim=1) + shift)
        value: Tensor = (hidden * second.abs()).sum(dim=1) + last[:, 0]
        return value


class Team(nn.Module):
    """The members' networks, and any mixer."""

    def __init__(self, layout: EnvSpec, settings: "QMIXSettings", seed: int) -> None:
        super().__init__()
        groups = policy_groups(layout, settings)
        self.agents = [
            init_agent(QAgent, layout, group, settings, derive(seed, Purpose.NETWORK, number))
            for number, group in enumerate(groups)
        ]
        require_discrete(self.agents)
        self.networks = nn.ModuleList(agent.network for agent in self.agents)
        self.slots, self.state_spec = Slots(layout, groups), global_state_spec(layout, settings)
        self.summed, self.mixer = settings.mixer == "vdn", None
        if settings.mixer == "qmix":
            form = settings.mixer_size, settings.hyper_hidden, settings.normalise_observations
            self.mixer = Mixer(self.state_spec, self.slots.count, *form)
            self.mixer.initialise(np.random.default_rng(derive(seed, Purpose.NETWORK)))

    def values(
        self, utilities: Sequence[Tensor], places: Tensor, rows: int, states: Inputs | None
    ) -> Tensor:
        """The team's value [row, 1], or with no mixer each member's own [row, slot].

        `utilities` are each policy's [decision], and `places` are theirs in flat [row, slot].
        """
        flat = torch.cat(list(utilities))
        each = flat.new_zeros(rows * self.slots.count).index_put((places,), flat).view(rows, -1)
        if self.mixer is not None and states is not None:
            return self.mixer.mix(each, states)[:, None]
        return each.sum(dim=1, keepdim=True) if self.summed else each


def require_discrete(policies: Sequence[Policy]) -> None:
    """Refuse actions that cannot be listed."""
    for policy in policies:
        if policy.actions.gaussians:
            raise UsageError(
                f"`qmix` needs discrete actions, and seat {policy.group.seats[0]} has continuous "
                f"ones: {spaces.show(policy.group.action_space)}. Use `mappo`."
            )
