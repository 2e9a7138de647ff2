"""What random play shows of whether seats are partners or rivals. It disturbs any game in play."""

import itertools
from collections.abc import Iterator

import numpy as np

from randori.base.types import Array
from randori.envs.shape import Env, Pausable
from randori.experience.outcomes import margins, outcomes
from randori.players.player import Entrant
from randori.players.scripts import RandomPlayer
from randori.players.table import Table

_MOST_STEPS, _ENOUGH_GAMES = 2000, 20  # Of random play.


def are_paid_alike(env: Env, sides: Array) -> bool:
    """Whether random play pays something in many games, and never sets the sides apart."""
    players, cut = np.zeros((1, 2)), np.zeros(1, bool)
    games = itertools.islice(_paid_games(env), _ENOUGH_GAMES)
    level = (not margins(outcomes(players, each[None], cut, sides)).any() for each in games)
    return sum(itertools.takewhile(bool, level)) == _ENOUGH_GAMES


def always_cancel(env: Env) -> bool:
    """Whether random play pays some seats, and never anything to all of them together."""
    games = itertools.islice(_paid_games(env), _ENOUGH_GAMES)
    cancelled = (abs(each.sum()) <= 1e-9 * np.abs(each).sum() for each in games)
    return next(cancelled, False) and all(cancelled)


def _paid_games(env: Env) -> Iterator[Array]:
    """The returns [seat] of those random games in which anyone was paid."""
    table = Table(env, [Entrant("random", RandomPlayer(env))])
    table.reset(0)
    if isinstance(env, Pausable):  # Spread over many copies, the steps might finish no game.
        env.pause(np.arange(env.copies) > 0)
    returns = np.zeros(table.seating.shape)
    for _ in range(_MOST_STEPS):
        table.choose()
        step = table.advance()
        returns += step.rewards
        yield from returns[step.finished & returns.any(axis=1)]
        returns[step.finished] = 0
