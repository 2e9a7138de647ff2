"""Wrappers for a user's own `torch.nn.Module`, as an encoder or as the whole network.

`arrange` turns the flat features and images of `Inputs` into tensors nested as the observation
space is. Where an agent fills several seats, the last `seat_features` are a one-hot code of which.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from randori.base.errors import UsageError, brief
from randori.base.user_code import argument_names
from randori.nets.distributions import MASKED_LOGIT, ActionDistribution
from randori.nets.encoders import Encoder
from randori.nets.network import Inputs, Network, Outputs
from randori.nets.precision import MixedPrecision
from randori.nets.recurrent import unroll

Arrange: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Any]


class CustomEncoder(Encoder):
    """An encoder whose `module` maps observations to as many features as the `example` gives."""

    is_built_in = False

    def __init__(
        self, module: nn.Module, arrange: Arrange, seat_features: int, example: Inputs
    ) -> None:
        super().__init__()
        self.module = module
        self._arrange = arrange
        self._seat_features = seat_features
        with torch.no_grad():
            images = [torch.from_numpy(each) for each in example.images]
            self.features = self.forward(torch.from_numpy(example.features), images).shape[1]

    def forward(self, flat: Tensor, images: Sequence[Tensor], /) -> Tensor:
        with self.autocast(flat):
            features = self.module(self._arrange(flat, images))
        if not (isinstance(features, Tensor) and features.dim() > 1):
            raise misfit("The encoder's forward()", "features [row, ...]", features)
        if features.shape[0] != flat.shape[0]:
            raise misfit(
                "The encoder's forward()", f"features for each of {len(flat)} rows", features
            )
        seat = flat[:, flat.shape[1] - self._seat_features :]
        return torch.cat([features.flatten(1).float(), seat], dim=1)


class CustomNetwork(Network, MixedPrecision):
    """A network whose `module` maps observations to the head's outputs and values.

    If it has a `memory_size`, it also takes and returns a hidden state, one step at a time.
    """

    is_built_in = False

    def __init__(
        self, module: nn.Module, arrange: Arrange, seat_features: int, head: ActionDistribution
    ) -> None:
        super().__init__()
        self.module = module
        self.head = head
        self._arrange = arrange
        self.memory_size = int(getattr(module, "memory_size", 0))
        self._seat_features = seat_features if "seat" in argument_names(module.forward) else 0

    def forward(self, inputs: Inputs) -> Outputs:
        if inputs.counts is None:
            images = [self.tensor(each) for each in inputs.images]
            return self.step(self.tensor(inputs.features), images, self.tensor(inputs.memory))
        counts = inputs.counts.tolist()
        flat, *frames = (self.tensor(a).split(counts) for a in (inputs.features, *inputs.images))
        steps = []

        def step(time: int, memory: Tensor) -> Tensor:
            steps.append(self.step(flat[time], [each[time] for each in frames], memory))
            return steps[-1].memory

        next_memory = unroll(step, self.tensor(inputs.memory), inputs.times)
        policy, values, _ = zip(*steps, strict=True)
        return Outputs(torch.cat(policy), torch.cat(values), next_memory)

    def step(self, flat: Tensor, images: Sequence[Tensor], memory: Tensor, /) -> Outputs:
        rows = flat.shape[0]
        is_recurrent = self.memory_size > 0
        seat = {"seat": flat[:, -self._seat_features :]} if self._seat_features else {}
        arguments = [self._arrange(flat, images)]
        shapes = [(rows, self.head.size), (rows,)]
        if is_recurrent:
            arguments.append(memory)
            shapes.append((rows, self.memory_size))
        with self.autocast(flat):
            returned = self.module(*arguments, **seat)
        parts = list(returned) if isinstance(returned, tuple | list) else []
        if len(parts) > 1 and getattr(parts[1], "shape", None) == (rows, 1):
            parts[1] = parts[1][:, 0]
        if [getattr(part, "shape", None) for part in parts] != shapes:
            wanted = f"(outputs [row, {self.head.size}], values [row]"
            wanted += f", memory [row, {self.memory_size}])" if is_recurrent else ")"
            raise misfit("The network's forward()", wanted, returned)
        # A module may rule an action out with -inf, which would make its entropy NaN.
        return Outputs(
            parts[0].float().clamp(min=MASKED_LOGIT),
            parts[1].float(),
            parts[2].float() if is_recurrent else memory,
        )


def misfit(who: str, wanted: str, returned: Any) -> UsageError:
    """The error for a user's method that returned the wrong thing."""
    parts = returned if isinstance(returned, tuple | list) else [returned]
    shown = [f"a tensor {list(p.shape)}" if isinstance(p, Tensor) else brief(p) for p in parts[:4]]
    return UsageError(f"{who} must return {wanted}, not {', '.join(shown) or '()'}.")
