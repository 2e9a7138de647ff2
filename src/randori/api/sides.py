"""Finds a game's two opposed sides, or says why it has none."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import Array
from randori.envs.shape import Env, Layout, Pausable
from randori.envs.teams import teamed
from randori.experience.outcomes import margins, outcomes
from randori.players.player import Entrant
from randori.players.scripts import RandomPlayer
from randori.players.table import Table

_MOST_STEPS, ENOUGH_GAMES = 2000, 20  # Of random play.


def opposed_sides(env: Env, given: Sequence[Sequence[int]] | None, settings: Settings) -> Array:
    """[2, seat] true where each side sits. This disturbs any game in `env`."""
    layout = teamed(env.layout, getattr(settings, "teams", None))
    sides = _sides(layout, given or (layout.teams if len(layout.teams) == 2 else None))
    if layout.cooperative or _are_paid_alike(env, sides):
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
            f'teams, say which, as in --set "sides={example}". `teams` does too.'
        )
    first, second = given or ([0], [1])
    if not (first and second) or sorted([*first, *second]) != list(range(seats)):
        raise UsageError(
            f"`sides` must put each of the seats 0 to {seats - 1} on one side, and someone on both."
        )
    return np.array([np.isin(range(seats), side) for side in (first, second)])


def _are_paid_alike(env: Env, sides: Array) -> bool:
    """Whether random play pays something in many games, and never sets the sides apart."""
    players, cut = np.zeros((1, 2)), np.zeros(1, bool)
    games = itertools.islice(paid_games(env), ENOUGH_GAMES)
    level = (not margins(outcomes(players, each[None], cut, sides)).any() for each in games)
    return sum(itertools.takewhile(bool, level)) == ENOUGH_GAMES


def paid_games(env: Env) -> Iterator[Array]:
    """The returns [seat] of those random games in which anyone was paid."""
    table = Table(env, [Entrant("random", RandomPlayer(env))])
    table.reset(0)
    if isinstance(env, Pausable):  # Spread over many copies, the steps might finish no game.
        env.pause(np.arange(env.copies) > 0)
    returns = np.zeros(table.seating.shape)
    for _ in range(_MOST_STEPS):
        table.choose()
        step = table.advance()
        returns += step.rewards
        yield from returns[step.finished & returns.any(axis=1)]
        returns[step.finished] = 0
