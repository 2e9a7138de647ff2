"""From the members' utilities to their team's value."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.experience.overview import Overview
from randori.nets.network import Inputs
from randori.toolkit.central import CentralNetwork

_FIRST_GAIN = 0.1  # Of the hypernetwork's last layer.


class Mixer(CentralNetwork):
    """value = |w2| . elu(|w1| utilities + b1) + b2, where the state gives w1, b1, w2 and b2."""

    def __init__(
        self, overview: Overview, slots: int, size: int, hidden: Sequence[int], normalise: bool
    ) -> None:
        self._parts = slots * size, size, size, 1
        super().__init__(overview, (*hidden, sum(self._parts)), "relu", normalise)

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
