"""Finds the user's classes and functions by `path/to/file.py:name`, and names them in return."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from randori.base.errors import UsageError, unknown
from randori.storage.files import user_path

# An object of the running script. Importing that file elsewhere would run the whole script again.
_MAIN = "__main__"


def is_reference(text: str) -> bool:
    """Whether `text` is meant as a name in a Python file."""
    place = text.rpartition(":")[0]
    return place == _MAIN or place.endswith(".py") or text.endswith(".py")


def absolute(reference: str) -> str:
    """The form of `reference` that works from any folder."""
    place, _, name = reference.rpartition(":")
    return reference if place == _MAIN else f"{user_path(place).resolve()}:{name}"


def reference_to(thing: object) -> str | None:
    """A reference that `find` turns back into `thing`, if there is one."""
    module = sys.modules.get(getattr(thing, "__module__", ""))
    name = getattr(thing, "__qualname__", "")
    if module is None or getattr(module, name, None) is not thing:
        return None
    if module.__name__ == _MAIN:
        return f"{_MAIN}:{name}"
    file = getattr(module, "__file__", None) or ""
    return absolute(f"{file}:{name}") if file.endswith(".py") else None


def find(reference: str) -> Any:
    """The object that `reference` names. This runs the file."""
    place, _, name = reference.rpartition(":")
    if place == _MAIN:
        if not hasattr(sys.modules[_MAIN], name):
            raise UsageError(
                f"`{name}` was defined in the script that began this run. Resume from that script, "
                f"or say where it is now: --env or --metrics path/to/file.py:{name}."
            )
        return getattr(sys.modules[_MAIN], name)
    if not place.endswith(".py") or not name:
        raise UsageError(f"Name something in a Python file as file.py:name, not {reference!r}.")
    module = _import(user_path(place))
    if not hasattr(module, name):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise unknown(f"name in {place}:", name, own)
    return getattr(module, name)


def _import(given: Path) -> ModuleType:
    if not given.is_file():
        raise UsageError(f"There is no file {given}. Check the path.")
    path = given.resolve()
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    # Let it import its neighbours, and its own package if it is in one.
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if str(root) not in sys.path:
        sys.path.append(str(root))
    try:
        if root != path.parent:
            name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            if _resolves_to(name, path):
                return importlib.import_module(name)
        return _import_alone(path)
    except SyntaxError as error:
        raise UsageError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None


def _resolves_to(name: str, path: Path) -> bool:
    try:
        found = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return False
    return found is not None and Path(found.origin or "").resolve() == path


def _import_alone(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a child process can import it too.
    name = path.stem
    if name in sys.modules or not _resolves_to(name, path):
        name = f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
