"""The `GameState` of a user's `Game`: a copy of the game, which a move copies again."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from randori.base.types import Array
from randori.envs import game_state
from randori.envs.adapters.checked_game import CheckedGame
from randori.envs.adapters.values import as_bytes
from randori.envs.chance import CERTAIN, Span
from randori.envs.game import Game
from randori.envs.game_state import OVER, UnlistedChanceError

if TYPE_CHECKING:
    from randori.envs.adapters.lookahead import Lookahead

RESAMPLE = -1  # In a line, in place of an action: the mover's unseen information was dealt again.

# The way to a position: the line before it, an action, and its draw, or None for the real game's
# generator. The start's line is its seed.
Line: TypeAlias = "tuple[Line, int, float | None] | int"


class UserGameState:
    """A `GameState` of a user's game."""

    __slots__ = (
        *("_children", "_components", "_legal", "_lookahead", "_mover", "_observation", "_span"),
        *("game", "line", "returns"),
    )

    def __init__(
        self,
        lookahead: "Lookahead",
        game: Game,
        line: Line,
        observation: Any,
        mover: int,
        legal: list[int],
        returns: list[float],
        components: Mapping[str, Array],
        span: Span,
    ) -> None:
        self._lookahead = lookahead
        self.game = game  # It stands here for good, unless positions are reached by replay.
        self.line = line
        self._observation = observation
        self._mover = mover
        self._legal = legal
        self.returns = returns
        self._components = components
        self._span = span
        self._children: dict[int, UserGameState] = {}

    def mover(self) -> int:
        return self._mover

    def legal(self) -> Sequence[int]:
        return self._legal

    def chances(self) -> Sequence[float]:
        return []

    def after(self, action: int) -> "UserGameState":
        child = self.sample(action, 0.5)
        if child._span is not CERTAIN:
            raise UnlistedChanceError(f"A move of {self._lookahead.calls.name} has chance in it.")
        return child

    def sample(self, action: int, draw: float) -> "UserGameState":
        return self._lookahead.play(self, action, float(draw))

    def expand(self, action: int, draw: float) -> "UserGameState":
        """`sample`, but a move with no chance in it is kept, for the next search to find."""
        child = self._children.get(action)
        if child is None:
            child = self._lookahead.play(self, action, draw)
            if child._span is CERTAIN:
                self._children[action] = child
        return child

    def follow(self, action: int, rng: np.random.Generator) -> "UserGameState":
        """The position after a move of the real game, whose generator `rng` is a twin of."""
        return self._children.get(action) or self._lookahead.play(self, action, rng)

    def resample(self, draw: float) -> "UserGameState":
        return self._lookahead.play(self, RESAMPLE, draw) if self._lookahead.resamples else self

    def span(self) -> Span:
        return self._span

    def payoff(self, seat: int) -> float:
        return self.returns[seat]

    def components(self) -> Mapping[str, Array]:
        """All that each seat [seat] has had so far of each reward component that was given."""
        return self._components

    def playout(self, rng_states: Array, row: int) -> "UserGameState":
        if self._mover == OVER:
            return self
        return self._lookahead.playout(self, game_state.generator(rng_states, row))

    def observation(self) -> Any:
        return self._observation

    def action_name(self, action: int) -> str | None:
        return self._lookahead.action_name(self, action)

    def knowledge(self) -> Hashable:
        if self._lookahead.resamples:
            return as_bytes(self._observation)
        return tuple(action for action, _ in moves_of(self.line))


class View(NamedTuple):
    """All that can be seen of a position, for comparing it with another."""

    mover: int
    legal: Sequence[int]
    returns: Sequence[float]
    observation: bytes

    @classmethod
    def of(cls, position: UserGameState | CheckedGame) -> "View":
        if isinstance(position, CheckedGame):
            mover, legal, observation = position.mover, position.legal, position.observation
        else:
            mover, legal, observation = position._mover, position._legal, position._observation
        return cls(mover, legal, position.returns, b"" if mover == OVER else as_bytes(observation))


def moves_of(line: Line) -> list[tuple[int, float | None]]:
    """Each action in `line` with its draw, from the first."""
    moves = []
    while isinstance(line, tuple):
        line, action, draw = line
        moves.append((action, draw))
    return moves[::-1]


def seed_of(line: Line) -> int:
    """The seed of the game that `line` is in."""
    while isinstance(line, tuple):
        line = line[0]
    return line
