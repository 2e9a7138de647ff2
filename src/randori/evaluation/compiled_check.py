"""The checks that only a `CompiledGame` gets, chiefly a comparison with its twin in Python."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from randori.base import user_code
from randori.base.errors import BrokenEnvError, brief, describe
from randori.envs.adapters.checked_game import CheckedGame
from randori.envs.adapters.search_generator import SearchGenerator
from randori.envs.chance import CERTAIN
from randori.envs.compiled_games.definition import Definition
from randori.envs.compiled_games.position import CompiledPosition
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.game import Game
from randori.envs.game_state import OVER
from randori.envs.symmetries import symmetries_of
from randori.maths.rng import spawn

_PLAYOUTS = 100


def check_compiled_game(
    env: CompiledGameVector, arguments: Mapping[str, Any], steps: int, seed: int
) -> list[str]:
    """Notes on a game that was built with `arguments`. A mistake raises `BrokenEnvError`."""
    definition, notes = env.definition, []
    rng_states = spawn(seed, _PLAYOUTS)
    for row in range(_PLAYOUTS):
        CompiledPosition.start(definition, seed + row).playout(rng_states, row)
    symmetries_of(env, env.layout.groups[0].observations, definition.actions)
    if (twin := _twin_of(definition, arguments)) is not None:
        games = _compare(definition, twin, steps, np.random.default_rng(seed))
        notes.append(
            f"It agrees with its twin, {twin.name}, in {steps:,} moves of {games:,} games."
        )
    return notes


def _twin_of(definition: Definition, arguments: Mapping[str, Any]) -> CheckedGame | None:
    """The twin, built with those of the game's `arguments` that it takes."""
    make = inspect.getattr_static(definition.game, "twin")
    if make is None:
        return None
    game = make
    if callable(make):
        accepted = user_code.argument_names(make)
        game = make(**{name: value for name, value in arguments.items() if name in accepted})
    if not isinstance(game, Game):
        raise BrokenEnvError(
            f"{definition.name}.twin must be a subclass of randori.Game, not {brief(make)}."
        )
    twin = CheckedGame(game)
    if (twin.actions, twin.seats) != (definition.actions, definition.seats):
        raise BrokenEnvError(
            f"{definition.name} has {definition.actions} actions and {definition.seats} seats, but "
            f"its twin, {twin.name}, has {twin.actions} and {twin.seats}."
        )
    return twin


def _compare(
    definition: Definition, twin: CheckedGame, steps: int, rng: np.random.Generator
) -> int:
    """Make `steps` random moves in both, with the same chance, and return the number of games."""
    twin_rng, games = SearchGenerator(), 0
    while steps:
        games += 1
        seed = int(rng.integers(2**31))
        position = CompiledPosition.start(definition, seed)
        twin_rng.begin(np.random.default_rng(seed))
        twin.start_with(twin_rng)
        has_drawn = definition.has_random_start
        _require_same(position, twin, has_drawn)
        while steps and position.mover() != OVER:
            steps -= 1
            action, draw = int(rng.choice(position.legal())), rng.random()
            position = position.sample(action, draw)
            twin_rng.begin(draw)
            try:
                twin.play(action)
            except Exception as error:
                raise BrokenEnvError(
                    f"The twin, {twin.name}, failed {position.line}: {describe(error)}"
                ) from error
            has_drawn |= position.span() != CERTAIN or twin_rng.span() != CERTAIN
            _require_same(position, twin, has_drawn)
    return games


def _require_same(position: CompiledPosition, twin: CheckedGame, has_drawn: bool) -> None:
    if (difference := _difference(position, twin)) is not None:
        what, own, theirs = difference
        name = position.definition.name
        advice = " Both must make the same calls to `rng`, in the same order." if has_drawn else ""
        raise BrokenEnvError(
            f"{name} and its twin first differ {position.line}. {what}: {brief(own)} in {name}, "
            f"and {brief(theirs)} in {twin.name}.{advice}"
        )


def _difference(position: CompiledPosition, twin: CheckedGame) -> tuple[str, Any, Any] | None:
    """The first thing in which they differ, and its two values."""
    is_over = position.mover() == OVER
    returns = [position.payoff(seat) for seat in range(twin.seats)]
    if is_over != (twin.mover == OVER):
        return "Whether the game is over", is_over, not is_over
    if not np.allclose(returns, twin.returns):
        return "The rewards so far", returns, list(map(float, twin.returns))
    if is_over:
        return None
    if position.mover() != twin.mover:
        return "The seat to move", position.mover(), twin.mover
    for action in sorted({*position.legal()} ^ {*twin.legal}):
        return f"Whether action {action} is legal", action not in twin.legal, action in twin.legal
    own, theirs = position.observation(), np.asarray(twin.observation, float)
    if own.shape != theirs.shape:
        return "The observation's shape", own.shape, theirs.shape
    for place in np.argwhere(~np.isclose(own, theirs)).tolist():
        return f"observation{place}", own[*place].item(), theirs[*place].item()
    return None
