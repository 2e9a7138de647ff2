"""Checked calls on a Gymnasium or PettingZoo environment, shared by the adapters."""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from randori.base.errors import BrokenEnvError, UsageError, brief, describe
from randori.base.types import Array
from randori.base.user_code import argument_names
from randori.envs import masks
from randori.envs.adapters.values import as_info
from randori.envs.env import EnvSpec

_SETTER = "set_parameters"  # The method by which an environment takes new arguments as it runs.


def layers_of(env: Any) -> list[object]:
    """`env`, and all that it wraps in Gymnasium's way or PettingZoo's."""
    inner = vars(env).get("env", vars(env).get("aec_env")) if hasattr(env, "__dict__") else None
    return [env] if inner is None or inner is env else [env, *layers_of(inner)]


def attribute_of(env: Any, name: str, default: Any = None) -> Any:
    """An attribute of `env` or of what it wraps, and not of a simulator that it merely holds."""
    for each in layers_of(env):
        if hasattr(each, name) or getattr(each, "unwrapped", each) is each:
            return getattr(each, name, default)
    return getattr(getattr(env, "unwrapped", None), name, default)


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
            f"Cannot call {_SETTER}(): {error}. Pass the argument, or give it a default."
        ) from None
    for env in envs:
        method_of(env, _SETTER)(**arguments)


def method_of(env: Any, name: str) -> Any:
    """A method of `env` or of what it wraps, or None."""
    found = _member(env, name)
    return found if callable(found) else None


def has_masks(env: Any) -> bool:
    """Whether `env`, once reset, has `action_masks`: a method, a property or an attribute."""
    return _member(env, masks.METHOD) is not None


def mask_reader(env: Any) -> Callable[[], Any]:
    """A function that gives the present `action_masks` of `env`."""

    def read() -> Any:
        found = _member(env, masks.METHOD)
        return found() if callable(found) else found

    return read


def _member(env: Any, name: str) -> Any:
    found = getattr(env, name, None)
    if found is None and isinstance(env, gymnasium.Wrapper):  # Wrappers forward nothing.
        return _member(env.env, name)
    return found


def checked_reset(
    env: gymnasium.Env[Any, Any], seed: int | None, options: dict[str, Any] | None = None
) -> tuple[Any, Any]:
    """The observation and info of a reset."""
    given: dict[str, Any] = {"seed": seed, "options": options}
    try:
        result = env.reset(**{name: each for name, each in given.items() if each is not None})
    except gymnasium.error.DependencyNotInstalled as error:  # Such as pygame, to render.
        raise UsageError(f"The environment needs something that is missing: {error}") from None
    except TypeError as error:
        missing = re.search(
            r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)
        )
        if missing is None:
            raise
        raise BrokenEnvError(
            f"The environment's reset() takes no {missing[1]}. Define it as reset(self, *, "
            "seed=None, options=None), and call super().reset(seed=seed) first."
        ) from None
    if not (isinstance(result, tuple) and len(result) == 2 and hasattr(result[1], "items")):
        raise BrokenEnvError(
            f"The environment's reset() must return (observation, info), not {brief(result)}."
        )
    return result[0], as_info(result[1])


def bad_step(result: Any) -> UsageError:
    """The error for a `result` of step() that is not five values."""
    wanted = "step() must return (observation, reward, terminated, truncated, info)"
    if isinstance(result, tuple) and len(result) == 4:
        return BrokenEnvError(
            f"The environment's {wanted}, not the old Gym's four values. Split `done` into "
            "`terminated` (a true end) and `truncated` (a time limit)."
        )
    return BrokenEnvError(f"The environment's {wanted}, not {brief(result)}.")


def raise_if_int_used_as_numpy(error: AttributeError) -> None:
    """Raise a `BrokenEnvError` if `error`, from a step(), is for a member of `np.int64` on an int.

    `Discrete.sample()` gives an `np.int64`, so some environments count on one. Actions are plain
    ints all the same, since an `np.int64` cannot be put in JSON and overflows in `1 << action`.
    """
    if type(error.obj) is int and hasattr(np.int64, error.name or ""):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise BrokenEnvError(
            f"The environment's step() uses `.{error.name}` on an int ({Path(frame.filename).name}"
            f", line {frame.lineno}). A Discrete action is a plain int, not a NumPy integer. Use "
            "it as it is, or convert it with np.int64(action)."
        ) from error


def as_text(env: Any) -> str | None:
    """What a Gymnasium or PettingZoo environment renders, if it was made to render text."""
    return str(env.render()) if getattr(env, "render_mode", None) == "ansi" else None


def as_picture(render: Callable[[], Any]) -> Array:
    """The uint8 frame [height, width, 3] from `render`, which may give floats from 0 to 1."""
    try:
        frame = render()
    except NotImplementedError:
        frame = None
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"Rendering needs something that is missing: {error}") from None
    except Exception as error:
        if _is_from_mujoco(error):
            raise UsageError(
                "MuJoCo could not render. With no display, set the environment variable "
                "MUJOCO_GL to egl (on a GPU) or osmesa (on the CPU), or use xvfb-run. "
                f"{describe(error)}"
            ) from None
        if type(error).__name__ != "NoSuchDisplayException":  # Pyglet's.
            raise
        raise UsageError("This environment needs a display to render. Try xvfb-run.") from None
    if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
        raise UsageError(
            "For a video, the environment's render() must return an array [height, width, 3] when "
            f'its render_mode is "rgb_array", not {brief(frame)}.'
        )
    pixels = frame[:, :, :3]
    if pixels.dtype == np.uint8:
        return pixels.copy()
    if pixels.dtype.kind == "f" and ((pixels >= 0) & (pixels <= 1)).all():
        return np.asarray(np.rint(pixels * 255), np.uint8)
    raise UsageError(
        "For a video, render() must return uint8 pixels or floats from 0 to 1, not "
        f"{pixels.dtype} from {pixels.min()} to {pixels.max()}."
    )


def _is_from_mujoco(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    modules = [type(error).__module__, *(f.f_globals.get("__name__", "") for f, _ in frames)]
    return any("mujoco" in module.split(".") for module in modules)


def env_spec_of(env: object, observation_name: str, action_name: str) -> EnvSpec:
    """The spec that two attributes of a Gymnasium environment declare."""
    for name in (observation_name, action_name):
        if getattr(env, name, None) is None:
            raise BrokenEnvError(f"The environment has no `{name}`. Set it in __init__.")
    return EnvSpec.single(getattr(env, observation_name), getattr(env, action_name))


def small_seeds(seeds: Array) -> list[int]:
    """Seeds below 2**31, which simulators with 32-bit generators can take."""
    return [int(seed) >> 33 for seed in seeds]


class Copying(gymnasium.ObservationWrapper[Any, Any, Any]):
    """A wrapper that copies observations, so that an autoreset cannot overwrite the final one."""

    def observation(self, observation: Any) -> Any:
        return deepcopy(observation)
