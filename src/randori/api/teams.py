"""Settles which seats of a run play together."""

import itertools
import logging

import numpy as np

from randori.api.sides import ENOUGH_GAMES, paid_games
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import Array
from randori.envs.shape import Env, Teams
from randori.envs.teams import teamed
from randori.players.lineups import sides as own_sides
from randori.toolkit.policy_settings import AgentSettings, TeamSettings

log = logging.getLogger(__name__)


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
        if _always_cancel(env):
            raise UsageError(
                "These seats are rivals: their rewards add up to 0, so as one team they would "
                'learn nothing. Say who plays with whom, as in --set "teams=[[0], [1]]".'
            )
        log.warning("All %d seats are one team. If some are rivals, set `teams`.", layout.seats)
    return (tuple(range(layout.seats)),)


def _always_cancel(env: Env) -> bool:
    """Whether random play pays some seats, and never anything to all of them together."""
    games = itertools.islice(paid_games(env), ENOUGH_GAMES)
    cancelled = (abs(each.sum()) <= 1e-9 * np.abs(each).sum() for each in games)
    return next(cancelled, False) and all(cancelled)
