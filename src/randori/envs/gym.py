"""Gymnasium's single environments in the batched shape, and what its two adapters share."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from randori.base.errors import BrokenEnvError, UsageError, brief
from randori.base.types import Array
from randori.base.user_code import argument_names
from randori.envs import masks
from randori.envs.masks import Convention
from randori.envs.shape import Env, Layout, Step

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
MOST_INFO_DEPTH = 4
_SETTER = "set_parameters"  # The method by which an environment takes new arguments as it runs.


class GymCopies(Env):
    """Steps a list of Gymnasium environments in turn. Whatever they return is copied at once.

    It steps only its `own` first copies, and leaves any others' rows of `latest` to its caller.
    """

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], sample: Any = None) -> None:
        """Only a reset can show whether `info` has a mask. It is of `sample`, or else the first."""
        sample = envs[0] if sample is None else sample
        plain = layout_of(sample, "observation_space", "action_space")
        for env in envs:
            if layout_of(env, "observation_space", "action_space") != plain:
                raise BrokenEnvError("The factory's environments must all have the same spaces.")
        self.copies = self.own = len(envs)
        self.envs = envs
        self.frames_per_second = envs[0].metadata.get("render_fps") or 30
        self.render_modes = envs[0].metadata.get("render_modes") or ()
        self._restarts = True
        self._group = group = plain.groups[0]
        self.convention = masks.find_convention(
            group.observations,
            group.actions,
            first_info=checked_reset(sample, 0)[1],
            has_method=method_of(envs[0], masks.METHOD) is not None,
        )
        self._mask_methods = [method_of(env, masks.METHOD) for env in envs]
        self.layout = Layout.single(
            group.observation_space, group.action_space, self.convention is not None
        )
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
            self._start(copy, seed)
        return self.latest

    def step(self, actions: Sequence[Array]) -> Step:
        step, observations = self.latest, self._observations
        step.clear_outcome()
        step.infos.extend([{}] * self.copies)
        write, form, chosen = self._group.observations.write, self._group.actions, actions[0][:, 0]
        own: Any  # Theirs to keep or overwrite.
        if form.nested or (chosen.ndim == 1 and not self._discrete):
            own = [form.read(chosen, copy) for copy in range(self.copies)]
        else:
            own = chosen.tolist() if self._discrete else chosen.copy()
        for copy in step.acting[: self.own, 0].nonzero()[0].tolist():
            result = self.envs[copy].step(own[copy])
            if not isinstance(result, tuple) or len(result) != 5:
                raise bad_step(result)
            observation, reward, terminated, truncated, info = result
            write(observations[copy, ...], observation)
            step.rewards[copy, 0] = reward if type(reward) is float else one_number(reward)
            if info:
                step.infos[copy] = numeric_fields(info)
                if self.convention is None and form.choices and masks.KEY in info:
                    raise masks.late_mask_error()
            try:
                finished = bool(terminated) | bool(truncated)
            except ValueError:
                raise BrokenEnvError(
                    "`terminated` and `truncated` must each be one bool."
                ) from None
            if finished:
                step.terminated[copy, 0], step.truncated[copy, 0] = map(bool, result[2:4])
                step.finished[copy] = True
                self._final_observations[copy] = observations[copy]
                if self.convention is not None and not result[2]:
                    self._read_last_mask(copy, observation, info)
                if self._restarts:
                    self._start(copy, None)
                else:
                    step.alive[copy] = step.acting[copy] = False
            elif self.convention is not None:
                self._read_mask(copy, observation, info)
        return step

    @property
    def parts(self) -> list[object]:
        """One copy's wrappers, and what they wrap."""
        return layers_of(self.envs[0])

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

    def _start(self, copy: int, seed: int | None) -> None:
        observation, info = checked_reset(self.envs[copy], seed)
        self._group.observations.write(self._observations[copy, ...], observation)
        if self.convention is not None:
            self._read_mask(copy, observation, info)

    def _read_mask(self, copy: int, observation: Any, info: Any) -> None:
        self.latest.masks[0][copy, 0] = self._mask(copy, observation, info)  # type: ignore[index]

    def _read_last_mask(self, copy: int, observation: Any, info: Any) -> None:
        legal: Array = self.latest.final_masks[0]  # type: ignore[assignment]
        legal[copy] = False
        with contextlib.suppress(Exception):  # A finished environment need not have one.
            legal[copy] = self._mask(copy, observation, info)

    def _mask(self, copy: int, observation: Any, info: Any) -> Array:
        if self.convention is Convention.METHOD:
            mask = self._mask_methods[copy]()
        else:
            mask = masks.from_info(info if self.convention is Convention.INFO else observation)
        return masks.flatten(self._group.actions, mask)


def layers_of(env: Any) -> list[object]:
    """`env`, and all that it wraps in Gymnasium's way or PettingZoo's."""
    inner = vars(env).get("env", vars(env).get("aec_env")) if hasattr(env, "__dict__") else None
    return [env] if inner is None or inner is env else [env, *layers_of(inner)]


def setter_names(env: Any) -> frozenset[str]:
    """The arguments that `env`'s setter names. A `**` would swallow mistakes, so names none."""
    setter = method_of(env, _SETTER)
    return frozenset(() if setter is None else argument_names(setter))


def call_setters(envs: Sequence[Any], arguments: Mapping[str, Any]) -> None:
    """Give `arguments` to the setter of each of `envs`."""
    try:
        inspect.signature(method_of(envs[0], _SETTER)).bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"Cannot call {_SETTER}(): {error}. Give it, or give it a default."
        ) from None
    for env in envs:
        method_of(env, _SETTER)(**arguments)


def method_of(env: Any, name: str) -> Any:
    """A method of `env` or of what it wraps, or None."""
    found = getattr(env, name, None)
    if isinstance(env, gymnasium.Env) and env.has_wrapper_attr(name):  # Wrappers forward nothing.
        found = env.get_wrapper_attr(name)
    return found if callable(found) else None


def checked_reset(env: gymnasium.Env[Any, Any], seed: int | None) -> tuple[Any, Any]:
    """The observation and info of a reset."""
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except gymnasium.error.DependencyNotInstalled as error:  # Such as pygame, to render.
        raise UsageError(f"The environment needs something that is missing: {error}") from None
    except TypeError as error:
        if "reset() got an unexpected keyword argument 'seed'" not in str(error):
            raise
        raise BrokenEnvError(
            "The environment's reset() takes no seed. Define it as reset(self, *, seed=None, "
            "options=None), and call super().reset(seed=seed) first."
        ) from None
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BrokenEnvError(
            f"The environment's reset() must return (observation, info), not {brief(result)}."
        )
    return result


def bad_step(result: Any) -> UsageError:
    """The error for a `result` of step() that is not five values."""
    wanted = "step() must return (observation, reward, terminated, truncated, info)"
    if isinstance(result, tuple) and len(result) == 4:
        return BrokenEnvError(
            f"The environment's {wanted}, not the old Gym's four values. Split `done` into "
            "`terminated` (a true end) and `truncated` (a time limit)."
        )
    return BrokenEnvError(f"The environment's {wanted}, not {brief(result)}.")


def as_text(env: Any) -> str | None:
    """What a Gymnasium or PettingZoo environment renders, if it was made to render text."""
    return str(env.render()) if getattr(env, "render_mode", None) == "ansi" else None


def as_picture(render: Callable[[], Any]) -> Array:
    """What a Gymnasium environment's `render` gives, which must be a picture."""
    try:
        frame = render()
    except NotImplementedError:
        frame = None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"Rendering needs something that is missing: {error}") from None
    except Exception as error:
        if type(error).__name__ != "NoSuchDisplayException":  # Pyglet's.
            raise
        raise UsageError("This environment needs a display to be drawn. Try xvfb-run.") from None
    if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
        raise UsageError(
            "For a video, the environment's render() must return an array [height, width, 3] when "
            f'its render_mode is "rgb_array", not {brief(frame)}.'
        )
    if frame.dtype != np.uint8:
        raise UsageError(f"For a video, render() must return uint8 pixels, not {frame.dtype}.")
    return frame[:, :, :3].copy()


def layout_of(env: object, observation_name: str, action_name: str) -> Layout:
    """The layout that two attributes of a Gymnasium environment declare."""
    for name in (observation_name, action_name):
        if getattr(env, name, None) is None:
            raise BrokenEnvError(f"The environment has no `{name}`. Set it in __init__.")
    return Layout.single(getattr(env, observation_name), getattr(env, action_name))


def small_seeds(seeds: Array) -> list[int]:
    """Seeds below 2**31, which simulators with 32-bit generators can take."""
    return [int(seed) >> 33 for seed in seeds]


def numeric_fields(info: Any, prefix: str = "", depth: int = 1) -> dict[str, float]:
    """The single numbers in `info`. Nested names are joined with a slash."""
    fields: dict[str, float] = {}
    if type(info) is dict or isinstance(info, Mapping):
        for name, value in info.items():
            if name == masks.KEY:
                continue
            if isinstance(value, float) and not prefix and type(name) is str:  # As most are.
                fields[name] = float(value)
                continue
            if isinstance(value, np.ndarray) and value.size == 1:
                value = value.item()
            if isinstance(value, _NUMBERS):
                fields[f"{prefix}{name}"] = float(value)
            elif depth < MOST_INFO_DEPTH:
                fields.update(numeric_fields(value, f"{prefix}{name}/", depth + 1))
    return fields


def one_number(reward: Any) -> float:
    """A reward as a float."""
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise BrokenEnvError(f"A reward must be one number, not {brief(reward)}.") from None
