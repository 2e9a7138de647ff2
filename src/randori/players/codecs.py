"""Translation between an environment's own values and a network's numbers."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from randori.base.types import Array
from randori.envs import spaces
from randori.maths.statistics import Moments, standardise
from randori.nets.heads import Categorical, Gaussian, Head

_UNBOUNDED = 1e18  # A bound as large as this stands for infinity.


class ObservationCodec:
    """Makes features: one-hot for a Discrete, and flat for a Box, standardised if asked."""

    def __init__(self, space: Space[Any], normalise: bool) -> None:
        self._space = space
        self._normalise = normalise and isinstance(space, Box)
        self.features = spaces.width(space)
        self.adopt(Moments.initial(self.features if self._normalise else 0))

    def adopt(self, moments: Moments) -> None:
        """Standardise by `moments` from now on."""
        self.moments, self._scale = moments, moments.scale

    def measure(self, observations: Array) -> None:
        """Add `observations` [row, ...] to the moments."""
        if self._normalise:
            self.adopt(self.moments.merge(Moments.of(observations.reshape(-1, self.features))))

    def encode(self, observations: Array) -> Array:
        """Float32 features [row, feature]."""
        if isinstance(self._space, Discrete):
            one_hot = np.zeros((len(observations), self.features), np.float32)
            one_hot[np.arange(len(one_hot)), observations.astype(int) - self._space.start] = 1
            return one_hot
        flat = observations.reshape(-1, self.features)
        if self._normalise:
            return standardise(flat, self.moments.mean, self._scale)
        return flat.astype(np.float32)


class ActionCodec:
    """Makes actions from a head's samples. For a Box, -1 and 1 stand for its bounds."""

    def __init__(self, space: Space[Any]) -> None:
        self._space = space
        if isinstance(space, Box):
            low, high = (
                np.clip(bound.astype(np.float64), -_UNBOUNDED, _UNBOUNDED)
                for bound in (space.low, space.high)
            )
            bounded = high - low < _UNBOUNDED / 2
            self._low, self._high = low, high
            self._centre = np.where(bounded, (low + high) / 2, np.clip(0, low, high))
            self._reach = np.where(bounded, (high - low) / 2, 1)

    def head(self) -> Head:
        """A new head whose samples this codec can decode."""
        kind = Categorical if isinstance(self._space, Discrete) else Gaussian
        return kind(spaces.width(self._space))

    def decode(self, samples: Array) -> Array:
        """Actions [row, ...] that lie in the space."""
        space = self._space
        actions: Array
        if isinstance(space, Discrete):
            actions = samples + space.start
        else:
            actions = self._centre + self._reach * samples.reshape(len(samples), *self._low.shape)
            actions = np.minimum(np.maximum(actions, self._low), self._high)
            if not np.issubdtype(space.dtype, np.floating):
                actions = np.rint(actions)
        return np.asarray(actions, space.dtype)
