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
    recorded: Sequence[State], settings: Settings, lengths: Sequence[int]
) -> Defaults | None:
    """A new discount factor for the latest episodes, if the one `recorded` still holds.

    It is shortened once. That is undone if episodes grow longer: they were all as long only
    because a new agent always failed at the same point.
    """
    gammas = [each["values"]["gamma"] for each in recorded if "gamma" in each["values"]]
    is_guessed = any(each["reason"] == UNKNOWN_LENGTH for each in recorded)
    if not (is_guessed and lengths and gammas[-1] == getattr(settings, "gamma", None)):
        return None
    found = discount_for_fixed_length(max(lengths), gammas[0])
    if len(gammas) == 1 and fixed_length(lengths) and found.values["gamma"] < gammas[0]:
        return found
    if found.values["gamma"] > gammas[-1]:
        return Defaults("episodes that have grown longer", {"gamma": gammas[0]})
    return None
