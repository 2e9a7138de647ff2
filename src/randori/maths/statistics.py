"""Running moments and standardisation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array

MAX_DEVIATIONS = 10.0
FLOAT32_NOISE = 1e-6  # The rounding noise in a computed float32, as a share of its size.


@dataclass(frozen=True)
class Moments:
    """The mean and variance of each feature over `count` samples."""

    count: int
    mean: Array  # [feature]
    variance: Array  # [feature]

    @classmethod
    def initial(cls, features: int) -> Self:
        """Moments of no samples, under which standardising changes nothing."""
        return cls(0, np.zeros(features), np.ones(features))

    @classmethod
    def of(cls, samples: Array) -> Self:
        """The moments of `samples` [row, feature]."""
        return cls(len(samples), *_mean_and_variance(_floats(samples)))

    def merge(self, other: Self) -> Self:
        """The moments of both sets of samples together (Chan, Golub and LeVeque, 1979)."""
        if self.count == 0 or other.count == 0:
            return self if self.count else other
        count = self.count + other.count
        share = other.count / count
        delta = other.mean - self.mean
        variance = (1 - share) * (self.variance + share * delta**2) + share * other.variance
        return type(self)(count, self.mean + share * delta, variance)

    @property
    def scale(self) -> Array:
        """The standard deviation, with a floor that keeps rounding noise in a constant small."""
        return self.scale_above(FLOAT32_NOISE)

    def scale_above(self, noise: Array | float) -> Array:
        """`scale`, for features whose rounding `noise` is this share of their size."""
        floor: Array = 1e-8 + noise * np.abs(self.mean)
        return np.maximum(np.sqrt(self.variance), floor)

    def unstandardised(self, values: Array) -> Array:
        """Standardised `values` in their own units again."""
        return np.asarray(values * self.scale + self.mean)


def standardise(samples: Array, mean: Array, scale: Array) -> Array:
    """(samples - mean) / scale as float32 [row, feature], with outliers clipped to ±10."""
    return _standardise(_floats(samples), mean, scale)


def whiten(values: Array) -> Array:
    """`values` moved to mean 0 and variance 1. Constant values become zeros."""
    centred: Array = values - values.mean()
    return centred / (float(centred.std()) + 1e-12)


def explained_variance(*, predictions: Array, targets: Array) -> float | None:
    """The share of the targets' variance that the predictions remove, if they have any."""
    variance = float(targets.var())
    return 1 - float((targets - predictions).var()) / variance if variance > 0 else None


def _floats(samples: Array) -> Array:
    # Two types only, so that the kernels are compiled at most twice.
    small = samples.dtype.char == "f" or np.can_cast(samples.dtype, np.float32)
    return np.ascontiguousarray(samples, np.float32 if small else np.float64)


@kernel
def _mean_and_variance(samples: Array) -> tuple[Array, Array]:
    rows, features = samples.shape
    mean, variance = np.zeros(features), np.zeros(features)
    for row in range(rows):  # Welford's update
        share = 1.0 / (row + 1)
        for i in range(features):
            delta = samples[row, i] - mean[i]
            mean[i] += share * delta
            variance[i] += delta * (samples[row, i] - mean[i]) / rows
    return mean, variance


@kernel
def _standardise(samples: Array, mean: Array, scale: Array) -> Array:
    standard = np.empty(samples.shape, np.float32)
    for row in range(samples.shape[0]):
        for i in range(samples.shape[1]):
            value = (samples[row, i] - mean[i]) / scale[i]
            standard[row, i] = min(max(value, -MAX_DEVIATIONS), MAX_DEVIATIONS)
    return standard
