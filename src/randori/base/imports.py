"""Imports the user's files, so that each can import what it could under `python file.py` or `-m`.

That is its neighbours, its package, and the modules in the working folder. Those folders go last in
`sys.path`, so that no file of the user's hides a package from Randori or from another library. A
neighbour with such a name is still what the files beside it get.
"""

import ast
import builtins
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from randori.base.paths import starting_folder

_searched: set[Path] = set()  # The folders that the user's code is imported from.
_packages: dict[Path, str] = {}  # A package for each folder whose files need one and have none.


def import_file(path: Path) -> ModuleType:
    """The module in the file at the resolved `path`. It is run only once."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    # The root is above every package that holds the file, or that its relative imports reach.
    depth = max((level for _, level in _imports_in(path)), default=0)
    root = path.parents[min(depth, len(path.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    search_in(root)
    search_in(path.parent)
    search_in(starting_folder())
    *folders, stem = path.relative_to(root).with_suffix("").parts
    name = ".".join([*folders, stem]).removesuffix(".__init__")
    if _file_of(name) != path:  # Where its own name is free, a child process can import it too.
        if any("." in folder for folder in folders):
            root, folders = path.parent, []
        name = ".".join([package_for(root), *folders, stem.replace(".", "_")])
        name = name.removesuffix(".__init__")
    if parent := name.rpartition(".")[0]:
        try:
            importlib.import_module(parent)
        except Exception:
            if depth or stem == "__init__":
                raise
            # `python file.py` never runs the package. If the file imports it, the error recurs.
            sys.modules.pop(name, None)
            alone = f"{package_for(path.parent)}.{stem.replace('.', '_')}"
            name = stem if _file_of(stem) == path else alone
    return sys.modules.get(name) or _run(name, path)


def local_file(module: str) -> Path | None:
    """The file of a dotted `module` in the working folder, if it is there. Nothing is run."""
    return _file_in(starting_folder(), module)


def import_module(module: str) -> ModuleType:
    """As `python -m` would find it: in the working folder, or else installed."""
    if (path := local_file(module)) is None:
        return importlib.import_module(module)
    search_in(starting_folder())
    if _file_of(module) != path:
        return import_file(path)
    if parent := module.rpartition(".")[0]:
        importlib.import_module(parent)
    return sys.modules.get(module) or _run(module, path)


def search_in(folder: Path) -> None:
    """Let the modules in `folder` be imported, after all others."""
    _searched.add(folder := folder.resolve())
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    _load_from(folder)


def searched_working_folder() -> str | None:
    """The working folder, if any of the user's code has been imported with it in reach."""
    folder = starting_folder().resolve()
    return str(folder) if folder in _searched else None


def package_for(folder: Path, name: str | None = None) -> str:
    """The name of a package that holds `folder`'s files, and hides nothing."""
    digest = hashlib.sha256(bytes(folder)).hexdigest()[:12]
    name = _packages[folder] = name or _packages.get(folder) or f"_user_{digest}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    _load_from(folder)
    return name


def packages() -> dict[str, str]:
    """The folder of each name that `package_for` has given."""
    return {name: str(folder) for folder, name in _packages.items()}


def spec_for(name: str, path: Path) -> importlib.machinery.ModuleSpec:
    """How to import the user's file at `path` as `name`."""
    spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path)))
    assert spec is not None
    return spec


def _run(name: str, path: Path) -> ModuleType:
    _load_from(path.parent)
    spec = spec_for(name, path)
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)
    return module


class _Loader(importlib.machinery.SourceFileLoader):
    """Gives a file its own `__import__`, if Python's would miss a neighbour that it names."""

    def exec_module(self, module: ModuleType) -> None:
        path = Path(self.path).resolve()
        if missed := _missed_neighbours(path):
            parent = module.__package__ or package_for(path.parent)
            own = functools.partial(_import_neighbour, parent, missed)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": own}
        super().exec_module(module)


def _load_from(folder: Path) -> None:
    """Have `_Loader` load the source files in `folder`."""
    machinery = importlib.machinery
    sys.path_importer_cache[str(folder)] = machinery.FileFinder(
        str(folder),
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_Loader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _missed_neighbours(path: Path) -> set[str]:
    in_package = (path.parent / "__init__.py").is_file()
    missed = set()
    for name in {name.partition(".")[0] for name, level in _imports_in(path) if level == 0}:
        neighbour = _file_in(path.parent, name)
        if neighbour in (None, path) or name in sys.builtin_module_names:
            continue
        found = _file_of(name)
        # In a package, `import logging` means the library's, as it does under `python -m`.
        is_library = found is not None and not any(found == _file_in(f, name) for f in _searched)
        is_own_package = found is not None and found.parent == path.parent
        if found != neighbour and not (in_package and (is_library or is_own_package)):
            missed.add(name)
    return missed


def _import_neighbour(
    parent: str,
    neighbours: set[str],
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> ModuleType:
    first = name.partition(".")[0]
    if level or first not in neighbours:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{parent}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{parent}.{first}"]


def _imports_in(path: Path) -> list[tuple[str, int]]:
    """Each module that the file imports, with its number of leading dots."""
    found = []
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            found += [(alias.name, 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found.append((node.module or "", node.level))
    return found


def _file_in(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    files = (stem / "__init__.py", Path(f"{stem}.py"))
    return next((file.resolve() for file in files if file.is_file()), None)


def _file_of(module: str) -> Path | None:
    """The file that importing `module` would give, found without running its packages."""
    first, _, rest = module.partition(".")
    try:
        spec = importlib.util.find_spec(first)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if not rest:
        return Path(spec.origin).resolve() if spec.origin else None
    files = (_file_in(Path(each), rest) for each in spec.submodule_search_locations or ())
    return next(filter(None, files), None)
