"""A wrapper that plays a user's `Game` and validates what it returns."""

from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, brief, whole_number
from randori.envs.adapters.python_games import MAX_SEATS
from randori.envs.adapters.values import as_array, as_flag, as_reward
from randori.envs.game import Game
from randori.envs.game_state import OVER


class CheckedGame:
    """A user's game, with its history, returns, mover and legal actions validated and kept."""

    def __init__(self, game: Game) -> None:
        self.game, self.name = game, type(game).__name__
        if not hasattr(game, "actions"):
            raise BrokenEnvError(f"{self.name} needs `actions`: how many actions the game has.")
        self.actions = whole_number(f"{self.name}.actions", game.actions, most=1_000_000)
        self.seats = whole_number(f"{self.name}.seats", game.seats, most=MAX_SEATS)
        self.seed = -1
        self.history: list[int] = []

    def start(self, seed: int) -> None:
        """Begin a game."""
        self.start_with(np.random.default_rng(seed))
        self.seed = seed

    def start_with(self, rng: np.random.Generator) -> None:
        """Begin a game that has no seed."""
        self.seed, self.history, self.returns = -1, [], [0.0] * self.seats
        self.game.rng = rng
        self._read_turn(self.game.reset(), over=False)

    def play(self, action: int) -> list[float]:
        """Make a move, and return the rewards."""
        result = self.game.step(action)
        self.history.append(action)
        try:
            observation, given, over = result
            rewards = list(map(as_reward, given if self.seats > 1 else as_array(given).ravel()))
            self.returns = [a + b for a, b in zip(self.returns, rewards, strict=True)]
            over = as_flag(over)
        except (TypeError, ValueError):
            raise BrokenEnvError(
                f"{self.name}.step() must return (observation, rewards, over), with a reward for "
                f"each of the {self.seats} seats, not {brief(result)}."
            ) from None
        self._read_turn(observation, over)
        return rewards

    def _read_turn(self, observation: Any, over: bool) -> None:
        self.observation, self.mover = observation, OVER
        self.legal: list[int] = []
        if over:
            return
        mover, legal = self.game.to_move(), self.game.legal_actions()
        if not _is_index(mover, self.seats):
            raise BrokenEnvError(
                f"{self.name}.to_move() must return a seat from 0 to {self.seats - 1}, not "
                f"{brief(mover)}."
            )
        listed = list(legal) if np.iterable(legal) else []
        valid = all(_is_index(action, self.actions) for action in listed)
        if not (listed and valid and len(set(listed)) == len(listed)):
            raise BrokenEnvError(
                f"Until the game is over, {self.name}.legal_actions() must list one or more "
                f"actions from 0 to {self.actions - 1}, each once, not {brief(legal)}."
            )
        self.mover, self.legal = int(mover), list(map(int, listed))


def _is_index(value: Any, count: int) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and bool(0 <= value < count)
