"""The choice of the player that a league's run loads as: its main agent, or a mixture.

Where the game tree is small, exact exploitability decides. Elsewhere the only evidence is the pool.
An exploiter that beats the main agent is no better for that, since nothing has tried to exploit it
in turn. So a mixture is then of the main agent's own snapshots alone.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from randori.base.types import Array
from randori.league.standings import LeagueStandings

MAIN_AGENT, AVERAGE, NASH, PAST_SELVES = "main", "average", "nash", "past selves"
# From shares [player] to the exact figure of their mixture, if it can be had.
Exploitability: TypeAlias = Callable[[Array], float | None]

_MAX_AVERAGED = 8  # Snapshots.
_MIN_GAIN = 0.1  # Of the main agent's exploitability. One network is simpler to use than several.
_MIN_WIN_RATE_GAIN = 0.05


class RobustPlayer(NamedTuple):
    """A kind of player, and whom it is made of."""

    kind: str
    shares: Array  # [player]
    exploitabilities: dict[str, float]  # Of each kind that was measured.

    @classmethod
    def main(cls, standings: LeagueStandings, lead: int) -> Self:
        """The main agent, `lead`, alone."""
        return cls(MAIN_AGENT, np.eye(1, len(standings.names), lead)[0], {})


def least_exploitable(
    standings: LeagueStandings, lead: int, own: list[int], nash: Array, measure: Exploitability
) -> RobustPlayer | None:
    """The best of the main agent, an average of its `own` latest snapshots, and the `nash` mixture.

    It is None if they cannot be measured.
    """
    average = np.zeros(len(standings.names))
    average[own[len(own) // 2 :][-_MAX_AVERAGED:]] = 1
    mixtures = {AVERAGE: average / average.sum(), NASH: nash}
    candidates = {MAIN_AGENT: RobustPlayer.main(standings, lead).shares, **mixtures}
    figures: dict[str, float] = {}
    for kind, shares in candidates.items():
        if (figure := measure(shares)) is not None:
            figures[kind] = figure
        elif kind == MAIN_AGENT:
            return None
    best = min(figures, key=figures.__getitem__)
    if figures[best] >= (1 - _MIN_GAIN) * figures[MAIN_AGENT]:
        best = MAIN_AGENT
    return RobustPlayer(best, candidates[best], figures)


def best_in_worst_case(
    standings: LeagueStandings, lead: int, past_selves: Array, members: Array
) -> RobustPlayer:
    """The mixture `past_selves` if its worst win rate against `members` is clearly the higher."""
    support = np.flatnonzero(past_selves)
    record = standings.payoffs.record(np.append(lead, support), members)
    rates = record.win_rates(standings.by_returns)
    # The lowest of many noisy rates is too low, so the main agent has the benefit of the doubt.
    main_rates = rates[0] + 1.25 / np.sqrt(np.maximum(record.games[0], 1))
    if (past_selves[support] @ rates[1:]).min() > main_rates.min() + _MIN_WIN_RATE_GAIN:
        return RobustPlayer(PAST_SELVES, past_selves, {})
    return RobustPlayer.main(standings, lead)
