"""Finds a game's two opposed sides, or says why it has none."""

from collections.abc import Sequence

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.shape import Env, Layout
from randori.experience.outcomes import margins, outcomes
from randori.players.player import Entrant
from randori.players.scripts import RandomPlayer
from randori.players.table import Table

_MOST_STEPS, _ENOUGH_GAMES = 2000, 20  # Of random play.


def opposed_sides(env: Env, given: Sequence[Sequence[int]] | None) -> Array:
    """[2, seat] true where each side sits. This disturbs any game in `env`."""
    sides = _sides(env.layout, given)
    if env.layout.cooperative or _are_paid_alike(env, sides):
        raise UsageError(
            "A league needs two opposed sides, and in this game both are always paid alike. Use "
            "`randori train`, or name other `sides`."
        )
    return sides


def _sides(layout: Layout, given: Sequence[Sequence[int]] | None) -> Array:
    seats = layout.seats
    if seats == 1:
        raise UsageError(
            "A league needs two opposed sides, and this environment has one seat. Use "
            "`randori train`."
        )
    if given is None and seats > 2:
        example = [list(range(seats // 2)), list(range(seats // 2, seats))] if seats < 9 else "..."
        raise UsageError(
            f"A league needs two opposed sides, and this game has {seats} seats. If they form two "
            f"teams, say which, as in --set 'sides={example}'."
        )
    first, second = given or ([0], [1])
    if not (first and second) or sorted([*first, *second]) != list(range(seats)):
        raise UsageError(
            f"`sides` must put each of the seats 0 to {seats - 1} on one side, and someone on both."
        )
    return np.array([np.isin(range(seats), side) for side in (first, second)])


def _are_paid_alike(env: Env, sides: Array) -> bool:
    """Whether random play pays something in many games, and never sets the sides apart."""
    table, alike = Table(env, [Entrant("random", RandomPlayer(env))]), 0
    table.reset(0)
    returns = np.zeros(table.seating.shape)
    for _ in range(-(-_MOST_STEPS // env.copies)):
        table.choose()
        step = table.advance()
        returns += step.rewards
        over = returns[step.finished]
        if margins(
            outcomes(np.zeros((len(over), 2)), over, np.zeros(len(over), bool), sides)
        ).any():
            return False
        returns[step.finished] = 0
        if (alike := alike + int(over.any(axis=1).sum())) >= _ENOUGH_GAMES:
            return True
    return False
