"""A short, seeded test of whether an environment's moves have chance in them.

Pairs of episodes begin alike under different seeds, and make the same random moves. If they part,
then what a player has seen does not settle what happens next. So a random start that is shown in
full is no chance, and a deck that is shuffled at the start and dealt later is.
"""

import contextlib

import numpy as np

from randori.agents.muzero_model import FlatActionSpace
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.chance import CERTAIN
from randori.envs.env import Env, Pausable, Step
from randori.envs.game_state import HasRules
from randori.maths.rng import spawn

_STARTS = 256  # That are compared, if `_MAX_RESETS` of all the copies give as many.
_MAX_RESETS = 32
_PAIRS = 8
_MAX_MOVES = 100


def moves_have_chance(env: Env) -> bool:
    """Whether any was found. It leaves `env` in need of a reset."""
    if len(env.layout.groups) > 1:
        return False
    moves = FlatActionSpace(env.layout.groups[0].actions)
    seeds = _seeds_of_equal_starts(env)
    traces: list[list[bytes]] = []
    for first in range(0, len(seeds), env.copies):
        episodes = np.arange(first, min(first + env.copies, len(seeds)))
        traces += _play(env, moves, seeds[episodes], episodes // 2)
        if any(one != other for one, other in zip(traces[::2], traces[1::2], strict=False)):
            return True
    # Starts may be too varied to repeat, and then only rules can tell.
    return not len(seeds) and _rules_show_chance(env)


def _seeds_of_equal_starts(env: Env) -> Array:
    """Up to `_PAIRS` pairs of seeds, one after another. The two of a pair show the same start."""
    unpaired: dict[bytes, int] = {}
    paired: list[int] = []
    for reset in range(min(max(_STARTS // env.copies, 1), _MAX_RESETS)):
        seeds = spawn(reset, env.copies)
        step = env.reset(seeds)
        for copy, seed in enumerate(seeds.tolist()):
            start = _shown(env, step, copy)
            if start in unpaired:
                paired += [unpaired.pop(start), seed]
            else:
                unpaired[start] = seed
        if len(paired) >= 2 * _PAIRS:
            break
    return np.array(paired[: 2 * _PAIRS], np.uint64)


def _play(env: Env, moves: FlatActionSpace, seeds: Array, move_seeds: Array) -> list[list[bytes]]:
    """All that is shown in the episode of each of `seeds`, under the moves of its `move_seeds`."""
    generators = [np.random.default_rng(each) for each in move_seeds]
    traces: list[list[bytes]] = [[] for _ in seeds]
    step = env.reset(np.resize(seeds, env.copies))
    in_play = np.arange(env.copies) < len(seeds)
    for _ in range(_MAX_MOVES):
        if isinstance(env, Pausable):
            env.pause(~in_play)
        scores = np.ones((env.copies, 1, moves.count))
        scores[: len(seeds), 0] += [each.random(moves.count) for each in generators]
        masks = step.masks[0]
        rows = env.copies * env.layout.seats
        legal = moves.legal(None if masks is None else masks.reshape(rows, -1), rows)
        chosen = (scores * legal.reshape(env.copies, env.layout.seats, -1)).argmax(axis=2)
        step = env.step([moves.actions(chosen)])
        for copy in np.flatnonzero(in_play).tolist():
            following = b"" if step.finished[copy] else _shown(env, step, copy)
            traces[copy] += [step.rewards[copy].tobytes(), following]
        in_play &= ~step.finished
        if not in_play.any():
            break
    return traces


def _shown(env: Env, step: Step, copy: int) -> bytes:
    """Who is to move in one copy, and what they see."""
    acting = step.acting[copy]
    parts = env.layout.groups[0].observations.parts(step.observations[0][copy][acting])
    return b"".join(each.tobytes() for each in (acting, *parts))


def _rules_show_chance(env: Env) -> bool:
    """Whether `env` has rules that can be followed, and they draw on chance in a random game."""
    if not isinstance(env, HasRules) or env.rules is None:
        return False
    generator = np.random.default_rng(0)
    with contextlib.suppress(UsageError):  # Training that needs the rules will report it.
        position = env.position(0)
        for _ in range(_MAX_MOVES):
            if position.mover() < 0:
                break
            position = position.sample(int(generator.choice(position.legal())), generator.random())
            if tuple(position.span()) != CERTAIN:
                return True
    return False
