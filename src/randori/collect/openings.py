"""Random first steps, which take play to positions that the players would not reach themselves."""

from dataclasses import replace

import numpy as np

from randori.base.types import Array, State
from randori.collect.runner import Decision, EnvRunner
from randori.maths.rng import branch
from randori.players.scripts import RandomPlayer


class Openings:
    """Overrules each copy's next `left` [copy] steps, drawing from `streams` [copy, seat].

    Players are still asked, so that their memories follow the game.
    """

    def __init__(self, table: EnvRunner) -> None:
        self._table, self._player = table, RandomPlayer(table.env)
        self.left: Array = np.zeros(table.env.copies, np.int64)
        self.streams: Array = np.zeros(table.seating.shape, np.uint64)

    def apply(self, decisions: list[Decision]) -> list[Decision]:
        """Call before each step. Returns what stands of `decisions`."""
        opening = (self.left > 0) & self._table.step.acting.any(axis=1)
        if not opening.any():
            return decisions
        self.left -= opening
        standing = []
        for turn, choice, named_player in decisions:
            overruled = opening[turn.copies]
            if len(rows := np.flatnonzero(overruled)):
                part = turn.take(rows)
                lanes = part.copies * self.streams.shape[1] + part.seats
                part = replace(part, streams=branch(self.streams.ravel(), lanes))
                self._table.overrule(part, self._player.choose(part).actions)
            if len(rows := np.flatnonzero(~overruled)):
                standing.append(Decision(turn.take(rows), choice.take(rows), named_player))
        return standing

    def draw_lengths(self, copies: Array, most: int) -> None:
        """Give each of `copies` [row] an opening of 0 to `most` steps."""
        draws = branch(self.streams.ravel(), copies * self.streams.shape[1])
        self.left[copies] = draws % np.uint64(most + 1)

    def state(self) -> State:
        """The openings in progress."""
        return {"left": self.left.copy(), "streams": self.streams.copy()}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.left[:], self.streams[:] = state["left"], state["streams"]
