"""Encoders, which turn images into the flat features that an MLP reads."""

import abc
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.nets.convolution import Conv2d
from randori.nets.network import Inputs, Network, orthogonal
from randori.nets.precision import MixedPrecision
from randori.nets.thread_count import one_thread


class _Conv(NamedTuple):
    """The shape of one convolution."""

    channels: int
    kernel: int
    stride: int
    padding: int


# The convolutions of each size of network, and the features of the dense layer after them.
_LARGE = [_Conv(32, 8, 4, 0), _Conv(64, 4, 2, 0), _Conv(64, 3, 1, 0)], 512  # Mnih et al., 2015
_SMALL = [_Conv(16, 3, 1, 1), _Conv(32, 3, 2, 1)], 128
_HALVING = _Conv(64, 3, 2, 1)  # Repeated after those, until at most `_MAX_POSITIONS` are left.
_MAX_POSITIONS = 100
_MIN_LARGE_SIDE = 36  # Where the large layers leave one position.
# So few images take under a millisecond. More threads would gain little, and would compete with
# the subprocesses that step the environments.
_MAX_ONE_THREAD_ROWS = 8
_MAX_DEVIATIONS = 64  # Far enough out that rare codes stay distinct.


@dataclass
class ImageSpec:
    """The shape of one image input, and how its values are scaled.

    The scaling is an observation statistic and not a weight, so it is not in a `state_dict`. A copy
    of a network must therefore `share_image_scaling`.
    """

    channels: int
    height: int
    width: int
    max_value: int
    # Float32 [channel] each, if the values are standardised and not divided by `max_value`.
    mean_and_scale: tuple[Array, Array] | None = None
    # Float32 [channel, 256] what each value is replaced by before it is standardised, if anything.
    levels: Array | None = None
    _uploaded: dict[str, tuple[Array, Tensor]] = field(default_factory=dict, compare=False)

    def floats(self, images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Uint8 `images` [row, height, width, channel] as floats [row, channel, height, width].

        Channels stay last in memory, where convolutions are fastest.
        """
        if self.mean_and_scale is None:
            return images.to(dtype).mul_(1 / self.max_value).permute(0, 3, 1, 2)
        device = images.device
        if self.levels is None:
            values = images.float()
        else:
            offsets = 256 * torch.arange(self.channels, device=device)
            values = self._tensor("levels", self.levels, images).ravel()[images.long() + offsets]
        mean = self._tensor("mean", self.mean_and_scale[0], images)
        scale = self._tensor("scale", self.mean_and_scale[1], images)
        standardised = values.sub_(mean).div_(scale).clamp_(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        return standardised.permute(0, 3, 1, 2)

    def _tensor(self, name: str, array: Array, like: Tensor) -> Tensor:
        """`array` on the device of `like`. It is copied there only when it has been replaced."""
        if like.is_cpu:
            return torch.tensor(array)
        if name not in self._uploaded or self._uploaded[name][0] is not array:
            self._uploaded[name] = array, torch.tensor(array, device=like.device)
        return self._uploaded[name][1]


class Encoder(MixedPrecision, abc.ABC):
    """A module that turns observations into `features` numbers. Policy and value share one."""

    features: int

    @abc.abstractmethod
    def forward(self, features: Tensor, images: Sequence[Tensor], /) -> Tensor:
        """Features [row, feature] from the flat part and the images of `Inputs`."""

    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights, unless it drew its own when it was built."""


class Convolutions(Encoder):
    """A convolutional network for each image. The `flat_features` pass through unchanged."""

    def __init__(self, flat_features: int, image_specs: Sequence[ImageSpec]) -> None:
        super().__init__()
        self.image_specs = image_specs
        stacks = [_conv_stack(spec) for spec in image_specs]
        self.stacks = nn.ModuleList(stack for stack, _ in stacks)
        self.features = flat_features + sum(features for _, features in stacks)

    def initialise(self, generator: np.random.Generator) -> None:
        with torch.no_grad():
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    weight = layer.weight
                    matrix = orthogonal(generator, len(weight), weight[0].numel(), math.sqrt(2))
                    weight.copy_(matrix.reshape(weight.shape))
                    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, features: Tensor, images: Sequence[Tensor], /) -> Tensor:
        parts = zip(self.stacks, self.image_specs, images, strict=True)
        dtype = torch.bfloat16 if self.in_bfloat16 else torch.float32
        with self.autocast(features):
            encoded = [stack(spec.floats(batch, dtype)).float() for stack, spec, batch in parts]
        return torch.cat([features, *encoded], 1)


def share_image_scaling(copy: nn.Module, original: nn.Module) -> None:
    """Make `copy`, such as a target network, always scale images as `original` does.

    Flat features are standardised before any network reads them, but images stay uint8 until they
    are inside one. Without this, equal weights would give different outputs for the same `Inputs`.
    """
    for own, source in zip(copy.modules(), original.modules(), strict=True):
        if isinstance(own, Convolutions) and isinstance(source, Convolutions):
            own.image_specs = source.image_specs


class _Flatten(nn.Module):
    """A flattening layer that keeps channels last, as they are in memory, to save a copy."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.permute(0, 2, 3, 1).flatten(1)


def _conv_stack(spec: ImageSpec) -> tuple[nn.Sequential, int]:
    """The layers for one image, and how many features they give."""
    channels = spec.channels
    sides = [spec.height, spec.width]
    convolutions, features = _LARGE if min(sides) >= _MIN_LARGE_SIDE else _SMALL
    remaining = list(convolutions)
    layers: list[nn.Module] = []
    while remaining or math.prod(sides) > _MAX_POSITIONS:
        conv = remaining.pop(0) if remaining else _HALVING
        layers += [Conv2d(channels, *conv), nn.ReLU(inplace=True)]
        channels = conv.channels
        sides = [(side + 2 * conv.padding - conv.kernel) // conv.stride + 1 for side in sides]
    dense = nn.Linear(channels * math.prod(sides), features)
    return nn.Sequential(*layers, _Flatten(), dense, nn.ReLU(inplace=True)), features


class EncodingNetwork(Network):
    """A `Network` whose parts read the features that an `encoder` makes, or else the flat ones."""

    encoder: Encoder | None

    def features(self, inputs: Inputs) -> Tensor:
        """The features [row, feature]."""
        flat = self.tensor(inputs.features)
        if self.encoder is None:
            return flat
        features: Tensor = self.encoder(flat, [self.tensor(each) for each in inputs.images])
        return features

    def infer_features(self, inputs: Inputs) -> Array:
        """`features`, without gradients."""
        if self.encoder is None:
            return inputs.features
        is_brief = isinstance(self.encoder, Convolutions) and len(inputs) <= _MAX_ONE_THREAD_ROWS
        with torch.no_grad(), one_thread() if is_brief else contextlib.nullcontext():
            return self.features(inputs).numpy(force=True)
