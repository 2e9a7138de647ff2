"""The environment that steps every copy of a compiled game in one kernel."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Discrete

from randori.base.kernels import lean_inline, lean_kernel
from randori.base.types import Array, State
from randori.envs.adapters.python_games import hidden_by
from randori.envs.board import Board
from randori.envs.compiled_games import kernels
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.fairness import require_no_hidden_chance
from randori.envs.compiled_games.game import CompiledGame
from randori.envs.compiled_games.position import (
    CompiledPosition,
    Line,
    PositionBatch,
    copy_records,
    explaining,
)
from randori.envs.env import Env, EnvSpec, NotRestoredError, Pausing, SeatGroup, Step, Symmetry
from randori.envs.game_state import OVER, Rules
from randori.envs.symmetries import as_symmetries
from randori.envs.teams import as_declared
from randori.maths.rng import branch, uniform

_KEPT_MOVES = 128  # Of each game, for error messages.
_HISTORY = np.dtype(
    [("count", np.int64), ("is_whole", bool), ("actions", np.int32, _KEPT_MOVES)], True
)


class CompiledGameVector(Pausing, Env):
    """`copies` copies of a `CompiledGame`."""

    def __init__(self, game: CompiledGame, copies: int) -> None:
        self.definition = definition = Definition(game)
        self.copies = copies
        seats = tuple(range(definition.seats))
        spaces = definition.observation_space, Discrete(definition.actions)
        env_spec = EnvSpec((SeatGroup(seats, *spaces, True),), hidden=hidden_by(game, len(seats)))
        self.layout = as_declared(env_spec, game)
        self._start = CompiledPosition.start(definition, 0)
        self.rules = self._rules() if game.perfect_information else None
        # The protocols that these belong to go by whether an environment has them.
        if game.expert is not None:
            self.expert_name = game.expert
        if type(game).picture is not CompiledGame.picture:
            self.frames_per_second, self.render = game.frames_per_second, self._picture

        self._records = self._start.records.repeat(copies)
        self._rng_states = np.zeros(copies, np.uint64)
        self._histories = np.zeros(copies, _HISTORY)  # Each game's latest moves, in a ring.
        self._restarts = True
        self._step = step = Step.allocate(self.layout, copies)
        self._turns = step.observations[0], cast(Array, step.masks[0]), step.alive, step.acting
        self._outcomes = step.rewards, step.terminated, step.finished
        self._current = np.zeros(1, np.int64)  # The copy that a kernel is at.

    def reset(self, seeds: Array) -> Step:
        self._rng_states[:] = seeds
        self._begin(np.ones(self.copies, bool))
        return self._before_any_action()

    def step(self, actions: Sequence[Array]) -> Step:
        step, is_random = self._step, self.definition.has_random_start
        restarts = self._restarts and not is_random
        games = self._records, self._rng_states, self._histories, self._start.records
        with self._explaining():
            is_legal = _advance(
                *games, actions[0], restarts, *self._outcomes, *self._turns, self._current
            )
        if not is_legal:
            raise ValueError(f"The action in copy {self._current[0]} is illegal.")
        if self._restarts and is_random and step.finished.any():  # Only Python can call `reset`.
            self._begin(step.finished)
        return step

    def snapshot(self) -> State:
        states = self._records[self.definition.key]
        return {
            "attributes": {name: states[name].copy() for name in self.definition.attributes},
            "movers": self._records["mover"].copy(),
            "returns": self._records["returns"].copy(),
            "streams": self._rng_states.copy(),
        }

    def restore(self, snapshot: State) -> Step:
        if "boards" in snapshot:
            snapshot = _from_bitboards(snapshot["boards"])
        states, saved = self._records[self.definition.key], snapshot.get("attributes", {})
        forms = {name: (each.dtype, each.shape) for name, each in saved.items()}
        if forms != {
            name: (states[name].dtype, states[name].shape) for name in self.definition.attributes
        }:
            raise NotRestoredError
        for name, each in saved.items():
            states[name] = each
        self._records["mover"], self._records["returns"] = snapshot["movers"], snapshot["returns"]
        self._rng_states[:] = snapshot["streams"]
        self._histories["count"] = self._histories["is_whole"] = 0
        self._show(np.ones(self.copies, bool))
        return self._before_any_action()

    def position(self, copy: int) -> CompiledPosition:
        records = copy_records(self._records[copy : copy + 1])
        return CompiledPosition(self.definition, records, self._line(copy))

    def positions(self, copies: Array) -> PositionBatch:
        """The positions of `copies` [row]. Their lines are right only until the next step."""
        records = self._records.take(copies)
        return PositionBatch(self.definition, records, lambda row: self._line(int(copies[row])))

    def symmetries(self) -> list[Symmetry]:
        return as_symmetries(self.definition.name, self._start.game().symmetries())

    def text(self, copy: int, seat: int | None) -> str | None:
        drawn = self.position(copy).game().render()
        return None if drawn is None else str(drawn)

    def action_name(self, copy: int, seat: int, action: int) -> str | None:
        return self.position(copy).action_name(action)

    def board(self, copy: int) -> Board | None:
        board: Board | None = self.position(copy).game().draw_board()
        return board

    def is_public(self, copy: int, action: int, viewer: int) -> bool:
        return bool(self.position(copy).game().is_public(action))

    def chance_events(self, copy: int) -> list[str]:
        return []

    def _picture(self, copy: int) -> Array:
        return np.asarray(self.position(copy).game().picture())

    def _rules(self) -> Rules:
        definition = self.definition
        least, most = definition.return_range
        return Rules(
            None if definition.has_random_start else lambda: self._start,
            least=least,
            most=most,
            check_searchable=functools.cache(lambda: require_no_hidden_chance(definition)),
        )

    def _line(self, copy: int) -> Line:
        count, is_whole, ring = self._histories[copy].item()
        if count > _KEPT_MOVES:
            return Line(np.roll(ring, -count), is_whole=False)
        return Line(ring[:count].copy(), is_whole=is_whole)

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        return explaining(self.definition, lambda: self._line(int(self._current[0])))

    def _begin(self, chosen: Array) -> None:
        """Put the `chosen` copies [copy] at the start of a game."""
        definition, copies = self.definition, np.flatnonzero(chosen)
        self._records[copies] = self._start.records
        self._histories["count"][copies], self._histories["is_whole"][copies] = 0, True
        if definition.has_random_start:
            self._records[definition.key][copies] = definition.starts(
                branch(self._rng_states, copies)
            )
        self._show(chosen)

    def _show(self, chosen: Array) -> None:
        """Write the turns of the `chosen` copies [copy] into the step."""
        with self._explaining():
            kernels.read_turns(self._records, chosen, self._current)
            _show_chosen(self._records, chosen, *self._turns, self._current)

    def _before_any_action(self) -> Step:
        self._restarts = True
        self._step.clear_outcome()
        return self._step


def _from_bitboards(boards: Array) -> State:
    """The snapshot of `tictactoe` or `connect4` that format 1 may hold as `boards` [copy, 4].

    No stored game is over, since a finished one restarts at once.
    """
    mine, theirs, moves, _ = boards.T
    attributes = {"mine": mine, "theirs": theirs, "moves": moves}
    return {"attributes": attributes, "movers": moves & 1, "returns": 0, "streams": 0}


@lean_kernel
def _advance(
    records: Array,
    rng_states: Array,
    histories: Array,
    start: Array,
    actions: Array,
    restarts: bool,
    rewards: Array,
    terminated: Array,
    finished: Array,
    observations: Array,
    masks: Array,
    alive: Array,
    acting: Array,
    current: Array,
) -> bool:
    """Move in each copy that is in play. Returns False at the first whose action is illegal."""
    for copy in range(len(records)):
        current[0] = copy
        record, history = records[copy], histories[copy]
        mover = record["mover"]
        is_playing = mover != OVER and acting[copy, mover]
        if is_playing:
            action = int(actions[copy, mover])
            if not (0 <= action < masks.shape[2] and record["mask"][action]):
                return False
            history["actions"][history["count"] % _KEPT_MOVES] = action
            history["count"] += 1
            kernels.move(record, action, uniform(rng_states, copy))
        finished[copy] = is_playing and record["mover"] == OVER
        for seat in range(rewards.shape[1]):
            rewards[copy, seat] = record["rewards"][seat] if is_playing else 0.0
            terminated[copy, seat] = finished[copy]
        if finished[copy] and restarts:
            records[copy] = start[0]
            history["count"], history["is_whole"] = 0, True
        if is_playing:
            _show_turn(record, copy, observations, masks, alive, acting)
    return True


@lean_kernel
def _show_chosen(
    records: Array,
    chosen: Array,
    observations: Array,
    masks: Array,
    alive: Array,
    acting: Array,
    current: Array,
) -> None:
    for copy in range(len(records)):
        current[0] = copy
        if chosen[copy]:
            _show_turn(records[copy], copy, observations, masks, alive, acting)


@lean_inline
def _show_turn(
    record: Any, copy: int, observations: Array, masks: Array, alive: Array, acting: Array
) -> None:
    """Write one copy's turn. Every seat but the mover observes zeros."""
    mover, mask = record["mover"], record["mask"]
    for seat in range(acting.shape[1]):
        alive[copy, seat] = mover != OVER
        acting[copy, seat] = mover == seat
        for action in range(len(mask)):
            masks[copy, seat, action] = mask[action]
        if seat == mover:
            kernels.observe(record, observations[copy, seat])
        else:
            observations[copy, seat].fill(0)
