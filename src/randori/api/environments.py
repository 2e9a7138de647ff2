"""Turns whatever the user gave as an environment into the batched shape."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from randori.api import user_code
from randori.base.errors import UsageError, brief, unknown
from randori.envs.builtin import BUILT_IN
from randori.envs.gym import GymCopies
from randori.envs.gym_vector import GymVector
from randori.envs.shape import Env

EnvLike: TypeAlias = (
    str | Callable[..., Any] | gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any] | Env
)

_INSTALLS = {
    "Box2D": '"gymnasium[box2d]"',
    "ale_py": '"gymnasium[atari]"',
    "mujoco": '"gymnasium[mujoco]"',
    "pygame": '"gymnasium[classic-control]"',
}
_COUNTS = ("copies", "num_envs")  # A factory with one of these arguments makes the whole batch.


@contextlib.contextmanager
def opened(env: EnvLike, copies: int, arguments: Mapping[str, Any]) -> Iterator[Env]:
    """`copies` copies of `env`, unless it fixes their number. Closes only what it made."""
    with contextlib.ExitStack() as made:
        with _explaining_missing_modules():
            batched = _open(env, copies, arguments, made)
        yield batched


def lasting_name(env: EnvLike) -> str | None:
    """A name by which a later process can make `env` again, if there is one."""
    if isinstance(env, str):
        return user_code.absolute(env) if user_code.is_reference(env) else env
    return user_code.reference_to(env)


def _open(env: Any, copies: int, arguments: Mapping[str, Any], made: contextlib.ExitStack) -> Env:
    source = _find(env) if isinstance(env, str) else env
    if isinstance(source, Env | VectorEnv | gymnasium.Env):
        if arguments:
            raise UsageError("An environment that is already built cannot take arguments.")
        return _adapt([source])
    if not callable(source):
        raise _not_an_environment(source)

    accepted = _argument_names(source)
    counts = {name: copies for name in _COUNTS if name in accepted}

    def make() -> Any:
        try:
            one = source(**{**counts, **arguments})
        except TypeError as error:
            _explain_arguments(error, arguments, accepted)
            raise
        if not isinstance(one, Env | VectorEnv | gymnasium.Env):
            raise _not_an_environment(one)
        made.callback(one.close)
        return one

    first = make()
    _adapt([first])  # Refuse its spaces before making many.
    return _adapt([first, *(make() for _ in range(copies - 1) if isinstance(first, gymnasium.Env))])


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


def _make_registered(name: str, /, **arguments: Any) -> Any:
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
    except gymnasium.error.Error as error:
        if type(error) is not gymnasium.error.Error:
            raise
        raise UsageError(f"Gymnasium cannot make {name}: {error}") from None


def _argument_names(factory: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _explain_arguments(error: TypeError, arguments: Mapping[str, Any], accepted: list[str]) -> None:
    """Raise a usage error if `error` came from calling the factory, not from a bug inside it."""
    extra = re.search(r"unexpected keyword argument '(.*?)'", str(error))
    if extra and extra[1] in arguments:
        known = [name for name in accepted if name not in _COUNTS]
        advice = "" if known else "The environment does not take it."
        raise unknown("environment argument", extra[1], known, advice) from None
    in_the_call = error.__traceback__ is not None and error.__traceback__.tb_next is None
    if in_the_call:
        raise UsageError(f"{error}. Give arguments with --env-arg key=value (env_args=).") from None


@contextlib.contextmanager
def _explaining_missing_modules() -> Iterator[None]:
    try:
        yield
    except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled) as error:
        cause = error.__cause__ or error  # Gymnasium wraps the error that has the name.
        module = (getattr(cause, "name", None) or "").partition(".")[0]
        if not module:
            raise UsageError(f"The environment needs something that is missing: {error}") from None
        raise UsageError(
            f"The environment needs the module `{module}`, which is not installed. Install its "
            f"package: pip install {_INSTALLS.get(module, module)}"
        ) from None


def _unknown_environment(name: str) -> UsageError:
    advice = "`randori list` shows the built-in ones; for your own, use path/to/file.py:name."
    return unknown("environment", name, [*gymnasium.registry, *BUILT_IN], advice)


def _not_an_environment(thing: object) -> UsageError:
    return UsageError(
        f"{brief(thing)} is not an environment. Give a name, a subclass of gymnasium.Env or "
        "VectorEnv, or a function that returns one."
    )
