"""Lineups: the ways in which players can share a game's seats.

A lineup [seat] gives the index of the player in each seat, as `EnvRunner` takes it.
"""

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


def sides(spec: EnvSpec, seats: Sequence[int] | None) -> Array:
    """A mask [lineup, seat] of the first side's seats, which are `seats` if those are given.

    Otherwise the side is each team in turn, or each seat alone where there are no rival teams.
    """
    if spec.seats == 1:
        raise UsageError("This is a single-agent environment, so it takes no opponent.")
    if seats is None and len(spec.teams) > 1:
        return np.array([np.isin(range(spec.seats), team) for team in spec.teams])
    if seats is None:
        return np.eye(spec.seats, dtype=bool)
    is_list_of_ints = isinstance(seats, list | tuple) and all(
        isinstance(s, int | np.integer) for s in seats
    )
    if not (is_list_of_ints and set() < set(seats) < set(range(spec.seats))):
        raise UsageError(
            f"`seats` must list some of the seats from 0 to {spec.seats - 1}, and leave the rest "
            f"for the opponent, not {brief(seats)}."
        )
    return np.isin(range(spec.seats), seats)[None]


def sides_against(spec: EnvSpec, opponent: NamedPlayer, seats: Sequence[int] | None) -> Array:
    """The masks of `sides`, or the `opponent`'s own if it is an `OpponentSampler`."""
    if isinstance(opponent.player, OpponentSampler):
        return opponent.player.sides
    return sides(spec, seats)


def playable_lineups(spec: EnvSpec, named_players: Sequence[NamedPlayer], lineups: Array) -> Array:
    """The `lineups` in which every player can play its seats. It is an error if none is left."""
    kept, errors = [], []
    for lineup in lineups:
        try:
            for group in spec.groups:
                for index, named_player in enumerate(named_players):
                    if seats := [seat for seat in group.seats if lineup[seat] == index]:
                        require_fit(named_player, group, seats)
            kept.append(lineup)
        except UsageError as error:
            errors.append(error)
    if not kept:
        raise errors[0]
    return np.array(kept)


def lineups_against(
    spec: EnvSpec, pair: Sequence[NamedPlayer], seats: Sequence[int] | None
) -> Array:
    """Lineups for the first of `pair` on each of its `sides`, and the second in the other seats."""
    own = sides_against(with_trained_teams(spec, pair), pair[1], seats)
    return playable_lineups(spec, pair, np.where(own, 0, 1))


def lineups_both_ways(
    spec: EnvSpec, pair: Sequence[NamedPlayer], seats: Sequence[int] | None
) -> Array:
    """Lineups for each of `pair` on each of the `sides`, so that neither has the better seats."""
    every = sides(spec, seats)
    lineups = [tuple(np.where(side, first, 1 - first)) for side in every for first in (0, 1)]
    return playable_lineups(spec, pair, np.array(list(dict.fromkeys(lineups))))


def lineups_at_table(each_side: Array, players: int) -> Array:
    """Lineups that put each of so many `players` on each of the sides [side, seat] equally often.

    The order round the table is taken both ways, so that no one always follows the same player.
    Where there are more sides than players, they take the sides in turn.
    """
    side_of_seat = each_side.argmax(axis=0)
    return np.array(
        [(first + way * side_of_seat) % players for way in (1, -1) for first in range(players)]
    )


def with_trained_teams(spec: EnvSpec, named_players: Iterable[NamedPlayer]) -> EnvSpec:
    """The `spec`, with the teams in which an agent was trained if it declares none itself."""
    if spec.teams:
        return spec
    for _, player, _ in named_players:
        if isinstance(player, Agent) and sum(map(len, player.teams)) == spec.seats:
            return replace(spec, teams=player.teams)
    return spec
