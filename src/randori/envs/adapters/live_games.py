"""A game that the user is playing in their own program, as `agent.act(game)` is given it.

It is only ever read and copied.
"""

import copy
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.base.errors import UsageError
from randori.envs.adapters.checked_game import CheckedGame, GameCalls
from randori.envs.adapters.lookahead import Lookahead
from randori.envs.adapters.values import as_bytes
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.fairness import require_no_hidden_chance
from randori.envs.compiled_games.game import CompiledGame
from randori.envs.compiled_games.position import CompiledPosition
from randori.envs.game import LAST_RESULT, Game
from randori.envs.game_state import GameState

_CHECKED_MOVES = 20

# What has been found out about each class of game, which is too slow to find at every move.
_observes: dict[type, bool] = {}
_of_thread = threading.local()  # Its `Lookahead` for each class. Two searches cannot share one.
_fair_rules: set[str] = set()


class LiveTurn(NamedTuple):
    """The decision that a live game is waiting for."""

    observation: Any
    legal: Sequence[int]
    seat: int
    position: Callable[[], GameState]  # For a search. It refuses one that would see too much.


def live_turn(thing: Any, seat: int) -> LiveTurn | None:
    """The turn in `thing`, or None if it is no game. `seat` counts only where all move at once."""
    if type(thing) is np.ndarray:
        return None
    if isinstance(thing, Game):
        return _game_turn(thing)
    if isinstance(thing, CompiledGame):
        return _compiled_turn(thing)
    if isinstance(thing, getattr(sys.modules.get("pyspiel"), "State", ())):
        return _openspiel_turn(thing, seat)
    return None


def _game_turn(game: Game) -> LiveTurn:
    calls = GameCalls(game)
    observation, is_over = vars(game).get(LAST_RESULT, (None, False))
    if _has_observe(game):  # The position may then have been set by hand, or a move taken back.
        unchanged = observation is not None and as_bytes(observation) == as_bytes(game.observe())  # type: ignore[attr-defined]
        observation, is_over = game.observe(), is_over and unchanged  # type: ignore[attr-defined]
    elif observation is None:
        raise UsageError(
            f"This {calls.name} has not been reset, so it has no observation. Call reset(), or "
            "give the class an observe() method that returns the same as step() does."
        )
    if is_over or not len(game.legal_actions()):
        raise _game_over_error()
    seat, legal = calls.turn(game)

    def position() -> GameState:
        if not game.perfect_information:
            raise _hidden_information_error(calls.name)
        lookaheads: dict[type, Lookahead] = vars(_of_thread).setdefault("lookaheads", {})
        if (lookahead := lookaheads.get(type(game))) is None:
            original = _copy_of(game)
            lookahead = Lookahead(_copy_of(game), functools.partial(_copy_of, original))
            lookahead.check_searchable()
            lookaheads[type(game)] = lookahead
        return lookahead.state_of(game, observation)

    return LiveTurn(observation, legal, seat, position)


def _has_observe(game: Any) -> bool:
    """Whether `game` has an `observe()` that gives just what its `reset` and `step` do."""
    if type(game) not in _observes:
        _observes[type(game)] = _takes_no_arguments(getattr(game, "observe", None)) and (
            _observes_faithfully(CheckedGame(_copy_of(game)))
        )
    return _observes[type(game)]


def _takes_no_arguments(method: Any) -> bool:
    return inspect.ismethod(method) and not inspect.signature(method).parameters


def _observes_faithfully(trial: Any) -> bool:
    trial.start(0)
    while trial.legal and len(trial.history) < _CHECKED_MOVES:
        if as_bytes(trial.observation) != as_bytes(trial.game.observe()):
            return False
        trial.play(trial.legal[0])
    return True


def _copy_of(game: Game) -> Game:
    try:
        return game.copy()
    except (TypeError, copy.Error) as error:
        raise UsageError(
            f"This {type(game).__name__} cannot be copied ({error}). Give it a copy() method."
        ) from None


def _compiled_turn(game: CompiledGame) -> LiveTurn:
    definition = Definition(copy.deepcopy(game))
    if missing := [name for name in definition.attributes if not hasattr(game, name)]:
        raise UsageError(f"This {definition.name} has no `{missing[0]}` yet. Call its reset().")
    root = CompiledPosition.of(definition, game)
    if not root.legal():
        raise _game_over_error()

    def position() -> GameState:
        if not game.perfect_information:
            raise _hidden_information_error(definition.name)
        if definition.key not in _fair_rules:
            require_no_hidden_chance(definition)
            _fair_rules.add(definition.key)
        return root

    return LiveTurn(root.observation(), root.legal(), root.mover(), position)


def _openspiel_turn(state: Any, seat: int) -> LiveTurn:
    from randori.envs.adapters.openspiel import OpenSpielInfo, OpenSpielState

    if state.is_terminal():
        raise _game_over_error()
    if state.is_chance_node():
        raise UsageError("Chance moves next in this state. Apply its outcome first.")
    spiel = OpenSpielInfo(state.get_game())
    seat = seat if state.is_simultaneous_node() else state.current_player()

    def position() -> GameState:
        if spiel.hidden or spiel.simultaneous:
            raise _hidden_information_error(spiel.kind.short_name)
        spiel.check_searchable()
        return OpenSpielState(spiel, state.clone())

    return LiveTurn(spiel.observe(state, seat), state.legal_actions(seat), seat, position)


def _game_over_error() -> UsageError:
    return UsageError("The game is over, so no one is to move.")


def _hidden_information_error(name: str) -> UsageError:
    return UsageError(
        f"{name} may hide information, which a search would see. Load the agent as "
        "PLAYER@simulations=0."
    )
