"""The cache of compiled kernels. Each file is named by a digest of all that went into its code.

Numba's own cache checks only a kernel's own file, so it runs stale code after a change to a callee
or a constant elsewhere. It also writes an index before the code, and the two disagree after a
failed write. Here there is no index, and an edit recompiles only the kernels that it affects.

A process that needs a kernel while another is compiling it waits for that one's result.

This extends classes that are not Numba's public interface, so Numba's version range is narrow.
"""

import contextlib
import enum
import functools
import hashlib
import logging
import pickle
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import filelock
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import (
    FunctionCache,
    InTreeCacheLocator,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from randori.base.kernel_linking import link_separately

_LIBRARIES = "numba", "llvmlite", "numpy", "math"  # Numba has its own versions of their functions.
_CONSTANTS = int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum, type(None)

_FORMAT = 1  # Raise it when `kernel_compiler`, `kernel_linking` or `simd` changes what is made.
_MAX_WAIT_SECONDS = 60  # For another process's compilation.

log = logging.getLogger(__name__)


class KernelCache(FunctionCache):  # type: ignore[misc]
    """The cache of one kernel, which is Numba's dispatcher `compiled`."""

    is_separate = False  # Whether its callers link to its machine code, and do not copy it.

    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled.py_func)
        self._compiled = compiled
        self._locks: list[contextlib.ExitStack] = []  # One for each compilation in progress.
        compile_or_load = compiled.compile

        def compile_then_unlock(signature: Any) -> Any:
            with global_compiler_lock, contextlib.ExitStack() as lock:
                self._locks.append(lock)
                lock.callback(self._locks.pop)
                return compile_or_load(signature)

        compiled.compile = compile_then_unlock

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports its whole compiler, which takes 0.4 s. Compiled code
        # needs only the memory manager.
        rtsys.initialize(context)
        file = self._file(signature, context.codegen())
        if not file.exists():
            _warn_compiling()
            with contextlib.suppress(OSError):  # That includes a timeout.
                lock = filelock.FileLock(file.with_suffix(".lock"), _MAX_WAIT_SECONDS)
                self._locks[-1].enter_context(lock.acquire(poll_interval=0.02))
        try:
            result = self._impl.rebuild(context, pickle.loads(file.read_bytes()))
        except Exception:  # It is absent, or was torn by a power cut and can fail in any way.
            _warn_compiling()
            return None
        result.library._reload_init.update(result.reload_init)  # For a caller yet to be compiled.
        self._link(result, file)
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        file = self._file(signature, result.codegen)
        draft = file.with_suffix(f".{secrets.token_hex(4)}")
        with contextlib.suppress(OSError):  # A full disk costs the next run time, nothing more.
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(serialize.dumps(self._impl.reduce(result)))
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        self._link(result, file)

    def _link(self, result: Any, file: Path) -> None:
        if self.is_separate:
            link_separately(self._compiled, result, file.stem)

    def _file(self, signature: Any, codegen: Any) -> Path:
        function = self._compiled.py_func
        tools = _FORMAT, sys.version_info[:2], numba.__version__, codegen.magic_tuple()
        about = function.__module__, tools, bool(numba.config.BOUNDSCHECK), tuple(signature)
        digest = hashlib.sha256(repr(about).encode())
        for part in _fingerprint((self._compiled, *_named_tuples_in(signature)), (), set()):
            digest.update(part)
        folder = Path(numba.config.CACHE_DIR or self._cache_path)
        return folder / f"{function.__name__.strip('<>')}-{digest.hexdigest()[:32]}.nbc"


def is_yet_to_be_cached(source: Path, name: str) -> bool:
    """Whether the cache can take the kernel `name` of the file `source`, and has no version of it.

    This does not import the file.
    """
    chosen = numba.config.CACHE_DIR
    kinds = [UserProvidedCacheLocator] if chosen else [InTreeCacheLocator, UserWideCacheLocator]
    for kind in kinds:
        # A locator is None where it cannot write. The function only gives it a line number.
        if locator := kind.from_function(is_yet_to_be_cached, str(source)):
            return not any(Path(chosen or locator.get_cache_path()).glob(f"{name}-*.nbc"))
    return False


def digest_of(value: Any) -> str:
    """A name that changes with anything that Numba would fix in code that refers to `value`."""
    return hashlib.sha256(b"".join(_fingerprint(value, (), set()))).hexdigest()[:32]


def _named_tuples_in(types: Any) -> Iterator[type]:
    """The classes of the named tuples among some Numba types, at any depth."""
    for each in types:
        if isinstance(each, numba.types.BaseNamedTuple):
            yield each.instance_class
        if isinstance(each, numba.types.BaseTuple):
            yield from _named_tuples_in(each.types)


def _fingerprint(value: Any, names: tuple[str, ...], seen: set[Any]) -> Iterator[bytes]:
    """All that Numba would fix in compiled code that refers to `value`, and uses these `names`."""
    if callable(value):
        options = getattr(value, "targetoptions", {})
        yield repr([(k, sorted(v) if type(v) is set else v) for k, v in options.items()]).encode()
        value = getattr(value, "__wrapped__", value)  # A compiled function's source.
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        if value not in seen:
            seen.add(value)
            names = names_in(value.__code__)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            referred = [value.__globals__[name] for name in names if name in value.__globals__]
            parts = value.__code__, value.__defaults__, *cells, *referred
            yield from _fingerprint(parts, names, seen)
    elif isinstance(value, ModuleType) and not _is_library(value.__name__):
        if (value, names) not in seen:
            seen.add((value, names))
            yield from _fingerprint(tuple(map(vars(value).get, names)), names, seen)
    elif isinstance(value, CodeType):
        yield value.co_code
        arguments = value.co_varnames[: value.co_argcount]
        yield from _fingerprint((arguments, value.co_names, value.co_consts), names, seen)
    elif isinstance(value, type) and issubclass(value, enum.Enum):
        yield repr([*value]).encode()
    elif isinstance(value, type) and hasattr(value, "_fields") and value not in seen:
        seen.add(value)  # A named tuple, whose public methods kernels may call.
        methods = [each for name, each in vars(value).items() if not name.startswith("_")]
        yield from _fingerprint((repr(value), value._fields, *methods), names, seen)
    elif isinstance(value, tuple | frozenset):
        yield b"("
        for each in value if isinstance(value, tuple) else sorted(value, key=repr):
            yield from _fingerprint(each, names, seen)
        yield b")"
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, _CONSTANTS):
        yield f"{value!r},".encode()
    elif hasattr(value, "__name__"):  # A library's object, or a kernel that is linked on demand.
        yield f"{getattr(value, '__module__', '')}.{value.__name__},".encode()
    elif type(value).__module__.startswith(("llvmlite.ir.types", "numba.core.types")):
        yield f"{value},".encode()


def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that `code`, or any function within it, uses."""
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return (*code.co_names, *(name for each in nested for name in names_in(each)))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.cache
def _warn_compiling() -> None:
    log.warning("Compiling kernels for this processor. They are cached, so later runs start fast.")
