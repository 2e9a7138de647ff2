"""Worlds that are built around a body: the user's own, or residual convolutions.

A body is a module with `represent(observations)`, `dynamics(states, actions)` and
`predict(states)`. The first two give states, and the last gives features. The heads are added here.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.errors import UsageError
from randori.nets.custom import Arrange, misfit
from randori.nets.mlp import MLP
from randori.nets.muzero import MuZeroNetwork, Sizes, standardised
from randori.nets.network import Inputs

_HEAD_WIDTH = 128
_MAX_POSITIONS = 400  # A Go board fits. Anything larger is halved, until it has 64 at most.
_HALVED_POSITIONS = 64


class CustomMuZero(MuZeroNetwork):
    """The last `context` numbers of its inputs, which are the seat and earlier actions, are mapped
    onto the state. So a body need not know of them.
    """

    def __init__(
        self, body: Any, arrange: Arrange, context: int, sizes: Sizes, example: Inputs
    ) -> None:
        super().__init__()
        for name in ("represent", "predict", *["dynamics"] * bool(sizes.outcome)):
            if not callable(getattr(body, name, None)):
                raise UsageError(
                    f"The network needs a method {name}(). See docs/algorithms/muzero.md."
                )
        self.body, self._arrange, self._context, self.sizes = body, arrange, context, sizes
        self.context = nn.Parameter(torch.zeros(0))
        with torch.no_grad():
            states = self._first_states(example)
            width, features = states[0].numel(), self._features(states).shape[1]
            self.state_size, self.context = width, nn.Parameter(torch.zeros(context, width))
            self.outlook = MLP([features, _HEAD_WIDTH, sizes.prediction_size], "relu")
            if sizes.outcome:
                self.outcome = MLP([2 * width + sizes.actions, _HEAD_WIDTH, sizes.outcome], "relu")
                self.advance(states, torch.zeros(len(states)))  # Checks what it gives.

    def initialise(self, generator: np.random.Generator) -> None:
        for head in [self.outlook, *([self.outcome] if self.sizes.outcome else [])]:
            head.initialise(generator)

    def represent(self, inputs: Inputs) -> Tensor:
        states = self._first_states(inputs)
        context = self.tensor(inputs.numbers[:, inputs.numbers.shape[1] - self._context :])
        return standardised(states + (context @ self.context).view(states.shape))

    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen = self.one_hot(actions)
        after = self.body.dynamics(states.clone(), chosen.clone())
        if getattr(after, "shape", None) != states.shape:
            raise misfit("The network's dynamics()", f"states {list(states.shape)}", after)
        after = standardised(after.float())
        outcomes = self.outcome(torch.cat([states.flatten(1), chosen, after.flatten(1)], dim=1))
        return after, outcomes, self.predict(after)

    def predict(self, states: Tensor) -> Tensor:
        outlooks: Tensor = self.outlook(self._features(states))
        return outlooks

    def _first_states(self, inputs: Inputs) -> Tensor:
        seen = self._arrange(self.tensor(inputs.numbers), [self.tensor(a) for a in inputs.images])
        states = _rows("represent", "states", self.body.represent(seen), inputs.numbers.shape[0])
        if states[0].numel() < 2:
            raise misfit("The network's represent()", "states of several numbers", states)
        return states

    def _features(self, states: Tensor) -> Tensor:
        features = self.body.predict(states.clone())
        return _rows("predict", "features", features, states.shape[0]).flatten(1)


def _rows(method: str, what: str, given: Any, rows: int) -> Tensor:
    if not (isinstance(given, Tensor) and given.dim() > 1 and given.shape[0] == rows):
        raise misfit(f"The network's {method}()", f"{what} [row, ...]", given)
    return given.float()


class ResNet(nn.Module):
    """A body for observations of `shape` [..., height, width]. Each part has `blocks` blocks.

    It has no batch normalisation, under which a row's result would depend on the others.
    """

    def __init__(self, shape: tuple[int, ...], sizes: Sizes, channels: int, blocks: int) -> None:
        super().__init__()
        sides = list(shape[-2:])
        self._planes = math.prod(shape[:-2]), *sides
        most = _MAX_POSITIONS if math.prod(sides) <= _MAX_POSITIONS else _HALVED_POSITIONS
        stem: list[nn.Module] = []
        while math.prod(sides) > most:
            stem += [nn.Conv2d(channels if stem else self._planes[0], channels, 3, 2, 1), nn.ReLU()]
            sides = [(side + 1) // 2 for side in sides]
        stem.append(nn.Conv2d(channels if stem else self._planes[0], channels, 3, 1, 1))

        def tower() -> list[nn.Module]:
            return [_Block(channels) for _ in range(blocks)]

        self.representation = nn.Sequential(*stem, *tower())
        self.prediction = nn.Sequential(*tower(), nn.ReLU(), nn.Conv2d(channels, 8, 1), nn.ReLU())
        if sizes.outcome:
            self.action = nn.Linear(sizes.actions, 2 * math.prod(sides))  # As two planes.
            self.entry = nn.Conv2d(2, channels, 3, 1, 1)
            self.transition = nn.Sequential(*tower())

    def represent(self, observations: Tensor) -> Any:
        return self.representation(_channels_last(observations.reshape(-1, *self._planes)))

    def dynamics(self, states: Tensor, actions: Tensor) -> Any:
        planes = self.action(actions).view(len(states), 2, *states.shape[2:])
        return self.transition(_channels_last(states + self.entry(planes)))

    def predict(self, states: Tensor) -> Any:
        return self.prediction(_channels_last(states))


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, 1, 1) for _ in range(2))

    def forward(self, maps: Tensor) -> Any:
        return maps + self.second(self.first(maps.relu()).relu())


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)  # Where convolutions are fastest.
