"""Tells pictures from grids of small codes, which have the same space, by their values.

Dividing by 255 suits a picture, but leaves codes such as MiniGrid's too faint to learn from. Those
are standardised instead, channel by channel.
"""

import math
from dataclasses import asdict

import numpy as np

from randori.base.types import Array, State
from randori.maths.statistics import Moments
from randori.nets.encoders import ImageSpec

_MAX_CODE_RANGE = 32  # A channel of a picture spans more than this.
_MIN_SCALE = 0.25  # So a difference of 1 is at most 4, however rare it is.
_MAX_VALUES = 2**20  # Of a batch. More would not improve the estimate.


class ImageStatistics:
    """Keeps the scaling of `picture` up to date. The first batch decides which kind it is."""

    def __init__(self, picture: ImageSpec, standardise: bool) -> None:
        self._picture = picture
        self._adopt(Moments.initial(picture.channels) if standardise else None)

    @property
    def unmeasured(self) -> bool:
        """Whether it is still waiting for its first batch."""
        return self._moments is not None and self._moments.count == 0

    @property
    def is_picture(self) -> bool:
        """Whether it is known to need no statistics."""
        return self._moments is None

    def measure(self, planes: Array) -> None:
        """Add images [row, channel, height, width]."""
        if self._moments is None or len(planes) == 0:
            return
        sample = planes[:: math.ceil(planes.size / _MAX_VALUES)]
        values = np.moveaxis(sample, 1, -1).reshape(-1, self._picture.channels)
        if self.unmeasured:
            ranges = np.ptp(values, axis=0)
            if ranges.any() and ranges[ranges > 0].min() > _MAX_CODE_RANGE:
                self._adopt(None)
                return
        self._adopt(self._moments.merge(Moments.of(values)))

    def state(self) -> State | None:
        """The moments of each channel, or None for a picture."""
        return None if self._moments is None else asdict(self._moments)

    def restore(self, state: State | None) -> None:
        """Continue from `state`."""
        self._adopt(None if state is None else Moments(**state))

    def _adopt(self, moments: Moments | None) -> None:
        self._moments = moments
        self._picture.mean_and_scale = None
        if moments is not None and moments.count:
            scale = np.maximum(moments.scale, _MIN_SCALE)
            self._picture.mean_and_scale = moments.mean.astype("f4"), scale.astype("f4")
