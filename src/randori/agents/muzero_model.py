"""All that lies between a game and the network that guides a search of it.

Discrete actions with any number of parts, as the one flat choice that a search needs.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from randori.agents.codecs import ActionCodec, ObservationCodec
from randori.agents.network_config import (
    build_module,
    example_of,
    offered_for,
    require_modest,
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
from randori.nets.muzero import MLPMuZero, MuZeroNetwork, Sizes
from randori.nets.network import Inputs, max_rows
from randori.nets.resnet import CustomMuZero, ResNet

_MAX_MOVES, _MAX_COMBINED = 20_000, 1024


class FlatActionSpace:
    """A move is a value for every part. They are counted from 0, with the last part fastest."""

    def __init__(self, form: SpaceSpec) -> None:
        self._form, self._codec = form, ActionCodec(form)
        if self._codec.gaussians:
            raise UsageError("A search cannot list continuous actions. Use `ppo` or `impala`.")
        self.count = math.prod(form.choices)
        if self.count > (most := _MAX_MOVES if len(form.choices) == 1 else _MAX_COMBINED):
            count = f"{self.count:,}" if self.count < 10**12 else "over a trillion"
            raise UsageError(
                f"These actions make {count} moves, and a search takes {most:,} at most. Use `ppo` "
                "or `impala`."
            )
        varied = [count for count in form.choices if count > 1] or [1]
        self._parts = np.zeros((self.count, len(form.choices)), np.int64)  # [move, part]
        if self.count > 1:
            self._parts[:, np.array(form.choices) > 1] = (
                np.indices(varied).reshape(len(varied), -1).T
            )
        self._strides = self.count // np.cumprod(form.choices)
        self._columns = self._parts + form.edges[:-1]  # Of a mask.
        self._actions = self._codec.decode(self._parts)

    def legal(self, masks: Array | None, rows: int) -> Array:
        """[row, move] true where every part is legal under `masks` [row, action]."""
        if masks is None:
            return np.ones((rows, self.count), bool)
        return masks if len(self._strides) == 1 else np.asarray(masks[:, self._columns].all(axis=2))

    def actions(self, moves: Array) -> Array:
        """The environment's own actions [row, ...] for `moves` [row]."""
        return self._actions[moves]

    def of(self, actions: Array) -> Array:
        """The moves [row] that `actions` [row, ...] are."""
        return np.asarray(self._form.indices(actions) @ self._strides)

    def by_choice(self, odds: Array) -> object:
        """Each part's own probabilities under `odds` [move], nested as the space is."""
        weights = odds.astype(float).repeat(len(self._strides))
        return self._codec.by_choice(np.bincount(self._columns.ravel(), weights))


_WORTH_A_THREAD = 16_000_000  # Rows times weights.


@dataclass(frozen=True)
class MuZeroConfig:
    """Each field but the first is the setting of the same name."""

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

    @property
    def code(self) -> str | None:
        """The user's code that building this network runs, if any."""
        return self.network


class MuZeroModel:
    """For a game whose seats are all in `group`.

    A sight is all that the network reads at a turn: the lens's `view`, the mover's `recent` moves
    counted from 1 with 0 for none, and its `seat`. A memory holds those moves, then the lens's own.
    """

    def __init__(self, group: SeatGroup, design: MuZeroConfig, seed: int = 0) -> None:
        self.group, self.design, self.seats = group, design, len(group.seats)
        self.moves = FlatActionSpace(group.actions)
        self.preprocessor = FramePreprocessor(
            group.observations, design.frames, design.image_size, design.greyscale
        )
        self.observations = ObservationCodec(
            self.preprocessor.form,
            design.normalise_observations,
            unit_images=design.code is not None,
        )
        self.support = Support(design.bins)
        self._recent = design.frames - 1
        self.memory_size = self._recent + self.preprocessor.memory_size
        parts = [
            ("view", self.preprocessor.form.type),
            ("recent", "i4", (self._recent,)),
            ("seat", "i4"),
        ]
        self.sight_type = np.dtype(parts, align=True)
        self._context = self._recent * self.moves.count + self.seats * (self.seats > 1)
        with seeded(seed):
            self.network = self._build()
        self.weight_count = sum(each.numel() for each in self.network.parameters())

    def look(self, observations: Array, memory: Array | None, seats: Array) -> tuple[Array, Array]:
        """The sights [row], and the next memory but for the move. Give that to `remember`."""
        if memory is None:
            memory = np.zeros((len(seats), self.memory_size), np.float32)
        sights = np.zeros(len(seats), self.sight_type)
        sights["view"], frames = self.preprocessor.look(observations, memory[:, self._recent :])
        sights["seat"] = seats
        if not self._recent:
            return sights, memory
        sights["recent"] = recent = memory[:, : self._recent].clip(0, self.moves.count)
        return sights, np.concatenate([np.roll(recent, -1, axis=1), frames], axis=1)

    def remember(self, memory: Array, moves: Array) -> Array:
        """The `memory` that `look` gave, with the `moves` [row] that were then made."""
        if self._recent:
            memory[:, self._recent - 1] = moves + 1
        return memory

    def inputs(self, sights: Array) -> Inputs:
        """What the network reads."""
        numbers, images = self.observations.encode(sights["view"])
        if self._context:
            rows, context = np.arange(len(sights)), np.zeros((len(sights), self._context), "f4")
            for age, moves in enumerate(sights["recent"].T):
                context[rows, age * self.moves.count + (moves - 1).clip(0)] = moves > 0
            if self.seats > 1:
                context[rows, self._context - self.seats + sights["seat"]] = 1
            numbers = np.concatenate([numbers, context], axis=1)
        return Inputs(numbers, images, numbers[:, :0])

    def read(self, outlooks: Array, movers: Array, legal: Array | None) -> tuple[Array, Array]:
        """The priors' logits [row, move], and the values [row, seat] in the game's reward units."""
        logits = outlooks[:, : self.moves.count]
        logits = logits.copy() if legal is None else np.where(legal, logits, np.float32(-np.inf))
        return logits, self.support.read(outlooks, self.moves.count, self.seats, movers)

    def glance(self, sights: Array, legal: Array | None = None) -> tuple[Array, Array]:
        """What `read` gives for any number of `sights`, with no search."""
        most = max_rows(bool(self.observations.pictures) or not self.network.fused)
        lots = (sights[first : first + most] for first in range(0, len(sights), most))
        outlooks = [self.network.infer_start(self.inputs(lot))[1] for lot in lots]
        return self.read(np.concatenate(outlooks), sights["seat"], legal)

    def is_worth_a_thread(self, rows: int) -> bool:
        """Whether kernels would be busy for so long with `rows` that a second thread helps."""
        return self.network.fused and rows > 1 and rows * self.weight_count >= _WORTH_A_THREAD

    def _build(self) -> MuZeroNetwork:
        design, codec, count = self.design, self.observations, self.moves.count
        values, features = self.seats * design.bins, codec.features + self._context
        sizes = Sizes(count, count + values, (values + self.seats + 1) * design.dynamics)
        if design.network is not None:
            offered = offered_for(codec, self.group) | {"actions": count}
            body = build_module("network", design.network, offered, design.network_args)
        elif design.architecture == "resnet":
            if self.preprocessor.form.nested or len(self.group.observations.leaves[0].shape) < 2:
                raise UsageError(
                    "`resnet` needs observations that are planes or an image, not "
                    f"{spaces.show(self.group.observation_space)}. Set `architecture` to mlp."
                )
            if len(shape := codec.shapes()) < 2:
                raise UsageError("`resnet` needs a Box of numbers. Set `architecture` to mlp.")
            require_modest(54 * design.blocks * design.channels**2, "`channels` or `blocks`")
            body = ResNet(shape, sizes, design.channels, design.blocks)
        else:
            encoder = Convolutions(features, codec.pictures) if codec.pictures else None
            features = features if encoder is None else encoder.features
            towers, size = (design.hidden, design.dynamics_hidden), features + design.latent + count
            weights = sum(int(np.dot([size, *each], [*each, size])) for each in towers)
            require_modest(weights + size**2 * (not design.latent), "`hidden`")
            return MLPMuZero(features, sizes, *towers, design.latent, design.activation, encoder)
        return CustomMuZero(body, codec.arrange, self._context, sizes, example_of(codec, features))
