"""Finds who plays with whom: a run's teams, and a league's two opposed sides."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import Array
from randori.envs.shape import Env, Layout, Teams
from randori.envs.teams import teamed
from randori.experience.outcomes import margins, outcomes
from randori.players.lineups import sides as own_sides
from randori.players.player import Entrant
from randori.players.scripts import RandomPlayer
from randori.players.table import Table
from randori.toolkit.policy_settings import AgentSettings, TeamSettings

_MOST_STEPS, _ENOUGH_GAMES = 2000, 20  # Of random play.


def teams_for(env: Env, settings: Settings, opposed: bool, league: Array | None) -> Teams | None:
    """The teams that a run must add to `settings`, if any. This disturbs any game in `env`.

    It is `opposed` if it has an opponent. In a `league`, that is who sits on its two sides.
    """
    if not isinstance(settings, AgentSettings):
        return None
    layout, together = teamed(env.layout, settings.teams), isinstance(settings, TeamSettings)
    sides = own_sides(layout, settings.seats) if opposed and league is None else league
    if layout.teams:
        for team in layout.teams if together and sides is not None else ():
            if (sides[:, team] != sides[:, team[:1]]).any():  # type: ignore[index]
                raise UsageError(
                    f"The team {list(team)} would be split between the agent and its opponent. "
                    "Give `teams` that each lie on one side."
                )
        return None
    if sides is not None:
        both = [sides[0], ~sides[0]] if len(sides) == 1 else sides
        found = tuple(tuple(np.flatnonzero(side).tolist()) for side in both)
        return found if together or (league is not None and layout.seats > 2) else None
    if together and not layout.is_one_team and _always_cancel(env):
        raise UsageError(
            "These seats are rivals: their rewards add up to 0, so as one team they would learn "
            "nothing. Say who plays with whom, as in --set 'teams=[[0], [1]]'."
        )
    return (tuple(range(layout.seats)),) if together else None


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
    blank = np.zeros((1, 2)), np.zeros(1, bool)
    games = (outcomes(blank[0], returns[None], blank[1], sides) for returns in _paid_games(env))
    return _always(not margins(game).any() for game in games)


def _always_cancel(env: Env) -> bool:
    """Whether random play pays something in many games, and never anything to the seats in all."""
    return _always(abs(each.sum()) <= 1e-9 * np.abs(each).sum() for each in _paid_games(env))


def _always(findings: Iterator[bool]) -> bool:
    enough = itertools.takewhile(bool, itertools.islice(findings, _ENOUGH_GAMES))
    return sum(enough) == _ENOUGH_GAMES


def _paid_games(env: Env) -> Iterator[Array]:
    """The returns [seat] of those random games in which anyone was paid."""
    table = Table(env, [Entrant("random", RandomPlayer(env))])
    table.reset(0)
    returns = np.zeros(table.seating.shape)
    for _ in range(-(-_MOST_STEPS // env.copies)):
        table.choose()
        step = table.advance()
        returns += step.rewards
        yield from returns[step.finished & returns.any(axis=1)]
        returns[step.finished] = 0
