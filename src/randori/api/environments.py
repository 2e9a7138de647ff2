"""Turns whatever the user gave as an environment into the batched shape."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from randori.base import user_code
from randori.base.errors import BrokenEnvError, UsageError, brief, unknown
from randori.envs.atari import AtariTiming
from randori.envs.builtin import BUILT_IN
from randori.envs.gym import GymCopies, layout_of
from randori.envs.gym_vector import GymVector
from randori.envs.shape import Adjustable, Env

EnvLike: TypeAlias = (
    str | Callable[..., Any] | gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any] | Env
)

_INSTALLS = {
    "Box2D": '"gymnasium[box2d]"',
    "ale_py": '"gymnasium[atari]"',
    "jax": '"gymnasium[jax]"',
    "mujoco": '"gymnasium[mujoco]"',
    "pygame": '"gymnasium[classic-control]"',
}
_COUNTS = ("copies", "num_envs")  # A factory with one of these arguments makes the whole batch.


@contextlib.contextmanager
def opened(
    env: EnvLike,
    copies: int,
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any] | None = None,
    render: bool = False,
) -> Iterator[Env]:
    """`copies` copies of `env`, unless it fixes their number. Closes only what it made.

    `changes` lie over `arguments`. An environment that can be adjusted need not take them when it
    is built. With `render`, it is asked for pictures.
    """
    with contextlib.ExitStack() as made:
        with _explaining_missing_modules():
            changes = changes or {}

            def make(names: Iterable[str]) -> Env:
                made.close()
                given = {**arguments, **{name: changes[name] for name in names}}
                return _open(env, copies, given, render, made)

            try:
                batched = make(changes)
            except UsageError as error:
                try:
                    own = adjustable(batched := make([])) & changes.keys() if changes else set()
                except UsageError:
                    own = set()
                if not own:
                    raise error from None
                if rest := changes.keys() - own:
                    batched = make(rest)
            adjust(batched, changes)
        yield batched


def adjustable(env: Env) -> frozenset[str]:
    """The arguments that `env` can change without being rebuilt."""
    return env.adjustable if isinstance(env, Adjustable) else frozenset()


def adjust(env: Env, changes: Mapping[str, Any]) -> None:
    """Apply those of `changes` that are `adjustable`."""
    if isinstance(env, Adjustable) and (names := env.adjustable & changes.keys()):
        env.adjust({name: changes[name] for name in names})


def is_built(env: EnvLike) -> bool:
    """Whether `env` is an instance, so that no more can be made."""
    return isinstance(_find(env) if isinstance(env, str) else env, Env | VectorEnv | gymnasium.Env)


def _open(
    env: Any, copies: int, arguments: Mapping[str, Any], render: bool, made: contextlib.ExitStack
) -> Env:
    source = _find(env) if isinstance(env, str) else env
    if is_built(source):
        if arguments:
            raise UsageError("An environment that is already built cannot take arguments.")
        return _adapt([source])
    if not callable(source):
        raise _not_an_environment(source)

    accepted = user_code.argument_names(source)
    if render and ("render_mode" in accepted or _makes_registered(source)):
        arguments = {**arguments, "render_mode": "rgb_array"}
    counts = {name: copies for name in _COUNTS if name in accepted}

    if set(counts) & set(arguments):
        raise UsageError("The number of copies is the setting `envs`, and not an argument.")

    def make() -> Any:
        try:
            one = source(**counts, **arguments)
        except TypeError as error:
            _refuse_unknown_argument(error, arguments, accepted)
            if _place_of(error).filename != __file__:  # A bug inside, and not in the call.
                raise
            raise UsageError(f"{error}. Give arguments with --env-arg key=value.") from None
        if not isinstance(one, Env | VectorEnv | gymnasium.Env):
            raise _not_an_environment(one)
        made.callback(one.close)
        if render and isinstance(one, gymnasium.Env) and one.render_mode is None:
            one.unwrapped.render_mode = "rgb_array"
        return one

    first = make()
    if not isinstance(first, gymnasium.Env):
        return _adapt([first])
    layout_of(first, "observation_space", "action_space")  # Refuse its spaces before making many.
    return _adapt([first, *(make() for _ in range(copies - 1))])


def _adapt(envs: list[Any]) -> Env:
    if isinstance(envs[0], Env):
        return envs[0]
    return GymVector(envs[0]) if isinstance(envs[0], VectorEnv) else GymCopies(envs)


def _find(name: str) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if user_code.is_reference(name):
        return user_code.find(name)
    if name.startswith(("pettingzoo:", "openspiel:")):
        raise UsageError("PettingZoo and OpenSpiel environments are not supported in this version.")
    if not re.fullmatch(r"([A-Za-z_][\w.]*:)?[\w./-]+", name):
        raise _unknown_environment(name)
    return functools.partial(_make_registered, name)


def _makes_registered(source: object) -> bool:
    return getattr(source, "func", None) in (_make_registered, gymnasium.make)


def _make_registered(name: str, /, **arguments: Any) -> Any:
    if "ALE/" not in name or not arguments.pop("preprocess", True):
        return _make(name, arguments)
    timing = arguments.pop("frameskip", 4), arguments.pop("noop_max", 30)
    return AtariTiming(_make(name, {**arguments, "frameskip": 1}), *timing)


def _make(name: str, arguments: Mapping[str, Any]) -> Any:
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **arguments})
    except gymnasium.error.DeprecatedEnv as error:
        raise UsageError(str(error)) from None
    except gymnasium.error.UnregisteredEnv:
        if name.startswith("ALE/"):
            raise UsageError(
                f"Name the Atari games with their module, as ale_py:{name}. If that is missing: "
                f"pip install {_INSTALLS['ale_py']}"
            ) from None
        raise _unknown_environment(name) from None
    except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled):
        raise
    except Exception as error:
        _refuse_unknown_argument(error, arguments, [])
        # Gymnasium refuses a name or an argument in many ways. Others' errors keep their trace.
        if Path(gymnasium.__file__).parent not in Path(_place_of(error).filename).parents:
            raise
        call = f"{name} with {brief(arguments)}" if arguments else name
        raise UsageError(f"Gymnasium cannot make {call}: {type(error).__name__}: {error}") from None


def _place_of(error: BaseException) -> traceback.FrameSummary:
    return traceback.extract_tb(error.__traceback__)[-1]


def _refuse_unknown_argument(
    error: Exception, arguments: Mapping[str, Any], accepted: list[str]
) -> None:
    extra = re.search(r"unexpected keyword argument '(.*?)'", str(error))
    if isinstance(error, TypeError) and extra and extra[1] in arguments:
        known = [name for name in accepted if name not in _COUNTS]
        advice = "" if known else "The environment does not take it."
        raise unknown("environment argument", extra[1], known, advice) from None


@contextlib.contextmanager
def _explaining_missing_modules() -> Iterator[None]:
    try:
        yield
    except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled) as error:
        cause = error.__cause__ or error  # Gymnasium wraps the error that has the name.
        module = (getattr(cause, "name", None) or "").partition(".")[0]
        if not module:
            raise UsageError(f"The environment needs something that is missing: {error}") from None
        problem = f"The environment needs the module `{module}`, which is not installed."
        if module in _INSTALLS:
            raise UsageError(f"{problem} Run: pip install {_INSTALLS[module]}") from None
        # A module's name is no guide to its package's, and may be a typing error.
        place = _place_of(cause)
        where = (
            "" if place.filename.startswith("<") else f" in {place.filename}, line {place.lineno}"
        )
        raise UsageError(f"{problem} Check the name{where}, or install its package.") from None


def _unknown_environment(name: str) -> UsageError:
    advice = "`randori list` shows the built-in ones; for your own, use path/to/file.py:name."
    return unknown("environment", name, [*gymnasium.registry, *BUILT_IN], advice)


def _not_an_environment(thing: object) -> UsageError:
    if hasattr(thing, "step") and hasattr(thing, "reset"):
        return BrokenEnvError(
            f"{type(thing).__name__} is not an environment until it subclasses gymnasium.Env (not "
            "the old gym.Env). Its reset(self, *, seed=None, options=None) must return "
            "(observation, info), and its step() five values, not four: (observation, reward, "
            "terminated, truncated, info)."
        )
    return UsageError(
        f"{brief(thing)} is not an environment. Give a name, a subclass of gymnasium.Env or "
        "VectorEnv, or a function that returns one."
    )
