"""Turns whatever the user gave as an environment into the batched shape."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from randori.api import registries
from randori.base import user_code
from randori.base.arguments import resolve
from randori.base.errors import BrokenEnvError, UsageError
from randori.envs.adapt import adapt, is_adaptable, is_instance, is_one_copy, not_an_environment
from randori.envs.builtin import BUILT_IN
from randori.envs.shape import Adjustable, Env

# A name, a class or function that makes an environment, or an environment of any kind.
EnvLike: TypeAlias = str | Callable[..., Any] | object

_MOST_COPIES = 20  # Enough to share each network call, and few enough to build quickly.
_MOST_COMPILED_COPIES = 1000


@contextlib.contextmanager
def opened(
    env: EnvLike,
    copies: int,
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any] | None = None,
    render: str | None = None,
    spare: bool = False,
) -> Iterator[Env]:
    """`copies` copies of `env`, unless it fixes their number. Closes only what it made.

    `changes` lie over `arguments`. An environment that can be adjusted need not take them when it
    is built. `render` is the `render_mode` to ask it for. Finding a Python environment's layout
    disturbs its first copy, or else a `spare` one.
    """
    with contextlib.ExitStack() as made:
        with registries.explaining_missing_modules():
            arguments, changes = resolve(arguments), resolve(changes or {})

            def make(names: Iterable[str]) -> Env:
                made.close()
                given = {**arguments, **{name: changes[name] for name in names}}
                return _open(env, copies, given, render, spare, made)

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


def opened_elsewhere(
    env: EnvLike, arguments: Mapping[str, Any], copies: int, changes: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Env]:
    """Copies that are to be just like those after the first of another process's."""
    return opened(env, copies, arguments, changes, spare=True)


@contextlib.contextmanager
def opened_to_play(
    env: EnvLike,
    episodes: int,
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any] | None = None,
    shown: bool = False,
) -> Iterator[Env]:
    """As many copies as suit `episodes`. If it is to be `shown`, one that draws itself."""
    mode = None
    if shown:
        with opened(env, 1, arguments, changes) as plain:
            mode = "ansi" if "ansi" in getattr(plain, "render_modes", ()) else "rgb_array"
            mode = mode if mode in getattr(plain, "render_modes", ()) else None
    copies = 1 if shown else min(episodes, most_copies(env))
    with opened(env, copies, arguments, changes, mode) as batched:
        if shown and batched.copies > 1:
            raise UsageError("Only one copy can be shown. Give a factory that makes just one.")
        yield batched


def most_copies(env: EnvLike) -> int:
    """How many copies of `env` are worth opening to play episodes in."""
    return _MOST_COMPILED_COPIES if isinstance(env, str) and env in BUILT_IN else _MOST_COPIES


def adjustable(env: Env) -> frozenset[str]:
    """The arguments that `env` can change without being rebuilt."""
    return env.adjustable if isinstance(env, Adjustable) else frozenset()


def adjust(env: Env, changes: Mapping[str, Any]) -> None:
    """Apply those of `changes` that are `adjustable`."""
    if isinstance(env, Adjustable) and (names := env.adjustable & changes.keys()):
        env.adjust(resolve({name: changes[name] for name in names}))


def is_built(env: EnvLike) -> bool:
    """Whether `env` is an instance, so that no more can be made."""
    return is_instance(registries.find_source(env) if isinstance(env, str) else env)


def require_factory(env: EnvLike) -> EnvLike:
    """`env`, unless it is an instance, of which workers could not make their own."""
    if is_built(env):
        raise UsageError(
            "Each worker builds its own environments. Give the class or a function that makes one, "
            "and not an instance."
        )
    return env


def _open(
    env: Any,
    copies: int,
    arguments: Mapping[str, Any],
    render: str | None,
    spare: bool,
    made: contextlib.ExitStack,
) -> Env:
    source = registries.find_source(env) if isinstance(env, str) else env
    if is_adaptable(source):
        if arguments:
            raise UsageError("An environment that is already built cannot take arguments.")
        return adapt(source, copies, None)
    if not callable(source):
        raise not_an_environment(source)

    accepted = user_code.argument_names(source)
    if render and registries.takes_render_mode(source):
        arguments = {**arguments, "render_mode": render}
    counts = {name: copies for name in registries.COUNTS if name in accepted}

    if set(counts) & set(arguments):
        raise UsageError("The number of copies is the setting `envs`, and not an argument.")
    if missing := sorted(getattr(source, "__abstractmethods__", ())):
        raise BrokenEnvError(f"{source.__name__} needs these methods too: {', '.join(missing)}.")
    seen: list[Any] = []

    def make() -> Any:
        try:
            one = source(**counts, **arguments)
        except TypeError as error:
            registries.refuse_unknown_argument(error, arguments, accepted)
            if registries.place_of(error).filename != __file__:  # A bug inside, not in the call.
                raise
            raise UsageError(f"{error}. Give arguments with --env-arg key=value.") from None
        if not is_adaptable(one):
            raise not_an_environment(one)
        seen.append(core := getattr(one, "unwrapped", one))
        if len(seen) > 1 and core is seen[0]:
            raise BrokenEnvError("The factory returned one environment twice. Build a new one.")
        if hasattr(one, "close"):
            made.callback(one.close)
        if render and is_one_copy(one) and getattr(one, "render_mode", "") is None:
            core.render_mode = render
        return one

    return adapt(make(), copies, make, spare)
