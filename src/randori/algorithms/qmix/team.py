"""A team's networks, and how their outputs become its value."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.algorithms.qmix.mixer import Mixer
from randori.algorithms.qmix.settings import QMIXSettings
from randori.base.errors import UsageError
from randori.envs import spaces
from randori.envs.shape import Layout
from randori.envs.teams import Slots
from randori.maths.streams import Purpose, derive
from randori.nets.network import Inputs
from randori.players.policy import Policy
from randori.players.value_agent import ValueAgent
from randori.toolkit.agents import newborn, policy_groups
from randori.toolkit.central import overview_for


class Team(nn.Module):
    """The members' networks, and any mixer."""

    def __init__(self, layout: Layout, settings: QMIXSettings, seed: int) -> None:
        super().__init__()
        groups = policy_groups(layout, settings)
        self.agents = [
            newborn(ValueAgent, layout, group, settings, derive(seed, Purpose.NETWORK, number))
            for number, group in enumerate(groups)
        ]
        require_discrete(self.agents)
        self.networks = nn.ModuleList(agent.network for agent in self.agents)
        self.slots, self.overview = Slots(layout, groups), overview_for(layout, settings)
        self.summed, self.mixer = settings.mixer == "vdn", None
        if settings.mixer == "qmix":
            form = settings.mixer_size, settings.hyper_hidden, settings.normalise_observations
            self.mixer = Mixer(self.overview, self.slots.count, *form)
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
