"""What random play shows of whether seats are partners or rivals. It disturbs any game in play."""

import itertools
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from randori.base.types import Array
from randori.envs.shape import Env, Layout, Pausable, Teams
from randori.experience.outcomes import lead, margins, outcomes, returns_cancel
from randori.players.player import Entrant
from randori.players.scripts import RandomPlayer
from randori.players.table import Table

_MOST_STEPS, _ENOUGH_GAMES, _MOST_GAMES = 2000, 20, 200  # Of random play.
_FALSE_ALARMS = 1e-3  # The chance that some two unrelated seats seem to be related.


def are_paid_alike(env: Env, sides: Array) -> bool:
    """Whether random play pays something in many games, and never sets the sides apart."""
    returns = (rewards.sum(axis=0) for rewards, ended in _random_games(env) if ended)
    paid = itertools.islice(filter(np.any, returns), _ENOUGH_GAMES)
    level = (not margins(outcomes(np.zeros((1, 2)), each[None], sides)).any() for each in paid)
    return sum(itertools.takewhile(bool, level)) == _ENOUGH_GAMES


def relation(env: Env) -> Literal["partners", "rivals", "unclear"]:
    """What the seats are to each other.

    They are rivals if some gain when others lose. Otherwise seats of one role are partners. Seats
    of several roles are only if their rewards show it.
    """
    played = list(itertools.islice(_random_games(env), _MOST_GAMES))
    games = [rewards for rewards, _ in played]
    steps = np.concatenate(games)
    # The last game may be unfinished, and is used only if there is no other.
    returns = np.array([rewards.sum(axis=0) for rewards, ended in played if ended] or [sum(steps)])
    links = _links(games)
    if returns_cancel(returns) or (links < 0).any():
        return "rivals"
    by_role = [steps[:, seats] for seats in roles(env.layout)]
    paid_alike = steps.any() and not lead(steps, steps[:, :1]).any()
    only_gains = steps.min() >= 0 and all(each.any() for each in by_role)
    together = (links > 0)[~np.eye(len(links), dtype=bool)].all()
    return "partners" if len(by_role) == 1 or paid_alike or only_gains or together else "unclear"


def roles(layout: Layout) -> Teams:
    """The seats that have equal spaces, and names that differ only in a final number."""
    found: dict[tuple[int, str], list[int]] = {}
    for seat in range(layout.seats):
        numbered = re.fullmatch(r"(.*?)\d+", layout.names[seat] if layout.names else "")
        key = layout.place_of(seat)[0], numbered[1] if numbered else ""
        found.setdefault(key, []).append(seat)
    return tuple(map(tuple, found.values()))


def _links(games: list[Array]) -> Array:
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
    table = Table(env, [Entrant("random", RandomPlayer(env))])
    table.reset(0)
    copies = env.copies
    if isinstance(env, Pausable):  # Spread over many copies, the steps might finish no game.
        env.pause(np.arange(copies) > 0)
        copies = 1
    rewards: list[list[Array]] = [[] for _ in range(copies)]
    for _ in range(_MOST_STEPS):
        table.choose()
        step = table.advance()
        for copy in range(copies):
            rewards[copy].append(step.rewards[copy].astype(float))
            if step.finished[copy]:
                yield np.array(rewards[copy]), True
                rewards[copy] = []
    yield from ((np.array(each), False) for each in rewards if each)
