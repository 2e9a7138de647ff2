"""Translation between an environment's own values and a network's numbers."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor

from randori.agents.image_statistics import ImageStatistics
from randori.base.types import Array, State
from randori.envs import masks, spaces
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.maths.statistics import FLOAT32_NOISE, Moments, standardise
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import ImageSpec

_FLOAT64_NOISE = 1e-13
_UNBOUNDED = 1e18  # A bound as large as this stands for infinity.
# So does one as large as this, if the action may also be small. Many write 1e10 for "no bound".
MAX_BOUND = 1e9
_SMALL_ACTION = 1e3


class ObservationCodec:
    """Sorts an observation's leaves into flat numbers and uint8 images.

    The numbers are first the Boxes, standardised if asked, then the discrete leaves: a MultiBinary
    or an action mask as it is, and the others one-hot. Images that hold small codes are
    standardised too, unless they are for a user's module, which is promised `unit_images`.
    """

    def __init__(self, form: SpaceSpec, normalise: bool, unit_images: bool = False) -> None:
        self.form = form
        leaves = form.leaves
        self.images = [i for i, leaf in enumerate(leaves) if leaf.image]
        self.discrete = [i for i, leaf in enumerate(leaves) if _is_discrete(leaf)]
        self.boxes = [i for i in range(len(leaves)) if i not in self.images + self.discrete]
        self._columns: dict[int, slice] = {}
        self.features = 0
        for i in self.boxes + self.discrete:
            first, self.features = self.features, self.features + int(np.prod(_shape(leaves[i])))
            self._columns[i] = slice(first, self.features)
        self.pictures = [_picture(leaves[i]) for i in self.images]
        self._image_statistics = [
            ImageStatistics(picture, normalise and not unit_images) for picture in self.pictures
        ]
        self.normalise = normalise and bool(self.boxes)
        boxes = [leaves[i] for i in self.boxes if normalise]
        self._noise = np.concatenate([np.zeros(0), *map(_rounding_noise, boxes)])
        self.adopt(Moments.initial(sum(leaves[i].size for i in self.boxes) * self.normalise))

    @property
    def unmeasured(self) -> bool:
        """Whether it is still waiting for its first statistics."""
        images = any(each.unmeasured for each in self._image_statistics)
        return images or (self.normalise and self.moments.count == 0)

    def state(self) -> State:
        """All that it has measured, and how it reads that."""
        images = [each.state() for each in self._image_statistics]
        return {**asdict(self.moments), "noise": self._noise, "images": images}

    def restore(self, state: State) -> None:
        """Continue from `state`. One with only moments takes all for float32s and pictures."""
        self._noise = state.get("noise", np.full(len(state["mean"]), FLOAT32_NOISE))
        self.adopt(Moments(state["count"], state["mean"], state["variance"]))
        images = state.get("images", [None] * len(self.images))
        for statistics, saved in zip(self._image_statistics, images, strict=True):
            statistics.restore(saved)

    def adopt(self, moments: Moments) -> None:
        """Standardise by `moments` from now on."""
        # A feature that has never varied has no scale, so a change is judged against its size.
        size = np.maximum(np.abs(moments.mean), 1)
        self.moments = moments
        self.scale = np.where(moments.variance > 0, moments.scale_above(self._noise), size)

    def measure(self, observations: Array) -> None:
        """Add `observations` [row, ...] to the moments."""
        if self.normalise:
            self.add(self.box_values(observations))
        self.measure_images(observations)

    def measure_images(self, observations: Array) -> None:
        """The part of `measure` that `add` leaves out."""
        for i, statistics in zip(self.images, self._image_statistics, strict=True):
            if not statistics.is_picture:
                statistics.measure(self.form.leaves[i].planes(self.form.parts(observations)[i]))

    def add(self, values: Array) -> None:
        """Add what `box_values` gave to the moments."""
        self.adopt(self.moments.merge(Moments.of(values)))

    def box_values(self, observations: Array) -> Array:
        """[row, feature] the entries of the Boxes that are not images, as they were given."""
        return self._flat(self.form.parts(observations))

    def place_of(self, feature: int) -> str:
        """Where a column of `box_values` lies in an observation, such as ['arm'][2]."""
        index = next(i for i in self.boxes if feature < self._columns[i].stop)
        leaf = self.form.leaves[index]
        entry = np.unravel_index(feature - self._columns[index].start, leaf.shape)
        return leaf.place + "".join(f"[{each}]" for each in entry)

    def encode(self, observations: Array) -> tuple[Array, tuple[Array, ...]]:
        """Float32 numbers [row, feature], and each image as [row, height, width, channel]."""
        if self.normalise and not self.form.nested:  # The commonest case, in the fewest calls.
            rows = observations.reshape(len(observations), self.features)
            return standardise(rows, self.moments.mean, self.scale), ()
        parts, leaves = self.form.parts(observations), self.form.leaves
        columns = [_indicators(leaves[i], parts[i]) for i in self.discrete]
        if self.normalise:
            columns.insert(0, standardise(self._flat(parts), self.moments.mean, self.scale))
        elif self.boxes:
            columns.insert(0, self._flat(parts).astype(np.float32))
        images = (np.moveaxis(leaves[i].planes(parts[i]), 1, -1) for i in self.images)
        numbers = _side_by_side(columns or [np.zeros((len(observations), 0), np.float32)])
        return numbers, tuple(map(np.ascontiguousarray, images))

    def arrange(self, numbers: Tensor, images: Sequence[Tensor]) -> Any:
        """What `encode` gave, as float tensors [row, ...] nested as the space is."""
        tensors = {
            i: numbers[:, columns].reshape(numbers.shape[0], *_shape(self.form.leaves[i])).clone()
            for i, columns in self._columns.items()
        }
        for i, picture, image in zip(self.images, self.pictures, images, strict=True):
            tensors[i] = picture.floats(image).contiguous()  # So that users can call view().
        return spaces.assemble(self.form.space, (tensors[i] for i in range(len(tensors))))

    def shapes(self) -> Any:
        """The shape of one row of each tensor that `arrange` gives, nested likewise."""
        return spaces.assemble(self.form.space, map(_shape, self.form.leaves))

    def _flat(self, parts: list[Array]) -> Array:
        leaves = self.form.leaves
        return _side_by_side([parts[i].reshape(len(parts[i]), leaves[i].size) for i in self.boxes])


def _is_discrete(leaf: Leaf) -> bool:
    return leaf.counts is not None or (leaf.path[:1] == (masks.KEY,) and not leaf.image)


def _rounding_noise(leaf: Leaf) -> Array:
    """[entry] as a share of a value's size. Whole numbers are exact."""
    number_type = np.dtype(leaf.space.dtype)
    if number_type.kind != "f":
        return np.zeros(leaf.size)
    return np.full(leaf.size, _FLOAT64_NOISE if number_type.itemsize >= 8 else FLOAT32_NOISE)


def _shape(leaf: Leaf) -> tuple[int, ...]:
    if leaf.counts is None or isinstance(leaf.space, MultiBinary):
        return leaf.image or leaf.shape or (1,)
    return (leaf.width,)


def _picture(leaf: Leaf) -> ImageSpec:
    assert isinstance(leaf.space, Box)
    assert leaf.image is not None
    return ImageSpec(*leaf.image, brightest=max(int(leaf.space.high.max()), 1))


def _indicators(leaf: Leaf, values: Array) -> Array:
    rows = values.reshape(len(values), leaf.size)
    if leaf.counts is None or isinstance(leaf.space, MultiBinary):
        return rows.astype(np.float32)
    offsets = leaf.counts.cumsum() - (leaf.counts + leaf.starts).ravel()
    one_hot = np.zeros((len(rows), leaf.width), np.float32)
    one_hot[np.arange(len(rows))[:, None], rows.astype(np.int64) + offsets] = 1
    return one_hot


def _side_by_side(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)


class ActionCodec:
    """Makes actions from a head's samples. For a Box, -1 and 1 stand for its bounds."""

    def __init__(self, form: SpaceSpec, max_bound: float = MAX_BOUND) -> None:
        self._form, self.max_bound = form, max_bound
        self.decoders = []
        self._from_zero = isinstance(form.space, Discrete) and not form.space.start
        discrete, continuous = 0, len(form.choices)
        for leaf in form.leaves:
            if leaf.counts is None:
                self.decoders.append(Decoder(leaf, continuous, max_bound))
                continuous += leaf.size
            else:
                self.decoders.append(Decoder(leaf, discrete, max_bound))
                discrete += leaf.size
        self.gaussians = continuous - discrete

    def with_max_bound(self, max_bound: float | None) -> "ActionCodec":
        """This codec as a saved agent had it. One that does not say had the widest `max_bound`."""
        max_bound = max_bound or _UNBOUNDED
        return self if max_bound == self.max_bound else ActionCodec(self._form, max_bound)

    def head(self) -> ActionDistribution:
        """A new head whose samples this codec can decode."""
        return ActionDistribution(self._form.choices, self.gaussians)

    def bounds(self) -> Array:
        """[2, gaussian] the lowest and highest sample of each normal part that is not clipped."""
        boxes = [each for each in self.decoders if each.leaf.counts is None]
        ends = [
            (np.array([box.low, box.high]) - box.centre) / np.where(box.reach > 0, box.reach, 1)
            for box in boxes
        ]
        return np.concatenate([np.zeros((2, 0)), *(each.reshape(2, -1) for each in ends)], axis=1)

    def decode(self, samples: Array) -> Array:
        """Actions [row, ...] that lie in the space."""
        if self._from_zero:
            return samples[:, 0].astype(self._form.type)
        if not self._form.nested:
            return self.decoders[0](samples).astype(self._form.space.dtype, copy=False)
        actions = self._form.zeros(len(samples))
        for decode, part in zip(self.decoders, self._form.parts(actions), strict=True):
            part[...] = decode(samples)
        return actions

    def encode(self, actions: Array) -> Array:
        """The float32 samples [row, part] that `decode` turns into `actions` [row, ...]."""
        samples = np.empty((len(actions), len(self._form.choices) + self.gaussians), np.float32)
        for decoder, part in zip(self.decoders, self._form.parts(actions), strict=True):
            decoder.invert(part, samples)
        return samples

    def by_choice(self, numbers: Array) -> Any:
        """Flat `numbers` [action] nested as the space is: an array for a Discrete, a list of one
        for each entry of any other discrete leaf, and None for a Box.
        """
        rows = iter(np.split(numbers, np.cumsum(self._form.choices)[:-1]))

        def of(leaf: Leaf) -> Any:
            if isinstance(leaf.space, Discrete):
                return next(rows)
            return None if leaf.counts is None else [next(rows) for _ in range(leaf.size)]

        return spaces.assemble(self._form.space, map(of, self._form.leaves))


class Decoder:
    """For the leaf whose samples begin at column `first`."""

    def __init__(self, leaf: Leaf, first: int, max_bound: float) -> None:
        self.leaf, self.columns = leaf, slice(first, first + leaf.size)
        if isinstance(space := leaf.space, Box):
            low, high = (
                np.clip(bound.astype(np.float64), -_UNBOUNDED, _UNBOUNDED)
                for bound in (space.low, space.high)
            )
            smallest = np.clip(0, low, high)
            is_huge = np.maximum(-low, high) >= max_bound
            is_open = is_huge & (np.abs(smallest) <= _SMALL_ACTION)
            bounded = (high - low < _UNBOUNDED / 2) & ~is_open
            self.low, self.high = low, high
            self.centre = np.where(bounded, (low + high) / 2, smallest)
            self.reach = np.where(bounded, (high - low) / 2, 1)
            self.whole = space.low.dtype.kind != "f"

    def __call__(self, samples: Array) -> Array:
        own = samples[:, self.columns].reshape(len(samples), *self.leaf.shape)
        actions: Array
        if self.leaf.counts is not None:
            actions = own.astype(np.int64) + self.leaf.starts
        else:
            actions = np.maximum(self.centre + self.reach * own, self.low)
            np.minimum(actions, self.high, out=actions)
            if self.whole:
                np.rint(actions, out=actions)
        return actions

    def invert(self, actions: Array, samples: Array) -> None:
        """Write this leaf's columns of `samples`. An action beyond a bound counts as at it."""
        if self.leaf.counts is not None:
            own = actions.astype(np.int64) - self.leaf.starts
        else:
            gaps = np.clip(actions, self.low, self.high) - self.centre
            own = gaps / np.where(self.reach > 0, self.reach, 1)
        samples[:, self.columns] = own.reshape(len(samples), self.leaf.size)
