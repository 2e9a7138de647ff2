"""A player for a person at the terminal."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.legality import legal_actions, require_legal
from randori.agents.player import ActInput, ActOutput
from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.envs import spaces, terminal
from randori.envs.action_names import action_name, action_named, is_number
from randori.envs.adapters.values import as_bytes
from randori.envs.env import Env, SeatGroup
from randori.players.user import write_action

_MAX_CHARACTERS = 1000
_MAX_LISTED = 60
_COMMANDS = {"h": "hint", "hint": "hint", "?": "hint", "u": "undo", "undo": "undo"}


class PlayerQuitError(UsageError):
    """The person has stopped playing."""


class UndoRequested(Exception):  # noqa: N818
    """The person has taken a move back, so the game is to be played again up to there."""


class HumanPlayer:
    """You, typing moves at the terminal."""

    memory_size = 0

    def __init__(self, env: Env) -> None:
        self._env = env
        # Gives a hint for a turn, after the earlier ones. With one, the person may also undo.
        self.adviser: Callable[[ActInput, Sequence[tuple[ActInput, Any]]], str] | None = None
        self._decisions: list[tuple[ActInput, Any]] = []  # Of this game.
        self._repeated = 0  # How many of those the game has reached.

    @property
    def is_repeating(self) -> bool:
        """Whether the game is being played again after an undo, and is not to be shown."""
        return self._repeated < len(self._decisions)

    def forget_game(self) -> None:
        """Begin a new game, whose moves are all that can be taken back."""
        self._decisions, self._repeated = [], 0

    def check_fit(self, group: SeatGroup) -> None:
        if group.actions.nested:
            raise UsageError("An action that is a Tuple or a Dict cannot be typed.")

    def choose(self, turn: ActInput) -> ActOutput:
        actions = turn.group.actions.zeros(len(turn.seats))
        for row in range(len(actions)):
            own_turn = turn.take(np.array([row]))
            if self.is_repeating:
                actions[row] = self._repeat(own_turn)
                continue
            self._ask(own_turn, actions[row : row + 1])
            if self.adviser is not None:
                self._decisions.append((own_turn, actions[row].copy()))
                self._repeated += 1
        return ActOutput(actions, turn.memory)

    def _repeat(self, turn: ActInput) -> Any:
        earlier, action = self._decisions[self._repeated]
        self._repeated += 1
        seen = (each.group.observations.read(each.observations, 0) for each in (earlier, turn))
        if len(set(map(as_bytes, seen))) > 1:
            raise UsageError(
                "The same seed and moves gave another game, so no move can be taken back. Make "
                "the game and the player draw all their randomness from their seeds."
            )
        return action

    def _obey(self, command: str, turn: ActInput) -> None:
        assert self.adviser is not None
        if command == "hint":
            terminal.say(self.adviser(turn, self._decisions))
        elif not self._decisions:
            terminal.say("You have no move to take back.")
        else:
            self._decisions.pop()
            self._repeated = 0
            raise UndoRequested

    def _ask(self, turn: ActInput, into: Array) -> None:
        copy, seat = int(turn.copies[0]), int(turn.seats[0])
        space = turn.group.action_space
        drawn = terminal.draw(self._env, copy, seat)
        terminal.say("")
        obs = turn.group.observations.read(turn.observations, 0)
        terminal.say(str(obs) if drawn is None else drawn)
        names: dict[int, str | None] = {}
        hint = f"{int(np.prod(space.shape or ()))} number(s) for {spaces.show(space)}"
        if isinstance(space, Discrete):
            names = {a: action_name(self._env, copy, seat, a) for a in legal_actions(turn, 0)}
        # Where names are numbers too, the actions' own would be mistaken for them.
        by_name = any(name and is_number(name) for name in names.values())
        if by_name:
            names = {action: name or str(action) for action, name in names.items()}
        if names:
            labels = [name if by_name else terminal.label(a, name) for a, name in names.items()]
            hint = ", ".join(map(str, labels[:_MAX_LISTED]))
            hint += ", ..." if len(labels) > _MAX_LISTED else ""
        while True:
            prompt = "Your action" if turn.is_single_agent else f"Your move in seat {seat}"
            commands = "q quits" if self.adviser is None else "hint, undo; q quits"
            terminal.say(f"{prompt} ({hint}; {commands}): ", end="")
            typed = _read_line()
            if _parse_action(action_named(typed, names), "?" if by_name else typed, turn, into):
                return
            if self.adviser is not None and typed.casefold() in _COMMANDS:
                self._obey(_COMMANDS[typed.casefold()], turn)
            else:
                terminal.say(f"{brief(typed)} is not a legal move.")


def _read_line() -> str:
    try:
        line = sys.stdin.readline(_MAX_CHARACTERS)
        rest = line
        while len(rest) == _MAX_CHARACTERS and not rest.endswith("\n"):
            rest = sys.stdin.readline(_MAX_CHARACTERS)
    except UnicodeDecodeError:
        return "?"
    typed = line.strip().lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")
    if not (line and sys.stdin.isatty()):  # Nothing has echoed it.
        terminal.say(typed)
    if not line or typed.casefold() in ("q", "quit", "exit"):
        raise PlayerQuitError("The human player quit before the games were over.")
    return typed


def _parse_action(named: int | None, typed: str, turn: ActInput, into: Array) -> bool:
    """Write the action that was typed, and say whether it is a legal one. Numbers come first."""
    action_spec = turn.group.actions
    candidates: list[object] = [] if named is None else [named]
    try:
        numbers = [float(word) for word in typed.replace(",", " ").split()]
        candidates.insert(0, np.reshape(numbers, action_spec.leaves[0].shape))
    except ValueError:
        pass
    for action in candidates:
        try:
            if write_action(action_spec, into[0, ...], action):
                require_legal("human", turn, into)
                return True
        except UsageError:
            continue
    return False
