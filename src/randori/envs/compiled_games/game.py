"""The class for writing a turn-based game whose rules are compiled."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from randori.base.types import Array
from randori.envs.board import Board
from randori.envs.game import Game

if TYPE_CHECKING:
    from gymnasium.spaces import Box


class CompiledGame(abc.ABC):
    """One copy of a turn-based game, like a `Game`, with rules that Numba compiles.

    The attributes that `reset` sets are the position: numbers, and arrays of a fixed shape. All
    others are constants. `step`, `legal_actions`, `to_move`, `observe` and the methods that they
    call are compiled, with their indices checked. The rest run as Python.
    """

    actions: int  # How many there are. They are numbered from 0.
    seats: int = 2
    observation_shape: tuple[int, ...]  # Of a float32 array, if there is no `observation_space`.
    observation_space: "Box | None" = None
    perfect_information: bool | None = None  # As in `Game`. True lets searches play.
    # The least and the most that a seat can be paid in a whole game. `mcts` proves wins by them.
    return_range: tuple[float, float] = (-math.inf, math.inf)
    twin: Callable[..., Game] | None = None  # The same game in Python, for `check` to compare.
    expert: str | None = None  # The player that `expert` stands for, such as "mcts:5000".
    frames_per_second: float = 2.0  # Of a video of its `picture`.
    # A NumPy generator in `reset`. In `step` it has `integers`, `random` and `choice` with `p`.
    rng: Any

    @abc.abstractmethod
    def reset(self) -> None:
        """Begin a new game, by setting every attribute that a move can change."""

    @abc.abstractmethod
    def step(self, action: int, rewards: Array) -> bool:
        """Make a move, write any `rewards` [seat], and return whether the game is over."""

    @abc.abstractmethod
    def legal_actions(self, mask: Array) -> None:
        """Set `mask` [action], which begins false, for each action that the mover may take."""

    @abc.abstractmethod
    def to_move(self) -> int:
        """The seat whose turn it is, from 0."""

    @abc.abstractmethod
    def observe(self, observation: Array) -> None:
        """Write what the seat to move may see into `observation`, which begins as zeros."""

    def symmetries(self) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
        """The ways to turn or mirror a position into one that is just as good, as in `Game`."""
        return []

    def action_name(self, action: int) -> str | None:
        """What `action` is called in this position, if it is more than a number."""
        return None

    def render(self) -> str | None:
        """The game as text, for the seat to move."""
        return None

    def draw_board(self) -> Board | None:
        """The game as a grid that a person can click, as in `Game`."""
        return None

    def is_public(self, action: int) -> bool:
        """Whether every seat sees this legal action, in a game that hides information."""
        return False

    def picture(self) -> Array | None:
        """The game as a uint8 picture [height, width, 3], for videos."""
        return None
