"""A player's policy and value in positions that are given as sequences of actions."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from randori.agents.agent import Agent
from randori.agents.dispatch import act_input_at, analyse
from randori.agents.player import ActInput, NamedPlayer, PolicyValue, RemembersActions
from randori.base.errors import UsageError, brief, error_context
from randori.base.types import Array
from randori.collect.runner import require_fit
from randori.envs.action_names import action_named, is_number
from randori.envs.env import Env
from randori.envs.game_state import (
    CHANCE,
    OVER,
    GameState,
    HiddenChanceError,
    UnlistedChanceError,
    rules_of,
)
from randori.evaluation.playthrough import LiveState, require_discrete_actions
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
    action_name: str | None = None
    # From an agent's search: its visits to each action, its depth, and the play that it expects.
    visits: list[int] | None = None
    depth: int | None = None
    principal_line: list[int] | None = None
    principal_names: list[str] | None = None  # Where the actions have names.


def read_lines(text: str) -> dict[int, list[str]]:
    """Each position's words, by the number of its line. Blank lines and comments are skipped."""
    found: dict[int, list[str]] = {}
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
        found[number] = [] if words == ["-"] else words
    if not found:
        raise UsageError("It has no positions. Write one on each line, such as: 3 3 4")
    return found


class PositionAnalyser:
    """An analyser that follows lines in one copy of `env`.

    Chance events that a line cannot name come from `seed`. With the `env_seed` of a game's record,
    all of them come from that.
    """

    def __init__(
        self, env: Env, named_player: NamedPlayer, seed: int, env_seed: int | None = None
    ) -> None:
        require_discrete_actions(env)
        derived = int(spawn(derive(seed, Purpose.ENVIRONMENT), 1)[0])
        self._env_seed = derived if env_seed is None else env_seed
        self._env = env
        self._player = named_player
        self._seed = seed
        self._rules = rules_of(env)
        # The first position, or None if lines are followed in the live game.
        self._start: GameState | None = None
        try:
            if self._rules is not None and self._rules.start is not None and env_seed is None:
                self._rules.check_searchable()
                self._start = self._rules.start()
        except HiddenChanceError:
            player = named_player.player
            if isinstance(player, Agent) and player.simulations and player.searches_real_rules:
                raise

    def read(self, lines: dict[int, list[str]]) -> dict[int, list[int]]:
        """The actions that `lines` stand for. An error names the first that is no position."""
        found = {}
        was_live = self.is_live
        for number, words in lines.items():
            with error_context(f"Line {number}"):
                found[number] = self.read_one(words)
            if self.is_live != was_live:
                return self.read(lines)
        return found

    @property
    def is_live(self) -> bool:
        """Whether lines are followed in the live game, whose luck they cannot name."""
        return self._start is None

    def read_one(self, words: list[str]) -> list[int]:
        """The actions that one line stands for."""
        try:
            actions, seat = self._actions_of(words)
        except UnlistedChanceError:
            self._start = None
            return self.read_one(words)
        require_fit(self._player, self._env.layout.group_of(seat), [seat])
        return actions

    def analyse_one(self, actions: list[int]) -> tuple[PositionAnalysis, bool]:
        """The analysis after `actions`, and whether the player samples from its probabilities."""
        turn, _ = self._input_after(actions)
        found = analyse(self._player, turn)
        return _row_analysis(0, actions, turn, found, 0), found.is_policy

    def analyse(self, lines: dict[int, list[int]]) -> Iterator[PositionAnalysis]:
        """The analysis of each of `lines`, which come from `read`."""
        player = self._player.player
        # A guided search of many positions costs little more than that of one.
        searches = isinstance(player, Agent) and player.simulations is not None
        is_batched = searches and not player.memory_size and self._start is not None
        numbers = list(lines)
        size = _SEARCH_BATCH if is_batched else 1
        for batch in (numbers[first : first + size] for first in range(0, len(numbers), size)):
            if is_batched:
                ends = [list(self._follow(lines[number]))[-1] for number in batch]
                turn = act_input_at(
                    self._env.layout, ends, self._player, self._rng_states(len(batch))
                )
            else:
                turn, *ends = self._input_after(lines[batch[0]])
            found = analyse(self._player, turn)
            for row, number in enumerate(batch):
                yield _named(_row_analysis(number, lines[number], turn, found, row), ends[row])

    def _rng_states(self, count: int) -> Array:
        return spawn(derive(self._seed, Purpose.PLAYERS), 1).repeat(count)

    def _input_after(self, actions: list[int]) -> tuple[ActInput, Any]:
        """The player's input after `actions`, with its memory of the line, and that position."""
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
                if isinstance(position, LiveState):
                    live = self._env.position if self._rules else None  # type: ignore[attr-defined]
                    turn = replace(turn, position=live, env=self._env)
                if not last:
                    memory = named_player.player.choose(turn).memory
                if not last and isinstance(named_player.player, RemembersActions):
                    memory = named_player.player.recall(np.array(memory), np.array([actions[done]]))
        return turn, position

    def _follow(self, actions: list[int]) -> Iterator[Any]:
        """The start, and the position after each action. Each is good only until the next."""
        position: Any = self._first_position()
        for action in actions:
            yield position
            position = position.after(action)
        yield position

    def _first_position(self) -> Any:
        return LiveState(self._env, self._env_seed) if self._start is None else self._start

    def _actions_of(self, words: list[str]) -> tuple[list[int], int]:
        """The actions that `words` stand for, and the seat that is to move after them."""
        position, actions = self._first_position(), []
        has_names = not all(map(is_number, words))
        for count, word in enumerate(words, 1):
            if position.mover() == OVER:
                raise UsageError(f"the game is over before action number {count}.")
            legal = list(position.legal())
            names = {action: position.action_name(action) for action in legal if has_names}
            action = action_named(word, names)
            if action is None and not (is_number(word) or any(names.values())):
                raise UsageError(
                    f"{brief(word)} is not an action. Write whole numbers with spaces or commas "
                    "between them, or - alone for the start."
                )
            if action is None and is_number(word):
                action = int(word)
            if action is None or action not in legal:
                shown = [names.get(each) or each for each in legal]
                raise UsageError(
                    f"action number {count}, {word if is_number(word) else brief(word)}, is "
                    f"illegal. The legal ones there are {brief(shown)}."
                )
            actions.append(action)
            position = position.after(action)
        if position.mover() == OVER:
            raise UsageError("the game is over, so no one is to move.")
        if position.mover() == CHANCE:
            raise UsageError(
                f"chance moves next. Add its outcome: one of {brief(position.legal())}."
            )
        return actions, position.mover()


def _named(analysis: PositionAnalysis, position: Any) -> PositionAnalysis:
    """`analysis` with its actions' names, which are asked of `position` and those after it."""
    name = position.action_name(analysis.action)
    if name in (None, str(analysis.action)):
        return analysis
    names = []
    with contextlib.suppress(UnlistedChanceError):  # Such a move is the line's last.
        for action in analysis.principal_line or ():
            if position.mover() < 0 or action not in position.legal():  # A learned model may err.
                break
            names.append(position.action_name(action) or str(action))
            position = position.after(action)
    return replace(analysis, action_name=name, principal_names=names or None)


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
