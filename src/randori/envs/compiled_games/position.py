"""A compiled game's `GameState`, which explains any error by the moves that lead to it."""

import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numba.core.errors import NumbaError

from randori.base.errors import BrokenEnvError, describe
from randori.base.types import Array
from randori.envs.chance import CERTAIN, Span, begin, span_of
from randori.envs.compiled_games import kernels
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.kernels import BrokenRuleError
from randori.envs.compiled_games.lowering import compile_error
from randori.envs.game_state import MAX_PLIES, OVER, UnlistedChanceError
from randori.maths.rng import uniform

Result = TypeVar("Result")
_MAX_SHOWN_MOVES = 100
_TO_FIND_LINE = "To see the line, run it as Python with NUMBA_DISABLE_JIT=1"


class Line(NamedTuple):
    """The moves that lead to a position: those of the line `before`, and then `actions`."""

    actions: Sequence[int] = ()
    before: "Line | None" = None
    is_whole: bool = True  # False if earlier moves were not kept.

    def __str__(self) -> str:
        lines = [self]
        while (before := lines[-1].before) is not None:
            lines.append(before)
        actions = [int(action) for line in reversed(lines) for action in line.actions]
        if not lines[-1].is_whole or len(actions) > _MAX_SHOWN_MOVES:
            return f"after moves that end with {actions[-_MAX_SHOWN_MOVES:]}"
        return f"after the moves {actions}" if actions else "at the start"


class CompiledPosition:
    """One position of a compiled game. `records` [1] holds it."""

    __slots__ = "definition", "line", "records"

    def __init__(self, definition: Definition, records: Array, line: Line) -> None:
        self.definition, self.records, self.line = definition, records, line

    @classmethod
    def start(cls, definition: Definition, seed: int) -> "CompiledPosition":
        """The position in which a game begins."""
        records = np.zeros(1, definition.record)
        records[definition.key] = definition.starts(np.array([seed], np.uint64))
        begin(records["chance"][0], 0.0)
        return cls(definition, records, Line()).with_turn()

    @classmethod
    def of(cls, definition: Definition, game: Any) -> "CompiledPosition":
        """The position of `game`, which has been played as plain Python."""
        position = cls.start(definition, 0).copy(Line(is_whole=False))
        for name in definition.attributes:
            position.records[definition.key][name] = getattr(game, name)
        return position.with_turn()

    def copy(self, line: Line) -> "CompiledPosition":
        """A copy, to be changed into the position that `line` leads to."""
        return CompiledPosition(self.definition, copy_records(self.records), line)

    def with_turn(self) -> "CompiledPosition":
        """Write the mover and mask that go with its attributes, and return it."""
        self._run(kernels.read_turns, np.ones(1, bool), np.zeros(1, np.int64))
        return self

    def mover(self) -> int:
        return int(self.records["mover"][0])

    def legal(self) -> list[int]:
        return list(self.records["mask"][0].nonzero()[0].tolist())

    def chances(self) -> list[float]:
        return []

    def after(self, action: int) -> "CompiledPosition":
        position = self.sample(action, 0.5)
        if position.span() != CERTAIN:
            raise UnlistedChanceError(
                f"In {self.definition.name}, the outcome of action {action} is random {self.line}."
            )
        return position

    def sample(self, action: int, draw: float) -> "CompiledPosition":
        after = self.copy(Line((action,), self.line))
        after._run(kernels.make_move, int(action), float(draw))
        return after

    def span(self) -> Span:
        return span_of(self.records["chance"][0].tolist())

    def payoff(self, seat: int) -> float:
        return float(self.records["returns"][0, seat])

    def playout(self, rng_states: Array, row: int) -> "CompiledPosition":
        before = rng_states[row]
        last = self.copy(Line(is_whole=False))
        with contextlib.suppress(BrokenEnvError):
            last._run(kernels.play_to_end, rng_states, row)
            return last
        rng_states[row] = before  # Make the same moves one by one, to have them in the error.
        position = self
        for _ in range(MAX_PLIES):
            action = kernels.random_action(position.records[0], rng_states, row)
            position = position.sample(action, uniform(rng_states, row))
            if position.mover() == OVER:
                return position
        raise BrokenEnvError(
            f"Random play of {self.definition.name} did not end within {MAX_PLIES:,} moves, "
            f"beginning {self.line}. Make step() return True at the end, and limit a game's length."
        )

    def observation(self) -> Array:
        space = self.definition.observation_space
        observation = np.empty(space.shape, space.dtype)
        self._run(kernels.write_observation, observation)
        return observation

    def action_name(self, action: int) -> str | None:
        name = self.game().action_name(int(action))
        return None if name is None else str(name)

    def game(self) -> Any:
        """A copy of the user's game in this position, for its Python methods."""
        return self.definition.view(copy_records(self.records)[0])

    def knowledge(self) -> Hashable:
        return self.records[self.definition.key].tobytes(), self.records["returns"].tobytes()

    def _run(self, kernel: Callable[..., Result], *arguments: Any) -> Result:
        with explaining(self.definition, lambda: self.line):
            return kernel(self.records, *arguments)


class PositionBatch(NamedTuple):
    """Positions of one game in one array, which costs far less than an object for each."""

    definition: Definition
    records: Array  # [row]
    line: Callable[[int], Line]  # Of a row. Only an error needs it.

    @classmethod
    def of(cls, positions: Sequence[CompiledPosition]) -> "PositionBatch":
        """A copy of `positions`."""
        definition = positions[0].definition
        # Joined as bytes, since NumPy would compare the records' types field by field.
        joined = b"".join([each.records.tobytes() for each in positions])
        records = np.frombuffer(joined, definition.record)
        return cls(definition, records, lambda row: positions[row].line)

    def take(self, rows: slice) -> "PositionBatch":
        """Some consecutive rows."""
        first = rows.start
        return self._replace(records=self.records[rows], line=lambda row: self.line(first + row))


def copy_records(records: Array) -> Array:
    """A copy of contiguous `records`. As bytes, since NumPy would copy them field by field."""
    return np.frombuffer(bytearray(records.view(np.uint8)), records.dtype)


@contextlib.contextmanager
def explaining(definition: Definition, line: Callable[[], Line]) -> Iterator[None]:
    """Turn any failure of a game's kernels into a short error. `line` gives the moves to it."""
    try:
        yield
    except NumbaError as error:
        raise compile_error(definition.name, error) from None
    except BrokenRuleError as error:
        raise BrokenEnvError(f"{definition.name}{error}, {line()}.") from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        files = {method.__code__.co_filename for method in definition.methods.values()}
        own = [frame for frame in frames if frame.filename in files]  # Compiled code has none.
        where = f"That is {own[-1].filename}, line {own[-1].lineno}" if own else _TO_FIND_LINE
        raise BrokenEnvError(
            f"The rules of {definition.name} raised {describe(error).rstrip('.')}, {line()}. "
            f"{where}."
        ) from error
