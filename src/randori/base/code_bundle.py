"""A pickled object with the user's files that it may need, for another process or machine.

Ray's runtime environments are not used for this, because they cannot take local folders once a
program is connected.
"""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import os
import pickle
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, Self

import cloudpickle

from randori.base import imports, user_code
from randori.base.errors import UsageError

_MAX_BYTES = 64 * 2**20
_MAX_FILES = 10_000


@dataclass(frozen=True)
class CodeBundle:
    """An object, and every module of the sender's that is not installed in its environment."""

    pickled: bytes
    held_objects: bytes  # What the object names and no import can reach, by its reference.
    files: dict[str, bytes]  # By the sender's path, as are the rest.
    modules: dict[str, str]  # The file of each, by the name that it was imported under.
    search_path: list[str]
    folder: str  # The working directory.
    file_modules: dict[str, str]  # The module of each file that the object names as file.py:name.
    packages: dict[str, str]  # The folder of each package that the sender made up for its files.

    @classmethod
    def pack(cls, obj: Any, extras: Sequence[str] = ()) -> Self:
        """A bundle of `obj`. `extras` are more files and folders to send."""
        file_modules, held_objects = user_code.needed_for(_ReferenceScanner.references_in(obj))
        modules = _local_modules()
        script = getattr(sys.modules["__main__"], "__file__", None) or ""
        folders = {Path(file).parent for file in [*modules.values(), script] if is_local(file)}
        files = _read([path for folder in folders for path in _sources(folder)], extras)
        roots = {str(parent) for file in files for parent in Path(file).parents}
        search_path = [path for entry in sys.path if (path := str(Path(entry).resolve())) in roots]
        modules = {name: file for name, file in modules.items() if file in files}
        with _explaining_errors():
            pickled = cloudpickle.dumps(obj), cloudpickle.dumps(held_objects)
        return cls(
            *pickled, files, modules, search_path, _folder(), file_modules, imports.packages()
        )

    def open(self, scratch: Path) -> Any:
        """Unpickle the object, after making its code importable.

        The sender's own files are used if they are on this machine and unchanged. Otherwise copies
        are written in `scratch`.
        """
        locate = Path if all(map(_is_unchanged, self.files.items())) else self._unpack(scratch)
        for path in self.search_path:
            imports.search_in(locate(path))
        for name, path in self.packages.items():
            imports.package_for(locate(path), name)
        _FINDER.files |= {name: locate(file) for name, file in self.modules.items()}
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        importlib.invalidate_caches()
        # Code has been found above. Data is found from the working directory, so must be the same.
        usable = Path(self.folder).exists() and all(
            Path(path).exists() if path.endswith(".py") else _is_unchanged((path, content))
            for path, content in self.files.items()
        )
        os.chdir(self.folder if usable else self._unpack(scratch)(self.folder))
        user_code.adopt(self.file_modules, pickle.loads(self.held_objects))
        return pickle.loads(self.pickled)

    def _unpack(self, scratch: Path) -> Callable[[str], Path]:
        """Mirror the sender's folders, once for each node, and return the way into the mirror."""
        digest = hashlib.sha256(pickle.dumps((self.folder, self.files))).hexdigest()[:16]
        root = scratch / f"randori-code-{digest}"
        if not root.exists():
            draft = Path(tempfile.mkdtemp(dir=scratch))
            self._write(draft)
            with contextlib.suppress(OSError):  # Another worker was quicker.
                draft.rename(root)
            shutil.rmtree(draft, ignore_errors=True)
        return functools.partial(_mirrored, root)

    def _write(self, root: Path) -> None:
        _mirrored(root, self.folder).mkdir(parents=True, exist_ok=True)
        for path, content in self.files.items():
            _mirrored(root, path).parent.mkdir(parents=True, exist_ok=True)
            _mirrored(root, path).write_bytes(content)
        # After an edit in mid-run the old code is used, and must still find the data beside it.
        for folder in {Path(self.folder), *(Path(path).parent for path in self.files)}:
            with contextlib.suppress(OSError):
                for entry in folder.iterdir():
                    if entry.name != "__pycache__" and not _mirrored(root, entry).exists():
                        _mirrored(root, entry).symlink_to(entry)


def _mirrored(root: Path, path: str | Path) -> Path:
    return root.joinpath(*PurePath(path).parts[1:])


class _Finder:
    """Imports modules from given files, whatever else has their names."""

    def __init__(self) -> None:
        self.files: dict[str, Path] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        file = self.files.get(name)
        return file and imports.spec_for(name, file)


_FINDER = _Finder()


class _ReferenceScanner(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that collects each string that refers to the user's code."""

    @classmethod
    def references_in(cls, obj: Any) -> set[str]:
        scanner = cls(io.BytesIO())
        scanner.found = set()
        with _explaining_errors():
            scanner.dump(obj)
        return set(scanner.found)

    def persistent_id(self, obj: Any) -> None:
        if type(obj) is str and user_code.is_reference(obj):
            self.found.add(obj)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"Something that you gave cannot be sent to a worker: {error}. Give a class or "
            "function from the top level of a file, with plain arguments."
        ) from None


def _local_modules() -> dict[str, str]:
    """The files of the imported modules that another machine may lack."""
    files = {
        name: str(vars(module).get("__file__") or "")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and name not in ("__main__", "__mp_main__")
    }
    # Half of a compiled package is of no use, so that must be installed on every node.
    binary = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    installed = {name.partition(".")[0] for name, file in files.items() if file.endswith(binary)}
    return {
        name: str(Path(file).resolve())
        for name, file in files.items()
        if name.partition(".")[0] not in installed and is_local(file)
    }


def is_packaged(module: str) -> bool:
    """Whether an imported `module` is ours or a package's, and not the user's file or script."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return module != "__main__" and file is not None and not is_local(file)


def is_local(file: str) -> bool:
    """Whether `file` is Python source of the user's own, and not an installed package's."""
    return bool(
        file.endswith(".py")
        and not file.startswith(_installed_folders())
        and not {"site-packages", "dist-packages"} & set(PurePath(file).parts)
        and Path(file).is_file()
    )


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    return tuple(f"{folder}{os.sep}" for folder in [*folders, Path(__file__).parents[1]])


def _sources(folder: Path) -> Iterator[Path]:
    """What a module in `folder` might import later: its neighbours, and its package's packages."""
    yield from (path for path in folder.resolve().glob("*.py") if path.is_file())
    if (folder / "__init__.py").is_file():
        for inner in folder.glob("*/__init__.py"):
            yield from () if inner.parent.is_symlink() else _sources(inner.parent)


def _read(sources: Sequence[Path], extras: Sequence[str]) -> dict[str, bytes]:
    def paths() -> Iterator[Path]:
        yield from sources
        for extra in (Path(each).resolve() for each in extras):
            yield from (path for path in [extra] if path.is_file())
            yield from (p for p in extra.rglob("*") if p.is_file() and p.suffix != ".pyc")

    files: dict[str, bytes] = {}
    size = 0
    for path in (path for path in paths() if str(path) not in files):
        try:
            size += path.stat().st_size
            if size > _MAX_BYTES or len(files) >= _MAX_FILES:
                raise UsageError(
                    f"At {path}, the files for the workers pass the limit of {_MAX_FILES:,} files "
                    f"or {_MAX_BYTES // 2**20} MiB. Put large data on each node yourself."
                )
            files[str(path)] = path.read_bytes()
        except OSError as error:
            if path not in sources:  # A neighbour that we cannot read was never imported.
                raise UsageError(f"Cannot send {path} to the workers: {error.strerror}.") from None
    return files


def _is_unchanged(entry: tuple[str, bytes]) -> bool:
    try:
        return Path(entry[0]).read_bytes() == entry[1]
    except OSError:
        return False


def _folder() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # It has been deleted.
        return tempfile.gettempdir()
