"""Matchmaking rules: pure functions from a `Matchups` to a weight for every opponent."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from randori.base import user_code
from randori.base.errors import UsageError, brief, unknown
from randori.base.types import Array

MAIN, OUTSIDER = "main", "outsider"
MAIN_EXPLOITER, LEAGUE_EXPLOITER = "main_exploiter", "league_exploiter"
EVOLUTIONARY_EXPLOITER = "evolutionary_exploiter"
EXPLOITERS = MAIN_EXPLOITER, LEAGUE_EXPLOITER, EVOLUTIONARY_EXPLOITER
_HOPELESS, _EXPLOITED, _SLIPPING = 0.1, 0.3, 0.7  # Win rates.
_CLEAR_GAP = 0.03  # Between win rates.
_ELO_REACH = 100  # A gap of this many points makes a weight e times smaller.


@dataclass(frozen=True)
class Matchups:
    """A league as one lineage sees it. The arrays are [player], from the oldest to the newest."""

    me: int  # The lineage's own index. To draw it is to play oneself.
    names: Array
    lineages: Array  # The name of each one's lineage. An outsider is its own.
    roles: Array
    frozen: Array  # True for a member of the pool, and false for a lineage that is learning.
    win_rates: Array  # Of `me` against each.
    games: Array  # That those rest on.
    elo: Array  # NaN where there is no rating.
    nash: Array  # Each one's share of the Nash mixture.


Rule: TypeAlias = Callable[[Matchups], Any]


def itself(league: Matchups) -> Array:
    """Self-play."""
    return np.asarray(np.arange(len(league.names)) == league.me)


def last(league: Matchups, count: int) -> Array:
    """Any of the `count` newest members."""
    return np.asarray(league.frozen & (league.frozen[::-1].cumsum()[::-1] <= count))


def fixed(league: Matchups, name: str) -> Array:
    """One player."""
    return np.asarray(league.names == name)


def hard(league: Matchups) -> Array:
    """Members by (1 - w)²: mostly those that it cannot beat."""
    return np.asarray(league.frozen * (1 - league.win_rates) ** 2)


def even(league: Matchups) -> Array:
    """Members by w(1 - w): mostly its equals."""
    return np.asarray(league.frozen * league.win_rates * (1 - league.win_rates))


def capped(league: Matchups) -> Array:
    """Members by min(0.5, 1 - w): all alike, but for those that it beats."""
    return np.asarray(league.frozen * np.minimum(0.5, 1 - league.win_rates))


def closest(league: Matchups) -> Array:
    """The members that are nearest in Elo, or any until there are ratings."""
    gaps = np.abs(league.elo - league.elo[league.me])
    if not (rated := league.frozen & np.isfinite(gaps)).any():
        return league.frozen
    return np.exp(-np.where(rated, gaps - gaps[rated].min(), np.inf) / _ELO_REACH)


def nash(league: Matchups) -> Array:
    """The Nash mixture, which makes the league PSRO (Lanctot et al., 2017)."""
    return league.nash


def forgotten(league: Matchups) -> Array:
    """Frozen exploiters with w below 0.3, and past mains with w below 0.7, by (1 - w)²."""
    exploiter = np.isin(league.roles, EXPLOITERS)
    needed = exploiter * _EXPLOITED + (league.roles == MAIN) * _SLIPPING
    return np.asarray(hard(league) * (league.win_rates < needed))


def threats(league: Matchups) -> Array:
    """Members and live exploiters that clearly beat it, by how far w is below a half."""
    errors = 0.5 / np.sqrt(np.maximum(league.games, 1))  # The largest that w's can be.
    is_threat = league.win_rates < 0.5 - _CLEAR_GAP - 2 * errors
    return np.asarray((0.5 - league.win_rates) * (is_threat & ~itself(league)))


def mains(league: Matchups) -> Array:
    """Each live main. While w against one is 0.1 or less, its past selves by w(1 - w) instead."""
    weights = np.zeros(len(league.names))
    for main in np.flatnonzero(live_mains(league)):
        past = league.frozen & (league.lineages == league.names[main])
        if league.win_rates[main] > _HOPELESS or not past.any():
            weights[main] = 1
        else:
            weights += _shares(even(league) * past, otherwise=past)
    return weights


def live_mains(league: Matchups) -> Array:
    """True for the main lineages."""
    return np.asarray((league.roles == MAIN) & ~league.frozen)


RULES: dict[str, Rule] = {
    "itself": itself,
    "latest": functools.partial(last, count=1),
    **{rule.__name__: rule for rule in (hard, even, capped, closest, nash, forgotten)},
    **{rule.__name__: rule for rule in (threats, mains)},
}
_OF_THE_POOL = hard, even, capped


def is_users_rule(name: str) -> bool:
    """Whether `name` refers to the user's code. "fixed:NAME" only looks like module:name."""
    return user_code.is_reference(name) and not name.startswith("fixed:")


def find_rule(name: str) -> Rule:
    """The rule with this name, which may be the user's own."""
    if is_users_rule(name):
        if not callable(found := user_code.find(name)):
            raise UsageError(
                f"{name} must be a function of a randori.Matchups, not {brief(found)}."
            )
        return functools.partial(_checked, user_code.short_name(name), found)
    if (count := re.fullmatch("last:([1-9][0-9]{0,8})", name)) is not None:
        return functools.partial(last, count=int(count[1]))
    if name.startswith("fixed:"):
        return functools.partial(fixed, name=name.removeprefix("fixed:"))
    if name not in RULES:
        raise unknown("matchmaking rule", name, [*RULES, "last:N", "fixed:NAME", "file.py:name"])
    return RULES[name]


def opponent_probs(league: Matchups, rules: Mapping[str, float]) -> Array:
    """The probabilities [player] when each of `rules` picks its share of the games.

    A rule that finds no one leaves its share to self-play. One of the three weightings that finds
    every member beaten picks evenly among them.
    """
    probs = np.zeros(len(league.names))
    for name, share in rules.items():
        rule = find_rule(name)
        evenly = rule in _OF_THE_POOL and league.frozen.any()
        probs += share * _shares(rule(league), league.frozen if evenly else itself(league))
    return np.asarray(probs / probs.sum())


def shortlist(probs: Array, max_players: int, offset: float) -> Array:
    """Probabilities with the same sum on `max_players` at most, which are `probs` on average.

    This is systematic sampling: `offset`, uniform from 0 to 1, shifts evenly spaced picks.
    """
    if np.count_nonzero(probs) <= max_players:
        return probs
    edges = probs.cumsum()
    picks = np.searchsorted(
        edges, (np.arange(max_players) + offset) / max_players * edges[-1], "right"
    )
    picks = picks.clip(max=np.flatnonzero(probs)[-1])
    return np.asarray(np.bincount(picks, minlength=len(probs)) * edges[-1] / max_players)


def _shares(weights: Array, otherwise: Array) -> Array:
    chosen = np.asarray(weights if weights.any() else otherwise, float)
    return np.asarray(chosen / chosen.sum())


def _checked(name: str, rule: Rule, league: Matchups) -> Array:
    given = rule(league)
    try:
        by_name = isinstance(given, Mapping) and given.keys() <= set(league.names)
        weights = np.array([given.get(n, 0) for n in league.names] if by_name else given, float)
        if (
            weights.shape == league.names.shape
            and np.isfinite(weights.sum())
            and weights.min() >= 0
        ):
            return weights
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"The matchmaking rule {name} must return a weight of 0 or more for each of the "
        f"{len(league.names)} players, or a dict of weights by name, not {brief(given)}."
    )
