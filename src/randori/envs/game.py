"""The class for writing a turn-based game."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator

    from randori.envs.board import Board

# The attribute with the latest observation, and whether the game is over, for `agent.act(game)`.
LAST_RESULT = "_randori_last_result"


class Game(abc.ABC):
    """One copy of a turn-based game. Set `actions`, and write the five methods.

    An observation is what the seat to move may see. It is an array or a list of numbers of a fixed
    shape, unless `observation_space` says otherwise. All randomness must come from `self.rng`.
    """

    actions: int  # How many there are. They are numbered from 0.
    seats: int = 2
    observation_space: "Space[Any] | None" = None
    # True promises that nothing is hidden, and so lets searches play. False hides the agent's
    # moves from a person until the game is over. With None, whatever needs to know asks.
    perfect_information: bool | None = None
    reward_components: Sequence[str] = ()  # The names that `components` uses.

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        for name in "reset", "step", "copy":
            method = getattr(cls, name)
            if method is not getattr(Game, name) and not _is_recording(method):
                setattr(cls, name, _recording(name, method))

    @functools.cached_property
    def rng(self) -> "Generator":
        """The game's generator. Randori seeds it anew before each reset."""
        import numpy as np

        return np.random.default_rng()

    @abc.abstractmethod
    def reset(self) -> Any:
        """Begin a new game, and return the observation."""

    @abc.abstractmethod
    def step(self, action: int) -> tuple[Any, Sequence[float], bool]:
        """Make a move. Return the observation, each seat's reward, and whether the game is over."""

    @abc.abstractmethod
    def legal_actions(self) -> Sequence[int]:
        """The actions that the seat to move may take."""

    @abc.abstractmethod
    def to_move(self) -> int:
        """The seat whose turn it is, from 0."""

    def action_name(self, action: int) -> str | None:
        """What a legal action is called in the present position, such as "e4" or "hold"."""
        return None

    def copy(self) -> Self:
        """An independent copy, for searches. Randori makes its own unless this is quicker."""
        return copy.deepcopy(self)

    def resample(self, seat: int) -> None:
        """Deal again, from `self.rng`, all that `seat` has not seen. `ismcts` needs this."""
        raise NotImplementedError

    def components(self) -> Mapping[str, Sequence[float]]:
        """What the last move paid each seat under some of the names in `reward_components`."""
        return {}

    def symmetries(self) -> Sequence[tuple[Sequence[int], Sequence[int]]]:
        """The ways to turn or mirror a position into one that is just as good, if there are any.

        Each is a pair of lists of indices: the new flat observation is the old one's at the first,
        and the new policy is the old one's at the second.
        """
        return []

    def render(self) -> str | None:
        """The game as text, for the seat to move."""
        return None

    def draw_board(self) -> "Board | None":
        """The game as a grid that a person can click, for the seat to move."""
        return None

    def is_public(self, action: int) -> bool:
        """Whether every seat sees this legal action, in a game that hides information."""
        return False


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """A game's method `name`, made to keep the `LAST_RESULT`."""

    @functools.wraps(method)
    def recording(game: Game, *arguments: Any, **named: Any) -> Any:
        result = method(game, *arguments, **named)
        if name == "reset":
            vars(game)[LAST_RESULT] = result, False
        elif name == "step" and isinstance(result, tuple | list) and len(result) == 3:
            vars(game)[LAST_RESULT] = result[0], result[2]
        elif name == "copy" and isinstance(result, Game) and LAST_RESULT in vars(game):
            vars(result)[LAST_RESULT] = copy.deepcopy(vars(game)[LAST_RESULT])
        return result

    recording.recorder = recording  # type: ignore[attr-defined]
    return recording


def _is_recording(method: Any) -> bool:
    return getattr(method, "recorder", None) is method  # A decorator would copy a plain flag.


def unrecorded(game: Game, name: str) -> Callable[..., Any]:
    """The function that the user wrote as `name`. Searches call it, and keep the results apart."""
    method = getattr(type(game), name)
    function: Callable[..., Any] = method.__wrapped__ if _is_recording(method) else method
    return function


def defines(game: Game, method: str) -> bool:
    """Whether `game` has its own version of one of the optional methods."""
    return getattr(type(game), method) is not getattr(Game, method)


def is_searchable(game: Game) -> bool:
    """Whether `game` says that some search may look ahead in it."""
    return bool(game.perfect_information) or defines(game, "resample")
