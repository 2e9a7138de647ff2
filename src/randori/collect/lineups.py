"""The ways in which two sides can share a game's seats."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from randori.agents.agent import Agent
from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.collect.runner import require_fit
from randori.envs.env import EnvSpec
from randori.players.opponent_sampler import OpponentSampler


def sides(layout: EnvSpec, seats: Sequence[int] | None) -> Array:
    """[lineup, seat] true where the first side sits: in all of `seats`.

    With none, it is each team in turn, or where there are no rival teams each seat alone.
    """
    if layout.seats == 1:
        raise UsageError("This environment has one seat, so there is no room for an opponent.")
    if seats is None and len(layout.teams) > 1:
        return np.array([np.isin(range(layout.seats), team) for team in layout.teams])
    if seats is None:
        return np.eye(layout.seats, dtype=bool)
    listed = isinstance(seats, list | tuple) and all(isinstance(s, int | np.integer) for s in seats)
    if not (listed and set() < set(seats) < set(range(layout.seats))):
        raise UsageError(
            f"`seats` must list some of the seats from 0 to {layout.seats - 1}, and leave the rest "
            f"for the opponent, not {brief(seats)}."
        )
    return np.isin(range(layout.seats), seats)[None]


def sides_against(layout: EnvSpec, opponent: NamedPlayer, seats: Sequence[int] | None) -> Array:
    """`sides`, unless the `opponent` is a roster, which has its own."""
    return (
        opponent.player.sides
        if isinstance(opponent.player, OpponentSampler)
        else sides(layout, seats)
    )


def fitting(layout: EnvSpec, named_players: Sequence[NamedPlayer], lineups: Array) -> Array:
    """Those of `lineups` in which every entrant fits its seats. It is an error if none is left."""
    kept, errors = [], []
    for lineup in lineups:
        try:
            for group in layout.groups:
                for number, named_player in enumerate(named_players):
                    if seats := [seat for seat in group.seats if lineup[seat] == number]:
                        require_fit(named_player, group, seats)
            kept.append(lineup)
        except UsageError as error:
            errors.append(error)
    if not kept:
        raise errors[0]
    return np.array(kept)


def against(layout: EnvSpec, pair: Sequence[NamedPlayer], seats: Sequence[int] | None) -> Array:
    """Lineups for the first of `pair` on each of its `sides`, and the second in the other seats."""
    own = sides_against(as_trained(layout, pair), pair[1], seats)
    return fitting(layout, pair, np.where(own, 0, 1))


def both_ways(layout: EnvSpec, pair: Sequence[NamedPlayer], seats: Sequence[int] | None) -> Array:
    """Lineups for each of `pair` on each of the `sides`, so that neither has the better seats."""
    every = sides(layout, seats)
    lineups = [tuple(np.where(side, first, 1 - first)) for side in every for first in (0, 1)]
    return fitting(layout, pair, np.array(list(dict.fromkeys(lineups))))


def as_trained(layout: EnvSpec, named_players: Iterable[NamedPlayer]) -> EnvSpec:
    """`layout`, which if it has no teams takes those of an agent that was trained in some."""
    known = (each.player.teams for each in named_players if isinstance(each.player, Agent))
    fits = (teams for teams in known if sum(map(len, teams)) == layout.seats)
    return layout if layout.teams else replace(layout, teams=next(fits, ()))
