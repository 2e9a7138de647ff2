"""Gymnasium's single environments in the batched shape, and what its two adapters share."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.envs.shape import Env, Layout, Step

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
MOST_INFO_DEPTH = 4


class GymCopies(Env):
    """Steps a list of Gymnasium environments in turn. Whatever they return is copied at once."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.layout = layout_of(envs[0], "observation_space", "action_space")
        for env in envs[1:]:
            if env.unwrapped is envs[0].unwrapped:
                raise UsageError("The factory returned one environment twice. Build a new one.")
            if layout_of(env, "observation_space", "action_space") != self.layout:
                raise UsageError("The factory's environments must all have the same spaces.")
        self.copies = len(envs)
        self._envs = envs
        self._discrete = isinstance(envs[0].action_space, gymnasium.spaces.Discrete)
        self._step = Step.allocate(self.layout, self.copies)
        self._observations = self._step.observations[0][:, 0]
        self._final_observations = self._step.final_observations[0][:, 0]

    def reset(self, seeds: Array) -> Step:
        self._step.clear_outcome()
        self._step.alive.fill(True)
        self._step.acting.fill(True)
        for copy, seed in enumerate(small_seeds(seeds)):
            self._start(copy, seed)
        return self._step

    def step(self, actions: Sequence[Array]) -> Step:
        step, observations = self._step, self._observations
        step.clear_outcome()
        step.infos.extend([{}] * self.copies)
        chosen = actions[0][:, 0]
        own = chosen.tolist() if self._discrete else chosen.copy()  # Theirs to keep or overwrite.
        for copy in np.flatnonzero(step.acting).tolist():
            result = self._envs[copy].step(own[copy])
            if not isinstance(result, tuple) or len(result) != 5:
                raise UsageError(
                    "The environment's step() must return (observation, reward, terminated, "
                    f"truncated, info), not {brief(result)}."
                )
            observation, reward, terminated, truncated, info = result
            receive(observations[copy, ...], observation)
            step.rewards[copy, 0] = reward if type(reward) is float else _one_number(reward)
            if info:
                step.infos[copy] = numeric_fields(info)
            try:
                finished = bool(terminated) | bool(truncated)
            except ValueError:
                raise UsageError("`terminated` and `truncated` must each be one bool.") from None
            if finished:
                step.terminated[copy, 0], step.truncated[copy, 0] = map(bool, result[2:4])
                step.finished[copy] = True
                self._final_observations[copy] = observations[copy]
                self._start(copy, None)
        return step

    def pause(self, copies: Array) -> None:
        self._step.alive[copies] = self._step.acting[copies] = False

    def _start(self, copy: int, seed: int | None) -> None:
        env = self._envs[copy]
        try:
            result = env.reset() if seed is None else env.reset(seed=seed)
        except gymnasium.error.DependencyNotInstalled as error:  # Such as pygame, to render.
            raise UsageError(f"The environment needs something that is missing: {error}") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError(
                f"The environment's reset() must return (observation, info), not {brief(result)}."
            )
        receive(self._observations[copy, ...], result[0])


def receive(into: Array, observation: Any) -> None:
    """Copy `observation`, refusing what a plain assignment would quietly broadcast or round."""
    try:
        given = np.asarray(observation)
    except ValueError:  # Ragged.
        given = np.array(None)
    if given.shape != into.shape or given.dtype.kind not in "biuf":
        raise UsageError(
            f"The observation space calls for numbers of shape {into.shape}, but the environment "
            f"gave {brief(observation)}, of shape {given.shape}. Make the two agree."
        )
    if given.dtype == into.dtype or into.dtype.kind == "f":
        into[...] = given
        return
    with np.errstate(invalid="ignore"):
        into[...] = given
    if (into != given).any():
        raise UsageError(
            f"The observation space holds {into.dtype}, which cannot hold the observation "
            f"{brief(observation)}. Make the two agree."
        )


def layout_of(env: object, observation_name: str, action_name: str) -> Layout:
    """The layout that two attributes of a Gymnasium environment declare."""
    for name in (observation_name, action_name):
        if getattr(env, name, None) is None:
            raise UsageError(f"The environment has no `{name}`. Set it in __init__.")
    return Layout.single(getattr(env, observation_name), getattr(env, action_name))


def small_seeds(seeds: Array) -> list[int]:
    """Seeds below 2**31, which simulators with 32-bit generators can take."""
    return [int(seed) >> 33 for seed in seeds]


def numeric_fields(info: Any, prefix: str = "", depth: int = 1) -> dict[str, float]:
    """The single numbers in `info`. Nested names are joined with a slash."""
    fields: dict[str, float] = {}
    if isinstance(info, Mapping):
        for name, value in info.items():
            if isinstance(value, np.ndarray) and value.size == 1:
                value = value.item()
            if isinstance(value, _NUMBERS):
                fields[f"{prefix}{name}"] = float(value)
            elif depth < MOST_INFO_DEPTH:
                fields.update(numeric_fields(value, f"{prefix}{name}/", depth + 1))
    return fields


def _one_number(reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise UsageError(f"A reward must be one number, not {brief(reward)}.") from None
