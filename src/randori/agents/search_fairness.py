"""A check that a search of an environment's snapshots cannot foresee its random events.

A search replaces a snapshot's random states, and keeps the rest. So whatever chance has put in the
rest must show in the observation. Two sets of episodes take the same actions under different seeds.
Each number in which they differ is then copied from one to the other, and must change what is seen.
"""

import weakref
from typing import Any

import numpy as np

from randori.agents.muzero_model import FlatActionSpace
from randori.base.types import Array, State
from randori.envs.env import Step
from randori.envs.game_state import HiddenChanceError
from randori.maths.rng import spawn
from randori.maths.sampling import sample_categorical

_MIN_EPISODES = 32
_COMPARED_STEPS = 0, 1, 2, 4, 8, 16, 32, 64  # The steps after which the episodes are compared.
_MAX_NUMBERS = 64  # Tried in one comparison.

_checked_envs: weakref.WeakSet[Any] = weakref.WeakSet()


def require_no_hidden_chance(env: Any, moves: FlatActionSpace) -> None:
    """Raise `HiddenChanceError` if a search would foresee any. Restore `env` afterwards."""
    if env in _checked_envs:
        return
    for seed in range(0, 2 * _MIN_EPISODES, 2 * env.copies):
        pair = []
        for each in (seed, seed + 1):
            env.reset(spawn(each, env.copies))
            pair.append(env.snapshot())
        alike = np.ones(env.copies, bool)
        rng_states = spawn(seed, env.copies, env.copies)
        for time in range(_COMPARED_STEPS[-1] + 1):
            if time in _COMPARED_STEPS:
                _compare(env, pair, alike, np.random.default_rng([seed, time]))
            alike &= _advance(env, moves, pair, rng_states)
            if not alike.any():
                break
    _checked_envs.add(env)


def _advance(env: Any, moves: FlatActionSpace, pair: list[State], rng_states: Array) -> Array:
    """Step both snapshots, and say which copies [copy] made the same move and are still in play."""
    all_masks = [_shown_to_movers(env.restore(snapshot))[1] for snapshot in pair]
    legal = [moves.legal(masks, env.copies) for masks in all_masks]
    shared = legal[0] & legal[1]
    alike = np.asarray(shared.any(axis=1))
    common = sample_categorical(shared | ~alike[:, None], rng_states)
    for index, snapshot in enumerate(pair):
        chosen = np.where(alike, common, legal[index].argmax(axis=1))
        env.restore(snapshot)
        alike &= ~env.step([moves.actions(chosen[:, None].repeat(env.layout.seats, 1))]).finished
        pair[index] = env.snapshot()
    return alike


def _compare(env: Any, pair: list[State], alike: Array, generator: np.random.Generator) -> None:
    """Raise if the snapshots differ in a number that the movers are not shown."""
    one, other = pair
    seen, _ = _shown_to_movers(env.restore(one))
    for name in sorted(one.keys() - {"streams"}):
        own, theirs = (each[name].reshape(env.copies, -1) for each in pair)
        # An observation may round a number, so a small difference need not show.
        differs = alike[:, None] & ~np.isclose(own, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
        for number in generator.permutation(np.flatnonzero(differs.any(axis=0)))[:_MAX_NUMBERS]:
            mixed = own.copy()
            mixed[:, number] = np.where(alike, theirs[:, number], own[:, number])
            shown, _ = _shown_to_movers(env.restore(one | {name: mixed.reshape(other[name].shape)}))
            if any(seen[copy] == shown[copy] for copy in np.flatnonzero(differs[:, number])):
                raise HiddenChanceError(
                    "This environment keeps random state that its observation does not show, in "
                    f"`{name}[:, {number}]`, so a search of its snapshots would see the future. "
                    "Add it to the observation, or sample it only in the step that uses it. Or "
                    "use `muzero`, or an agent with --simulations 0."
                )


def _shown_to_movers(step: Step) -> tuple[list[bytes], Array | None]:
    """All that each copy's mover is shown, and the movers' masks [copy, action]."""
    at = np.arange(len(step.acting)), step.acting.argmax(axis=1)
    masks = None if step.masks[0] is None else step.masks[0][at]
    parts = [at[1], step.observations[0][at], *([] if masks is None else [masks])]
    return [b"".join(part[copy].tobytes() for part in parts) for copy in at[0]], masks
