"""Gymnasium's vector environments in the batched shape, in each of their autoreset modes."""

import logging
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from randori.base.types import Array
from randori.envs.gym import MOST_INFO_DEPTH, layout_of, numeric_fields, receive, small_seeds
from randori.envs.shape import Env, Step

log = logging.getLogger(__name__)


class GymVector(Env):
    """One Gymnasium vector environment.

    In next-step mode a finished copy spends one call on its reset. No seat acts during that
    call, so it is neither counted nor trained on.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.layout = layout_of(env, "single_observation_space", "single_action_space")
        self.copies = env.num_envs
        self._env = env
        self._step = Step.allocate(self.layout, self.copies)
        core = env.unwrapped
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(core, "autoreset_mode", declared))
        same_step = self._mode is AutoresetMode.SAME_STEP
        # In same-step mode Gymnasium resets a copy before it hands over `final_obs`, and a copy
        # that reuses its array has overwritten that by then. In another process we can only warn.
        if same_step and isinstance(core, SyncVectorEnv):
            core.envs = [e if isinstance(e, _Copying) else _Copying(e) for e in core.envs]
        self._watch_finals = same_step and isinstance(core, AsyncVectorEnv)

    def reset(self, seeds: Array) -> Step:
        each = small_seeds(seeds)
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seed: Any = each if takes_list else each[0]
        step = self._step
        receive(step.observations[0][:, 0], self._env.reset(seed=seed)[0])
        step.clear_outcome()
        step.alive.fill(True)
        step.acting.fill(True)
        return step

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        observations, finals = step.observations[0][:, 0], step.final_observations[0][:, 0]
        stepped = step.acting[:, 0].copy()
        latest, rewards, terminated, truncated, infos = self._env.step(actions[0][:, 0].copy())
        step.rewards[:, 0] = np.where(stepped, rewards, 0)
        step.terminated[:, 0] = np.logical_and(stepped, terminated)
        step.truncated[:, 0] = np.logical_and(stepped, truncated)
        finished = np.logical_or(step.terminated[:, 0], step.truncated[:, 0], out=step.finished)
        step.infos.clear()
        if infos:
            step.infos.extend(
                self._info(infos, c) if stepped[c] else {} for c in range(self.copies)
            )

        if self._mode is AutoresetMode.SAME_STEP:
            for copy in np.flatnonzero(finished).tolist():
                receive(finals[copy, ...], infos["final_obs"][copy])
                if self._watch_finals and step.truncated[copy, 0]:
                    self._warn_if_overwritten(observations[copy], finals[copy], latest[copy])
            receive(observations, latest)
            return step
        receive(observations, latest)
        finals[finished] = observations[finished]
        if self._mode is AutoresetMode.NEXT_STEP:
            step.alive[:, 0] = step.acting[:, 0] = ~finished
        elif finished.any():
            firsts, _ = self._env.reset(options={"reset_mask": finished.copy()})
            observations[finished] = firsts[finished]
        return step

    def _info(self, infos: Any, copy: int) -> dict[str, float]:
        info = infos[copy] if isinstance(infos, list) else _column(infos, copy)
        if self._mode is AutoresetMode.SAME_STEP and self._step.finished[copy]:
            info = info.get("final_info")  # The rest comes from the reset.
        return numeric_fields(info)

    def _warn_if_overwritten(self, before: Array, final: Array, first: Array) -> None:
        if final.ndim and np.array_equal(final, first) and not np.array_equal(final, before):
            self._watch_finals = False
            log.warning(
                "An episode's last observation equals the next one's first. If the environment "
                "reuses its array, AsyncVectorEnv has lost the true one: return a copy, or use "
                "another autoreset mode."
            )


def _column(infos: dict[str, Any], copy: int, depth: int = 0) -> dict[str, Any]:
    """One copy's part of a dict of arrays, in which `_name` says which copies have `name`."""
    info = {}
    for name, values in infos.items():
        present = infos.get(f"_{name}")
        is_marker = present is None and str(name).startswith("_") and name[1:] in infos
        if is_marker or (present is not None and not present[copy]):
            continue
        if isinstance(values, dict) and depth < MOST_INFO_DEPTH:
            info[name] = _column(values, copy, depth + 1)
        elif isinstance(values, np.ndarray) and values.ndim and len(values) > copy:
            info[name] = values[copy]
    return info


class _Copying(gymnasium.ObservationWrapper[Any, Any, Any]):
    def observation(self, observation: Any) -> Any:
        return observation.copy() if isinstance(observation, np.ndarray) else observation
