"""What an agent does to observations before it reads them: grey, resize and stack.

This is part of the agent, and not a wrapper around the environment, so a saved agent takes the
environment's own observations wherever it plays. Earlier frames travel in its memory.
"""

import functools
from dataclasses import replace

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from randori.base.types import Array
from randori.envs import spaces
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


class FramePreprocessor:
    """Turns observations of the form `source` into views of the form `form`.

    With several `frames`, each leaf gains a first axis that runs from the oldest frame to the
    present one. An episode's first observation stands in for those before it.
    """

    def __init__(
        self, source: SpaceSpec, frames: int, image_size: int | None, greyscale: bool
    ) -> None:
        self.source, self.frames = source, frames
        self.shapes = [_new_shape(leaf, image_size, greyscale) for leaf in source.leaves]
        self._clear = frames == 1 and not any(self.shapes)
        viewed = map(self._viewed_space, source.leaves, self.shapes)
        space = source.space if self._clear else spaces.with_leaves(source.space, viewed)
        self.form = source if self._clear else SpaceSpec(space, "observation")
        # A new shape must not be taken for another kind of image, or for an image at all.
        self.form.leaves = list(
            map(self._viewed_leaf, self.form.leaves, source.leaves, self.shapes)
        )
        # The earlier frames, after one number that is 1 once there are any.
        earlier = sum(leaf.size for leaf in self.form.leaves) // frames * (frames - 1)
        self.memory_size = earlier + (frames > 1)

    def look(self, observations: Array, memory: Array) -> tuple[Array, Array]:
        """The views [row, ...] and the next memory."""
        if self._clear:
            return observations, memory
        rows = len(observations)
        views, after, first = self.form.zeros(rows), np.empty_like(memory), 1
        after[:, :1] = 1
        parts = self.source.parts(observations), self.form.parts(views)
        for leaf, shape, part, view in zip(self.source.leaves, self.shapes, *parts, strict=True):
            present = part
            if shape is not None:
                present = redrawn(torch.from_numpy(leaf.planes(part)), shape).byte().numpy()
            if self.frames == 1:
                view[...] = present
                continue
            earlier = view[:, :-1]
            columns = slice(first, first := first + int(np.prod(earlier.shape[1:])))
            earlier[...] = memory[:, columns].reshape(earlier.shape)
            fresh = memory[:, 0] == 0
            earlier[fresh] = present[fresh, None]
            view[:, -1] = present
            after[:, columns] = view[:, 1:].reshape(rows, columns.stop - columns.start)
        return views, after

    def _viewed_leaf(self, view: Leaf, leaf: Leaf, shape: tuple[int, int, int] | None) -> Leaf:
        one = shape or leaf.image
        image = one and (one[0] * self.frames, one[1], one[2])
        return replace(view, image=image, channels_last=leaf.channels_last and shape is None)

    def _viewed_space(self, leaf: Leaf, shape: tuple[int, ...] | None) -> Space[object]:
        space, stack = leaf.space, (self.frames,) * (self.frames > 1)
        whole = (*stack, *(shape or leaf.shape))
        if isinstance(space, Box) and shape:
            return Box(0, int(space.high.max()), whole, np.uint8)
        if not stack:
            return space
        if isinstance(space, Box):
            low, high = (np.broadcast_to(bound, whole).copy() for bound in (space.low, space.high))
            return Box(low, high, whole, low.dtype)
        if isinstance(space, MultiBinary):
            return MultiBinary(whole)
        counts, starts = (np.broadcast_to(a, whole) for a in (leaf.counts, leaf.starts))  # type: ignore[arg-type]
        return MultiDiscrete(counts, start=starts)


def _new_shape(leaf: Leaf, size: int | None, greyscale: bool) -> tuple[int, int, int] | None:
    """An image's channels, height and width once it is redrawn, if it must be."""
    if leaf.image is None:
        return None
    channels, height, width = leaf.image
    coloured = len(leaf.shape) > 2 and leaf.shape[-1 if leaf.channels_last else -3] == 3
    shape = channels // 3 if greyscale and coloured else channels, size or height, size or width
    return None if shape == leaf.image else shape


def redrawn(planes: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Images [row, channel, height, width] in another `shape`, as whole floats."""
    if shape[0] < planes.shape[1]:
        red, green, blue = planes.unflatten(1, (shape[0], 3)).unbind(2)
        planes = (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])
    if shape[1:] != planes.shape[2:]:
        down, across = map(torch.from_numpy, map(_overlaps, shape[1:], planes.shape[2:]))
        planes = down @ (planes.float() @ across.T)
    return planes.round_()


@functools.cache
def _overlaps(new: int, old: int) -> Array:
    """The share of each new pixel that each old one covers, along one side [new, old]."""
    edges = np.linspace(0, old, new + 1)[:, None]
    cells = np.arange(old)
    covered = np.minimum(edges[1:], cells + 1) - np.maximum(edges[:-1], cells)
    return np.asarray(covered.clip(0) * new / old, np.float32)
