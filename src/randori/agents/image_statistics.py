"""The scaling of uint8 observations, which may be pictures or grids of codes.

Both have the same space, so only their values tell them apart. Dividing by 255 suits a picture, but
leaves codes such as MiniGrid's too faint to learn from. Those are standardised instead, channel by
channel. A far-off code, such as 255 for a wall, would swamp the others in the standard deviation,
so the wide gaps between codes are narrowed first.
"""

import itertools
import math
from dataclasses import asdict

import numpy as np

from randori.base.types import Array, State
from randori.maths.statistics import Moments
from randori.nets.encoders import ImageSpec

_MAX_CODE_RANGE = 32  # A channel of a picture spans more than this. A larger gap is a wide one.
_MAX_FAINT_GAP = 4  # Values this close are hard to tell apart once they are divided by 255.
_MIN_SCALE = 0.25  # So a difference of 1 is at most 4, however rare it is.
_MAX_VALUES = 2**20  # Of a batch. More would not improve the estimate.


class ImageStatistics:
    """Running moments that keep the scaling in `spec` up to date.

    The first batch decides whether the images are pictures, which need no moments.
    """

    def __init__(self, spec: ImageSpec, standardise: bool) -> None:
        self._spec = spec
        self._set_moments(Moments.initial(spec.channels) if standardise else None)

    @property
    def unmeasured(self) -> bool:
        """Whether it is still waiting for its first batch."""
        return self._moments is not None and self._moments.count == 0

    @property
    def is_picture(self) -> bool:
        """Whether it is known to need no statistics."""
        return self._moments is None

    def measure(self, images: Array) -> None:
        """Add `images` [row, channel, height, width] to the moments."""
        if self._moments is None or len(images) == 0:
            return
        sample = images[:: math.ceil(images.size / _MAX_VALUES)]
        values = np.moveaxis(sample, 1, -1).reshape(-1, self._spec.channels)
        if self.unmeasured:
            present = [np.unique(channel).astype(int) for channel in values.T]
            varying = [codes for codes in present if len(codes) > 1]
            if any(map(_has_far_codes, varying)):
                self._spec.levels = np.stack([_levels(codes) for codes in present])
            elif varying and min(map(np.ptp, varying)) > _MAX_CODE_RANGE:
                self._set_moments(None)
                return
        if self._spec.levels is not None:
            values = self._spec.levels[np.arange(self._spec.channels), values]
        self._set_moments(self._moments.merge(Moments.of(values)))

    def state(self) -> State | None:
        """The moments of each channel and any levels, or None for a picture."""
        if self._moments is None:
            return None
        levels = {} if self._spec.levels is None else {"levels": self._spec.levels}
        return asdict(self._moments) | levels

    def restore(self, state: State | None) -> None:
        """Continue from `state`."""
        if state is None:
            self._spec.levels = None
            self._set_moments(None)
        else:
            self._spec.levels = state.get("levels")
            self._set_moments(Moments(state["count"], state["mean"], state["variance"]))

    def _set_moments(self, moments: Moments | None) -> None:
        self._moments = moments
        self._spec.mean_and_scale = None
        if moments is not None and moments.count:
            scale = np.maximum(moments.scale, _MIN_SCALE)
            self._spec.mean_and_scale = moments.mean.astype("f4"), scale.astype("f4")


def _has_far_codes(codes: Array) -> bool:
    """Whether these sorted values are a few close codes, but for wide gaps among them."""
    gaps = np.diff(codes)
    is_wide = gaps > _MAX_CODE_RANGE
    is_close = gaps.min() <= _MAX_FAINT_GAP and gaps[~is_wide].sum() <= _MAX_CODE_RANGE
    return bool(is_wide.any() and is_close)


def _levels(codes: Array) -> Array:
    """What each of the 256 values is read as, in a channel that has shown these sorted `codes`.

    Across a wide gap the steps shrink with the distance from its ends, so the gap is about 5 in
    all. The order is kept, and a code that first appears later, near a known one, stays distinct.
    """
    steps = np.ones(255)
    for low, high in itertools.pairwise(codes):
        if high - low > _MAX_CODE_RANGE:
            distances = np.arange(1, high - low + 1)
            steps[low:high] = 0.5 / np.minimum(distances, distances[::-1])
    return np.concatenate([[0], steps.cumsum()]).astype(np.float32)
