"""Chance in a move, as a function of one uniform number: the move's *draw*.

Each random choice in the move takes the part of the unit interval that the draw falls in, and
leaves its place within that part to the next choice, as in arithmetic decoding. So the draws that
give one outcome are an interval, its *span*, whose width is the outcome's probability. A search can
then tell which outcome a draw gives without making the move again, weight outcomes exactly, and
spread its draws evenly. It uses its own draws, and so never learns the real game's.

A span of (0, 1) means that no chance was involved. One of no width means that the outcome is one
sample from too many to count, as after a shuffle.

These functions run as Python and in kernels alike.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from randori.base.kernels import jitable

Span: TypeAlias = tuple[float, float]
Chance: TypeAlias = Any  # A list or a float64 array of `CHANCE_SIZE`, filled by `begin`.

CERTAIN: Span = (0.0, 1.0)
CHANCE_SIZE = 4
_REST, _LOW, _WIDTH, _SEED = range(CHANCE_SIZE)
_MIN_WIDTH = 1e-8  # Below this a draw has too few bits left, and fresh ones are made from it.
_BELOW_ONE = 1 - 2.0**-53
_BITS = 2**53 - 1
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@jitable
def begin(chance: Chance, draw: float) -> None:
    """Prepare `chance` for a move whose draw, from [0, 1), is `draw`."""
    chance[_REST] = chance[_SEED] = draw
    chance[_LOW], chance[_WIDTH] = CERTAIN


@jitable
def span_of(chance: Chance) -> Span:
    """The draws that would have given the same choices as have been made since `begin`."""
    return chance[_LOW], chance[_LOW] + chance[_WIDTH]


@jitable
def pick(chance: Chance, count: int) -> int:
    """A random whole number from 0 to `count` - 1, each as likely."""
    index = min(int(chance[_REST] * count), count - 1)
    _narrow(chance, index / count, 1 / count)
    return index


@jitable
def pick_weighted(chance: Chance, weights: Sequence[float]) -> int:
    """A random index into `weights`, with probability in proportion to its weight."""
    total = 0.0
    last = 0
    for index in range(len(weights)):
        total += weights[index]
        last = index if weights[index] > 0 else last
    index, below = 0, 0.0
    while index < last and chance[_REST] * total >= below + weights[index]:
        below += weights[index]
        index += 1
    _narrow(chance, below / total, weights[index] / total)
    return index


@jitable
def pick_real(chance: Chance) -> float:
    """A random number from [0, 1). The outcome is then one sample, with a span of no width."""
    rest: float = chance[_REST]
    _narrow(chance, rest, 0.0)
    return rest


@jitable
def _narrow(chance: Chance, low: float, width: float) -> None:
    """Keep the part of the present span that begins at the share `low` and has this `width`."""
    if chance[_WIDTH] * width >= _MIN_WIDTH:
        chance[_LOW] += chance[_WIDTH] * low
        chance[_WIDTH] *= width
        chance[_REST] = min(max((chance[_REST] - low) / width, 0.0), _BELOW_ONE)
    else:
        if chance[_WIDTH] > 0:
            chance[_LOW], chance[_WIDTH] = chance[_SEED], 0.0
        chance[_REST] = chance[_SEED] = _mixed(int(chance[_SEED] * 2.0**53))


@jitable
def _mixed(number: int) -> float:
    """A hash of `number`, in [0, 1). It keeps 53 bits, on which Python and kernels agree."""
    mixed = (number + 0x1779B97F4A7C15) & _BITS
    mixed = ((mixed ^ mixed >> 25) * 0x18476D1CE4E5B9) & _BITS
    mixed = ((mixed ^ mixed >> 22) * 0x1049BB133111EB) & _BITS
    return (mixed ^ mixed >> 26) * 2.0**-53


@jitable
def stratified_draw(seed: int, visits: int) -> float:
    """A search's draw for a move that it has tried `visits` times, from the sequence of `seed`.

    Each draw is uniform, and together they cover the interval evenly: any eight in a row show
    every face of a die.
    """
    return (_mixed(seed & _BITS) + visits * _GOLDEN_RATIO) % 1.0


@jitable
def max_samples(visits: int) -> float:
    """The most outcomes with no width that a search keeps for a move with this many `visits`.

    Past that a draw goes to the nearest of them, so that the tree also grows deeper. That is
    progressive widening (Couetoux et al., 2011).
    """
    return float(2 * (visits + 1) ** (2 / 3))
