"""Exploration that is correlated in time.

Independent noise averages out, and so never moves a slow system far. If actions have a cost, the
policy then learns to do nothing before it has seen the goal. Noise that is held for several steps
biases a policy gradient, so there it lasts for one episode at most. A learner with a replay buffer
can have it for longer.
"""

import math

import numpy as np

from randori.base.types import Array, State
from randori.collect.runner import Decision, EnvRunner

MAX_HELD_STEPS = 512  # Of each copy.


class HeldNoise:
    """It has the players of a `runner` draw new random numbers only once in so many steps.

    That is `first_period` in a run's first episodes. With a `max_period`, each copy instead goes
    through the powers of 2 up to that, and keeps each for `MAX_HELD_STEPS`. The first copies begin
    with the longest. That lasts for `max_steps`, if given.
    """

    def __init__(
        self, runner: EnvRunner, first_period: int, max_period: int, max_steps: int | None
    ) -> None:
        self._max_steps = max_steps or math.inf
        self._runner, self._first_period = runner, first_period
        held = np.minimum(2 ** np.arange(1, (max_period - 1).bit_length() + 1), max_period)
        # Some tasks need a new action in every step, so a period of 1 gets more turns.
        self._periods = np.concatenate([np.ones(1 + len(held) // 2, int), held])
        self._steps_left: Array | None = None  # [copy] of the first period; None once it is over.
        self._steps = 0

    def begin(self) -> None:
        """Hold the noise for the episodes that have just begun."""
        if self._first_period > 1:
            self._steps_left = np.full(self._runner.env.copies, MAX_HELD_STEPS)

    def choose(self) -> list[Decision]:
        """As the runner's `choose`."""
        if len(self._periods) > 1 and self._steps < self._max_steps:
            self._steps += 1
            turns = self._steps // MAX_HELD_STEPS - np.arange(self._runner.env.copies) - 1
            is_held = self._steps % self._periods[turns % len(self._periods)] > 0
        elif self._steps_left is not None:
            left = np.where(self._runner.step.finished, 0, np.maximum(self._steps_left - 1, 0))
            self._steps_left = left if left.any() else None
            is_held = left % self._first_period > 0
        else:
            return self._runner.choose()
        with self._runner.keeping_rng_states(is_held):
            return self._runner.choose()

    def state(self) -> State:
        """Its entries in an actor's state."""
        return {"held_noise": self._steps_left, "held_noise_steps": self._steps}

    def restore(self, state: State) -> None:
        """Continue from an actor's `state`, which may be empty."""
        self._steps_left, self._steps = state.get("held_noise"), state.get("held_noise_steps", 0)
