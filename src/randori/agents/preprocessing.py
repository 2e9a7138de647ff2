"""The preprocessing of observations: greyscale, resizing and frame stacking.

This is part of the agent, and not a wrapper around the environment, so a saved agent takes the
environment's own observations wherever it plays. Earlier frames travel in its memory.
"""

from dataclasses import replace

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from randori.base.types import Array
from randori.envs import spaces
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.maths.images import resized


class FramePreprocessor:
    """The map from observations laid out as `source` to preprocessed ones, laid out as `form`.

    With several `frames`, each leaf gains a first axis that runs from the oldest frame to the
    present one. An episode's first observation stands in for those before it.
    """

    def __init__(
        self, source: SpaceSpec, frames: int, image_size: int | None, greyscale: bool
    ) -> None:
        self.source = source
        self.frames = frames
        self.shapes = [_new_shape(leaf, image_size, greyscale) for leaf in source.leaves]
        self._is_identity = frames == 1 and not any(self.shapes)
        new_spaces = map(self._output_space, source.leaves, self.shapes)
        space = source.space if self._is_identity else spaces.with_leaves(source.space, new_spaces)
        self.form = source if self._is_identity else SpaceSpec(space, "observation")
        # A new shape must not be taken for another kind of image, or for an image at all.
        self.form.leaves = list(
            map(self._output_leaf, self.form.leaves, source.leaves, self.shapes)
        )
        # The earlier frames, after one number that is 1 once there are any.
        earlier = sum(leaf.size for leaf in self.form.leaves) // frames * (frames - 1)
        self.memory_size = earlier + 1 if frames > 1 else 0

    def preprocess(self, observations: Array, memory: Array) -> tuple[Array, Array]:
        """The preprocessed observations [row, ...] and the next memory."""
        if self._is_identity:
            return observations, memory
        rows = len(observations)
        outputs = self.form.zeros(rows)
        next_memory = np.empty_like(memory)
        next_memory[:, :1] = 1
        start = 1
        parts = self.source.parts(observations), self.form.parts(outputs)
        for leaf, shape, part, output in zip(self.source.leaves, self.shapes, *parts, strict=True):
            present = part if shape is None else resized(leaf.planes(part), shape)
            if self.frames == 1:
                output[...] = present
                continue
            earlier = output[:, :-1]
            columns = slice(start, start + int(np.prod(earlier.shape[1:])))
            start = columns.stop
            earlier[...] = memory[:, columns].reshape(earlier.shape)
            is_first_step = memory[:, 0] == 0
            earlier[is_first_step] = present[is_first_step, None]
            output[:, -1] = present
            next_memory[:, columns] = output[:, 1:].reshape(rows, columns.stop - columns.start)
        return outputs, next_memory

    def _output_leaf(self, output: Leaf, leaf: Leaf, shape: tuple[int, int, int] | None) -> Leaf:
        frame = shape or leaf.image
        image = frame and (frame[0] * self.frames, frame[1], frame[2])
        return replace(output, image=image, channels_last=leaf.channels_last and shape is None)

    def _output_space(self, leaf: Leaf, shape: tuple[int, ...] | None) -> Space[object]:
        space = leaf.space
        stack = (self.frames,) if self.frames > 1 else ()
        full_shape = (*stack, *(shape or leaf.shape))
        if isinstance(space, Box) and shape:
            return Box(0, int(space.high.max()), full_shape, np.uint8)
        if not stack:
            return space
        if isinstance(space, Box):
            low, high = (
                np.broadcast_to(bound, full_shape).copy() for bound in (space.low, space.high)
            )
            return Box(low, high, full_shape, low.dtype)
        if isinstance(space, MultiBinary):
            return MultiBinary(full_shape)
        counts, starts = (np.broadcast_to(a, full_shape) for a in (leaf.counts, leaf.starts))  # type: ignore[arg-type]
        return MultiDiscrete(counts, start=starts)


def _new_shape(leaf: Leaf, size: int | None, greyscale: bool) -> tuple[int, int, int] | None:
    """An image's channels, height and width once preprocessed, or None if they stay."""
    if leaf.image is None:
        return None
    channels, height, width = leaf.image
    coloured = len(leaf.shape) > 2 and leaf.shape[-1 if leaf.channels_last else -3] == 3
    shape = channels // 3 if greyscale and coloured else channels, size or height, size or width
    return None if shape == leaf.image else shape
