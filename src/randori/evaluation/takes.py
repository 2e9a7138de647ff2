"""Plays episodes at a table, and takes down all that happens in them."""

from collections.abc import Iterator, Sequence

import numpy as np

from randori.envs.matches import Matches
from randori.envs.positions import HasRules
from randori.evaluation.games import Games, Spectator, play_games
from randori.experience.frames import Take, Tracer
from randori.maths.streams import Purpose, derive
from randori.players.table import Decision, Table


def takes_at(
    table: Table, episodes: int, seed: int, max_steps: int | None, spectators: Sequence[Spectator]
) -> Iterator[list[Take]]:
    """As many episodes at a time as there are copies. No evaluation has their seeds."""
    for first in range(0, episodes, table.env.copies):
        numbers = range(first, min(first + table.env.copies, episodes))
        camera = _Camera(table, len(numbers))
        games = play_games(
            table, numbers, derive(seed, Purpose.DATA), max_steps, [*spectators, camera]
        )
        yield camera.takes(numbers, games)


class _Camera(Spectator):
    def __init__(self, table: Table, count: int) -> None:
        self._table, env = table, table.env
        shows_ends = env.layout.seats == 1 and not isinstance(env, Matches | HasRules)
        self._tracer = Tracer(env.layout, env.copies, every_end=shows_ends)
        self._playing = np.arange(env.copies) < count

    def before(self, table: Table, decisions: list[Decision]) -> None:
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
        return list(map(Take, numbers, seeds, frames, *outcomes))
