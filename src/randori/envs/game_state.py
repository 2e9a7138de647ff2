"""A game as a tree of positions, for whatever must look ahead: searches and exact solutions."""

import math
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

from randori.base.errors import BrokenEnvError, UsageError, describe
from randori.base.types import Array
from randori.envs.chance import Span
from randori.maths.rng import bits

CHANCE, OVER = -1, -2  # In place of a seat to move.
MAX_PLIES = 100_000
_MAX_SHOWN_MOVES = 300


class GameState(Protocol):
    """One moment of a game with discrete actions. It never changes.

    Seats that move at once do so here in turn, each knowing nothing of the others' actions.
    Searches move by `sample`, and so never meet CHANCE. Exact solutions move by `after`.
    """

    def mover(self) -> int:
        """The seat to move, or CHANCE, or OVER."""

    def legal(self) -> Sequence[int]:
        """The mover's actions, or chance's outcomes."""

    def chances(self) -> Sequence[float]:
        """At CHANCE, the probability of each of `legal`."""

    def after(self, action: int) -> Self:
        """The position that `action` leads to, which is at CHANCE if that moves next.

        Raises `UnlistedChanceError` if the move has chance in it that is not listed so.
        """

    def sample(self, action: int, draw: float) -> Self:
        """The next position that is not at CHANCE. `draw`, from [0, 1), settles any on the way."""

    def span(self) -> Span:
        """The draws for which `sample` gives this position. See `randori.envs.chance`."""

    def payoff(self, seat: int) -> float:
        """The return of `seat` so far."""

    def playout(self, rng_states: Array, row: int) -> Self:
        """The end of a game that is played at random from here."""

    def observation(self) -> Any:
        """The mover's observation."""

    def action_name(self, action: int) -> str | None:
        """What one of `legal` is called, if it has a name."""

    def knowledge(self) -> Hashable:
        """Equal for just those positions that the mover cannot tell apart, whatever it recalls.

        With nothing hidden and no simultaneous moves, it may be the same for two ways to one
        position, but only if all that can follow is the same too.
        """


class Resamplable(GameState, Protocol):
    """A position in a game that hides information, which can be dealt again."""

    def resample(self, draw: float) -> Self:
        """A random position that the mover cannot tell from this one."""


@dataclass(frozen=True)
class Rules:
    """The root and the properties of a game's tree."""

    start: Callable[[], GameState] | None  # None if it is drawn from chances that are not listed.
    simultaneous: bool = False
    least: float = -math.inf  # Bounds on a seat's return.
    most: float = math.inf
    # Raises `HiddenChanceError` if looking ahead would show randomness that the mover has not seen.
    check_searchable: Callable[[], None] = field(default_factory=lambda: lambda: None)
    can_resample: bool = False  # Whether its positions are `Resamplable`.


class HiddenChanceError(UsageError):
    """The error for a game whose randomness a search could foresee but not resample."""


class UnlistedChanceError(UsageError):
    """The error for a move whose outcome is random, where one certain outcome is needed."""


@runtime_checkable
class HasRules(Protocol):
    """An environment whose copies may be positions. They are if it has `rules`."""

    @property
    def rules(self) -> Rules | None:
        """The game's rules, if they can be had."""

    def position(self, copy: int) -> GameState:
        """Where one copy stands."""


def rules_of(env: object) -> Rules | None:
    """The rules of any environment, if they can be had."""
    return env.rules if isinstance(env, HasRules) else None


def generator(rng_states: Array, row: int) -> random.Random:
    """Python's generator, the quickest for single draws, seeded from `rng_states[row]`."""
    return random.Random(int(bits(rng_states, row)))


def endless() -> UsageError:
    """The error for random play that outlasts `MAX_PLIES`."""
    return UsageError(
        f"Random play did not end within {MAX_PLIES:,} moves. Limit the length of an episode."
    )


def after_moves(moves: Sequence[int], seed: int | None) -> str:
    """Words for a message that say how a position is reached."""
    listed = " ".join(map(str, moves[-_MAX_SHOWN_MOVES:]))
    earlier = "... " if len(moves) > _MAX_SHOWN_MOVES else ""
    where = f"after the moves {earlier}{listed}" if len(moves) else "at the start"
    return where if seed is None else f"{where} (its `rng` had the seed {seed})"


def failure_in_search(
    name: str, moves: Sequence[int], seed: int | None, error: BaseException
) -> BrokenEnvError:
    """The error for rules that raised `error` in the last of `moves`."""
    return BrokenEnvError(
        f"{name} failed in a search, {after_moves(moves, seed)}: {describe(error)}"
    )
