"""Settles who plays with whom: a run's teams, and a league's two opposed sides."""

import logging
from collections.abc import Sequence

import numpy as np

from randori.api.probing import are_paid_alike, relation, roles
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import Array
from randori.envs.shape import Env, Layout, Teams
from randori.envs.teams import teamed
from randori.players.lineups import sides as own_sides
from randori.toolkit.policy_settings import AgentSettings, TeamSettings

log = logging.getLogger(__name__)


def opposed_sides(env: Env, given: Sequence[Sequence[int]] | None, settings: Settings) -> Array:
    """[2, seat] true where each side sits. This disturbs any game in `env`."""
    layout = teamed(env.layout, getattr(settings, "teams", None))
    sides = _sides(layout, given or (layout.teams if len(layout.teams) == 2 else None))
    if layout.cooperative or are_paid_alike(env, sides):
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
                    "Begin a run whose `teams` each lie on one side."
                )
        return None
    if sides is not None:
        both = [sides[0], ~sides[0]] if len(sides) == 1 else sides
        found = tuple(tuple(np.flatnonzero(side).tolist()) for side in both)
        return found if together or (league is not None and layout.seats > 2) else None
    if not together:
        return None
    if not layout.is_one_team:
        _require_partners(env)
        log.warning("All %d seats are one team. If some are rivals, set `teams`.", layout.seats)
    return (tuple(range(layout.seats)),)


def _require_partners(env: Env) -> None:
    if (found := relation(env)) == "partners":
        return
    seats, by_role = list(range(env.layout.seats)), roles(env.layout)
    apart = [list(role) for role in by_role] if len(by_role) > 1 else [[seat] for seat in seats]
    if len(seats) > 16:
        examples = "[[0, 1, ...], [...]]", "[[0, 1, ...]]"
    else:
        examples = str(apart), str([seats])
    cause = {
        "rivals": "These seats are rivals: in random play, some gain when others lose.",
        "unclear": "These seats have different roles, and random play does not show them to be "
        "partners.",
    }
    raise UsageError(
        f'{cause[found]} Say who plays with whom, as in --set "teams={examples[0]}", or '
        f'"teams={examples[1]}" if they are one team.'
    )
