"""A policy and a value function, in two networks or sharing one."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from randori.base.types import Array
from randori.nets.heads import Gaussian, Head
from randori.nets.mlp import MLP

_MOST_ROWS = 4096  # Bounds the activations that are held at once.


class ActorCritic(nn.Module):
    """Maps features [row, feature] to the outputs that `head` reads, and to a value.

    With `shared`, there is no `critic`, and the value is the last output of `policy`.
    """

    def __init__(
        self, features: int, head: Head, hidden: Sequence[int], activation: str, shared: bool
    ) -> None:
        super().__init__()
        self.policy = MLP([features, *hidden, head.size + shared], activation)
        self.critic = None if shared else MLP([features, *hidden, 1], activation)
        self.head = head

    def initialise(self, seed: int, initial_std: float) -> None:
        """Draw fresh weights."""
        generator = np.random.default_rng(seed)
        for mlp in self.mlps:
            mlp.initialise(generator)
        if isinstance(self.head, Gaussian):
            nn.init.constant_(self.head.log_stds, math.log(initial_std))

    @property
    def mlps(self) -> list[MLP]:
        """The networks. Their outputs side by side are the head's outputs, then the value."""
        return [self.policy] if self.critic is None else [self.policy, self.critic]

    @property
    def fused(self) -> bool:
        """Whether every network runs on the compiled kernels."""
        return all(mlp.fused for mlp in self.mlps)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The head's outputs [row, size] and values [row], with gradients."""
        outputs = [mlp(features) for mlp in self.mlps]
        return outputs[0][:, : self.head.size], outputs[-1][:, -1]

    def infer_outputs(self, features: Array) -> Array:
        """The head's outputs, without gradients."""
        return np.ascontiguousarray(self.policy.infer(features)[:, : self.head.size])

    def is_finite(self, features: Array) -> bool:
        """Whether the outputs for `features` are usable, the variance of actions included."""
        numbers = [mlp.infer(features) for mlp in self.mlps]
        if isinstance(self.head, Gaussian):
            numbers.append((2 * self.head.log_stds.detach().abs()).exp().cpu().numpy())
        return all(np.isfinite(each).all() for each in numbers)

    def infer_values(self, features: Array) -> Array:
        """Values, without gradients."""
        values = np.empty(len(features), np.float32)
        for first in range(0, len(features), _MOST_ROWS):
            rows = slice(first, first + _MOST_ROWS)
            values[rows] = self.mlps[-1].infer(features[rows])[:, -1]
        return values
