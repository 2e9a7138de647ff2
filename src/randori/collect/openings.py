"""Random openings, which take play to positions that the players would not reach themselves."""

from dataclasses import replace

import numpy as np

from randori.base.types import Array, State
from randori.collect.runner import Decision, EnvRunner
from randori.maths.rng import Purpose, branch, derive, spawn
from randori.players.scripts import RandomPlayer


class Openings:
    """The random actions that replace the players' own at the start of each episode.

    Players are still asked, so that their memories follow the game.
    """

    def __init__(self, runner: EnvRunner) -> None:
        self._runner = runner
        self._random_player = RandomPlayer(runner.env)
        self._steps_left: Array = np.zeros(runner.env.copies, np.int64)  # [copy]
        self._rng_states: Array = np.zeros(runner.seating.shape, np.uint64)  # [copy, seat]

    def start(self, seed: int, max_length: int) -> None:
        """Begin an opening of 0 to `max_length` steps in every copy."""
        self._rng_states.flat[:] = spawn(derive(seed, Purpose.OPENINGS), self._rng_states.size)
        self.sample_lengths(np.arange(len(self._steps_left)), max_length)

    def apply(self, decisions: list[Decision]) -> list[Decision]:
        """Overrule the copies in an opening, before a step. Returns the remaining `decisions`."""
        in_opening = (self._steps_left > 0) & self._runner.step.acting.any(axis=1)
        if not in_opening.any():
            return decisions
        self._steps_left[in_opening] -= 1
        kept = []
        for turn, choice, player_index in decisions:
            overruled = in_opening[turn.copies]
            if len(rows := np.flatnonzero(overruled)):
                random_turn = turn.take(rows)
                lanes = random_turn.copies * self._rng_states.shape[1] + random_turn.seats
                random_turn = replace(random_turn, streams=branch(self._rng_states.ravel(), lanes))
                self._runner.overrule(random_turn, self._random_player.choose(random_turn).actions)
            if len(rows := np.flatnonzero(~overruled)):
                kept.append(Decision(turn.take(rows), choice.take(rows), player_index))
        return kept

    def sample_lengths(self, copies: Array, max_length: int) -> None:
        """Give each of `copies` [row] an opening of 0 to `max_length` steps."""
        draws = branch(self._rng_states.ravel(), copies * self._rng_states.shape[1])
        self._steps_left[copies] = draws % np.uint64(max_length + 1)

    def state(self) -> State:
        """The openings in progress."""
        return {"left": self._steps_left.copy(), "streams": self._rng_states.copy()}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self._steps_left[:], self._rng_states[:] = state["left"], state["streams"]
