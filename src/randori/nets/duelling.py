"""DQN's network: a duelling head (Wang et al., 2016), which may give quantiles of the return."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.nets.actor_critic import build_tower
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import Encoder, EncodingNetwork
from randori.nets.network import Inputs, Outputs


class DuellingNetwork(EncodingNetwork):
    """One tower, whose outputs are [action + 1, quantile] and then one more.

    Those are each action's advantage, a baseline that all share, and the best legal action's value.
    The last serves `agent.value` if it `is_masked`, since that is given no mask. An action of
    several parts has the sum of their advantages. Its policy outputs are the mean advantages.
    """

    def __init__(
        self,
        features: int,
        head: ActionDistribution,
        hidden: Sequence[int],
        activation: str,
        quantiles: int,
        core: tuple[str, int] | None,
        encoder: Encoder | None,
        is_masked: bool,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.quantiles, self._is_masked = quantiles, is_masked
        outputs = (head.logits + 1) * quantiles + 1
        self.tower = build_tower(features, hidden, outputs, activation, core)
        self.memory_size = self.tower.span.stop
        self.head = head

    @property
    def fused(self) -> bool:  # type: ignore[override]
        parts = (part for part in (self.tower.core, self.tower.mlp) if part is not None)
        return self.encoder is None and all(part.fused for part in parts)

    def initialise(self, generator: np.random.Generator) -> None:
        self.tower.initialise(generator)
        if self.encoder is not None:
            self.encoder.initialise(generator)

    def outputs(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The tower's outputs [row, output], and the next hidden state."""
        both: tuple[Tensor, Tensor] = self.tower(
            self.features(inputs), self.tensor(inputs.memory), inputs.times
        )
        return both

    def advantages(self, outputs: Tensor) -> Tensor:
        """Each action's mean advantage [row, action], up to a constant for each part."""
        by_action = outputs[:, : self.head.logits * self.quantiles]
        return by_action.reshape(outputs.shape[0], self.head.logits, self.quantiles).mean(2)

    def q_quantiles(self, outputs: Tensor, columns: Tensor) -> Tensor:
        """The quantiles [row, quantile] of the return of the actions at `columns` [row, part]."""
        table = outputs[:, :-1].unflatten(1, (-1, self.quantiles))
        chosen = table.gather(1, columns[:, :, None].expand(-1, -1, self.quantiles)).sum(1)
        parts = table[:, :-1].split(np.diff(self.head.edges).tolist(), dim=1)
        q_values: Tensor = (
            table[:, -1] + chosen - torch.stack([part.mean(1) for part in parts]).sum(0)
        )
        return q_values

    def _values(self, outputs: Tensor) -> Tensor:
        if self._is_masked:
            return outputs[:, -1]
        parts: Sequence[Tensor] = self.advantages(outputs).split(
            np.diff(self.head.edges).tolist(), dim=1
        )
        gains = torch.stack([part.amax(1) - part.mean(1) for part in parts]).sum(0)
        return outputs[:, -1 - self.quantiles : -1].mean(1) + gains

    def forward(self, inputs: Inputs) -> Outputs:
        outputs, memory = self.outputs(inputs)
        return Outputs(self.advantages(outputs), self._values(outputs), memory)

    def step(self, flat: Tensor, images: Sequence[Tensor], memory: Tensor, /) -> Outputs:
        features = flat if self.encoder is None else self.encoder(flat, images)
        outputs, memory = self.tower.step(features, memory)
        return Outputs(self.advantages(outputs), self._values(outputs), memory)

    def infer_policy(self, inputs: Inputs) -> tuple[Array, Array]:
        features = self.infer_features(inputs)
        memory = self.tower.remember(features, inputs.memory)
        outputs = self.tower.infer(features, memory)
        return _mean_advantages(outputs, self.head.logits, self.quantiles), memory


@kernel
def _mean_advantages(outputs: Array, actions: int, quantiles: int) -> Array:
    means = np.zeros((len(outputs), actions), np.float32)
    for row in range(len(outputs)):
        for column in range(actions * quantiles):
            means[row, column // quantiles] += outputs[row, column] / quantiles
    return means
