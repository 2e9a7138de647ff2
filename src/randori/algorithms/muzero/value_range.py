"""The fitting of the value support to a game, so that the size of rewards does not matter."""

import numpy as np

from randori.base.types import Array
from randori.buffers.replay import Episodes
from randori.maths.support import Support

_MARGIN = 2
_LENGTHENING = 8  # Games may come to last this many times as long as the first ones.
_MAX_CLIPPED_SHARE = 0.01
_MAX_HORIZON = 10_000


def first_support(
    episodes: Episodes, rewards: Array, bins: int, gamma: float, max_value: float | None
) -> Support:
    """The support for the first `episodes` with any `rewards` [row, seat].

    The unit is a typical reward. The reach is `max_value`, or else room for the largest return and
    for the usual rewards going on as far as the discount sees.
    """
    sizes = np.abs(rewards).max(axis=1).astype(float)
    horizon = min(1 / max(1 - gamma, 1e-9), _LENGTHENING * int(episodes.lengths.max()))
    usual = np.mean(sizes * ~episodes.rows["ended"]) * horizon
    reach = max_value or _MARGIN * max(float(usual), _largest_return(episodes, rewards, gamma))
    return Support(bins, min(float(sizes[sizes > 0].mean()), reach), reach, fitted=True)


def widened(support: Support, episodes: Episodes, rewards: Array, gamma: float) -> Support:
    """`support`, with more reach if the `rewards` of `episodes` come to more than it holds."""
    largest = _largest_return(episodes, rewards, gamma)
    return support._replace(reach=_MARGIN * largest) if largest > support.reach else support


def outgrown(support: Support, clipped_share: float, rewards: Array, gamma: float) -> Support:
    """`support`, with more reach if bootstrapped targets pass it and such `rewards` could too.

    Each widening changes what the atoms mean, and the network must catch up. So it is a large step.
    """
    possible = float(np.abs(rewards).max()) / max(1 - gamma, 1 / _MAX_HORIZON)
    if clipped_share < _MAX_CLIPPED_SHARE or possible <= support.reach * 1.001:
        return support
    return support._replace(reach=min(_MARGIN * support.reach, possible))


def _largest_return(episodes: Episodes, rewards: Array, gamma: float) -> float:
    """The size of the largest reward, or of the largest discounted sum over an episode."""
    discounted = rewards * gamma ** episodes.offsets()[:, None]
    sums = np.add.reduceat(discounted, episodes.lengths.cumsum() - episodes.lengths)
    return float(max(np.abs(rewards).max(), np.abs(sums).max()))
