"""Calls to a user's `Game`, with what it returns converted and checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from randori.base.errors import BrokenEnvError, brief, whole_number
from randori.envs.adapters.python_games import MAX_SEATS
from randori.envs.adapters.values import as_array, as_flag, as_reward
from randori.envs.game import Game, unrecorded
from randori.envs.game_state import OVER

_INT, _NUMBERS = frozenset({int}), frozenset({int, float})


class GameCalls:
    """The checked calls to any copy of one game. Each has a quick way for the usual types."""

    def __init__(self, game: Game) -> None:
        self.name = type(game).__name__
        if not hasattr(game, "actions"):
            raise BrokenEnvError(f"{self.name} needs `actions`: how many actions the game has.")
        self.actions = whole_number(f"{self.name}.actions", game.actions, most=1_000_000)
        self.seats = whole_number(f"{self.name}.seats", game.seats, most=MAX_SEATS)
        self.reset = unrecorded(game, "reset")
        self._step = unrecorded(game, "step")

    def step(self, game: Game, action: int) -> tuple[Any, Sequence[float], int, list[int]]:
        """Make a move. Return the observation, the rewards, the next mover and its actions."""
        result = self._step(game, action)
        try:
            observation, rewards, over = result
            if type(rewards) is not list or not _NUMBERS.issuperset(map(type, rewards)):
                given = rewards if self.seats > 1 else as_array(rewards).ravel()
                rewards = list(map(as_reward, given))
            if len(rewards) != self.seats:
                raise ValueError
            over = over is not False and as_flag(over)
        except (TypeError, ValueError):
            raise BrokenEnvError(
                f"{self.name}.step() must return (observation, rewards, over), with a reward for "
                f"each of the {self.seats} seats, not {brief(result)}."
            ) from None
        if over:
            return observation, rewards, OVER, []
        mover, legal = self.turn(game)
        return observation, rewards, mover, legal

    def turn(self, game: Game) -> tuple[int, list[int]]:
        """The seat to move, and its legal actions."""
        mover = game.to_move()
        legal: Any = game.legal_actions()
        if not ((type(mover) is int or _is_integer(mover)) and 0 <= mover < self.seats):
            raise BrokenEnvError(
                f"{self.name}.to_move() must return a seat from 0 to {self.seats - 1}, not "
                f"{brief(mover)}."
            )
        if type(legal) is list:
            listed = legal
        elif type(legal) is np.ndarray and legal.ndim == 1:
            listed = legal.tolist()
        else:
            listed = list(legal) if np.iterable(legal) else []
        if not _INT.issuperset(map(type, listed)):
            listed = list(map(int, listed)) if all(map(_is_integer, listed)) else []
        ordered = sorted(set(listed))
        if not (0 < len(ordered) == len(listed) and 0 <= ordered[0] <= ordered[-1] < self.actions):
            raise BrokenEnvError(
                f"Until the game is over, {self.name}.legal_actions() must list one or more "
                f"actions from 0 to {self.actions - 1}, each once, not {brief(legal)}."
            )
        return int(mover), ordered


class CheckedGame(GameCalls):
    """One copy of a user's game, with its history, returns, mover and legal actions kept."""

    def __init__(self, game: Game) -> None:
        super().__init__(game)
        self.game = game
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
        self.observation = self.reset(self.game)
        self.mover, self.legal = self.turn(self.game)

    def play(self, action: int) -> list[float]:
        """Make a move, and return the rewards."""
        self.history.append(action)
        self.observation, rewards, self.mover, self.legal = self.step(self.game, action)
        self.returns = [a + b for a, b in zip(self.returns, rewards, strict=True)]
        return list(map(float, rewards))


def _is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)
