"""Encoders make flat features from observations that a perceptron should not read directly."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.nets.network import orthogonal

# (channels, kernel, stride, padding) of each layer, and the features at the end.
_LARGE = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512  # Mnih et al., 2015
_SMALL = [(16, 3, 1, 1), (32, 3, 2, 1)], 128
_HALVING = (64, 3, 2, 1)
_MIN_LARGE_SIDE = 36  # Where the large layers leave one position.
_MAX_POSITIONS = 100
_MAX_STANDARD = 64  # Far enough out that rare codes stay distinct.


@dataclass
class ImageSpec:
    """The form of one image input, and how its values are scaled."""

    channels: int
    height: int
    width: int
    brightest: int
    # Float32 [channel] each, if the values are standardised and not divided by `brightest`.
    mean_and_scale: tuple[Array, Array] | None = None

    def floats(self, images: Tensor) -> Tensor:
        """Uint8 `images` [row, height, width, channel] as floats [row, channel, height, width].

        Channels stay last in memory, where convolutions are fastest.
        """
        if self.mean_and_scale is None:
            return images.float().mul_(1 / self.brightest).permute(0, 3, 1, 2)
        mean, scale = (torch.tensor(each, device=images.device) for each in self.mean_and_scale)
        standard = images.float().sub_(mean).div_(scale).clamp_(-_MAX_STANDARD, _MAX_STANDARD)
        return standard.permute(0, 3, 1, 2)


class Encoder(nn.Module, abc.ABC):
    """Policy and value share it."""

    features: int

    @abc.abstractmethod
    def forward(self, numbers: Tensor, images: Sequence[Tensor]) -> Tensor:
        """Features [row, feature] from the two kinds of `Inputs`."""

    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights, unless it drew its own when it was built."""


class Convolutions(Encoder):
    """A convolutional network for each image. The `numbers` pass by unchanged."""

    def __init__(self, numbers: int, pictures: Sequence[ImageSpec]) -> None:
        super().__init__()
        self._pictures = pictures
        stacks = [_stack(picture) for picture in pictures]
        self.stacks = nn.ModuleList(stack for stack, _ in stacks)
        self.features = numbers + sum(features for _, features in stacks)

    def initialise(self, generator: np.random.Generator) -> None:
        with torch.no_grad():
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    weight = layer.weight
                    matrix = orthogonal(generator, len(weight), weight[0].numel(), math.sqrt(2))
                    weight.copy_(matrix.reshape(weight.shape))
                    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, numbers: Tensor, images: Sequence[Tensor]) -> Tensor:
        each = zip(self.stacks, self._pictures, images, strict=True)
        return torch.cat([numbers, *(stack(form.floats(image)) for stack, form, image in each)], 1)


class _Flatten(nn.Module):
    """In the order of memory, which saves a copy."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)


def _stack(picture: ImageSpec) -> tuple[nn.Sequential, int]:
    channels, sides = picture.channels, [picture.height, picture.width]
    planned, features = _LARGE if min(sides) >= _MIN_LARGE_SIDE else _SMALL
    plan, layers = list(planned), list[nn.Module]()
    while plan or math.prod(sides) > _MAX_POSITIONS:
        wide, kernel, stride, padding = plan.pop(0) if plan else _HALVING
        layers += [nn.Conv2d(channels, wide, kernel, stride, padding), nn.ReLU(inplace=True)]
        channels, sides = wide, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    dense = nn.Linear(channels * math.prod(sides), features)
    return nn.Sequential(*layers, _Flatten(), dense, nn.ReLU(inplace=True)), features
