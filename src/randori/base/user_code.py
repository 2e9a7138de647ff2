"""Finds the user's classes and functions by name, and names them in return.

A reference is `path/to/file.py:name` or `package.module:name`.
"""

import importlib
import importlib.util
import inspect
import logging
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any

from randori.base import imports
from randori.base.errors import UsageError, unknown
from randori.base.paths import user_path

# An object of the running script. Importing that file elsewhere would run the whole script again.
_MAIN = "__main__"
# An object that no import can reach, such as a class defined inside a function.
_UNNAMED = "<unnamed"
_OTHER_PREFIXES = {
    *("env", "greedy", "ismcts", "mcts", "minimax", "mlflow", "openspiel", "pettingzoo", "wandb")
}
_held: dict[str, object] = {}
_imported: dict[str, str] = {}  # The module of each file that has been named, by its full path.
_adopted: dict[str, str] = {}  # The same, for the files of another process.


log = logging.getLogger(__name__)


def is_reference(text: str) -> bool:
    """Whether `text` is meant as a name in a Python file or module."""
    location, _, name = text.rpartition(":")
    return is_in_file(text) or (_is_module(location) and name.isidentifier())


def is_in_file(text: str) -> bool:
    """Whether `text` is a reference that no other kind of name looks like."""
    location = text.rpartition(":")[0]
    return _in_process(location) or location.endswith(".py") or text.endswith(".py")


def absolute(reference: str) -> str:
    """The form of `reference` that works from any folder."""
    location, _, name = reference.rpartition(":")
    if _in_process(location) or location in _adopted or not location:
        return reference
    if _is_module(location):
        return f"{imports.local_file(location) or location}:{name}"
    return f"{user_path(location).resolve()}:{name}"


def beside(file: Path, reference: str) -> str:
    """`reference` as written in `file`: a relative path starts from there, if it can."""
    location, _, name = reference.rpartition(":")
    near = file.parent / (f"{location.replace('.', '/')}.py" if _is_module(location) else location)
    return f"{near}:{name}" if location and user_path(near).is_file() else reference


def short_name(reference: str) -> str:
    """A reference without its file or module."""
    return reference.rpartition(":")[2]


def reference_to(obj: object) -> str | None:
    """A reference that `find` turns back into `thing`, if there is one."""
    module = sys.modules.get(getattr(obj, "__module__", ""))
    name = getattr(obj, "__qualname__", "")
    if module is None or getattr(module, name, None) is not obj:
        return None
    if module.__name__ == _MAIN:
        return f"{_MAIN}:{name}"
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py"):
        return None
    reference = absolute(f"{file}:{name}")
    _imported[reference.rpartition(":")[0]] = module.__name__
    return reference


def hold(obj: object) -> str:
    """A reference to `thing`, which works in this process even if it has no importable name."""
    if (reference := reference_to(obj)) is None:
        name = getattr(obj, "__name__", type(obj).__name__)
        # Not a count, which would name some other object in a later process.
        fresh = f"{_UNNAMED}-{secrets.token_hex(4)}>:{name}"
        reference = next((known for known, held in _held.items() if held is obj), fresh)
        _held[reference] = obj
    return reference


def is_held(reference: object) -> bool:
    """Whether `reference` works only in this process."""
    return isinstance(reference, str) and reference.startswith(_UNNAMED)


def needed_for(references: Iterable[str]) -> tuple[dict[str, str], dict[str, object]]:
    """What another process must `adopt` to find those of `references` that this one has found.

    That is the module of each file, and each object that no import can reach.
    """
    modules, objects = {}, {}
    for reference in references:
        location, _, name = reference.rpartition(":")
        module = _MAIN if location == _MAIN else (_imported | _adopted).get(location)
        if reference in _held or (module == _MAIN and hasattr(sys.modules[_MAIN], name)):
            objects[reference] = find(reference)
        elif module not in (None, _MAIN):
            modules[location] = str(module)
    return modules, objects


def adopt(modules: Mapping[str, str], objects: Mapping[str, object]) -> None:
    """Find references as the process did that gave these."""
    _adopted.update(modules)
    _held.update(objects)


def find_nearby(reference: str) -> Any:
    """`find`, but a file that has gone is looked for by name in the working directory."""
    location, _, name = reference.rpartition(":")
    here = Path(PureWindowsPath(location).name)  # That splits at either kind of slash.
    known = (
        _in_process(location) or _is_module(location) or location in _adopted or reference in _held
    )
    if not known and not user_path(location).is_file() and user_path(here).is_file():
        log.warning("There is no %s, so %s in this folder is used.", location, here)
        return find(f"{here}:{name}")
    return find(reference)


def argument_names(function: Callable[..., Any]) -> list[str]:
    """The arguments that `function` takes by name."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def takes(function: Any, count: int) -> bool:
    """Whether `function` can be called with `count` arguments, as far as can be told."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # It has no signature to read.
    return True


def find(reference: str) -> Any:
    """The object that `reference` names. This runs the file."""
    location, _, name = reference.rpartition(":")
    if reference in _held:
        return _held[reference]
    if _in_process(location):
        if not hasattr(sys.modules[_MAIN], name):
            raise UsageError(
                f"`{name}` was defined in the script that began this run. Define or import it in "
                f"the script that you run, or give path/to/file.py:{name} in its place, as with "
                "--env."
            )
        return getattr(sys.modules[_MAIN], name)
    if not (location.endswith(".py") or _is_module(location)) or not name:
        raise UsageError(f"Name something in a Python file as file.py:name, not {reference!r}.")
    module = module_at(location)
    if not hasattr(module, name):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise unknown(f"name in {location}:", name, own)
    return getattr(module, name)


def _in_process(location: str) -> bool:
    return location == _MAIN or location.startswith(_UNNAMED)


def _is_module(location: str) -> bool:
    """A single letter is a drive, and some words begin other kinds of name."""
    parts = location.split(".")
    is_dotted = all(part.isidentifier() for part in parts) and parts[-1] != "py"
    return is_dotted and len(location) > 1 and location not in _OTHER_PREFIXES and location != _MAIN


def module_at(location: str) -> ModuleType:
    """The module that a file's path or a dotted name stands for. This runs it."""
    if location in _adopted:
        return importlib.import_module(_adopted[location])
    try:
        if _is_module(location):
            return _import_by_name(location)
        if not (path := user_path(location)).is_file():
            raise UsageError(f"There is no file {path}. Check the path.")
        module = imports.import_file(path.resolve())
    except SyntaxError as error:
        raise UsageError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
    _imported[str(path.resolve())] = module.__name__
    return module


def _import_by_name(name: str) -> ModuleType:
    try:
        module = imports.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"There is no module `{name}`, in this folder or installed. Check the name, or give "
            "path/to/file.py:name."
        ) from None
    if (path := imports.local_file(name)) is not None:
        _imported[str(path)] = module.__name__
    return module
