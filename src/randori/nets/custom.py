"""The user's own `torch.nn.Module`, as an encoder or as the whole network.

`arrange` turns the two kinds of `Inputs` into tensors nested as the observation space is. Where an
agent fills several `seats`, the last of its numbers say which.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from randori.base.errors import UsageError, brief
from randori.base.user_code import argument_names
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import Encoder
from randori.nets.network import Inputs, Network, Outputs
from randori.nets.recurrent import unroll

Arrange: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Any]


class CustomEncoder(Encoder):
    """`module` maps observations to features, as many as it gives for the `example`."""

    def __init__(self, module: nn.Module, arrange: Arrange, seats: int, example: Inputs) -> None:
        super().__init__()
        self.module, self._arrange, self._seats = module, arrange, seats
        with torch.no_grad():
            images = [torch.from_numpy(each) for each in example.images]
            self.features = self.forward(torch.from_numpy(example.numbers), images).shape[1]

    def forward(self, numbers: Tensor, images: Sequence[Tensor]) -> Tensor:
        features = self.module(self._arrange(numbers, images))
        if not (isinstance(features, Tensor) and features.dim() > 1):
            raise misfit("The encoder's forward()", "features [row, ...]", features)
        if features.shape[0] != numbers.shape[0]:
            raise misfit(
                "The encoder's forward()", f"features for each of {len(numbers)} rows", features
            )
        seats = numbers[:, numbers.shape[1] - self._seats :]
        return torch.cat([features.flatten(1).float(), seats], dim=1)


class CustomNetwork(Network):
    """`module` maps observations to the head's outputs and values.

    If it has a `memory_size`, it also takes and returns a memory, one step at a time.
    """

    def __init__(
        self, module: nn.Module, arrange: Arrange, seats: int, head: ActionDistribution
    ) -> None:
        super().__init__()
        self.module, self._arrange, self.head = module, arrange, head
        self.memory_size = int(getattr(module, "memory_size", 0))
        self._seats = seats if "seat" in argument_names(module.forward) else 0

    def forward(self, inputs: Inputs) -> Outputs:
        counts = inputs.times.tolist()
        numbers, *images = (self.tensor(a).split(counts) for a in (inputs.numbers, *inputs.images))
        steps = []

        def step(time: int, memory: Tensor) -> Tensor:
            steps.append(self.step(numbers[time], [each[time] for each in images], memory))
            return steps[-1].memory

        after = unroll(step, self.tensor(inputs.memory), inputs.times)
        policy, values, _ = zip(*steps, strict=True)
        return Outputs(torch.cat(policy), torch.cat(values), after)

    def step(self, numbers: Tensor, images: Sequence[Tensor], memory: Tensor) -> Outputs:
        rows, remembers = numbers.shape[0], self.memory_size > 0
        seat = {"seat": numbers[:, -self._seats :]} if self._seats else {}
        given = self.module(self._arrange(numbers, images), *[memory] * remembers, **seat)
        shapes = [(rows, self.head.size), (rows,), *[(rows, self.memory_size)] * remembers]
        parts = list(given) if isinstance(given, tuple | list) else []
        if len(parts) > 1 and getattr(parts[1], "shape", None) == (rows, 1):
            parts[1] = parts[1][:, 0]
        if [getattr(part, "shape", None) for part in parts] != shapes:
            wanted = f"(outputs [row, {self.head.size}], values [row]"
            wanted += f", memory [row, {self.memory_size}])" if remembers else ")"
            raise misfit("The network's forward()", wanted, given)
        # A module may rule an action out with -inf, which would make its entropy NaN.
        return Outputs(
            parts[0].float().clamp(min=-1e30),
            parts[1].float(),
            parts[2].float() if remembers else memory,
        )


def misfit(who: str, wanted: str, given: Any) -> UsageError:
    """The error for a user's method that returned the wrong thing."""
    parts = given if isinstance(given, tuple | list) else [given]
    shown = [f"a tensor {list(p.shape)}" if isinstance(p, Tensor) else brief(p) for p in parts[:4]]
    return UsageError(f"{who} must return {wanted}, not {', '.join(shown) or '()'}.")
