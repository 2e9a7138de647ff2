"""Exploration that is correlated in time, for the start of a run.

Independent noise averages out, and so never moves a slow system far. If actions have a cost, the
policy then learns to do nothing before it has seen the goal. Noise that is held for several steps
biases the policy gradient, so it lasts for one episode at most.
"""

import numpy as np

from randori.base.types import Array
from randori.collect.runner import Decision, EnvRunner

MAX_HELD_STEPS = 512  # Of each copy.


class HeldNoise:
    """It has the players of a `runner` draw new random numbers only once in `period` steps."""

    def __init__(self, runner: EnvRunner, period: int) -> None:
        self._runner, self._period = runner, period
        self.steps_left: Array | None = None  # [copy], or None once it is over in all.

    def begin(self) -> None:
        """Hold the noise for the episodes that have just begun."""
        if self._period > 1:
            self.steps_left = np.full(self._runner.env.copies, MAX_HELD_STEPS)

    def choose(self) -> list[Decision]:
        """As the runner's `choose`."""
        if self.steps_left is None:
            return self._runner.choose()
        left = np.where(self._runner.step.finished, 0, np.maximum(self.steps_left - 1, 0))
        self.steps_left = left if left.any() else None
        with self._runner.keeping_rng_states(left % self._period > 0):
            return self._runner.choose()
