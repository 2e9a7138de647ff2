"""Plays episodes at a table, and takes down all that happens in them."""

from collections.abc import Iterator, Sequence

import numpy as np

from randori.envs.matches import Matches
from randori.envs.positions import HasRules
from randori.envs.shape import Pausable
from randori.evaluation.games import Games, Spectator, play_games
from randori.evaluation.variety import RandomOpenings
from randori.experience.frames import Take, Tracer
from randori.maths.streams import Purpose, derive
from randori.players.table import Decision, Table

_FIRST_BATCH = 20


def takes_at(
    table: Table,
    episodes: int,
    seed: int,
    max_steps: int | None,
    spectators: Sequence[Spectator],
    opening: int,
) -> Iterator[list[Take]]:
    """Batches of episodes, each played to its end. No evaluation has their seeds.

    Batches double up to the number of copies, so that a stop loses at most about half the work.
    """
    seed, first = derive(seed, Purpose.DATA), 0
    while first < episodes:
        size = table.env.copies
        if isinstance(table.env, Pausable):
            size = min(size, max(first, _FIRST_BATCH))
        numbers = range(first, min(first + size, episodes))
        camera = _Camera(table, len(numbers), opening, seed)
        games = play_games(table, numbers, seed, max_steps, [camera, *spectators])
        yield camera.takes(numbers, games)
        first = numbers.stop


class _Camera(Spectator):
    """Also plays the random opening, so as to note where that differs from the players' choice."""

    def __init__(self, table: Table, count: int, opening: int, seed: int) -> None:
        self._table, env = table, table.env
        shows_ends = env.layout.seats == 1 and not isinstance(env, Matches | HasRules)
        self._tracer = Tracer(env.layout, env.copies, every_end=shows_ends)
        self._playing = np.arange(env.copies) < count
        self._opener, self._opening = RandomOpenings(table, opening, seed), opening
        self._steps = np.zeros(env.copies, np.int64)
        self._random_steps: list[list[int]] = [[] for _ in range(env.copies)]

    def begin(self, table: Table, first: int) -> None:
        self._opener.begin(table, first)

    def before(self, table: Table, decisions: list[Decision]) -> None:
        if (self._playing & (self._steps < self._opening)).any():
            chosen = [each.copy() for each in table.actions]
            self._opener.before(table, decisions)
            pairs = zip(chosen, table.actions, strict=True)
            replaced = np.hstack([(old != new).reshape(len(old), -1) for old, new in pairs])
            for copy in np.flatnonzero(replaced.any(axis=1) & self._playing):
                self._random_steps[copy].append(int(self._steps[copy]))
            self._steps += table.step.acting.any(axis=1)
        self._tracer.decide(table.step, table.actions, self._playing)

    def after(self, table: Table, decisions: list[Decision], so_far: Games) -> None:
        self._tracer.observe(table.step, self._playing)
        self._playing = so_far.unfinished

    def takes(self, numbers: range, games: Games) -> list[Take]:
        self._tracer.cut(self._table.step, self._playing)
        by_group = []
        for own in self._tracer.finish():
            own["episode"] += numbers.start
            by_group.append(np.split(own, np.searchsorted(own["episode"], numbers[1:])))
        frames, seeds = map(list, zip(*by_group, strict=True)), self._table.env_seeds.tolist()
        outcomes = games.returns, games.own, (~games.unfinished).tolist()
        return list(map(Take, numbers, seeds, frames, *outcomes, self._random_steps))
