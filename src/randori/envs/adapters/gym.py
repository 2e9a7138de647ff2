"""The adapter for Gymnasium's single environments, like `SyncVectorEnv`."""

import contextlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from randori.base.errors import BrokenEnvError
from randori.base.types import Array
from randori.envs import masks, reward_components
from randori.envs.adapters.atari import shows_emulator
from randori.envs.adapters.calls import (
    as_picture,
    as_text,
    bad_step,
    call_setters,
    checked_reset,
    env_spec_of,
    has_masks,
    layers_of,
    mask_reader,
    raise_if_int_used_as_numpy,
    setter_names,
    small_seeds,
)
from randori.envs.adapters.reset_options import ResetOptions
from randori.envs.adapters.values import as_flag, as_info, as_reward, numeric_fields
from randori.envs.env import Env, EnvSpec, Step
from randori.envs.goals import has_goal_form
from randori.envs.masks import MaskSource


def with_facts_of(env_spec: EnvSpec, copy: object) -> EnvSpec:
    """`env_spec` with what the wrappers and the class of one Gymnasium `copy` show."""
    layers = layers_of(copy)
    limits = [each._max_episode_steps for each in layers if isinstance(each, TimeLimit)]
    space = env_spec.groups[0].observation_space
    return replace(
        env_spec,
        time_limit=min(limits, default=None),
        is_atari=shows_emulator(layers[-1], space),
        has_goals=has_goal_form(space, layers),
    )


class GymCopies(Env):
    """A list of Gymnasium environments, stepped in turn. What they return is copied at once.

    It steps only its `own` first copies, and leaves any others' rows of `latest` to its caller.
    """

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], sample: Any = None) -> None:
        """`sample`, or else the first of `envs`, is reset to see whether its `info` has a mask."""
        sample = envs[0] if sample is None else sample
        plain = env_spec_of(sample, "observation_space", "action_space")
        for env in envs:
            if env_spec_of(env, "observation_space", "action_space") != plain:
                raise BrokenEnvError("The factory's environments must all have the same spaces.")
        self.copies = self.own = len(envs)
        self.envs = envs
        self.frames_per_second = envs[0].metadata.get("render_fps") or 30
        self.render_modes = envs[0].metadata.get("render_modes") or ()
        self._restarts = True
        self._group = group = plain.groups[0]
        self.mask_source = masks.find_mask_source(
            group.observations,
            group.actions,
            first_info=checked_reset(sample, 0)[1],
            has_method=has_masks(sample),
        )
        self._mask_readers = list(map(mask_reader, envs))
        spaces = group.observation_space, group.action_space
        self.layout = with_facts_of(EnvSpec.single(*spaces, self.mask_source is not None), sample)
        self.layout = reward_components.with_components(self.layout, sample)
        self._options: list[ResetOptions] = []  # For the next reset.
        self._used_options: list[ResetOptions] = []
        self._discrete = isinstance(group.action_space, gymnasium.spaces.Discrete)
        self.latest = Step.allocate(self.layout, self.copies)
        self._observations = self.latest.observations[0][:, 0]
        self._final_observations = self.latest.final_observations[0][:, 0]

    def reset(self, seeds: Array) -> Step:
        self.latest.clear_outcome()
        self.latest.alive.fill(True)
        self.latest.acting.fill(True)
        self._restarts = True
        for copy, seed in enumerate(small_seeds(seeds[: self.own])):
            self._start(copy, seed, self._options[copy] if self._options else None)
        self._used_options, self._options = self._options, []
        return self.latest

    def step(self, actions: Sequence[Array]) -> Step:
        step = self.latest
        observations = self._observations
        step.clear_outcome()
        step.infos.extend([{}] * self.copies)
        write = self._group.observations.write
        action_spec = self._group.actions
        chosen = actions[0][:, 0]
        env_actions: Any  # Copies, which the environments may keep or overwrite.
        if action_spec.nested or (chosen.ndim == 1 and not self._discrete):
            env_actions = [action_spec.read(chosen, copy) for copy in range(self.copies)]
        else:
            env_actions = chosen.tolist() if self._discrete else chosen.copy()
        for copy in step.acting[: self.own, 0].nonzero()[0].tolist():
            try:
                result = self.envs[copy].step(env_actions[copy])
            except AttributeError as error:
                raise_if_int_used_as_numpy(error)
                raise
            if not isinstance(result, tuple) or len(result) != 5:
                raise bad_step(result)
            observation, reward, terminated, truncated, info = result
            write(observations[copy, ...], observation)
            step.rewards[copy, 0] = reward if type(reward) is float else as_reward(reward)
            if type(info) is not dict:
                info = dict(as_info(info))
            if info:
                step.infos[copy] = numeric_fields(info)
                if names := self.layout.components:
                    reward_components.add_paid(step.components[copy, 0], names, info)
                if self.mask_source is None and action_spec.choices and masks.KEY in info:
                    raise masks.late_mask_error()
            if terminated is not False or truncated is not False:
                terminated, truncated = as_flag(terminated), as_flag(truncated)
            if terminated or truncated:
                step.terminated[copy, 0], step.truncated[copy, 0] = terminated, truncated
                step.finished[copy] = True
                self._final_observations[copy] = observations[copy]
                if self.mask_source is not None and not terminated:
                    self._read_last_mask(copy, observation, info)
                if self._restarts:
                    self._start(copy, None)
                else:
                    step.alive[copy] = step.acting[copy] = False
            elif self.mask_source is not None:
                self._read_mask(copy, observation, info)
        return step

    @property
    def parts(self) -> list[object]:
        """One copy's wrappers, and what they wrap."""
        return layers_of(self.envs[0])

    def set_options(self, options: Sequence[Mapping[str, Any]]) -> None:
        # Copies, since an environment may change them and other players must meet the same.
        self._options = [ResetOptions(deepcopy(dict(each))) for each in options]

    @property
    def options_read(self) -> set[str]:
        return {key for each in self._used_options for key in each.given - each.unread}

    def pause(self, copies: Array) -> None:
        self.latest.alive[copies] = self.latest.acting[copies] = False

    def stop_restarting(self) -> None:
        self._restarts = False

    @property
    def adjustable(self) -> frozenset[str]:
        return setter_names(self.envs[0])

    def adjust(self, arguments: Mapping[str, Any]) -> None:
        call_setters(self.envs, arguments)

    def render(self, copy: int) -> Array:
        return as_picture(self.envs[copy].render)

    def text(self, copy: int, seat: int | None) -> str | None:
        return as_text(self.envs[copy])

    def action_name(self, copy: int, seat: int, action: int) -> None:
        return None

    def _start(self, copy: int, seed: int | None, options: ResetOptions | None = None) -> None:
        observation, info = checked_reset(self.envs[copy], seed, options)
        self._group.observations.write(self._observations[copy, ...], observation)
        if self.mask_source is not None:
            self._read_mask(copy, observation, info)

    def _read_mask(self, copy: int, observation: Any, info: Any) -> None:
        self.latest.masks[0][copy, 0] = self._mask(copy, observation, info)  # type: ignore[index]

    def _read_last_mask(self, copy: int, observation: Any, info: Any) -> None:
        legal: Array = self.latest.final_masks[0]  # type: ignore[assignment]
        legal[copy] = False
        with contextlib.suppress(Exception):  # A finished environment need not have one.
            legal[copy] = self._mask(copy, observation, info)

    def _mask(self, copy: int, observation: Any, info: Any) -> Array:
        if self.mask_source is MaskSource.METHOD:
            mask = self._mask_readers[copy]()
        else:
            mask = masks.from_info(info if self.mask_source is MaskSource.INFO else observation)
        return masks.flatten(self._group.actions, mask)
