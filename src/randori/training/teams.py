"""Who plays with whom: a run's teams, and a league's opposed sides.

Where neither the game nor the settings say, the rewards in random play show whether seats are
partners or rivals. That play disturbs any game in progress.
"""

import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import Array
from randori.collect.lineups import sides as own_sides
from randori.collect.outcomes import lead, looks_zero_sum, margins, outcomes, pairwise
from randori.collect.runner import EnvRunner
from randori.envs.env import Env, EnvSpec, Pausable, Teams
from randori.envs.teams import teamed
from randori.learning.algorithm import OptionalSettings
from randori.learning.settings import AgentSettings
from randori.players.scripts import RandomPlayer

_MAX_STEPS, _MAX_GAMES = 2000, 200  # Of random play.
_ENOUGH_GAMES = 20  # That pay all sides alike, to conclude that all do.
_MAX_SIDES = 16
_FALSE_ALARMS = 1e-3  # The chance that some two unrelated seats seem to be related.

log = logging.getLogger(__name__)


def teams_for(
    env: Env, settings: Settings, is_for_teams: bool, opposed: bool, league: Array | None
) -> Teams | None:
    """The teams that a run must add to `settings`, if any. This disturbs any game in `env`.

    `is_for_teams` is its algorithm's. It is `opposed` if it has an opponent. In a league,
    `league` [side, seat] says where the sides sit.
    """
    if not isinstance(settings, AgentSettings):
        return None
    env_spec = teamed(env.layout, settings.teams)
    sides = own_sides(env_spec, settings.seats) if opposed and league is None else league
    if env_spec.teams:
        for team in env_spec.teams if is_for_teams and sides is not None else ():
            if (sides[:, team] != sides[:, team[:1]]).any():  # type: ignore[index]
                raise UsageError(
                    f"The team {list(team)} would be split between the agent and its opponent. "
                    "Begin a run whose `teams` each lie on one side."
                )
        return None
    if sides is not None:
        both = [sides[0], ~sides[0]] if len(sides) == 1 else sides
        found = tuple(tuple(np.flatnonzero(side).tolist()) for side in both)
        return (
            found if is_for_teams or (league is not None and env_spec.seats > len(league)) else None
        )
    if not is_for_teams:
        return None
    if not env_spec.is_one_team:
        _require_partners(env)
        log.warning("All %d seats are one team. If some are rivals, set `teams`.", env_spec.seats)
    return (tuple(range(env_spec.seats)),)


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
        f'--set "teams={examples[1]}" if they are one team.'
    )


def opposed_sides(env: Env, given: Sequence[Sequence[int]] | None, settings: Settings) -> Array:
    """[side, seat] true where each side sits. This disturbs any game in `env`."""
    env_spec = teamed(env.layout, OptionalSettings.of(settings).teams)
    sides = _sides(env, env_spec, given or (env_spec.teams if len(env_spec.teams) > 1 else None))
    if env_spec.cooperative or are_paid_alike(env, sides):
        raise UsageError(
            "A league needs opposed sides, and in this game all always get the same reward. "
            "Use `randori train`, or name other `sides`."
        )
    return sides


def _sides(env: Env, env_spec: EnvSpec, given: Sequence[Sequence[int]] | None) -> Array:
    seats = env_spec.seats
    if seats == 1:
        raise UsageError(
            "A league needs opposed sides, and this is a single-agent environment. Use "
            "`randori train`."
        )
    given = given or _partners(env)
    if not all(given) or sorted(itertools.chain(*given)) != list(range(seats)):
        raise UsageError(
            f"`sides` must put each of the seats 0 to {seats - 1} on one side, and someone on each."
        )
    if len(given) > _MAX_SIDES:
        raise UsageError(
            f"A league takes up to {_MAX_SIDES} sides, and this game has {len(given)}. Group its "
            'seats, as in --set "sides=[[0, 1, ...], [...]]", or use `randori train`.'
        )
    return np.array([np.isin(range(seats), side) for side in given])


def _partners(env: Env) -> list[list[int]]:
    """The seats in groups whose returns are equal in every game of random play.

    Seats that a few games cannot tell apart, as where most are drawn, each play for themselves.
    """
    alone = [[seat] for seat in range(env.layout.seats)]
    if len(alone) == 2:
        return alone
    games = (rewards.sum(axis=0) for rewards, ended in _random_games(env) if ended)
    paid = np.array(list(filter(np.any, itertools.islice(games, _MAX_GAMES))))
    if len(paid) < _ENOUGH_GAMES // 2:
        return alone
    groups: dict[bytes, list[int]] = {}
    for seat, returns in enumerate(paid.T):
        groups.setdefault(returns.tobytes(), []).append(seat)
    # Seats that never won have equal returns too.
    is_clear = all(np.ptp(paid[:, seats[0]]) > 0 for seats in groups.values() if len(seats) > 1)
    return list(groups.values()) if is_clear and len(groups) > 1 else alone


def side_names(env_spec: EnvSpec, sides: Array) -> list[str]:
    """A name for each side if no two have seats with equal spaces, and otherwise none."""
    groups = [
        {env_spec.place_of(seat)[0] for seat in np.flatnonzero(side).tolist()} for side in sides
    ]
    if sum(map(len, groups)) > len(env_spec.groups):
        return []
    firsts = [env_spec.names[seat] if env_spec.names else "" for seat in sides.argmax(axis=1)]
    names = ["_".join(re.findall("[a-z]+", name.lower()))[:20] for name in firsts]
    is_usable = all(names) and len(set(names)) == len(names)
    return names if is_usable else [f"side{side}" for side in range(len(sides))]


def are_paid_alike(env: Env, sides: Array) -> bool:
    """Whether random play pays something in many games, and never sets the sides apart."""
    returns = (rewards.sum(axis=0) for rewards, ended in _random_games(env) if ended)
    paid = itertools.islice(filter(np.any, returns), _ENOUGH_GAMES)
    players = np.arange(len(sides))[None]
    level = (not margins(pairwise(outcomes(players, each[None], sides))).any() for each in paid)
    return sum(itertools.takewhile(bool, level)) == _ENOUGH_GAMES


def relation(env: Env) -> Literal["partners", "rivals", "unclear"]:
    """What the seats are to each other.

    They are rivals if some gain when others lose. Otherwise seats of one role are partners. Seats
    of several roles are only if their rewards show it.
    """
    played = list(itertools.islice(_random_games(env), _MAX_GAMES))
    games = [rewards for rewards, _ in played]
    steps = np.concatenate(games)
    # The last game may be unfinished, and is used only if there is no other.
    returns = np.array([rewards.sum(axis=0) for rewards, ended in played if ended] or [sum(steps)])
    correlations = _reward_correlations(games)
    if looks_zero_sum(returns) or (correlations < 0).any():
        return "rivals"
    by_role = [steps[:, seats] for seats in roles(env.layout)]
    paid_alike = steps.any() and not lead(steps, steps[:, :1]).any()
    only_gains = steps.min() >= 0 and all(each.any() for each in by_role)
    together = (correlations > 0)[~np.eye(len(correlations), dtype=bool)].all()
    return "partners" if len(by_role) == 1 or paid_alike or only_gains or together else "unclear"


def roles(env_spec: EnvSpec) -> Teams:
    """The seats that have equal spaces, and names that differ only in a final number."""
    found: dict[tuple[int, str], list[int]] = {}
    for seat in range(env_spec.seats):
        numbered = re.fullmatch(r"(.*?)\d+", env_spec.names[seat] if env_spec.names else "")
        key = env_spec.place_of(seat)[0], numbered[1] if numbered else ""
        found.setdefault(key, []).append(seat)
    return tuple(map(tuple, found.values()))


def _reward_correlations(games: list[Array]) -> Array:
    """[seat, seat] 1 or -1 where rewards [step, seat] plainly move together or against each other.

    This is a sign test. Each game has one vote, since its steps are not independent.
    """
    usual = np.median(np.concatenate(games), axis=0)
    votes, voters = np.zeros((2, len(usual), len(usual)))
    for rewards in games:
        # A seat that is paid nothing, as when it is another's turn, has not lost.
        deviations = np.where(rewards == 0, 0, lead(rewards, usual))
        vote = np.sign(deviations.T @ deviations)
        votes += vote
        voters += np.abs(vote)
    # By Hoeffding's inequality, over every pair of seats.
    threshold = np.sqrt(2 * voters * np.log(len(usual) ** 2 / 2 / _FALSE_ALARMS))
    return np.asarray(np.sign(votes) * (np.abs(votes) > threshold))


def _random_games(env: Env) -> Iterator[tuple[Array, bool]]:
    """Each game's rewards [step, seat], and whether it ended."""
    runner = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    runner.reset(0)
    copies = env.copies
    if isinstance(env, Pausable):  # Spread over many copies, the steps might finish no game.
        env.pause(np.arange(copies) > 0)
        copies = 1
    rewards: list[list[Array]] = [[] for _ in range(copies)]
    for _ in range(_MAX_STEPS):
        runner.choose()
        step = runner.advance()
        for copy in range(copies):
            rewards[copy].append(step.rewards[copy].astype(float))
            if step.finished[copy]:
                yield np.array(rewards[copy]), True
                rewards[copy] = []
    yield from ((np.array(each), False) for each in rewards if each)
