"""Finds the real steps that the models must not be fitted to as they stand."""

import numpy as np

from randori.base.types import Array
from randori.envs.shape import Group
from randori.experience.outliers import OBSERVATIONS, REWARDS, OutlierGuard, Where
from randori.players.codecs import ObservationCodec

# A model must learn even rare states, so every recurrence counts.
_OBSERVATIONS = OBSERVATIONS._replace(min_share=0)
# A reward stays in every later fit, where its error is squared.
_REWARDS = REWARDS._replace(margin=1)


class StepFilter:
    """Steps are as in `real.step_type`. The replay keeps them as they were played, and they are
    judged each time that they are read. So an outlier that proves real is learned after all.
    """

    def __init__(self, group: Group) -> None:
        self._codec = ObservationCodec(group.observations, normalise=True)
        self.guard = OutlierGuard(seats=1)

    def update(self, steps: Array, where: Where) -> None:
        """Take note of new `steps`, and report any outliers. Call this first."""
        self.guard.clip_rewards(steps["reward"], where, _REWARDS)
        if self._codec.normalise:
            values = self._codec.box_values(steps["observation"])
            self.guard.clip("observation", values, _OBSERVATIONS, where, self._codec.place_of)

    def are_ordinary(self, observations: Array) -> Array:
        """[row] true where an observation has no outlier."""
        if not self._codec.normalise:
            return np.ones(len(observations), bool)
        outliers = self.guard.filters["observation"].find(self._codec.box_values(observations))
        return np.asarray(~outliers.any(axis=1))

    def are_usable(self, steps: Array) -> Array:
        """[row] true where a step has ordinary observations, but for a termination's last."""
        usable = self.are_ordinary(steps["observation"])
        usable &= steps["terminated"] | self.are_ordinary(steps["next"])
        return usable

    def rewards(self, steps: Array) -> Array:
        """[row] the rewards, with outliers clipped."""
        return self.guard.filters["reward"].clip(steps["reward"][:, None])[:, 0]
