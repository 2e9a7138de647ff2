"""The class for writing a turn-based game."""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from gymnasium import Space
    from numpy.random import Generator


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
    rng: "Generator"  # Seeded anew before each reset.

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


def defines(game: Game, method: str) -> bool:
    """Whether `game` has its own version of one of the optional methods."""
    return getattr(type(game), method) is not getattr(Game, method)


def is_searchable(game: Game) -> bool:
    """Whether `game` says that some search may look ahead in it."""
    return bool(game.perfect_information) or defines(game, "resample")
