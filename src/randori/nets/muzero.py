"""MuZero's networks: representation, dynamics and prediction.

A hidden state is [row, ...]. Its learned part is standardised in each row, so that unrolling keeps
its scale. The heads of the prediction come packed in one matrix, as do those of the dynamics, so
that each takes one multiplication. `HeadSizes` is the one description of that packing.

Where moves have chance in them, the dynamics give an afterstate, and each of the `ChanceCodes`
makes one outcome of it.
"""

import abc
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.nets.chance_codes import ChanceCodes, Outcomes, SampledOutcome
from randori.nets.encoders import Encoder
from randori.nets.mlp import MLP
from randori.nets.network import Inputs

_EPSILON = 1e-5
_RIDGE = 1.0
MAX_KEPT_FEATURES = 512  # Features that a state may hold as they are.
_MAX_FEATURE = 1e6  # Of such a feature, however deep a search goes.


class PredictionHeads(NamedTuple):
    """What the prediction says of a state. Seats are in turn order, from the one to move."""

    policy_logits: Tensor  # [row, action]
    value_logits: Tensor  # [row, seat * bin]


class DynamicsHeads(NamedTuple):
    """What the dynamics say of a move. Seats are in turn order, from the one that made it."""

    reward_logits: Tensor  # [row, seat * bin]
    mover_logits: Tensor  # [row, seat + 1] of who moves next. The last is no one: the game is over.


class HeadSizes(NamedTuple):
    """The sizes of the network's outputs in one game."""

    actions: int
    seats: int
    bins: int
    has_dynamics: bool  # False where the real rules stand in for them.
    chance_codes: int = 0

    @property
    def prediction(self) -> int:
        """The width of the packed `PredictionHeads`."""
        return self.actions + self.seats * self.bins

    @property
    def dynamics(self) -> int:
        """The width of the packed `DynamicsHeads`, or 0 without them."""
        return self.seats * self.bins + self.seats + 1 if self.has_dynamics else 0

    def unpack_prediction(self, logits: Tensor) -> PredictionHeads:
        """The heads in `logits` [row, prediction]."""
        return PredictionHeads(*logits.split([self.actions, self.seats * self.bins], 1))

    def unpack_dynamics(self, logits: Tensor) -> DynamicsHeads:
        """The heads in `logits` [row, dynamics]."""
        return DynamicsHeads(*logits.split([self.seats * self.bins, self.seats + 1], 1))


class MuZeroNetwork(nn.Module, abc.ABC):
    """The interface of the three networks. The inferences use arrays and no gradients."""

    sizes: HeadSizes
    state_size: int  # How many numbers a state has.
    fused = False  # Whether all of it runs on the compiled kernels.
    chance: ChanceCodes | None

    @abc.abstractmethod
    def represent(self, inputs: Inputs) -> Tensor:
        """The hidden states of `inputs`."""

    @abc.abstractmethod
    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The states after `actions` [row], the dynamics logits, and the prediction logits."""

    @abc.abstractmethod
    def afterstates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """What `actions` [row] alone make of `states`, not yet normalised, and dynamics logits."""

    @abc.abstractmethod
    def normalised(self, states: Tensor) -> Tensor:
        """The hidden states for these results of the dynamics, which may be flat."""

    @abc.abstractmethod
    def predict(self, states: Tensor) -> Tensor:
        """The packed prediction logits of `states`."""

    @abc.abstractmethod
    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights, for the parts that did not draw their own when they were built."""

    def fit_linear_dynamics(self, transitions: Iterable[tuple[Inputs, Inputs]]) -> None:
        """Initialise the dynamics from inputs before and after some moves, if that helps."""

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(self.parameters()).device

    def tensor(self, array: Array | Tensor) -> Tensor:
        """`array` on the network's device. It is a tensor already when the network is traced."""
        if isinstance(array, Tensor):
            return array
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def initial_inference(self, inputs: Inputs) -> tuple[Array, Array]:
        """The hidden states of `inputs`, and their packed prediction logits."""
        with torch.no_grad():
            states = self.represent(inputs)
            return _array(states), _array(self.predict(states))

    def recurrent_inference(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        """What `advance` gives. Any columns past the prediction logits are to be ignored."""
        with torch.no_grad():
            after, dynamics_logits, prediction_logits = self.advance(
                self.tensor(states), self.tensor(actions)
            )
            return _array(after), _array(dynamics_logits), _array(prediction_logits)

    def outcomes(self, states: Tensor, actions: Tensor) -> Outcomes:
        """All that may follow `actions` [row], in a network with chance codes."""
        assert self.chance is not None
        outcomes: Outcomes = self.chance(*self._chance_inputs(states, actions))
        return outcomes

    def chance_inference(
        self, states: Array, actions: Array, draws: Array
    ) -> tuple[SampledOutcome, Array]:
        """The outcomes of `actions` under `draws` [row], and their packed prediction logits."""
        assert self.chance is not None
        with torch.no_grad():
            parts = self._chance_inputs(self.tensor(states), self.tensor(actions))
            inputs, afterstates, dynamics_logits = map(_array, parts)
            outcome = self.chance.sample(inputs, afterstates, dynamics_logits, draws)
            after = self.normalised(self.tensor(outcome.states))
            return outcome._replace(states=_array(after)), _array(self.predict(after))

    def _chance_inputs(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        afterstates, dynamics_logits = self.afterstates(states, actions)
        afterstates = afterstates.flatten(1)
        inputs = torch.cat([afterstates, states.flatten(1), self.one_hot(actions)], dim=1)
        return inputs, afterstates, dynamics_logits

    def _add_chance_codes(self) -> None:
        sizes, size = self.sizes, self.state_size
        arguments = sizes.chance_codes, 2 * size + sizes.actions, size, sizes.dynamics, sizes.seats
        self.chance = ChanceCodes(*arguments) if sizes.chance_codes else None

    def one_hot(self, actions: Tensor) -> Tensor:
        """`actions` [row] as floats [row, action]."""
        return (actions[..., None] == torch.arange(self.sizes.actions, device=self.device)).float()


class MLPMuZero(MuZeroNetwork):
    """Networks made of MLPs. A state is the input features, if few, then `latent` learned ones.

    An MLP is slow to find a board's cells again once they have been mixed. Kept apart, they also
    give the consistency loss a target that cannot drift. The dynamics are a linear map, which can
    turn a board round for the next mover, plus an MLP. The prediction network adds to the dynamics
    logits, since a win is far easier to see after the move than before it. With chance codes,
    their heads do that.
    """

    def __init__(
        self,
        features: int,
        sizes: HeadSizes,
        hidden: tuple[int, ...],
        dynamics_hidden: tuple[int, ...],
        latent: int,
        activation: str,
        encoder: Encoder | None,
    ) -> None:
        super().__init__()
        self.sizes = sizes
        self.encoder = encoder
        self._latent = latent
        self._kept = (
            features if (encoder is None and features <= MAX_KEPT_FEATURES) or not latent else 0
        )
        self.state_size = size = self._kept + latent
        if latent:
            self.representation = MLP([features, *dynamics_hidden[:1], latent], activation)
        outputs = sizes.prediction + (0 if sizes.chance_codes else sizes.dynamics)
        self.prediction = MLP([size, *hidden, outputs], activation)
        if sizes.has_dynamics:
            self.shortcut = MLP([size, size], activation)
            widths = [size + sizes.actions, *dynamics_hidden, size + sizes.dynamics]
            self.dynamics = MLP(widths, activation)
        self._add_chance_codes()
        own = [*self.children(), *(self.chance.children() if self.chance else ())]
        self._parts = [part for part in own if isinstance(part, MLP)]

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
                part.initialise(generator, zero_last_layer=name != "representation")
        if self.chance is not None:
            self.chance.initialise(generator)

    def fit_linear_dynamics(self, transitions: Iterable[tuple[Inputs, Inputs]]) -> None:
        """Fit the linear map by ridge regression, unless it has been trained already.

        Left to gradients, the MLP takes on that job, and its units go linear for good.
        """
        kept = self._kept
        if self.encoder is not None or not kept or self.shortcut.weights.any():
            return
        pairs = [(before.features, after.features) for before, after in transitions]
        before, after = (np.concatenate(each, dtype=float) for each in zip(*pairs, strict=True))
        regressors = np.pad(before, [(0, 0), (0, 1)], constant_values=1)
        gram = regressors.T @ regressors + _RIDGE * np.eye(kept + 1)
        solution = np.linalg.lstsq(gram, regressors.T @ (after - before))[0]
        fit = self.tensor(solution.astype(np.float32))
        with torch.no_grad():
            ((matrix, bias),) = self.shortcut.layers()
            matrix[:kept, :kept], bias[:kept] = fit[:-1], fit[-1]

    def represent(self, inputs: Inputs) -> Tensor:
        features = self.tensor(inputs.features)
        if self.encoder is not None:
            features = self.encoder(features, [self.tensor(each) for each in inputs.images])
        if not self._latent:
            return features
        learned = standardised(self.representation(features))
        return torch.cat([features[:, : self._kept], learned], dim=1)

    def advance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = self.sizes
        afterstates, logits_before = self.afterstates(states, actions)
        after = self.normalised(afterstates)
        prediction_logits, logits_after = self.prediction(after).split(
            [sizes.prediction, sizes.dynamics], dim=1
        )
        return after, logits_before + logits_after, prediction_logits

    def afterstates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.dynamics(torch.cat([states, self.one_hot(actions)], dim=1))
        changes, dynamics_logits = outputs.split([self.state_size, self.sizes.dynamics], dim=1)
        return states + self.shortcut(states) + changes, dynamics_logits

    def normalised(self, states: Tensor) -> Tensor:
        states = states.clamp(-_MAX_FEATURE, _MAX_FEATURE)
        if not self._latent:
            return states
        kept, learned = states.split([self._kept, self._latent], dim=1)
        return torch.cat([kept, standardised(learned)], dim=1)

    def predict(self, states: Tensor) -> Tensor:
        prediction_logits: Tensor = self.prediction(states)[:, : self.sizes.prediction]
        return prediction_logits

    def initial_inference(self, inputs: Inputs) -> tuple[Array, Array]:
        if not self.fused:
            return super().initial_inference(inputs)
        states = inputs.features
        if self._latent:
            learned = self.representation.infer(states)
            states = np.concatenate([states[:, : self._kept], learned], 1)
            _standardise(states, self._kept)
        return states, self.prediction.infer(states)

    def recurrent_inference(self, states: Array, actions: Array) -> tuple[Array, Array, Array]:
        if not self.fused:
            return super().recurrent_inference(states, actions)
        outputs = self.dynamics.infer(_with_one_hot(states, actions, self.sizes.actions))
        after = self.shortcut.infer(states)
        _add_clamped(after, states, outputs)
        _standardise(after, self._kept)
        prediction_logits = self.prediction.infer(after)
        dynamics_logits = (
            outputs[:, self.state_size :] + prediction_logits[:, self.sizes.prediction :]
        )
        return after, dynamics_logits, prediction_logits

    def chance_inference(
        self, states: Array, actions: Array, draws: Array
    ) -> tuple[SampledOutcome, Array]:
        if self.chance is None or not self.fused:
            return super().chance_inference(states, actions, draws)
        moves = _with_one_hot(states, actions, self.sizes.actions)
        outputs = self.dynamics.infer(moves)
        afterstates = states + self.shortcut.infer(states) + outputs[:, : self.state_size]
        inputs = np.concatenate([afterstates, moves], axis=1)
        outcome = self.chance.sample(inputs, afterstates, outputs[:, self.state_size :], draws)
        after = outcome.states.clip(-_MAX_FEATURE, _MAX_FEATURE, out=outcome.states)
        _standardise(after, self._kept)
        return outcome, self.prediction.infer(after)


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
            total += states[row, i]
            squares += np.float64(states[row, i]) ** 2
        mean = total / width
        scale = np.float32(1 / np.sqrt(squares / width - mean * mean + _EPSILON))
        for i in range(first, first + width):
            states[row, i] = (states[row, i] - np.float32(mean)) * scale


@kernel
def _add_clamped(after: Array, states: Array, changes: Array) -> None:
    """Add `states` and the first columns of `changes` to `after`, up to ±`_MAX_FEATURE`."""
    limit = np.float32(_MAX_FEATURE)
    for row in range(len(after)):
        for i in range(after.shape[1]):
            total = states[row, i] + after[row, i] + changes[row, i]
            after[row, i] = limit if total > limit else -limit if total < -limit else total


@kernel
def _with_one_hot(states: Array, actions: Array, width: int) -> Array:
    """Each state, followed by its action as a one-hot of `width`."""
    inputs = np.zeros((len(states), states.shape[1] + width), np.float32)
    for row in range(len(states)):
        for i in range(states.shape[1]):
            inputs[row, i] = states[row, i]
        inputs[row, states.shape[1] + actions[row]] = 1
    return inputs
