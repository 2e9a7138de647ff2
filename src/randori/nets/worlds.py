"""The networks that guide a search: representation, dynamics and prediction.

A state is [row, ...], and is standardised in each row, so that unrolling keeps its size. An outlook
holds the logits of a policy and of values, and an outcome those of rewards and of who moves next.
"""

import abc
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.nets.encoders import Encoder
from randori.nets.mlp import MLP
from randori.nets.network import Inputs

_EPSILON = 1e-5


class Sizes(NamedTuple):
    """The widths that a game calls for."""

    actions: int
    outlook: int
    outcome: int  # 0 where the real rules stand in for the dynamics.


class World(nn.Module, abc.ABC):
    """The `infer` methods take and give arrays, and track no gradients."""

    sizes: Sizes
    state_size: int  # How many numbers a state has.
    fused = False  # Whether all of it runs on the compiled kernels.

    @abc.abstractmethod
    def represent(self, inputs: Inputs) -> Tensor:
        """The states of what has been seen."""

    @abc.abstractmethod
    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The states that `actions` [row] lead to, and the outcomes."""

    @abc.abstractmethod
    def predict(self, states: Tensor) -> Tensor:
        """The outlooks."""

    @abc.abstractmethod
    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights, for the parts that did not draw their own when they were built."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(self.parameters()).device

    def tensor(self, array: Array) -> Tensor:
        """`array` on the network's device."""
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def infer_start(self, inputs: Inputs) -> tuple[Array, Array]:
        """The states of what has been seen, and their outlooks."""
        with torch.no_grad():
            states = self.represent(inputs)
            return _array(states), _array(self.predict(states))

    def infer_step(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """The next states, the outcomes, and the next states' outlooks."""
        with torch.no_grad():
            after, outcomes = self.advance(self.tensor(states), self.tensor(actions))
            return _array(after), _array(outcomes), _array(self.predict(after))

    def one_hot(self, actions: Tensor) -> Tensor:
        """`actions` [row] as floats [row, action]."""
        return nn.functional.one_hot(actions.long(), self.sizes.actions).float()


class Perceptrons(World):
    """One for each of the three parts. The dynamics give a change, which is added to the state."""

    def __init__(
        self,
        features: int,
        sizes: Sizes,
        hidden: tuple[int, ...],
        latent: int,
        activation: str,
        encoder: Encoder | None,
    ) -> None:
        super().__init__()
        self.sizes, self.encoder, self.state_size = sizes, encoder, latent
        self.representation = MLP([features, *hidden[:1], latent], activation)
        self.prediction = MLP([latent, *hidden, sizes.outlook], activation)
        self._parts = [self.representation, self.prediction]
        if sizes.outcome:
            widths = [latent + sizes.actions, *hidden, latent + sizes.outcome]
            self.dynamics = MLP(widths, activation)
            self._parts.append(self.dynamics)

    @property
    def fused(self) -> bool:  # type: ignore[override]
        return self.encoder is None and all(part.fused for part in self._parts)

    def initialise(self, generator: np.random.Generator) -> None:
        if self.encoder is not None:
            self.encoder.initialise(generator)
        for part in self._parts:
            part.initialise(generator, blind=part is not self.representation)

    def represent(self, inputs: Inputs) -> Tensor:
        features = self.tensor(inputs.numbers)
        if self.encoder is not None:
            features = self.encoder(features, [self.tensor(each) for each in inputs.images])
        return standardised(self.representation(features))

    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.dynamics(torch.cat([states, self.one_hot(actions)], dim=1))
        changes, outcomes = outputs.split([self.state_size, self.sizes.outcome], dim=1)
        return standardised(states + changes), outcomes

    def predict(self, states: Tensor) -> Tensor:
        outlooks: Tensor = self.prediction(states)
        return outlooks

    def infer_start(self, inputs: Inputs) -> tuple[Array, Array]:
        if not self.fused:
            return super().infer_start(inputs)
        states = self.representation.run_kernel(inputs.numbers)[0]
        _standardise(states)
        return states, self.prediction.run_kernel(states)[0]

    def infer_step(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        if not self.fused:
            return super().infer_step(states, actions)
        outputs = self.dynamics.run_kernel(_joined(states, actions, self.sizes.actions))[0]
        _standardise(after := states + outputs[:, : self.state_size])
        return after, outputs[:, self.state_size :].copy(), self.prediction.run_kernel(after)[0]


def standardised(states: Tensor) -> Tensor:
    """Each row of `states`, moved to mean 0 and variance 1."""
    return nn.functional.layer_norm(states, states.shape[1:], eps=_EPSILON)


def _array(tensor: Tensor) -> Array:
    return tensor.float().contiguous().numpy(force=True)


@kernel
def _standardise(states: Array) -> None:
    """`standardised`, in place."""
    for row in range(len(states)):
        total = squares = 0.0
        for i in range(states.shape[1]):
            total, squares = total + states[row, i], squares + np.float64(states[row, i]) ** 2
        mean = total / states.shape[1]
        scale = np.float32(1 / np.sqrt(squares / states.shape[1] - mean * mean + _EPSILON))
        for i in range(states.shape[1]):
            states[row, i] = (states[row, i] - np.float32(mean)) * scale


@kernel
def _joined(states: Array, actions: Array, width: int) -> Array:
    inputs = np.zeros((len(states), states.shape[1] + width), np.float32)
    for row in range(len(states)):
        for i in range(states.shape[1]):
            inputs[row, i] = states[row, i]
        inputs[row, states.shape[1] + actions[row]] = 1
    return inputs
