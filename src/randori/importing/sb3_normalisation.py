"""The signs that a model of Stable-Baselines3 was trained with `VecNormalize`."""

import numpy as np

from randori.agents.player import NamedPlayer
from randori.collect.runner import EnvRunner
from randori.envs.env import Env
from randori.importing.sb3_files import SavedModel, saved_observation
from randori.players.scripts import RandomPlayer

_STEPS = 500  # Of random play.
_MARGIN = 5  # Times the largest change in one of those.


def seems_normalised(model: SavedModel, env: Env) -> bool:
    """Whether it does. It may play `env`.

    A model keeps the last observation that it saw, and under `VecNormalize` the raw one too. An
    off-policy model without that keeps the one before in its place. So there the sign is that no
    step or reset could have led from one to the other.
    """
    if model.data.get("_last_original_obs") is None:
        return False
    if "buffer_size" not in model.data:
        return True
    runner = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    runner.reset(0)
    played, is_start = [runner.step.observations[0][:1, 0].copy()], [True]
    for _ in range(_STEPS):
        runner.choose()
        is_start.append(bool(runner.advance().finished[0]))
        played.append(runner.step.observations[0][:1, 0].copy())
    spec, starts = env.layout.groups[0].observations, np.array(is_start)
    for leaf, part in zip(spec.leaves, spec.parts(np.concatenate(played)), strict=True):
        key = str(leaf.path[0]) if leaf.path else None
        seen, raw = (saved_observation(model, n, key) for n in ("_last_obs", "_last_original_obs"))
        if seen is None or raw is None or leaf.counts is not None or seen.size != leaf.size:
            continue
        values = part.reshape(len(part), -1).astype(float)
        changes = np.abs(np.diff(values, axis=0))[~starts[1:]].max(axis=0, initial=0)
        margins = _MARGIN * np.where(changes > 0, changes, np.inf)
        is_start_like = np.abs(seen - values[starts].mean(axis=0)) <= margins + 2 * np.ptp(
            values[starts], axis=0
        )
        is_no_step = (np.abs(seen - raw) > margins).any() and not is_start_like.all()
        low, high = (getattr(leaf.space, name).ravel() for name in ("low", "high"))
        is_outside = ((seen < low - 0.1) | (seen > high + 0.1)) & (raw >= low) & (raw <= high)
        if is_no_step or is_outside.any():
            return True
    return False
