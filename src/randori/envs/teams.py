"""Teams of seats, as an environment declares them or a user names them."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, UsageError, brief, unknown
from randori.envs.adapters.calls import attribute_of
from randori.envs.env import EnvSpec, SeatGroup

KEY = "teams"  # The attribute in which an environment declares its teams.


def teamed(env_spec: EnvSpec, given: Sequence[Sequence[int | str]] | None) -> EnvSpec:
    """`env_spec` with the `given` teams, if there are any. A seat is a number or a name."""
    if given is None:
        return env_spec
    numbers = {name: seat for seat, name in enumerate(env_spec.names)}

    def number(seat: int | str) -> int:
        if isinstance(seat, str) and seat not in numbers:
            advice = "" if numbers else "These seats have no names, so give their numbers."
            raise unknown("seat in `teams`:", seat, numbers, advice)
        if not isinstance(seat, str) and not 0 <= seat < env_spec.seats:
            raise UsageError(
                f"`teams` has seat {seat}, and seats go from 0 to {env_spec.seats - 1}."
            )
        return numbers[seat] if isinstance(seat, str) else int(seat)

    teams = tuple(tuple(sorted(map(number, team))) for team in given)
    counts = collections.Counter(seat for team in teams for seat in team)
    for seat in range(env_spec.seats):
        if counts[seat] == 1:
            continue
        name = f"seat {seat}" + (f" ({brief(env_spec.names[seat])})" if env_spec.names else "")
        fault = "repeats" if counts[seat] else "misses"
        raise UsageError(f"`teams` {fault} {name}. Put each seat in just one team.")
    if not all(teams):
        raise UsageError("`teams` has a team with no seat. Leave it out.")
    return replace(env_spec, teams=teams)


def as_declared(env_spec: EnvSpec, env: Any) -> EnvSpec:
    """`env_spec` with the teams that `env` declares. An unrelated `teams` is ignored."""
    given = attribute_of(env, KEY)
    given = list(given.values()) if isinstance(given, Mapping) else given
    if not (given and _is_list_of(given, list | tuple)):
        return env_spec
    if not all(_is_list_of(team, int | np.integer | str) for team in given):
        return env_spec
    if not {seat for team in given for seat in team} & {*range(env_spec.seats), *env_spec.names}:
        return env_spec
    try:
        return teamed(env_spec, given)
    except UsageError as error:
        raise BrokenEnvError(f"In the environment: {error}") from None


def _is_list_of(values: Any, cls: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, cls) for each in values)


class Slots:
    """A padded arrangement of a team's seats, so that one network can read any of the teams.

    Each of `groups` has as many slots as any team has seats in it. Where a spec has no teams,
    all its seats are one.
    """

    def __init__(self, env_spec: EnvSpec, groups: Sequence[SeatGroup]) -> None:
        teams = env_spec.teams or (tuple(range(env_spec.seats)),)
        self.teams = len(teams)
        self.team_of = np.zeros(env_spec.seats, np.int64)  # [seat]
        self.slot_of = np.full(env_spec.seats, -1)  # [seat] or -1 if it is in none of the groups
        self.spans: list[slice] = []  # Each group's slots.
        self.count = 0
        for number, team in enumerate(teams):
            self.team_of[list(team)] = number
        for group in groups:
            seats_by_team = [[seat for seat in team if seat in group.seats] for team in teams]
            for seats in seats_by_team:
                self.slot_of[seats] = self.count + np.arange(len(seats))
            self.spans.append(slice(self.count, self.count + max(map(len, seats_by_team))))
            self.count = self.spans[-1].stop
        self.members = self.team_of[:, None] == np.arange(self.teams)  # [seat, team]
