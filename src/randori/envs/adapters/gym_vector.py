"""The adapter for Gymnasium's vector environments, in each of their autoreset modes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from randori.base.errors import BrokenEnvError
from randori.base.types import Array
from randori.envs import masks, spaces
from randori.envs.adapters.calls import (
    Copying,
    as_picture,
    bad_step,
    call_setters,
    env_spec_of,
    has_masks,
    mask_reader,
    setter_names,
    small_seeds,
)
from randori.envs.adapters.sb3_vector import SB3Vector
from randori.envs.adapters.values import MAX_INFO_DEPTH, as_info, numeric_fields, per_copy
from randori.envs.env import Env, EnvSpec, Step
from randori.envs.masks import MaskSource

log = logging.getLogger(__name__)


class GymVector(Env):
    """One Gymnasium vector environment.

    In next-step mode a finished copy spends one call on its reset. No seat acts during that
    call, so it is neither counted nor trained on.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._group = env_spec_of(env, "single_observation_space", "single_action_space").groups[0]
        self.copies = env.num_envs
        self.frames_per_second = env.metadata.get("render_fps") or 30
        self.render_modes = env.metadata.get("render_modes") or ()
        self._env = env
        core = env.unwrapped
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(core, "autoreset_mode", declared))
        same_step = self._mode is AutoresetMode.SAME_STEP
        # In same-step mode Gymnasium resets a copy before it hands over `final_obs`, and a copy
        # that reuses its array has overwritten that by then. In another process we can only warn.
        if same_step and isinstance(core, SyncVectorEnv):
            core.envs = [e if isinstance(e, Copying) else Copying(e) for e in core.envs]
        out_of_reach = isinstance(core, SB3Vector) and not core.envs
        self._watch_finals = same_step and (out_of_reach or isinstance(core, AsyncVectorEnv))
        first_info = _info_of(env.reset(seed=0)[1], 0)
        self._reset_keys = set(first_info)
        self.mask_source = masks.find_mask_source(
            self._group.observations,
            self._group.actions,
            first_info=first_info,
            has_method=self._has_mask_method(),
        )
        self.layout = EnvSpec.single(
            self._group.observation_space, self._group.action_space, self.mask_source is not None
        )
        self._step = Step.allocate(self.layout, self.copies)

    def reset(self, seeds: Array) -> Step:
        each = small_seeds(seeds)
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seed: Any = each if takes_list else each[0]
        step = self._step
        firsts, infos = self._env.reset(seed=seed)
        self._group.observations.write(step.observations[0][:, 0], firsts)
        self._read_masks(np.ones(self.copies, bool), infos)
        step.clear_outcome()
        step.alive.fill(True)
        step.acting.fill(True)
        return step

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        observations, finals = step.observations[0][:, 0], step.final_observations[0][:, 0]
        stepped = step.acting[:, 0].copy()
        action_spec = self._group.actions
        write = self._group.observations.write
        own = spaces.assemble(
            action_spec.space, (part.copy() for part in action_spec.parts(actions[0][:, 0]))
        )
        result = self._env.step(own)
        if not isinstance(result, tuple) or len(result) != 5:
            raise bad_step(result)
        latest, rewards, terminated, truncated, infos = result
        step.rewards[:, 0] = np.where(stepped, per_copy(rewards, self.copies, "reward"), 0)
        step.terminated[:, 0] = np.logical_and(stepped, per_copy(terminated, self.copies, "ending"))
        step.truncated[:, 0] = np.logical_and(stepped, per_copy(truncated, self.copies, "ending"))
        finished = np.logical_or(step.terminated[:, 0], step.truncated[:, 0], out=step.finished)
        step.infos.clear()
        if infos:
            step.infos.extend(
                self._info(infos, c) if stepped[c] else {} for c in range(self.copies)
            )

        if self._mode is AutoresetMode.SAME_STEP:
            before = observations[finished]
            write(observations, latest)
            for row, copy in enumerate(np.flatnonzero(finished).tolist()):
                write(finals[copy, ...], _final_observation(infos, copy))
                if self._watch_finals and step.truncated[copy, 0]:
                    self._warn_if_overwritten(before[row], finals[copy], observations[copy])
            self._read_masks(step.acting[:, 0], infos)
            return step
        write(observations, latest)
        finals[finished] = observations[finished]
        self._read_masks(~finished, infos)
        if self._mode is AutoresetMode.NEXT_STEP:
            step.alive[:, 0] = step.acting[:, 0] = ~finished
        elif finished.any():
            given, infos = self._env.reset(options={"reset_mask": finished.copy()})
            write(firsts := observations.copy(), given)
            observations[finished] = firsts[finished]
            self._read_masks(finished, infos)
        return step

    @property
    def adjustable(self) -> frozenset[str]:
        return setter_names(self._in_reach()[0])

    def adjust(self, arguments: Mapping[str, Any]) -> None:
        call_setters(self._in_reach(), arguments)

    def render(self, copy: int) -> Array:
        return as_picture(lambda: (self._env.render() or [None] * self.copies)[copy])

    def _in_reach(self) -> Sequence[Any]:
        core = self._env.unwrapped
        return core.envs if isinstance(core, SyncVectorEnv | SB3Vector) and core.envs else [core]

    def _has_mask_method(self) -> bool:
        core = self._env.unwrapped
        if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
            return all(core.call("has_wrapper_attr", masks.METHOD))
        return has_masks(core)

    def _call_mask_method(self) -> Any:
        core = self._env.unwrapped
        if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
            return core.call(masks.METHOD)
        return mask_reader(core)()

    def _read_masks(self, chosen: Array, infos: Any) -> None:
        step, group = self._step, self._group
        if (into := step.masks[0]) is None:
            fields = as_info(infos[0] if isinstance(infos, list) else infos)
            if group.actions.choices and masks.KEY in fields:
                raise masks.late_mask_error()
            return
        called = self._call_mask_method() if self.mask_source is MaskSource.METHOD else None
        for copy in np.flatnonzero(chosen).tolist():
            if called is not None:
                mask = called[copy]
            elif self.mask_source is MaskSource.INFO:
                mask = masks.from_info(_info_of(infos, copy))
            else:
                mask = group.observations.read(step.observations[0][:, 0], copy)[masks.KEY]
            into[copy, 0] = masks.flatten(group.actions, mask)

    def _info(self, infos: Any, copy: int) -> dict[str, float]:
        info: Any = _info_of(infos, copy)
        if self._mode is AutoresetMode.SAME_STEP and self._step.finished[copy]:
            # Beside `final_info` are the reset's fields, and any that a vector wrapper has added.
            last = as_info(info.pop("final_info", None))
            info.pop("final_obs", None)
            added = {key: value for key, value in info.items() if key not in self._reset_keys}
            info = {**added, **last}
        return numeric_fields(info)

    def _warn_if_overwritten(self, before: Array, final: Array, first: Array) -> None:
        if (
            (final.ndim or final.dtype.names)
            and np.array_equal(final, first)
            and not np.array_equal(final, before)
        ):
            self._watch_finals = False
            log.warning(
                "An episode's last observation equals the next one's first. If the environment "
                "reuses its array, the vectorised environment has overwritten the true one: "
                "return a copy, or use another autoreset mode."
            )


def _final_observation(infos: Any, copy: int) -> Any:
    try:
        return infos[copy]["final_obs"] if isinstance(infos, list) else infos["final_obs"][copy]
    except KeyError:
        raise BrokenEnvError(
            "The vector environment ended an episode without its last observation in `info`. Give "
            "the single or PettingZoo environment that it is made from."
        ) from None


def _info_of(infos: Any, copy: int) -> dict[str, Any]:
    return dict(as_info(infos[copy])) if isinstance(infos, list) else _column(infos, copy)


def _column(infos: dict[str, Any], copy: int, depth: int = 0) -> dict[str, Any]:
    """One copy's part of a dict of arrays, in which `_name` says which copies have `name`."""
    info = {}
    for name, values in infos.items():
        present = infos.get(f"_{name}")
        is_marker = present is None and str(name).startswith("_") and name[1:] in infos
        if is_marker or (present is not None and not present[copy]):
            continue
        if isinstance(values, dict) and depth < MAX_INFO_DEPTH:
            info[name] = _column(values, copy, depth + 1)
        elif isinstance(values, np.ndarray) and values.ndim and len(values) > copy:
            info[name] = values[copy]
    return info
