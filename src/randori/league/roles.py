"""The roles of lineages, as in AlphaStar, and the rule for freezing one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from randori.base.types import Array
from randori.league.matchmaking import (
    EVOLUTIONARY_EXPLOITER,
    LEAGUE_EXPLOITER,
    MAIN,
    MAIN_EXPLOITER,
    Matchups,
    live_mains,
)

WEAKNESS = 0.6  # The win rate against its targets at which an exploiter has found one.
OUTGROWN = 0.3  # The win rate against the main agent below which an exploiter starts again.


class Role(NamedTuple):
    """The defaults of a role. A lineage's table may replace the first three."""

    share: float  # Of the league's steps, against the other lineages'.
    opponents: Mapping[str, float]  # Matchmaking rules, and the share of games that each picks.
    reset_chance: float  # After each freeze.
    targets: Callable[[Matchups], Array]  # Whom it must beat to be frozen early.


def _members(league: Matchups) -> Array:
    return league.frozen


ROLES = {
    MAIN: Role(2, {"itself": 0.35, "hard": 0.5, "forgotten": 0.15}, 0, _members),
    MAIN_EXPLOITER: Role(1, {"mains": 1}, 1, live_mains),
    LEAGUE_EXPLOITER: Role(1, {"capped": 1}, 0.25, _members),
    # As in TLeague, a reset is to whichever of its own members does best against the main agent.
    EVOLUTIONARY_EXPLOITER: Role(1, {"mains": 1}, 1, live_mains),
}


def should_freeze(steps: int, min_steps: int, win_rates: Array, min_win_rate: float) -> bool:
    """Whether to freeze a lineage `steps` after the last time, given how it does by its targets."""
    beaten = len(win_rates) > 0 and win_rates.min() >= min_win_rate
    return bool(steps >= 2 * min_steps or (steps >= min_steps and beaten))
