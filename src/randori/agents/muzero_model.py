"""A MuZero network, with what connects it to a game.

That is the preprocessing of observations, the support that values are predicted on, and the
flattening of discrete actions with any number of parts into the one choice that a search needs.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from randori.agents.codecs import ActionCodec, ObservationCodec
from randori.agents.network_config import (
    build_module,
    example_inputs,
    module_arguments,
    require_network_fits,
    seeded,
)
from randori.agents.preprocessing import FramePreprocessor
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs import spaces
from randori.envs.env import SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.maths.support import Support
from randori.nets.encoders import Convolutions
from randori.nets.muzero import HeadSizes, MLPMuZero, MuZeroNetwork
from randori.nets.network import Inputs, max_rows
from randori.nets.resnet import CustomMuZero, ResNet

VERSIONS = itertools.count()
_MAX_MOVES = 20_000
_MAX_COMBINED_MOVES = 1024  # Where an action has several parts.
_MIN_WORK_TO_SPLIT = 16_000_000  # Rows times weights, for which a second thread helps.


class FlatActionSpace:
    """A discrete action space as one list of moves, each of which is a value for every part.

    Moves are counted from 0, with the last part changing fastest.
    """

    def __init__(self, spec: SpaceSpec) -> None:
        self._spec = spec
        self._codec = ActionCodec(spec)
        if self._codec.gaussians:
            raise UsageError(
                "Tree search needs discrete actions, and these are continuous. Use `ppo` or "
                "`impala`."
            )
        self.count = math.prod(spec.choices)
        limit = _MAX_MOVES if len(spec.choices) == 1 else _MAX_COMBINED_MOVES
        if self.count > limit:
            count = f"{self.count:,}" if self.count < 10**12 else "over a trillion"
            raise UsageError(
                f"This action space has {count} actions, and tree search supports {limit:,} at "
                "most. Use `ppo` or `impala`."
            )
        varied = [count for count in spec.choices if count > 1] or [1]
        self._parts = np.zeros((self.count, len(spec.choices)), np.int64)  # [move, part]
        if self.count > 1:
            self._parts[:, np.array(spec.choices) > 1] = (
                np.indices(varied).reshape(len(varied), -1).T
            )
        self._strides = self.count // np.cumprod(spec.choices)
        self._columns = self._parts + spec.edges[:-1]  # Of a mask.
        self._actions = self._codec.decode(self._parts)

    def legal(self, masks: Array | None, rows: int) -> Array:
        """The mask [row, move] of moves whose every part is legal under `masks` [row, action]."""
        if masks is None:
            return np.ones((rows, self.count), bool)
        return masks if len(self._strides) == 1 else np.asarray(masks[:, self._columns].all(axis=2))

    def actions(self, moves: Array) -> Array:
        """The environment's own actions [row, ...] for `moves` [row]."""
        return self._actions[moves]

    def of(self, actions: Array) -> Array:
        """The moves [row] that `actions` [row, ...] are."""
        return np.asarray(self._spec.indices(actions) @ self._strides)

    def by_choice(self, probs: Array) -> object:
        """Each part's own probabilities under `probs` [move], nested as the space is."""
        weights = probs.astype(float).repeat(len(self._strides))
        return self._codec.by_choice(np.bincount(self._columns.ravel(), weights))


@dataclass(frozen=True)
class MuZeroConfig:
    """The network's architecture. Each field but the first is the setting of the same name."""

    dynamics: bool  # Whether it learns the rules, or is given the real ones.
    architecture: str
    hidden: tuple[int, ...]
    dynamics_hidden: tuple[int, ...]
    latent: int
    activation: str
    channels: int
    blocks: int
    bins: int
    normalise_observations: bool
    image_size: int | None
    greyscale: bool
    network: str | None
    network_args: dict[str, Any] = field(default_factory=dict)
    frames: int = 1
    chance_codes: int = 0

    @property
    def code(self) -> str | None:
        """The user's code that building this network runs, if any."""
        return self.network


class MuZeroModel:
    """The network for a game whose seats are all in `group`, with its inputs and outputs.

    The model input is all that the network reads at a turn, as a row of `input_dtype`: "view" is
    the preprocessed observation, "recent" the mover's latest moves, counted from 1 with 0 for none,
    and "seat" the mover. A memory holds those moves, and then the preprocessor's frames.
    """

    def __init__(self, group: SeatGroup, config: MuZeroConfig, seed: int = 0) -> None:
        self.group = group
        self.design = config
        self.version = next(VERSIONS)  # Whoever loads other weights gives it a new one.
        self.seats = len(group.seats)
        self.moves = FlatActionSpace(group.actions)
        self.preprocessor = FramePreprocessor(
            group.observations, config.frames, config.image_size, config.greyscale
        )
        self.observations = ObservationCodec(
            self.preprocessor.form,
            config.normalise_observations,
            unit_images=config.code is not None,
        )
        self.support = Support(config.bins)
        self._recent = config.frames - 1
        self.memory_size = self._recent + self.preprocessor.memory_size
        parts = [
            ("view", self.preprocessor.form.type),
            ("recent", "i4", (self._recent,)),
            ("seat", "i4"),
        ]
        self.input_dtype = np.dtype(parts, align=True)
        # One-hots of the recent moves and of the seat, which follow the observation's features.
        self._context = self._recent * self.moves.count + (self.seats if self.seats > 1 else 0)
        with seeded(seed):
            self.network = self._build()
        self.weight_count = sum(each.numel() for each in self.network.parameters())

    def preprocess(
        self, observations: Array, memory: Array | None, seats: Array
    ) -> tuple[Array, Array]:
        """The model input [row], and the next memory, which `record_moves` must complete."""
        if memory is None:
            memory = np.zeros((len(seats), self.memory_size), np.float32)
        model_input = np.zeros(len(seats), self.input_dtype)
        model_input["view"], frames = self.preprocessor.preprocess(
            observations, memory[:, self._recent :]
        )
        model_input["seat"] = seats
        if not self._recent:
            return model_input, memory
        model_input["recent"] = recent = memory[:, : self._recent].clip(0, self.moves.count)
        return model_input, np.concatenate([np.roll(recent, -1, axis=1), frames], axis=1)

    def record_moves(self, memory: Array, moves: Array) -> Array:
        """The `memory` that `preprocess` gave, with the `moves` [row] that were then made."""
        if self._recent:
            memory[:, self._recent - 1] = moves + 1
        return memory

    def inputs(self, model_input: Array) -> Inputs:
        """The features and images that the network reads."""
        features, images = self.observations.encode(model_input["view"])
        if self._context:
            rows = np.arange(len(model_input))
            context = np.zeros((len(model_input), self._context), "f4")
            for age, moves in enumerate(model_input["recent"].T):
                context[rows, age * self.moves.count + (moves - 1).clip(0)] = moves > 0
            if self.seats > 1:
                context[rows, self._context - self.seats + model_input["seat"]] = 1
            features = np.concatenate([features, context], axis=1)
        return Inputs(features, images, features[:, :0])

    def decode(
        self, prediction_logits: Array, movers: Array, legal: Array | None
    ) -> tuple[Array, Array]:
        """The priors' logits [row, move], and the values [row, seat] in the game's reward units."""
        logits = prediction_logits[:, : self.moves.count]
        logits = logits.copy() if legal is None else np.where(legal, logits, np.float32(-np.inf))
        return logits, self.support.read(prediction_logits, self.moves.count, self.seats, movers)

    def evaluate(self, model_input: Array, legal: Array | None = None) -> tuple[Array, Array]:
        """What `decode` gives for any number of rows, with no search."""
        size = max_rows(bool(self.observations.image_specs) or not self.network.fused)
        chunks = (model_input[first : first + size] for first in range(0, len(model_input), size))
        prediction_logits = [
            self.network.initial_inference(self.inputs(chunk))[1] for chunk in chunks
        ]
        return self.decode(np.concatenate(prediction_logits), model_input["seat"], legal)

    def turn_order(self, movers: Array) -> Array:
        """The seats [..., place] in order of play, from `movers` [...]."""
        return (movers[..., None] + np.arange(self.seats)) % self.seats

    def should_use_two_threads(self, rows: int) -> bool:
        """Whether kernels would be busy for so long with `rows` that a second thread helps."""
        return self.network.fused and rows > 1 and rows * self.weight_count >= _MIN_WORK_TO_SPLIT

    def _build(self) -> MuZeroNetwork:
        config, codec, count = self.design, self.observations, self.moves.count
        features = codec.features + self._context
        sizes = HeadSizes(count, self.seats, config.bins, config.dynamics, config.chance_codes)
        if config.network is not None:
            offered = module_arguments(codec, self.group) | {"actions": count}
            body = build_module("network", config.network, offered, config.network_args)
        elif config.architecture == "resnet":
            if self.preprocessor.form.nested or len(self.group.observations.leaves[0].shape) < 2:
                raise UsageError(
                    "`resnet` needs observations that are planes or an image, not "
                    f"{spaces.show(self.group.observation_space)}. Set `architecture` to mlp."
                )
            shape = codec.shapes()
            if len(shape) < 2:
                raise UsageError("`resnet` needs a Box of numbers. Set `architecture` to mlp.")
            require_network_fits(54 * config.blocks * config.channels**2, "`channels` or `blocks`")
            body = ResNet(shape, sizes, config.channels, config.blocks)
        else:
            encoder = Convolutions(features, codec.image_specs) if codec.image_specs else None
            features = features if encoder is None else encoder.features
            towers = config.hidden, config.dynamics_hidden
            size = features + config.latent + count
            weights = sum(int(np.dot([size, *each], [*each, size])) for each in towers)
            require_network_fits(weights + (0 if config.latent else size**2), "`hidden`")
            return MLPMuZero(features, sizes, *towers, config.latent, config.activation, encoder)
        return CustomMuZero(
            body, codec.arrange, self._context, sizes, example_inputs(codec, features)
        )
