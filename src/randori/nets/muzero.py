"""The networks that guide a search: representation, dynamics and prediction.

A state is [row, ...]. What is learned of it is standardised in each row, so that unrolling keeps
its size. An outlook holds the logits of a policy and of values, and an outcome those of rewards and
of who moves next, which at a game's end is no one.
"""

import abc
from collections.abc import Iterable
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
_RIDGE = 1.0
MAX_KEPT = 512  # Features that a state may hold as they are.
_LARGEST = 1e6  # Of such a feature, however deep a search goes.


class Sizes(NamedTuple):
    """The widths that a game calls for."""

    actions: int
    prediction_size: int
    outcome: int  # 0 where the real rules stand in for the dynamics.


class MuZeroNetwork(nn.Module, abc.ABC):
    """The `infer` methods take and give arrays, and track no gradients."""

    sizes: Sizes
    state_size: int  # How many numbers a state has.
    fused = False  # Whether all of it runs on the compiled kernels.

    @abc.abstractmethod
    def represent(self, inputs: Inputs) -> Tensor:
        """The states of what has been seen."""

    @abc.abstractmethod
    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The states that `actions` [row] lead to, the outcomes, and those states' outlooks."""

    @abc.abstractmethod
    def predict(self, states: Tensor) -> Tensor:
        """The outlooks."""

    @abc.abstractmethod
    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights, for the parts that did not draw their own when they were built."""

    def prime(self, moves: Iterable[tuple[Inputs, Inputs]]) -> None:
        """Begin from what was seen before and after some `moves`, if that helps."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(self.parameters()).device

    def tensor(self, array: Array | Tensor) -> Tensor:
        """`array` on the network's device. It is a tensor already when the network is traced."""
        if isinstance(array, Tensor):
            return array
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def infer_start(self, inputs: Inputs) -> tuple[Array, Array]:
        """The states of what has been seen, and their outlooks."""
        with torch.no_grad():
            states = self.represent(inputs)
            return _array(states), _array(self.predict(states))

    def infer_step(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """As `advance`."""
        with torch.no_grad():
            after, outcomes, outlooks = self.advance(self.tensor(states), self.tensor(actions))
            return _array(after), _array(outcomes), _array(outlooks)

    def one_hot(self, actions: Tensor) -> Tensor:
        """`actions` [row] as floats [row, action]."""
        return nn.functional.one_hot(actions.long(), self.sizes.actions).float()


class MLPMuZero(MuZeroNetwork):
    """A state is the features themselves, unless they are many, and then `latent` learned numbers.

    A perceptron is slow to find a board's cells again once they have been mixed. Kept apart, they
    also give the consistency loss a target that cannot drift. The dynamics are a linear map, which
    can turn a board round for the next mover, plus a perceptron. The prediction adds to the
    outcome, since a win is far easier to see after the move than before it.
    """

    def __init__(
        self,
        features: int,
        sizes: Sizes,
        hidden: tuple[int, ...],
        dynamics_hidden: tuple[int, ...],
        latent: int,
        activation: str,
        encoder: Encoder | None,
    ) -> None:
        super().__init__()
        self.sizes, self.encoder, self._latent = sizes, encoder, latent
        self._kept = features if (encoder is None and features <= MAX_KEPT) or not latent else 0
        self.state_size = size = self._kept + latent
        if latent:
            self.representation = MLP([features, *dynamics_hidden[:1], latent], activation)
        self.prediction = MLP([size, *hidden, sizes.prediction_size + sizes.outcome], activation)
        if sizes.outcome:
            self.shortcut = MLP([size, size], activation)
            widths = [size + sizes.actions, *dynamics_hidden, size + sizes.outcome]
            self.dynamics = MLP(widths, activation)
        self._parts = [part for part in self.children() if isinstance(part, MLP)]

    @property
    def fused(self) -> bool:  # type: ignore[override]
        return self.encoder is None and all(part.fused for part in self._parts)

    @property
    def device(self) -> torch.device:
        return self._parts[0].weights.device

    def initialise(self, generator: np.random.Generator) -> None:
        if self.encoder is not None:
            self.encoder.initialise(generator)
        for name, part in self.named_children():
            if isinstance(part, MLP):
                part.initialise(generator, blind=name != "representation")

    def prime(self, moves: Iterable[tuple[Inputs, Inputs]]) -> None:
        """Fit the linear map by ridge regression, unless it has been trained already.

        Left to gradients, the perceptron takes on that job, and its units go linear for good.
        """
        if self.encoder is not None or not (kept := self._kept) or self.shortcut.weights.any():
            return
        pairs = [(before.numbers, after.numbers) for before, after in moves]
        before, after = (np.concatenate(each, dtype=float) for each in zip(*pairs, strict=True))
        known = np.pad(before, [(0, 0), (0, 1)], constant_values=1)
        squares = known.T @ known + _RIDGE * np.eye(kept + 1)
        fit = self.tensor(np.linalg.lstsq(squares, known.T @ (after - before))[0])
        with torch.no_grad():
            ((matrix, bias),) = self.shortcut.layers()
            matrix[:kept, :kept], bias[:kept] = fit[:-1], fit[-1]

    def represent(self, inputs: Inputs) -> Tensor:
        features = self.tensor(inputs.numbers)
        if self.encoder is not None:
            features = self.encoder(features, [self.tensor(each) for each in inputs.images])
        if not self._latent:
            return features
        learned = standardised(self.representation(features))
        return torch.cat([features[:, : self._kept], learned], dim=1)

    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = self.sizes
        outputs = self.dynamics(torch.cat([states, self.one_hot(actions)], dim=1))
        changes, before = outputs.split([self.state_size, sizes.outcome], dim=1)
        after = (states + self.shortcut(states) + changes).clamp(-_LARGEST, _LARGEST)
        if self._latent:
            kept, learned = after.split([self._kept, self._latent], dim=1)
            after = torch.cat([kept, standardised(learned)], dim=1)
        outlooks, seen = self.prediction(after).split([sizes.prediction_size, sizes.outcome], dim=1)
        return after, before + seen, outlooks

    def predict(self, states: Tensor) -> Tensor:
        outlooks: Tensor = self.prediction(states)[:, : self.sizes.prediction_size]
        return outlooks

    def infer_start(self, inputs: Inputs) -> tuple[Array, Array]:
        if not self.fused:
            return super().infer_start(inputs)
        states = inputs.numbers
        if self._latent:
            learned = self.representation.infer(states)
            _standardise(
                states := np.concatenate([states[:, : self._kept], learned], 1), self._kept
            )
        return states, self.prediction.infer(states)

    def infer_step(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        if not self.fused:
            return super().infer_step(states, actions)
        outputs = self.dynamics.infer(_joined(states, actions, self.sizes.actions))
        _add(after := self.shortcut.infer(states), states, outputs)
        _standardise(after, self._kept)
        outlooks = self.prediction.infer(after)  # Its last columns are left on.
        return (
            after,
            outputs[:, self.state_size :] + outlooks[:, self.sizes.prediction_size :],
            outlooks,
        )


def standardised(states: Tensor) -> Tensor:
    """Each row of `states`, moved to mean 0 and variance 1."""
    return nn.functional.layer_norm(states, states.shape[1:], eps=_EPSILON)


def _array(tensor: Tensor) -> Array:
    return tensor.float().contiguous().numpy(force=True)


@kernel
def _standardise(states: Array, first: int) -> None:
    """`standardised` in place, from the column `first` on."""
    width = states.shape[1] - first
    for row in range(len(states) if width else 0):
        total = squares = 0.0
        for i in range(first, first + width):
            total, squares = total + states[row, i], squares + np.float64(states[row, i]) ** 2
        mean = total / width
        scale = np.float32(1 / np.sqrt(squares / width - mean * mean + _EPSILON))
        for i in range(first, first + width):
            states[row, i] = (states[row, i] - np.float32(mean)) * scale


@kernel
def _add(after: Array, states: Array, changes: Array) -> None:
    most = np.float32(_LARGEST)
    for row in range(len(after)):
        for i in range(after.shape[1]):
            total = states[row, i] + after[row, i] + changes[row, i]
            after[row, i] = most if total > most else -most if total < -most else total


@kernel
def _joined(states: Array, actions: Array, width: int) -> Array:
    inputs = np.zeros((len(states), states.shape[1] + width), np.float32)
    for row in range(len(states)):
        for i in range(states.shape[1]):
            inputs[row, i] = states[row, i]
        inputs[row, states.shape[1] + actions[row]] = 1
    return inputs
