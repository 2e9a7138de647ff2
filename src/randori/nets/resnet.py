"""MuZero networks that are built around a body: the user's own module, or a residual network.

A body is a module with `represent(observations)`, `dynamics(states, actions)` and
`predict(states)`. The first two give states, and the last gives features. The heads are added here.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.errors import UsageError
from randori.nets.convolution import Conv2d
from randori.nets.custom import Arrange, misfit
from randori.nets.mlp import MLP
from randori.nets.muzero import HeadSizes, MuZeroNetwork, standardised
from randori.nets.network import Inputs
from randori.nets.precision import MixedPrecision

_HEAD_WIDTH = 128
_MAX_POSITIONS = (
    400  # A Go board fits. Anything larger is halved, until it has 64 at max_positions.
)
_HALVED_POSITIONS = 64


class CustomMuZero(MuZeroNetwork):
    """A `MuZeroNetwork` around `body`.

    The last `context` features of its inputs, which are the seat and earlier actions, are mapped
    onto the state, so a body need not know of them.
    """

    def __init__(
        self, body: Any, arrange: Arrange, context: int, sizes: HeadSizes, example: Inputs
    ) -> None:
        super().__init__()
        required = ["represent", "predict"] + (["dynamics"] if sizes.has_dynamics else [])
        for name in required:
            if not callable(getattr(body, name, None)):
                raise UsageError(
                    f"The network needs a method {name}(). See docs/algorithms/muzero.md."
                )
        self.body = body
        self.sizes = sizes
        self._arrange = arrange
        self._context = context
        self.context = nn.Parameter(torch.zeros(0))
        with torch.no_grad():
            states = self._body_states(example)
            width = states[0].numel()
            features = self._features(states).shape[1]
            self.state_size = width
            self._state_shape = states.shape[1:]
            self.context = nn.Parameter(torch.zeros(context, width))
            # The prediction's head and the dynamics'. Saved weights go by these two names.
            self.outlook = MLP([features, _HEAD_WIDTH, sizes.prediction], "relu")
            if sizes.has_dynamics:
                self.outcome = MLP([2 * width + sizes.actions, _HEAD_WIDTH, sizes.dynamics], "relu")
                self.advance(states, torch.zeros(len(states)))  # Checks what it gives.
            self._add_chance_codes()

    def initialise(self, generator: np.random.Generator) -> None:
        self.outlook.initialise(generator)
        if self.sizes.has_dynamics:
            self.outcome.initialise(generator)
        if self.chance is not None:
            self.chance.initialise(generator)

    def represent(self, inputs: Inputs) -> Tensor:
        states = self._body_states(inputs)
        context = self.tensor(inputs.features[:, inputs.features.shape[1] - self._context :])
        return standardised(states + (context @ self.context).view(states.shape))

    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        after, dynamics_logits = self.afterstates(states, actions)
        return after, dynamics_logits, self.predict(after)

    def afterstates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        one_hot = self.one_hot(actions)
        after = self.body.dynamics(states.clone(), one_hot.clone())
        if getattr(after, "shape", None) != states.shape:
            raise misfit("The network's dynamics()", f"states {list(states.shape)}", after)
        after = standardised(after.float())
        dynamics_logits = self.outcome(
            torch.cat([states.flatten(1), one_hot, after.flatten(1)], dim=1)
        )
        return after, dynamics_logits

    def normalised(self, states: Tensor) -> Tensor:
        return standardised(states.reshape(-1, *self._state_shape))

    def predict(self, states: Tensor) -> Tensor:
        prediction_logits: Tensor = self.outlook(self._features(states))
        return prediction_logits

    def _body_states(self, inputs: Inputs) -> Tensor:
        obs = self._arrange(self.tensor(inputs.features), [self.tensor(a) for a in inputs.images])
        states = _checked_batch(
            "represent", "states", self.body.represent(obs), inputs.features.shape[0]
        )
        if states[0].numel() < 2:
            raise misfit("The network's represent()", "states of several numbers", states)
        return states

    def _features(self, states: Tensor) -> Tensor:
        features = self.body.predict(states.clone())
        return _checked_batch("predict", "features", features, states.shape[0]).flatten(1)


def _checked_batch(method: str, what: str, given: Any, rows: int) -> Tensor:
    if not (isinstance(given, Tensor) and given.dim() > 1 and given.shape[0] == rows):
        raise misfit(f"The network's {method}()", f"{what} [row, ...]", given)
    return given.float()


class ResNet(MixedPrecision):
    """A body for observations of `shape` [..., height, width]. Each part has `blocks` blocks.

    It has no batch normalisation, under which a row's result would depend on the others.
    """

    def __init__(
        self, shape: tuple[int, ...], sizes: HeadSizes, channels: int, blocks: int
    ) -> None:
        super().__init__()
        sides = list(shape[-2:])
        self._planes = math.prod(shape[:-2]), *sides
        max_positions = _MAX_POSITIONS if math.prod(sides) <= _MAX_POSITIONS else _HALVED_POSITIONS
        stem: list[nn.Module] = []
        while math.prod(sides) > max_positions:
            stem += [Conv2d(channels if stem else self._planes[0], channels, 3, 2, 1), nn.ReLU()]
            sides = [(side + 1) // 2 for side in sides]
        stem.append(Conv2d(channels if stem else self._planes[0], channels, 3, 1, 1))

        def tower() -> list[nn.Module]:
            return [_Block(channels) for _ in range(blocks)]

        self.representation = nn.Sequential(*stem, *tower())
        self.prediction = nn.Sequential(*tower(), nn.ReLU(), Conv2d(channels, 8, 1), nn.ReLU())
        if sizes.has_dynamics:
            self.action = nn.Linear(sizes.actions, 2 * math.prod(sides))  # As two planes.
            self.entry = Conv2d(2, channels, 3, 1, 1)
            self.transition = nn.Sequential(*tower())

    def represent(self, observations: Tensor) -> Any:
        with self.autocast(observations):
            return self.representation(_channels_last(observations.reshape(-1, *self._planes)))

    def dynamics(self, states: Tensor, actions: Tensor) -> Any:
        with self.autocast(states):
            planes = self.action(actions).view(states.shape[0], 2, *states.shape[2:])
            return self.transition(_channels_last(states + self.entry(planes)))

    def predict(self, states: Tensor) -> Any:
        with self.autocast(states):
            return self.prediction(_channels_last(states))


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (Conv2d(channels, channels, 3, 1, 1) for _ in range(2))

    def forward(self, maps: Tensor) -> Any:
        return maps + self.second(self.first(maps.relu()).relu())


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)  # Where convolutions are fastest.
