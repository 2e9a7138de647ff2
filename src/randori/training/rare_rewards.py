"""A watch for a run whose agent finds no reward to learn from."""

import logging
from collections.abc import Sequence

from randori.base.settings import Settings
from randori.learning.transition_settings import TransitionSettings

_MIN_STEPS, _MIN_EPISODES = 50_000, 20

log = logging.getLogger(__name__)


class RareRewardWatch:
    """It warns, once, when every episode for a long while has had the same return of 0 or less."""

    def __init__(self) -> None:
        self._return: float | None = None
        self._steps = self._episodes = 0  # Since the return last differed.
        self._has_warned = False

    def add(self, returns: Sequence[float], steps: int, settings: Settings) -> None:
        """Count an iteration of `steps`, in which episodes ended with these `returns`."""
        if any(each != self._return for each in returns):
            self._return, self._steps, self._episodes = returns[-1], 0, 0
            return
        self._steps += steps
        self._episodes += len(returns)
        is_long = self._steps >= _MIN_STEPS and self._episodes >= _MIN_EPISODES
        if not is_long or self._has_warned or self._return is None or self._return > 0:
            return
        self._has_warned = True
        bonus = getattr(settings, "exploration_bonus", None)
        if bonus == 0:
            advice = "try --set exploration_bonus=0.01"
        elif bonus is None and isinstance(settings, TransitionSettings):
            advice = "give demonstrations as --data, or try `ppo` with --set exploration_bonus=0.01"
        else:
            return
        log.warning(
            "Every episode of the last %s steps had a return of %g. If the reward is rare, %s.",
            *(f"{self._steps:,}", self._return, advice),
        )
