"""Fits the atoms of values and rewards to a game, so that the size of rewards does not matter."""

import numpy as np

from randori.base.types import Array
from randori.buffers.replay import Episodes
from randori.maths.support import Support

_MARGIN = 2
_LENGTHENING = 8  # Games may come to last this many times as long as the first ones.
_MAX_CLIPPED, _LONGEST_HORIZON = 0.01, 10_000


def first_support(
    items: Episodes, rewards: Array, bins: int, gamma: float, most: float | None
) -> Support:
    """For the first `items` with any `rewards` [row, seat]. Until then any scale will do.

    The unit is a typical reward. The reach is `most`, or else room for the largest reward and for
    the usual ones going on as far as the discount sees.
    """
    sizes = np.abs(rewards).max(axis=1).astype(float)
    horizon = min(1 / max(1 - gamma, 1e-9), _LENGTHENING * int(items.lengths.max()))
    usual = np.mean(sizes * ~items.rows["ended"]) * horizon
    reach = most or _MARGIN * max(float(usual), _largest_return(items, rewards, gamma))
    return Support(bins, min(float(sizes[sizes > 0].mean()), reach), reach, fitted=True)


def widened(support: Support, items: Episodes, rewards: Array, gamma: float) -> Support:
    """`support`, with more reach if the `rewards` of these `items` come to more than it holds."""
    largest = _largest_return(items, rewards, gamma)
    return support._replace(reach=_MARGIN * largest) if largest > support.reach else support


def outgrown(support: Support, clipped_share: float, rewards: Array, gamma: float) -> Support:
    """`support`, with more reach if bootstrapped targets pass it and such `rewards` could too.

    Each widening changes what the atoms mean, and the network must catch up. So it is a large step.
    """
    possible = float(np.abs(rewards).max()) / max(1 - gamma, 1 / _LONGEST_HORIZON)
    if clipped_share < _MAX_CLIPPED or possible <= support.reach * 1.001:
        return support
    return support._replace(reach=min(_MARGIN * support.reach, possible))


def _largest_return(items: Episodes, rewards: Array, gamma: float) -> float:
    """The size of the largest reward, or of the largest discounted sum over an item."""
    discounted = rewards * gamma ** items.offsets()[:, None]
    sums = np.add.reduceat(discounted, items.lengths.cumsum() - items.lengths)
    return float(max(np.abs(rewards).max(), np.abs(sums).max()))
