"""Codecs between an environment's observations and actions and a network's arrays."""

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
from randori.maths.images import channels_last
from randori.maths.statistics import FLOAT32_NOISE, Moments, standardise
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import ImageSpec

_FLOAT64_NOISE = 1e-13
_UNBOUNDED = 1e18  # A bound as large as this stands for infinity.
# So does one as large as this, if the action may also be small. Many write 1e10 for "no bound".
MAX_BOUND = 1e9
_SMALL_ACTION = 1e3


class ObservationCodec:
    """The encoding of observations as flat features and uint8 images, with its running statistics.

    The features are first the Boxes, standardised if asked, then the discrete leaves: a MultiBinary
    or an action mask as it is, and the others one-hot. Images that hold small codes are
    standardised too, unless they are for a user's module, which is promised `unit_images`.
    """

    def __init__(self, spec: SpaceSpec, normalise: bool, unit_images: bool = False) -> None:
        self.form = spec
        leaves = spec.leaves
        self.images = [i for i, leaf in enumerate(leaves) if leaf.image]
        self.discrete = [i for i, leaf in enumerate(leaves) if _is_discrete(leaf)]
        self.boxes = [i for i in range(len(leaves)) if i not in self.images + self.discrete]
        self._columns: dict[int, slice] = {}
        self.features = 0
        for i in self.boxes + self.discrete:
            start = self.features
            self.features += int(np.prod(_shape(leaves[i])))
            self._columns[i] = slice(start, self.features)
        self.image_specs = [_image_spec(leaves[i]) for i in self.images]
        self._image_statistics = [
            ImageStatistics(image_spec, normalise and not unit_images)
            for image_spec in self.image_specs
        ]
        self.normalise = normalise and bool(self.boxes)
        boxes = [leaves[i] for i in self.boxes if normalise]
        self._noise = np.concatenate([np.zeros(0), *map(_rounding_noise, boxes)])
        self.set_moments(Moments.initial(sum(leaf.size for leaf in boxes)))

    @property
    def unmeasured(self) -> bool:
        """Whether it is still waiting for its first statistics."""
        images = any(each.unmeasured for each in self._image_statistics)
        return images or (self.normalise and self.moments.count == 0)

    @property
    def measures_images(self) -> bool:
        """Whether any image may need statistics."""
        return not all(each.is_picture for each in self._image_statistics)

    def state(self) -> State:
        """Its statistics, as plain data."""
        images = [each.state() for each in self._image_statistics]
        return {**asdict(self.moments), "noise": self._noise, "images": images}

    def restore(self, state: State) -> None:
        """Continue from `state`. If that has only moments, all are float32s and pictures."""
        self._noise = state.get("noise", np.full(len(state["mean"]), FLOAT32_NOISE))
        self.set_moments(Moments(state["count"], state["mean"], state["variance"]))
        images = state.get("images", [None] * len(self.images))
        for statistics, saved in zip(self._image_statistics, images, strict=True):
            statistics.restore(saved)

    def set_moments(self, moments: Moments) -> None:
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
        self.set_moments(self.moments.merge(Moments.of(values)))

    def box_values(self, observations: Array) -> Array:
        """The raw entries [row, feature] of the Boxes that are not images."""
        return self._flat(self.form.parts(observations))

    def width_of(self, index: int) -> int:
        """How many features the leaf with this `index` has, if it is no image."""
        return int(self._columns[index].stop - self._columns[index].start)

    def place_of(self, feature: int) -> str:
        """Where a column of `box_values` lies in an observation, such as ['arm'][2]."""
        index = next(i for i in self.boxes if feature < self._columns[i].stop)
        leaf = self.form.leaves[index]
        entry = np.unravel_index(feature - self._columns[index].start, leaf.shape)
        return leaf.place + "".join(f"[{each}]" for each in entry)

    def encode(self, observations: Array) -> tuple[Array, tuple[Array, ...]]:
        """Float32 features [row, feature], and each image as [row, height, width, channel]."""
        if self.normalise and not self.form.nested:  # The commonest case, in the fewest calls.
            rows = observations.reshape(len(observations), self.features)
            return standardise(rows, self.moments.mean, self.scale), ()
        parts, leaves = self.form.parts(observations), self.form.leaves
        columns = [_one_hot(leaves[i], parts[i]) for i in self.discrete]
        if self.normalise:
            columns.insert(0, standardise(self._flat(parts), self.moments.mean, self.scale))
        elif self.boxes:
            columns.insert(0, self._flat(parts).astype(np.float32))
        images = tuple(channels_last(leaves[i].planes(parts[i])) for i in self.images)
        features = _concatenate(columns or [np.zeros((len(observations), 0), np.float32)])
        return features, images

    def arrange(self, features: Tensor, images: Sequence[Tensor]) -> Any:
        """What `encode` gave, as float tensors [row, ...] nested as the space is."""
        tensors = {
            i: features[:, columns].reshape(features.shape[0], *_shape(self.form.leaves[i])).clone()
            for i, columns in self._columns.items()
        }
        for i, image_spec, image in zip(self.images, self.image_specs, images, strict=True):
            tensors[i] = image_spec.floats(image).contiguous()  # So that users can call view().
        return spaces.assemble(self.form.space, (tensors[i] for i in range(len(tensors))))

    def shapes(self) -> Any:
        """The shape of one row of each tensor that `arrange` gives, nested likewise."""
        return spaces.assemble(self.form.space, map(_shape, self.form.leaves))

    def _flat(self, parts: list[Array]) -> Array:
        leaves = self.form.leaves
        return _concatenate([parts[i].reshape(len(parts[i]), leaves[i].size) for i in self.boxes])


def _is_discrete(leaf: Leaf) -> bool:
    return leaf.counts is not None or (leaf.path[:1] == (masks.KEY,) and not leaf.image)


def _rounding_noise(leaf: Leaf) -> Array:
    """Each entry's rounding error, as a share of its size. Integers are exact."""
    dtype = np.dtype(leaf.space.dtype)
    if dtype.kind != "f":
        return np.zeros(leaf.size)
    return np.full(leaf.size, _FLOAT64_NOISE if dtype.itemsize >= 8 else FLOAT32_NOISE)


def _shape(leaf: Leaf) -> tuple[int, ...]:
    if leaf.counts is None or isinstance(leaf.space, MultiBinary):
        return leaf.image or leaf.shape or (1,)
    return (leaf.width,)


def _image_spec(leaf: Leaf) -> ImageSpec:
    assert isinstance(leaf.space, Box)
    assert leaf.image is not None
    return ImageSpec(*leaf.image, max_value=max(int(leaf.space.high.max()), 1))


def _one_hot(leaf: Leaf, values: Array) -> Array:
    rows = values.reshape(len(values), leaf.size)
    if leaf.counts is None or isinstance(leaf.space, MultiBinary):
        return rows.astype(np.float32)
    offsets = leaf.counts.cumsum() - (leaf.counts + leaf.starts).ravel()
    one_hot = np.zeros((len(rows), leaf.width), np.float32)
    one_hot[np.arange(len(rows))[:, None], rows.astype(np.int64) + offsets] = 1
    return one_hot


def _concatenate(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)


class ActionCodec:
    """The mapping between a distribution's samples and actions. -1 and 1 are a Box's bounds."""

    def __init__(self, spec: SpaceSpec, max_bound: float = MAX_BOUND) -> None:
        self._spec = spec
        self.max_bound = max_bound
        self.decoders = []
        self._is_plain_discrete = isinstance(spec.space, Discrete) and not spec.space.start
        # The next column of a sample for each type of part. The categorical ones come first.
        discrete = 0
        continuous = len(spec.choices)
        for leaf in spec.leaves:
            if leaf.counts is None:
                self.decoders.append(_LeafDecoder(leaf, continuous, max_bound))
                continuous += leaf.size
            else:
                self.decoders.append(_LeafDecoder(leaf, discrete, max_bound))
                discrete += leaf.size
        self.gaussians = continuous - discrete

    def with_max_bound(self, max_bound: float | None) -> "ActionCodec":
        """This codec as a saved agent had it. One that does not say had the widest `max_bound`."""
        max_bound = max_bound or _UNBOUNDED
        return self if max_bound == self.max_bound else ActionCodec(self._spec, max_bound)

    def head(self) -> ActionDistribution:
        """A new distribution whose samples this codec can decode."""
        return ActionDistribution(self._spec.choices, self.gaussians, self.bounds())

    def bounds(self) -> Array:
        """The lowest and highest sample [2, gaussian] that decode without being clipped."""
        boxes = [each for each in self.decoders if each.leaf.counts is None]
        ends = [
            (np.array([box.low, box.high]) - box.centre) / np.where(box.reach > 0, box.reach, 1)
            for box in boxes
        ]
        return np.concatenate([np.zeros((2, 0)), *(each.reshape(2, -1) for each in ends)], axis=1)

    def decode(self, samples: Array) -> Array:
        """Actions [row, ...] that lie in the space."""
        if self._is_plain_discrete:
            return samples[:, 0].astype(self._spec.type)
        if not self._spec.nested:
            return self.decoders[0](samples).astype(self._spec.space.dtype, copy=False)
        actions = self._spec.zeros(len(samples))
        for decode, part in zip(self.decoders, self._spec.parts(actions), strict=True):
            part[...] = decode(samples)
        return actions

    def encode(self, actions: Array) -> Array:
        """The float32 samples [row, part] that `decode` turns into `actions` [row, ...]."""
        samples = np.empty((len(actions), len(self._spec.choices) + self.gaussians), np.float32)
        for decoder, part in zip(self.decoders, self._spec.parts(actions), strict=True):
            decoder.invert(part, samples)
        return samples

    def by_choice(self, values: Array) -> Any:
        """Flat `values` [action] nested as the space is: an array for a Discrete, a list of one
        for each entry of any other discrete leaf, and None for a Box.
        """
        rows = iter(np.split(values, np.cumsum(self._spec.choices)[:-1]))

        def of(leaf: Leaf) -> Any:
            if isinstance(leaf.space, Discrete):
                return next(rows)
            return None if leaf.counts is None else [next(rows) for _ in range(leaf.size)]

        return spaces.assemble(self._spec.space, map(of, self._spec.leaves))


class _LeafDecoder:
    """The decoder of one leaf of an action, whose samples begin at column `start`."""

    def __init__(self, leaf: Leaf, start: int, max_bound: float) -> None:
        self.leaf = leaf
        self.columns = slice(start, start + leaf.size)
        space = leaf.space
        if isinstance(space, Box):
            low, high = (
                np.clip(bound.astype(np.float64), -_UNBOUNDED, _UNBOUNDED)
                for bound in (space.low, space.high)
            )
            # A bounded entry maps [-1, 1] to its range. Any other is unscaled, and centred on its
            # value nearest to 0.
            smallest = np.clip(0, low, high)
            is_huge = np.maximum(-low, high) >= max_bound
            is_open = is_huge & (np.abs(smallest) <= _SMALL_ACTION)
            bounded = (high - low < _UNBOUNDED / 2) & ~is_open
            self.low, self.high = low, high
            self.centre = np.where(bounded, (low + high) / 2, smallest)
            self.reach = np.where(bounded, (high - low) / 2, 1)  # Half of the range.
            self.whole = space.low.dtype.kind != "f"  # Whether its actions are integers.

    def __call__(self, samples: Array) -> Array:
        values = samples[:, self.columns].reshape(len(samples), *self.leaf.shape)
        actions: Array
        if self.leaf.counts is not None:
            actions = values.astype(np.int64) + self.leaf.starts
        else:
            actions = np.maximum(self.centre + self.reach * values, self.low)
            np.minimum(actions, self.high, out=actions)
            if self.whole:
                np.rint(actions, out=actions)
        return actions

    def invert(self, actions: Array, samples: Array) -> None:
        """Write this leaf's columns of `samples`. An action beyond a bound counts as at it."""
        if self.leaf.counts is not None:
            values = actions.astype(np.int64) - self.leaf.starts
        else:
            offsets = np.clip(actions, self.low, self.high) - self.centre
            values = offsets / np.where(self.reach > 0, self.reach, 1)
        samples[:, self.columns] = values.reshape(len(samples), self.leaf.size)
