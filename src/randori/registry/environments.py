"""Context managers that open whatever the user gave as an environment, as a batched `Env`."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from randori.base import user_code
from randori.base.arguments import resolve
from randori.base.code_bundle import CodeBundle
from randori.base.config_objects import configured
from randori.base.errors import BrokenEnvError, UsageError
from randori.envs.adapters.adapt import (
    adapt,
    is_adaptable,
    is_instance,
    is_one_copy,
    not_an_environment,
)
from randori.envs.adapters.calls import layers_of
from randori.envs.adapters.python_games import ReplayableGameVector
from randori.envs.adapters.rllib import empty_config
from randori.envs.adapters.search_processes import SearchProcesses
from randori.envs.adapters.smac import Smac, has_smac_interface
from randori.envs.compiled import Compiled
from randori.envs.compiled_games.game import CompiledGame
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.env import Adjustable, Env
from randori.envs.game import Game, is_searchable
from randori.registry import copy_limits, env_errors, env_ids, side_effects
from randori.registry.copy_limits import Findings, Limit, OneCopyError
from randori.registry.interference import Verdict, probe

# A name, a class or function that makes an environment, or an environment of any kind.
EnvLike: TypeAlias = str | Callable[..., Any] | object

_MAX_COPIES = 20  # Enough to share each network call, and few enough to build quickly.
_MAX_SEARCHED_COPIES = 128  # A search calls its network for each simulation.
_MAX_COMPILED_COPIES = 1000

log = logging.getLogger(__name__)


@contextlib.contextmanager
def opened(
    env: EnvLike,
    copies: int,
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any] | None = None,
    render: str | None = None,
    cautious: bool = False,
) -> Iterator[Env]:
    """`copies` copies of `env`, unless it fixes their number. Only what is built here is closed.

    There is just one if copies disturb each other, or if no more can be built. A trainer's copy is
    then closed first. If the probe cannot tell, there is one if `cautious`, and otherwise a warning
    where the seed is ignored.

    `changes` override `arguments`: an environment that can be adjusted need not take them when it
    is built. `render` is the `render_mode` to ask it for.
    """
    request = _Request(copies, render, cautious=cautious)
    with contextlib.ExitStack() as stack:
        try:
            batched = stack.enter_context(_within_limit(env, arguments, changes, request))
        except UsageError:
            raise
        except Exception:
            if not copy_limits.close_open_copies(
                env
            ):  # A trainer's copy may be what is in the way.
                raise
            batched = stack.enter_context(_within_limit(env, arguments, changes, request))
        findings = _findings(env, arguments)
        if batched.copies < copies and findings.limit is not None:
            log.warning("%s", findings.limit.reason)
        elif batched.copies > 1 and findings.verdict is Verdict.UNREPEATABLE:
            log.warning("%s", copy_limits.UNREPEATABLE_WARNING)
        yield batched


@contextlib.contextmanager
def opened_without_probe(
    env: EnvLike,
    copies: int,
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any] | None = None,
    spare: bool = False,
) -> Iterator[Env]:
    """Copies of `env` in a number that an earlier probe, perhaps in another process, allows.

    Finding a Python environment's spaces disturbs its first copy, or else a `spare` one.
    """
    is_alone = known_limit(env, arguments) is not None
    if is_alone:
        copy_limits.close_open_copies(env)
    request = _Request(copies, spare=spare, is_alone=is_alone and copies == 1)
    with _adjusted(env, arguments, changes, request) as batched:
        yield batched


def known_limit(env: EnvLike, arguments: Mapping[str, Any]) -> Limit | None:
    """The reason why `env` allows only one copy, if opening several has shown one."""
    return _findings(env, arguments).limit


def find_limit(env: EnvLike, arguments: Mapping[str, Any]) -> Limit | None:
    """The `known_limit`, after trying two copies. Close any others first."""
    with _within_limit(env, arguments, None, _Request(2)):
        return known_limit(env, arguments)


def may_have_side_effects(env: EnvLike) -> bool:
    """Whether a further copy of `env` might take a licence or share a simulator."""
    return not (is_built(env) or side_effects.only_simulates(env))


def bundle_for_subprocess(env: EnvLike, arguments: Mapping[str, Any]) -> CodeBundle:
    """The code with which a subprocess opens so many copies of `env`, given any changes."""
    return CodeBundle.pack(
        functools.partial(opened_in_subprocess, env_ids.portable(env), arguments)
    )


def opened_in_subprocess(
    env: EnvLike, arguments: Mapping[str, Any], copies: int, changes: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Env]:
    """Copies for a subprocess, which must equal the parent's copies after its first."""
    return opened_without_probe(env, copies, arguments, changes, spare=True)


@contextlib.contextmanager
def opened_to_play(
    env: EnvLike,
    episodes: int,
    arguments: Mapping[str, Any],
    changes: Mapping[str, Any] | None = None,
    shown: bool = False,
    one_copy: bool = False,
) -> Iterator[Env]:
    """As many copies as suit `episodes`. If it is to be `shown`, one that draws itself."""
    mode = None
    if shown:
        with opened(env, 1, arguments, changes) as plain:
            offered = getattr(plain, "render_modes", ())
        mode = next((each for each in ("ansi", "rgb_array") if each in offered), None)
    copies = 1 if shown or one_copy else min(episodes, max_copies(env))
    with opened(env, copies, arguments, changes, mode, cautious=True) as batched:
        if shown and batched.copies > 1:
            raise UsageError("Only one copy can be shown. Give a factory that makes just one.")
        yield batched


def opener_for_workers(
    env: EnvLike, arguments: Mapping[str, Any], changes: Mapping[str, Any]
) -> Callable[[int], contextlib.AbstractContextManager[Env]]:
    """A picklable function that opens so many copies of `env`, which has been probed here."""
    source = env_ids.portable(env)
    return functools.partial(opened_without_probe, source, arguments=arguments, changes=changes)


def require_workers_can_play(env: EnvLike, shown: bool) -> None:
    """Raise an error unless other processes can play the episodes."""
    if shown:
        raise UsageError("Workers have no terminal. Leave --workers out to watch or to play.")
    require_factory(env)


def max_copies(env: EnvLike) -> int:
    """The most copies of `env` that it pays to open for evaluation."""
    with env_errors.explaining_missing_modules():
        source = env_ids.find_source(env) if isinstance(env, str) else env
    kind = source if isinstance(source, type) else type(source)
    # It is not imported here, since subprocesses that step environments do without PyTorch.
    tensors = sys.modules.get("randori.envs.tensor_env")
    is_tensor_env = tensors is not None and issubclass(kind, tensors.TensorEnv)
    if is_tensor_env or issubclass(kind, Compiled | CompiledGame):
        return _MAX_COMPILED_COPIES
    is_searched = issubclass(kind, Game) and kind.perfect_information
    is_openspiel = isinstance(env, str) and env.startswith("openspiel:")
    return _MAX_SEARCHED_COPIES if is_searched or is_openspiel else _MAX_COPIES


def adjustable(env: Env) -> frozenset[str]:
    """The arguments that `env` can change without being rebuilt."""
    return env.adjustable if isinstance(env, Adjustable) else frozenset()


def adjust(env: Env, changes: Mapping[str, Any]) -> None:
    """Apply those of `changes` that are `adjustable`."""
    if isinstance(env, Adjustable) and (names := env.adjustable & changes.keys()):
        env.adjust(resolve({name: changes[name] for name in names}))


def is_built(env: EnvLike) -> bool:
    """Whether `env` is an instance, so that no more can be made."""
    return is_instance(env_ids.find_source(env) if isinstance(env, str) else env)


def require_factory(env: EnvLike) -> EnvLike:
    """`env`, unless it is an instance, of which workers could not make their own."""
    if is_built(env):
        raise UsageError(
            "Each worker builds its own environments. Give the class or a function that makes one, "
            "and not an instance."
        )
    return env


class _Request(NamedTuple):
    """The number of copies to open, and how."""

    copies: int
    render: str | None = None
    spare: bool = False  # Whether to find the spaces in a copy that is not kept.
    is_alone: bool = False  # Whether even a search must do without a copy of its own.
    cautious: bool = False  # Whether to use one copy where the probe cannot tell.
    findings: Findings | None = None  # If these are given and have no verdict, it is probed first.


def _findings(env: EnvLike, arguments: Mapping[str, Any]) -> Findings:
    with env_errors.explaining_missing_modules():
        return copy_limits.findings(env, resolve(arguments))


@contextlib.contextmanager
def _within_limit(
    env: EnvLike, arguments: Mapping[str, Any], changes: Mapping[str, Any] | None, request: _Request
) -> Iterator[Env]:
    """The copies that `request` asks for, or one if there is a limit or trying them finds one."""
    findings = _findings(env, arguments)
    with contextlib.ExitStack() as stack:
        if findings.limit is None:
            request = request._replace(findings=findings)
            try:
                batched = stack.enter_context(_adjusted(env, arguments, changes, request))
            except OneCopyError as error:
                findings.limit = error.limit
        if findings.limit is not None:
            copy_limits.close_open_copies(env)
            request = _Request(1, request.render, is_alone=True)
            batched = stack.enter_context(_adjusted(env, arguments, changes, request))
        yield batched


@contextlib.contextmanager
def _adjusted(
    env: EnvLike, arguments: Mapping[str, Any], changes: Mapping[str, Any] | None, request: _Request
) -> Iterator[Env]:
    """The copies, with `changes` given to their constructor or else to their setters."""
    with contextlib.ExitStack() as closers:
        bundle = functools.partial(bundle_for_subprocess, env, arguments)
        unresolved_changes = changes or {}
        with env_errors.explaining_missing_modules():
            arguments, changes = resolve(arguments), resolve(changes or {})

            def make(names: Iterable[str]) -> Env:
                closers.close()
                constructor = functools.partial(env_ids.find_constructor, env)
                given = configured(constructor, arguments, {name: changes[name] for name in names})
                return _open(env, given, request, closers)

            try:
                batched = make(changes)
            except UsageError as error:
                # The constructor may not take arguments that the environment has setters for.
                settable: set[str] = set()
                if changes:
                    with contextlib.suppress(UsageError):
                        batched = make([])
                        settable = changes.keys() & adjustable(batched)
                if not settable:
                    raise error from None
                if rest := changes.keys() - settable:
                    batched = make(rest)
            adjust(batched, changes)
        if isinstance(batched, ReplayableGameVector) and batched.rules and batched.copies > 1:
            batched.search_processes = SearchProcesses(batched, bundle, unresolved_changes)
            closers.callback(batched.search_processes.close)
        yield batched


def _open(
    env: Any, arguments: Mapping[str, Any], request: _Request, closers: contextlib.ExitStack
) -> Env:
    """Build the copies, probing them first if need be, and register each with `closers`."""
    copies = request.copies
    render = request.render
    source = _batched(env_ids.find_source(env) if isinstance(env, str) else env, copies)
    if is_adaptable(source):
        if arguments:
            raise UsageError("An environment that is already built cannot take arguments.")
        return adapt(source, copies, None)
    if not callable(source):
        raise not_an_environment(source)

    accepted = user_code.argument_names(source)
    arguments = {**empty_config(source), **arguments}
    if render and env_ids.takes_render_mode(source):
        arguments = {**arguments, "render_mode": render}
    counts = {name: copies for name in env_errors.COUNT_ARGUMENTS if name in accepted}

    if set(counts) & set(arguments):
        raise UsageError("The number of copies is the setting `envs`, and not an argument.")
    if missing := sorted(getattr(source, "__abstractmethods__", ())):
        raise BrokenEnvError(f"{source.__name__} needs these methods too: {', '.join(missing)}.")
    seen: list[Any] = []

    def make() -> Any:
        try:
            instance = source(**counts, **arguments)
        except TypeError as error:
            env_errors.refuse_unknown_argument(error, arguments, accepted)
            if (
                env_errors.raising_frame(error).filename != __file__
            ):  # A bug inside, not in the call.
                raise
            raise UsageError(f"{error}. Give arguments with --env-arg key=value.") from None
        instance = _batched(instance, copies)
        if not is_adaptable(instance):
            raise not_an_environment(instance)
        unwrapped = getattr(instance, "unwrapped", instance)
        seen.append(unwrapped)
        if len(seen) > 1 and unwrapped is seen[0]:
            raise BrokenEnvError("The factory returned one environment twice. Build a new one.")
        if hasattr(instance, "close"):
            closers.callback(instance.close)
        if render and is_one_copy(instance) and getattr(instance, "render_mode", "") is None:
            unwrapped.render_mode = render
        return instance

    def make_with_retry() -> Any:
        """One failure may be a passing one, such as a dropped connection."""
        try:
            return make()
        except UsageError:
            raise
        except Exception:
            return make()

    def make_further() -> Any:
        try:
            return make_with_retry()
        except UsageError:
            raise
        except Exception as error:
            raise OneCopyError(copy_limits.build_failure_limit(error)) from error

    first = make()
    findings = request.findings
    if findings and findings.verdict is None and _needs_probe(env, arguments, first, copies):
        # The copies that are probed are not kept, so that a seed gives what it would have.
        with _closed_quietly(closers):
            findings.verdict = probe(adapt(first, 1, None), lambda: adapt(make_further(), 1, None))
            if findings.verdict is Verdict.SHARED:
                raise OneCopyError(copy_limits.SHARED_STATE)
        first = make_with_retry()
    if findings and findings.is_in_doubt and request.cautious:
        copies = 1
    return adapt(first, copies, None if request.is_alone else make_further, request.spare)


def _batched(thing: Any, copies: int) -> Any:
    """`thing`, or its wrapper if it is SMAC's or a compiled game, which gives every copy."""
    if has_smac_interface(thing):
        return Smac(thing)
    return CompiledGameVector(thing, copies) if isinstance(thing, CompiledGame) else thing


def _needs_probe(env: EnvLike, arguments: Mapping[str, Any], first: Any, copies: int) -> bool:
    # A search looks ahead in a second copy of a game.
    wants_several = copies > 1 or (isinstance(first, Game) and is_searchable(first))
    if not (wants_several and is_one_copy(first)):
        return False
    return not side_effects.has_no_side_effects(env, arguments, layers_of(first))


@contextlib.contextmanager
def _closed_quietly(closers: contextlib.ExitStack) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(Exception):  # One may have closed the simulator that they share.
            closers.close()
