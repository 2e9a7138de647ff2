"""The standard network: an encoder if there is one, then a tower each for policy and value."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import Encoder
from randori.nets.mlp import MLP
from randori.nets.network import Inputs, Network, Outputs
from randori.nets.recurrent import Recurrent


class Tower(nn.Module):
    """A perceptron that reads features, and beside them the output of a recurrent `core`.

    `span` is the core's part of the network's memory.
    """

    def __init__(self, core: Recurrent | None, mlp: MLP, first: int) -> None:
        super().__init__()
        self.core, self.mlp = core, mlp
        self.span = slice(first, first + (core.memory_size if core else 0))

    def forward(self, features: Tensor, memory: Tensor, counts: Array) -> tuple[Tensor, Tensor]:
        """The outputs, and the memory after each row."""
        if self.core is None:
            return self.mlp(features), features.new_empty(len(features), 0)
        recalled, after = self.core(features, memory[:, self.span], counts)
        return self.mlp(torch.cat([features, recalled], dim=1)), after

    def step(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` for single steps, in plain PyTorch."""
        after = memory[:, self.span]
        if self.core is not None:
            after = self.core.step(features, after)
            features = torch.cat([features, after[:, : self.core.size]], dim=1)
        return self.mlp.plain(features, self.mlp.weights), after

    def remember(self, features: Array, memory: Array) -> Array:
        """The memory after single steps, without gradients."""
        return memory if self.core is None else self.core.infer(features, memory[:, self.span])

    def infer(self, features: Array, after: Array) -> Array:
        """The outputs without gradients, from what `remember` gave."""
        if self.core is not None:
            features = np.concatenate([features, after[:, : self.core.size]], axis=1)
        return self.mlp.infer(features)


class ActorCritic(Network):
    """With `shared` there is one tower, whose last output is the value."""

    blind_at_first = True

    def __init__(
        self,
        features: int,
        head: ActionDistribution,
        hidden: Sequence[int],
        activation: str,
        shared: bool,
        memory: tuple[str, int] | None = None,  # The kind of core, and its size.
        encoder: Encoder | None = None,  # It makes the `features`.
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.memory_size = 0

        def tower(outputs: int) -> Tower:
            core = None if memory is None else Recurrent(memory[0], features, memory[1])
            mlp = MLP([features + (core.size if core else 0), *hidden, outputs], activation)
            made = Tower(core, mlp, self.memory_size)
            self.memory_size = made.span.stop
            return made

        self.policy = tower(head.size + shared)
        self.critic = None if shared else tower(1)
        self.head = head
        self.towers = (self.policy,) if self.critic is None else (self.policy, self.critic)

    @property
    def fused(self) -> bool:  # type: ignore[override]
        parts = [part for tower in self.towers for part in (tower.core, tower.mlp) if part]
        return self.encoder is None and all(part.fused for part in parts)

    def initialise(self, generator: np.random.Generator) -> None:
        for tower in self.towers:
            tower.mlp.initialise(generator)
            if tower.core is not None:
                tower.core.initialise(generator)
        if self.encoder is not None:
            self.encoder.initialise(generator)

    def forward(self, inputs: Inputs) -> Outputs:
        features, memory = self._encode(inputs), self.tensor(inputs.memory)
        return self._gathered([tower(features, memory, inputs.times) for tower in self.towers])

    def step(self, numbers: Tensor, images: Sequence[Tensor], memory: Tensor) -> Outputs:
        features = numbers if self.encoder is None else self.encoder(numbers, images)
        return self._gathered([tower.step(features, memory) for tower in self.towers])

    def infer_policy(self, inputs: Inputs) -> tuple[Array, Array]:
        features, towers = self._infer_features(inputs), self.towers
        if not self.memory_size:
            outputs = towers[0].mlp.infer(features)
            shared = len(towers) == 1
            return np.ascontiguousarray(outputs[:, :-1]) if shared else outputs, inputs.memory
        after = [tower.remember(features, inputs.memory) for tower in towers]
        outputs = towers[0].infer(features, after[0])[:, : self.head.size]
        return np.ascontiguousarray(outputs), np.concatenate(after, axis=1)

    def value_only(self, inputs: Inputs) -> dict[nn.Parameter, Tensor]:
        if self.critic is not None:
            return {each: torch.ones_like(each) for each in self.critic.parameters()}
        mlp = self.policy.mlp
        *_, (matrix, bias) = mlp.layers(mask := torch.zeros_like(mlp.weights))
        matrix[:, -1], bias[-1] = 1, 1
        return {mlp.weights: mask}

    def sharpen(self, temperature: float) -> None:
        """Raise the policy's probabilities to the power of 1 / `temperature`."""
        *_, last = self.policy.mlp.layers(self.policy.mlp.weights.detach())
        for each in last:
            each[..., : self.head.logits] /= temperature
        self.head.log_stds.detach().add_(0.5 * math.log(temperature))

    def _infer_some_values(self, inputs: Inputs) -> Array:
        features, tower = self._infer_features(inputs), self.towers[-1]
        return tower.infer(features, tower.remember(features, inputs.memory))[:, -1]

    def _gathered(self, towers: Sequence[tuple[Tensor, Tensor]]) -> Outputs:
        outputs, after = zip(*towers, strict=True)
        return Outputs(outputs[0][:, : self.head.size], outputs[-1][:, -1], torch.cat(after, dim=1))

    def _encode(self, inputs: Inputs) -> Tensor:
        numbers = self.tensor(inputs.numbers)
        if self.encoder is None:
            return numbers
        features: Tensor = self.encoder(numbers, [self.tensor(each) for each in inputs.images])
        return features

    def _infer_features(self, inputs: Inputs) -> Array:
        if self.encoder is None:
            return inputs.numbers
        with torch.no_grad():
            return self._encode(inputs).numpy(force=True)
