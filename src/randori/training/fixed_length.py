"""What a run changes once its episodes have turned out to be all as long.

Many simulators end an episode after a set time that they do not state, so it shows only in play.
"""

from collections.abc import Sequence

from randori.base.settings import Settings
from randori.base.task import Defaults
from randori.base.types import State
from randori.learning.algorithm import OptionalSettings
from randori.learning.defaults import UNKNOWN_LENGTH, discount_for_fixed_length

_MIN_EPISODES = 8
_MAX_WHOLE_EPISODE = 400  # Steps.
_MAX_BATCH_SHARE = 1 / 16  # Of the steps so far, since early learning needs many iterations.


def fixed_length(lengths: Sequence[int]) -> int | None:
    """The length of the latest episodes, if there are several and they agree."""
    return lengths[0] if len(lengths) >= _MIN_EPISODES and min(lengths) == max(lengths) else None


def batch_steps(settings: Settings, length: int | None, steps_so_far: int) -> int:
    """The least steps in the next batch.

    With a fixed `length`, the copies keep in step. A short batch then holds only beginnings or only
    ends, and learning from one spoils the other.
    """
    if not (
        length and length <= _MAX_WHOLE_EPISODE and OptionalSettings.of(settings).whole_episodes
    ):
        return settings.batch
    return max(settings.batch, min(settings.envs * length, int(_MAX_BATCH_SHARE * steps_so_far)))


def late_defaults(
    recorded: Sequence[State], settings: Settings, length: int | None
) -> Defaults | None:
    """New defaults, if those `recorded` for an unknown length still hold and it is shorter."""
    guessed = [each["values"] for each in recorded if each["reason"] == UNKNOWN_LENGTH]
    if not (length and guessed and guessed[0]["gamma"] == getattr(settings, "gamma", None)):
        return None
    found = discount_for_fixed_length(length, guessed[0]["gamma"])
    return None if found.values == guessed[0] else found
