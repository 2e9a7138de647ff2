"""The kernels that play any compiled game. Numba compiles each for the game that it is given.

A `record` is one position, as `definition` lays it out. `records` is an array of them, and is
always what Python passes.
"""

import math
from typing import Any

from randori.base.kernels import lean_inline, lean_kernel
from randori.base.types import Array
from randori.envs.chance import begin
from randori.envs.compiled_games.lowering import game_at
from randori.envs.game_state import MAX_PLIES, OVER
from randori.maths.rng import uniform

_MAX_TRIES = 8  # At hitting on a legal action by luck, before counting them.


class BrokenRuleError(Exception):
    """A mistake in a game's rules. Its message follows the game's name."""


@lean_inline
def move(record: Any, action: int, draw: float) -> None:
    """Make a legal move in place, with `draw` to settle any chance in it."""
    game = game_at(record)
    rewards, returns = record["rewards"], record["returns"]
    for seat in range(len(rewards)):
        rewards[seat] = 0
    begin(record["chance"], draw)
    is_over = bool(game.step(action, rewards))
    for seat in range(len(rewards)):
        if not math.isfinite(rewards[seat]):
            raise BrokenRuleError(".step() gave a reward that is not finite")
        returns[seat] += rewards[seat]
        if is_over and not game.return_range[0] <= returns[seat] <= game.return_range[1]:
            raise BrokenRuleError(".step() ended a game with a return outside `return_range`")
    read_turn(record, is_over)


@lean_inline
def read_turn(record: Any, is_over: bool) -> None:
    """Write the position's mover and mask."""
    game = game_at(record)
    mask = game.legal_mask_
    for action in range(len(mask)):
        mask[action] = False
    if is_over:
        record["mover"] = OVER
        return
    mover = game.to_move()
    if not 0 <= mover < len(record["returns"]):
        raise BrokenRuleError(".to_move() gave no seat from 0 to `seats` - 1")
    record["mover"] = mover
    game.legal_actions(mask)
    any_legal = False
    for action in range(len(mask)):
        any_legal |= mask[action]
    if not any_legal:
        raise BrokenRuleError(".legal_actions() allowed no action, though the game is not over")


@lean_inline
def observe(record: Any, observation: Array) -> None:
    """Write the mover's `observation`."""
    game = game_at(record)
    # Once the compiler knows the shape, it can drop most checks of indices.
    if observation.shape != game.observation_shape_:
        raise BrokenRuleError(" was asked for an observation of another shape")
    observation.fill(0)
    game.observe(observation)


@lean_inline
def random_action(record: Any, rng_states: Array, row: int) -> int:
    """One of the position's legal actions, each as likely."""
    mask = record["mask"]
    for _ in range(_MAX_TRIES):
        action = int(uniform(rng_states, row) * len(mask))
        if mask[action]:
            return action
    count = 0
    for action in range(len(mask)):
        count += int(mask[action])
    skipped = int(uniform(rng_states, row) * count)
    for action in range(len(mask)):
        skipped -= int(mask[action])
        if skipped < 0:
            break
    return action


@lean_inline
def play_out(record: Any, rng_states: Array, row: int) -> None:
    """Play at random to the end of the game, in place."""
    plies = 0
    while record["mover"] != OVER:
        if plies == MAX_PLIES:
            raise BrokenRuleError(" did not end")
        action = random_action(record, rng_states, row)
        move(record, action, uniform(rng_states, row))
        plies += 1


@lean_kernel
def read_turns(records: Array, chosen: Array, current: Array) -> None:
    """Write the `chosen` positions' movers and masks. `current` [1] is the index that it is at."""
    for index in range(len(records)):
        current[0] = index
        if chosen[index]:
            read_turn(records[index], records[index]["mover"] == OVER)


@lean_kernel
def write_observation(records: Array, observation: Array) -> None:
    """Write the `observation` of the one position in `records`."""
    observe(records[0], observation)


@lean_kernel
def make_move(records: Array, action: int, draw: float) -> None:
    """Make a move in the one position in `records`."""
    move(records[0], action, draw)


@lean_kernel
def play_to_end(records: Array, rng_states: Array, row: int) -> None:
    """Play at random from the one position in `records`."""
    play_out(records[0], rng_states, row)
