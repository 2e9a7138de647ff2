"""A league's players and their standings. It holds no weights, so it is cheap to save."""

from typing import NamedTuple

import numpy as np

from randori.base.types import Array, State
from randori.league.matchmaking import OUTSIDER, Matchups
from randori.league.payoffs import FEW_GAMES, Payoffs
from randori.maths.equilibria import nash_mixture
from randori.maths.ratings import elo

_LIVE = -1  # In place of a member's serial number.


class Founder(NamedTuple):
    """A lineage, or an outsider."""

    name: str
    role: str
    player: str | None = None  # An outsider's own name.


class LeagueStandings:
    """The players, their payoffs and their ratings. Arrays are [player], in the order of joining.

    Elo and the Nash mixture cost the cube of the number of players, and rating games its square.
    So only the lineages and `rated` members are rated: the oldest, outsiders, those in the Nash
    mixture, and then the newest.
    """

    def __init__(self, rated: int, by_returns: bool, sides: int = 2) -> None:
        self.rated, self.by_returns, self.sides = rated, by_returns, sides
        self.payoffs = Payoffs()
        self.founders: list[Founder] = []
        self.names: Array = np.zeros(0, str)
        self.nash: Array = np.zeros(0)
        self._founder_indices: Array = np.zeros(0, np.int32)
        self._serials: Array = np.zeros(0, np.int32)

    @property
    def frozen(self) -> Array:
        """True for the pool's members."""
        return np.asarray(self._serials != _LIVE)

    def add_founder(self, founder: Founder) -> int:
        """Add a lineage or an outsider, and return its number."""
        self.founders.append(founder)
        return self._add(len(self.founders) - 1, 0 if founder.role == OUTSIDER else _LIVE)

    def next_name(self, lineage: int) -> str:
        """The name that the next member from a lineage will have."""
        return self._name(self._founder_indices[lineage], self._next_serial(lineage))

    def freeze(self, lineage: int) -> int:
        """Add a member that comes from a lineage, and return its number.

        It inherits no payoffs against members: the lineage's are of earlier weights, and the Nash
        mixture is sensitive to small errors.
        """
        return self._add(self._founder_indices[lineage], self._next_serial(lineage))

    def field(self) -> Array:
        """The members that are rated, the most needed first."""
        members = np.flatnonzero(self.frozen)[::-1]
        outsider = np.array([founder.role == OUTSIDER for founder in self.founders])[
            self._founder_indices[members]
        ]
        oldest = members == members[-1:]
        priorities = np.where(oldest, 3, 0) + np.where(outsider, 2, 0) + self.nash[members]
        priorities[:1] += 1.5  # However large the mixture, there is room for a challenger.
        return np.asarray(members[np.argsort(-priorities, kind="stable")][: self.rated])

    def equilibrium(self, among: Array) -> Array:
        """The Nash mixture [player] of as many of these members as have all met each other."""
        record, chosen = self.payoffs.record(among, among), list[int]()
        # The last mixture's members come first, and then those that beat it.
        priorities = np.where(self.nash[among] > 0, np.inf, record.margins @ self.nash[among])
        for index in np.argsort(-priorities, kind="stable").tolist():
            if (record.games[index, chosen] >= FEW_GAMES).all():
                chosen.append(index)
        shares = np.zeros(len(self.names))
        if chosen:
            table = record.margins[np.ix_(chosen, chosen)]
            shares[among[chosen]] = nash_mixture(table) if len(chosen) > 1 else 1
        return shares

    def least_certain_pairs(self, count: int, among: Array) -> Array:
        """Up to `count` pairs [pair, 2] of these members, by the variance of their win rates.

        Of the pairs that have yet to meet, those that the Nash mixture waits for come first.
        """
        record = self.payoffs.record(among, among)
        # The variance of a Beta distribution that began as uniform.
        rates = (record.win_rates(self.by_returns) * record.games + 1) / (record.games + 2)
        variances = rates * (1 - rates) / (record.games + 3)
        variances += (record.games < FEW_GAMES) * (1 + np.add.outer(*[self.nash[among] > 0] * 2))
        pairs = np.column_stack(np.triu_indices(len(among), 1))
        return np.asarray(among[pairs[np.argsort(-variances[*pairs.T], kind="stable")[:count]]])

    def ratings(self) -> Array:
        """Elo, with the oldest member at 0. It is NaN for those that no games link to that one."""
        ratings = np.full(len(self.names), np.nan)
        players = np.append(np.sort(self.field()), np.flatnonzero(~self.frozen))
        record = self.payoffs.record(players, players)
        met = record.games >= FEW_GAMES
        linked = np.arange(len(players)) == met.any(axis=1).argmax()
        while (wider := linked | met[linked].any(axis=0)).sum() > linked.sum():
            linked = wider
        if linked.sum() > 1:
            part = np.ix_(linked, linked)
            first, second = np.nonzero(np.triu(met[part]))
            games = record.games[part][first, second]
            # At a table of three or more, ratings are from placings.
            rates = record.win_rates(self.by_returns and self.sides == 2)
            points = games * rates[part][first, second]
            found = elo(first=first, second=second, games=games, points=points)[0]
            ratings[players[linked]] = found - found[0]
        return ratings

    def matchups(self, me: int, ratings: Array) -> Matchups:
        """The league as one lineage sees it."""
        record = self.payoffs.record(np.array([me]), np.arange(len(self.names)))
        lineages, roles, _ = (
            np.array(each)[self._founder_indices] for each in zip(*self.founders, strict=True)
        )
        known = record.win_rates(self.by_returns)[0], record.games[0], ratings.copy()
        return Matchups(
            me, self.names.copy(), lineages, roles, self.frozen, *known, self.nash.copy()
        )

    def worst_against_past_selves(self, lineage: int) -> float | None:
        """The lowest win rate of a `lineage` against its own members, if it knows any."""
        past = np.flatnonzero(self.frozen & self.is_of(lineage))
        record = self.payoffs.record(np.array([lineage]), past)
        rates = record.win_rates(self.by_returns)[record.games >= FEW_GAMES]
        return round(float(rates.min()), 3) if len(rates) else None

    def is_of(self, lineage: int) -> Array:
        """True for a lineage and its members."""
        return np.asarray(self._founder_indices == self._founder_indices[lineage])

    def standings(self, lead: int, ratings: Array, players: Array | None = None) -> list[State]:
        """The `players`, or else the lineages and the rated members, the strongest first."""
        matchups = self.matchups(lead, ratings)
        if players is None:
            players = np.append(np.flatnonzero(~self.frozen), self.field())
        return [
            {
                "player": str(matchups.names[each]),
                "role": str(matchups.roles[each]),
                "elo": None if np.isnan(ratings[each]) else round(float(ratings[each]), 1),
                "nash": round(float(matchups.nash[each]), 4),
                "main_win_rate": (
                    round(float(matchups.win_rates[each]), 3)
                    if matchups.games[each] >= FEW_GAMES
                    else None
                ),
            }
            for each in players[np.argsort(-ratings[players], kind="stable")]
        ]

    def state(self) -> State:
        """The standings as plain data."""
        return {
            "rated": self.rated,
            "by_returns": self.by_returns,
            "sides": self.sides,
            "heads": [founder._asdict() for founder in self.founders],
            "players": np.column_stack([self._founder_indices, self._serials]),
            "nash": self.nash.copy(),
            "payoffs": self.payoffs.state(),
        }

    @classmethod
    def from_state(cls, state: State) -> "LeagueStandings":
        """The standings that gave `state`."""
        standings = cls(state["rated"], state["by_returns"], state.get("sides", 2))
        standings.founders = [Founder(**each) for each in state["heads"]]
        standings.nash = state["nash"].copy()
        standings._founder_indices, standings._serials = state["players"].T.copy()
        standings.names = np.array([standings._name(*each) for each in state["players"].tolist()])
        standings.payoffs.restore(state["payoffs"])
        return standings

    def _add(self, founder: int, serial: int) -> int:
        self._founder_indices = np.append(self._founder_indices, np.int32(founder))
        self._serials = np.append(self._serials, np.int32(serial))
        self.names = np.append(self.names, self._name(founder, serial))
        self.nash = np.append(self.nash, float(serial != _LIVE and not self.nash.any()))
        return len(self.names) - 1

    def _next_serial(self, lineage: int) -> int:
        return int(self._serials[self.is_of(lineage)].max()) + 1

    def _name(self, founder: int, serial: int) -> str:
        name, role, _ = self.founders[founder]
        return name if serial == _LIVE or role == OUTSIDER else f"{name}-{serial}"
