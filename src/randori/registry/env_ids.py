"""Environment names, and the factories that they name.

A name is a built-in, a Gymnasium id, `pettingzoo:ID`, `openspiel:GAME` or `file.py:name`.
"""

import contextlib
import functools
import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from randori.base import imports, user_code
from randori.base.errors import UsageError, brief, unknown
from randori.envs.adapters.atari import EMULATOR, AtariTiming
from randori.envs.builtin import BUILT_IN
from randori.registry.env_errors import raising_frame, refuse_unknown_argument

_PETTINGZOO_REGISTRIES = ["pettingzoo.aec_registry", "pettingzoo.parallel_registry"]


def is_space_file(name: str) -> bool:
    """Whether `name` is of a file that describes spaces, and no environment."""
    return name.lower().endswith((".toml", ".json"))


def names_code(name: str) -> bool:
    """Whether making this environment would import a file or a module that its name chooses."""
    prefix, _, rest = name.partition(":")
    if user_code.is_reference(name):
        return True
    return prefix != "openspiel" and ":" in (rest if prefix == "pettingzoo" else name)


def find_source(name: str) -> Any:
    """The class, function or instance that `name` stands for."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if is_object(name):
        return user_code.find(name)
    if is_space_file(name):
        raise UsageError(
            f"{name} is not an environment. A file of spaces is for `randori serve --spaces`, and "
            "the same command resumes its run."
        )
    prefix, _, rest = name.partition(":")
    if prefix == "openspiel":
        return functools.partial(_load_openspiel, rest)
    if user_code.is_in_file(name):
        return functools.partial(_make_registered, name)
    if not re.fullmatch(r"([A-Za-z_][\w.]*:)?[\w./-]+", rest if prefix == "pettingzoo" else name):
        raise _unknown_environment(name)
    if prefix == "pettingzoo":
        return functools.partial(_make_pettingzoo, rest)
    return functools.partial(_make_registered, name)


def require_known_name(name: str) -> None:
    """Refuse a bare name that nothing has registered. This imports no PyTorch."""
    if name in BUILT_IN or is_space_file(name) or not re.fullmatch(r"[\w.-]+", name):
        return
    if user_code.is_reference(name):
        return
    if atari_spec(name) is None and not any(
        _same_but_for_version(k, name) for k in gymnasium.registry
    ):
        raise _unknown_environment(name)


def find_constructor(env: Any) -> Any:
    """The callable whose signature shows the arguments of `env`, with any registered defaults."""
    source = find_source(env) if isinstance(env, str) else env
    if getattr(source, "func", None) is not _make_registered:
        return source
    location, _, name = env.rpartition(":")
    with contextlib.suppress(Exception):  # Making it will say what is wrong.
        if location and not _import_user_module(location):
            importlib.import_module(location)
        spec = gymnasium.spec(name)
        entry: Any = spec.entry_point
        entry = load_env_creator(entry) if isinstance(entry, str) else entry
        return functools.partial(entry, **spec.kwargs)
    return source


def is_object(name: str) -> bool:
    """Whether `name` is of a class or function, and not of an id that its module registers."""
    if not user_code.is_reference(name):
        return False
    location, _, short_name = name.rpartition(":")
    if not location or not short_name or location == "__main__" or user_code.is_held(name):
        return True
    if not (user_code.is_in_file(name) or imports.local_file(location)):
        importlib.import_module(location)  # If it is missing, that error says what to install.
    module = user_code.module_at(location)
    return hasattr(module, short_name) or not any(
        _same_but_for_version(key, short_name) for key in gymnasium.registry
    )


def _import_user_module(location: str) -> bool:
    """Import the module that registers an id if it is the user's own, and say whether it is."""
    is_users = location.endswith(".py") or bool(location and imports.local_file(location))
    if is_users:
        user_code.module_at(location)
    return is_users


def portable(env: Any) -> Any:
    """The object to pickle for another process, so that unpickling it there gives `env`.

    That process has run none of the user's script, so it is sent the name's registration too.
    """
    if not isinstance(env, str) or env in BUILT_IN:
        return env
    if user_code.is_reference(env):
        return user_code.absolute(env)
    prefix, _, short_name = env.rpartition(":")
    registries = {"": ["gymnasium.registry"], "pettingzoo": _PETTINGZOO_REGISTRIES}.get(prefix, [])
    entries = {
        path: {
            key: spec
            for key, spec in _registry(path).items()
            if _same_but_for_version(key, short_name)
        }
        for path in registries
    }
    return _Registered(env, entries)


@dataclass(frozen=True)
class _Registered:
    """A name that registers itself where it is unpickled."""

    name: str
    entries: dict[str, dict[str, Any]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _register, (self.name, self.entries)


def _register(name: str, entries: dict[str, dict[str, Any]]) -> str:
    for path, specs in entries.items():
        _registry(path).update(specs)
    return name


def _registry(path: str) -> dict[str, Any]:
    module, _, name = path.partition(".")
    registry: dict[str, Any] = getattr(importlib.import_module(module), name)
    return registry


def _same_but_for_version(key: str, name: str) -> bool:
    return re.sub(r"[-_]v\d+$", "", key) == re.sub(r"[-_]v\d+$", "", name)


def takes_render_mode(source: Any) -> bool:
    """Whether `source` can be asked for a `render_mode`."""
    registered = getattr(source, "func", None) in (
        _make_registered,
        _make_pettingzoo,
        gymnasium.make,
    )
    return registered or "render_mode" in user_code.argument_names(source)


def _load_openspiel(name: str, /, **arguments: Any) -> Any:
    from randori.envs.adapters import openspiel

    return openspiel.load(name, arguments)


def _make_pettingzoo(name: str, /, **arguments: Any) -> Any:
    import pettingzoo
    from pettingzoo.env_registry.exceptions import FailedToImport, PettingZooRegistryError

    module, _, short_name = name.rpartition(":")
    if module and not _import_user_module(module):
        importlib.import_module(module)
    # Seats that move at once are stepped at once, wherever the game allows it.
    for api in ("parallel", "aec"):
        try:
            return pettingzoo.make(api, short_name, **arguments)
        except FailedToImport as error:
            raise UsageError(
                f"{short_name} needs something that is missing: {error.__cause__}. {error}"
            ) from None
        except PettingZooRegistryError:
            continue
        except ImportError as error:
            raise UsageError(f"{short_name} needs something that is missing: {error}") from None
        except (AssertionError, ValueError, TypeError) as error:
            refuse_unknown_argument(error, arguments, [])
            if not arguments:
                raise
            raise UsageError(
                f"PettingZoo cannot make {short_name} with {brief(arguments)}: {error}"
            ) from None
    advice = "If another package registers it, name that first, as in pettingzoo:mpe2:ID."
    known = [*pettingzoo.aec_registry, *pettingzoo.parallel_registry]
    if short_name.startswith("mpe/") and not module:
        known = []
    raise unknown("PettingZoo environment", short_name, known, advice)


def atari_spec(env: object) -> EnvSpec | None:
    """The registration of `env`, if that is a Gymnasium id for the bare Atari emulator."""
    if not isinstance(env, str) or env in BUILT_IN or user_code.is_in_file(env):
        return None
    module, _, short_name = env.rpartition(":")
    # Importing ale_py registers its games. Any other module is left for Gymnasium to import.
    if module == "ale_py" or not (module or short_name in gymnasium.registry):
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")
    spec = gymnasium.registry.get(short_name)
    if spec is None:  # An id with no version stands for the latest.
        versions = [s for key, s in gymnasium.registry.items() if key.startswith(f"{short_name}-v")]
        spec = max(versions, key=lambda each: each.version or 0, default=None)
    is_bare = spec is not None and spec.entry_point == EMULATOR and not spec.additional_wrappers
    return spec if is_bare else None


def _make_registered(name: str, /, **arguments: Any) -> Any:
    location, _, short_name = name.rpartition(":")
    name = short_name if _import_user_module(location) else name
    _register_namespace(name)
    if atari_spec(name) is None or not arguments.pop("preprocess", True):
        return _make(name, arguments)
    timing = arguments.pop("frameskip", 4), arguments.pop("noop_max", 30)
    return AtariTiming(_make(name, {**arguments, "frameskip": 1}), *timing)


def _register_namespace(env_id: str) -> None:
    """Register the ids of a package, such as MinAtar, that waits for Gymnasium to call it.

    It declares a `gymnasium.envs` entry point, which Gymnasium has not loaded since version 1.0.
    The one named as the namespace of `env_id` is loaded, unless that namespace has ids already.
    """
    namespace, slash, _ = env_id.rpartition(":")[2].partition("/")
    if not slash or any(spec.namespace == namespace for spec in gymnasium.registry.values()):
        return
    for plugin in metadata.entry_points(group="gymnasium.envs", name=namespace):
        register = plugin.load()
        if callable(register):  # Otherwise it is a module, whose import did the work.
            register()


def _make(name: str, arguments: Mapping[str, Any]) -> Any:
    try:
        return gymnasium.make(name, **{"disable_env_checker": True, **arguments})
    except gymnasium.error.DeprecatedEnv as error:
        raise UsageError(str(error)) from None
    except gymnasium.error.UnregisteredEnv:
        if name.startswith("ALE/"):
            importlib.import_module("ale_py")  # If that is what is missing, say so.
        raise _unknown_environment(name) from None
    except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled):
        raise
    except Exception as error:
        refuse_unknown_argument(error, arguments, [])
        # Gymnasium refuses a name or an argument in many ways. Others' errors keep their trace.
        if Path(gymnasium.__file__).parent not in Path(raising_frame(error).filename).parents:
            raise
        call = f"{name} with {brief(arguments)}" if arguments else name
        raise UsageError(f"Gymnasium cannot make {call}: {type(error).__name__}: {error}") from None


def _unknown_environment(name: str) -> UsageError:
    advice = "`randori list` shows the built-in ones; for your own, use path/to/file.py:name."
    return unknown("environment", name, [*gymnasium.registry, *BUILT_IN], advice)
