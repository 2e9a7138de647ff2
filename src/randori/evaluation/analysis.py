"""A player's policy and value in positions that are given as sequences of actions."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.agent import Agent
from randori.agents.dispatch import act_input_at, analyse
from randori.agents.player import ActInput, NamedPlayer, PolicyValue, RemembersActions
from randori.base.errors import UsageError, brief, error_context
from randori.base.types import Array
from randori.collect.runner import require_fit
from randori.envs.env import Env
from randori.envs.game_state import CHANCE, OVER, HiddenChanceError, rules_of
from randori.maths.rng import Purpose, derive, spawn

_MAX_LINES, _MAX_MOVES = 100_000, 10_000
_SEARCH_BATCH = 256


@dataclass(frozen=True)
class PositionAnalysis:
    """The analysis of the position on one line of a file."""

    line: int
    position: str
    seat: int
    action: int
    probabilities: list[float]  # From the space's first action upwards.
    value: float | None  # To the seat that moves.
    # From an agent's search: its visits to each action, its depth, and the play that it expects.
    visits: list[int] | None = None
    depth: int | None = None
    principal_line: list[int] | None = None


def read_lines(text: str) -> dict[int, list[int]]:
    """Each position's actions, by the number of its line. Blank lines and comments are skipped."""
    found: dict[int, list[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        line = re.sub(r"^\s*\[\s*\]", "-", line.partition("#")[0])
        if not (words := re.findall(r'[^\s,;|\[\]"]+', line)):
            continue
        if len(found) == _MAX_LINES or len(words) > _MAX_MOVES:
            raise UsageError(
                f"Line {number}: the limit is {_MAX_LINES:,} positions of {_MAX_MOVES:,} actions."
            )
        if len(words) == 1 and re.fullmatch("[0-9]+(-[0-9]+)+", words[0]):
            words = words[0].split("-")
        elif len(words) == 1 and re.fullmatch("0[0-9]+", words[0]):
            raise UsageError(
                f"Line {number}: {brief(words[0])} may be one action or several. Put spaces or "
                "commas between actions, and no zero before one."
            )
        for word in words if words != ["-"] else ():
            if not re.fullmatch("-?[0-9]{1,18}", word):
                raise UsageError(
                    f"Line {number}: {brief(word)} is not an action. Write whole numbers with "
                    "spaces or commas between them, or - alone for the start."
                )
        found[number] = [] if words == ["-"] else list(map(int, words))
    if not found:
        raise UsageError("It has no positions. Write one on each line, such as: 3 3 4")
    return found


class PositionAnalyser:
    """An analyser that follows lines in one copy of `env`.

    Chance events that a line cannot name come from `seed`.
    """

    def __init__(self, env: Env, named_player: NamedPlayer, seed: int) -> None:
        if not all(isinstance(group.action_space, Discrete) for group in env.layout.groups):
            raise UsageError("A position is a line of actions, so they must be Discrete.")
        self._env = env
        self._player = named_player
        self._seed = seed
        self._rules = rules_of(env)
        try:
            if self._rules is not None:
                self._rules.check_searchable()
        except HiddenChanceError:  # Lines are then followed in the live game.
            player = named_player.player
            if isinstance(player, Agent) and player.simulations and player.searches_real_rules:
                raise
            self._rules = None

    def check(self, lines: dict[int, list[int]]) -> None:
        """Raise an error that names the first line that is no position for this player."""
        for number, actions in lines.items():
            with error_context(f"Line {number}"):
                seats = [position.mover() for position in self._follow(actions)]
                require_fit(self._player, self._env.layout.group_of(seats[-1]), seats[-1:])

    def analyse(self, lines: dict[int, list[int]]) -> Iterator[PositionAnalysis]:
        """The analysis of each of `lines`, which have passed `check`."""
        player = self._player.player
        rules = self._rules
        # A guided search of many positions costs little more than that of one.
        searches = isinstance(player, Agent) and player.simulations is not None
        is_batched = searches and not player.memory_size and rules and rules.start
        numbers = list(lines)
        size = _SEARCH_BATCH if is_batched else 1
        for batch in (numbers[first : first + size] for first in range(0, len(numbers), size)):
            if is_batched:
                ends = [list(self._follow(lines[number]))[-1] for number in batch]
                turn = act_input_at(
                    self._env.layout, ends, self._player, self._rng_states(len(batch))
                )
            else:
                turn = self._input_after(lines[batch[0]])
            found = analyse(self._player, turn)
            for row, number in enumerate(batch):
                yield _row_analysis(number, lines[number], turn, found, row)

    def _rng_states(self, count: int) -> Array:
        return spawn(derive(self._seed, Purpose.PLAYERS), 1).repeat(count)

    def _input_after(self, actions: list[int]) -> ActInput:
        """The player's input after `actions`, with its hidden state from the whole line."""
        spec = self._env.layout
        named_player = self._player
        rng_states = self._rng_states(1)
        *_, seat = (position.mover() for position in self._follow(actions))
        memory: Array | float = 0
        for done, position in enumerate(self._follow(actions)):
            last = done == len(actions)
            if position.mover() == seat and (last or named_player.player.memory_size):
                turn = act_input_at(spec, [position], named_player, rng_states)
                turn.memory[:] = memory
                if isinstance(position, _LiveState):
                    turn = replace(turn, position=None, env=self._env)
                if not last:
                    memory = named_player.player.choose(turn).memory
                if not last and isinstance(named_player.player, RemembersActions):
                    memory = named_player.player.recall(np.array(memory), np.array([actions[done]]))
        return turn

    def _follow(self, actions: list[int]) -> Iterator[Any]:
        """The start, and the position after each action. Each is good only until the next."""
        rules = self._rules
        position: Any = rules and rules.start
        if position is None:
            position = _LiveState(self._env, self._seed)
            position = self._env.position(0) if rules else position  # type: ignore[attr-defined]
        for count, action in enumerate(actions, 1):
            yield position
            if position.mover() == OVER:
                raise UsageError(f"the game is over before action number {count}.")
            if action not in (legal := position.legal()):
                raise UsageError(
                    f"action number {count}, {action}, is illegal. The legal ones there are "
                    f"{brief(list(legal))}."
                )
            position = position.after(action)
        if position.mover() == OVER:
            raise UsageError("the game is over, so no one is to move.")
        if position.mover() == CHANCE:
            raise UsageError(
                f"chance moves next. Add its outcome: one of {brief(position.legal())}."
            )
        yield position


def _row_analysis(
    number: int, actions: list[int], turn: ActInput, found: PolicyValue, row: int
) -> PositionAnalysis:
    first = turn.group.actions.leaves[0].starts
    value = float(found.values[row])
    searched = {}
    if (search := found.found) is not None:
        searched = {
            "visits": search.visits[row].tolist(),
            "depth": search.depths[row].item(),
            "principal_line": (search.lines[row][search.lines[row] >= 0] + first).tolist(),
        }
    return PositionAnalysis(
        line=number,
        position=" ".join(map(str, actions)) or "-",
        seat=int(turn.seats[row]),
        action=int(found.best[row] + first),
        probabilities=found.probabilities[row].tolist(),
        value=None if math.isnan(value) else value,
        **searched,
    )


class _LiveState:
    """A stand-in for `GameState` in a game without rules, which steps the environment itself."""

    def __init__(self, env: Env, seed: int) -> None:
        self._env = env
        self._over = False
        self._step = env.reset(spawn(derive(seed, Purpose.ENVIRONMENT), env.copies))
        self._actions = [g.actions.zeros(env.copies, len(g.seats)) for g in env.layout.groups]
        self._waiting: list[int] = np.flatnonzero(self._step.acting[0]).tolist()

    def mover(self) -> int:
        return OVER if self._over or not self._waiting else self._waiting[0]

    def legal(self) -> Sequence[int]:
        index, member = self._group_and_member()
        action_spec = self._env.layout.groups[index].actions
        masks = self._step.masks[index]
        legal = (
            np.arange(action_spec.choices[0]) if masks is None else np.flatnonzero(masks[0, member])
        )
        return list((legal + action_spec.leaves[0].starts).tolist())

    def observation(self) -> Any:
        index, member = self._group_and_member()
        return self._env.layout.groups[index].observations.read(
            self._step.observations[index][0], member
        )

    def after(self, action: int) -> Self:
        index, member = self._group_and_member()
        self._actions[index][:, member] = action
        del self._waiting[0]
        if not self._waiting:
            self._step = self._env.step(self._actions)
            self._over = bool(self._step.finished[0])
            self._waiting = np.flatnonzero(self._step.acting[0]).tolist()
        return self

    def _group_and_member(self) -> tuple[int, int]:
        return self._env.layout.place_of(self.mover())
