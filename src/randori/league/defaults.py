"""The settings of a new league, whatever its game. Its algorithm derives the others."""

from collections.abc import Collection, Iterator
from typing import Any

from randori.base.task import Defaults
from randori.league.matchmaking import LEAGUE_EXPLOITER, MAIN, MAIN_EXPLOITER
from randori.league.settings import LeagueSettings

# A best response needs none of the regularisation that keeps self-play from circling.
_BEST_RESPONSE = {"magnet_weight": 0, "entropy_bonus": (0.03, 0.005)}


def league_defaults(settings: LeagueSettings, given: Collection[str]) -> Iterator[Defaults]:
    """As `Settings.defaults_for`. No lineage overrides a setting that the user has `given`."""
    free = type(settings).model_fields.keys() - set(given)
    response = {name: value for name, value in _BEST_RESPONSE.items() if name in free}
    lineages: dict[str, Any] = {
        MAIN: {"share": 6, "opponents": {"itself": 0.57, "threats": 0.4, "hard": 0.03}},
        MAIN_EXPLOITER: response,
        LEAGUE_EXPLOITER: response,
    }
    values = {"lineages": lineages, "reset_to": "main", "idle_share": 0.25}
    yield Defaults("a league", values | {"turn_opponents": 3, "spare_share": 0.02})
