"""Decorators that compile a function with Numba and keep the result on disk.

Numba checks only a kernel's own file before it reuses a cached copy, so it would run stale code
after a change to a callee or a constant in another file. The cache here is also keyed on all that
the kernel refers to, and on each of Randori's files that has a kernel.
"""

import contextlib
import enum
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import overload_method, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARIES = "numba", "numpy", "math"  # Numba has its own versions of their functions.

log = logging.getLogger(__name__)


def kernel(function: Function) -> Function:
    """Compile `function`, keeping its arithmetic exactly as written."""
    return _compile(function, fastmath=False)


def fast_kernel(function: Function) -> Function:
    """Compile `function`, letting a multiply and an add share one rounding."""
    return _compile(function, fastmath={"contract"})


def sum_kernel(function: Function) -> Function:
    """Compile `function`, letting it add terms in whichever fixed order suits vectors."""
    return _compile(function, fastmath={"contract", "reassoc"}, _nrt=False)


def lean_kernel(function: Function) -> Function:
    """A `kernel` that neither makes nor returns an array, and so counts no references to any.

    Each count is an atomic operation, which in a short loop costs more than the arithmetic.
    """
    return _compile(function, fastmath=False, _nrt=False)


def inlined_kernel(function: Function) -> Function:
    """A `kernel` whose text is put into the kernels that call it, without starred arguments.

    Numba compiles all that a kernel calls over again, so each level of large ones costs seconds.
    """
    return _compile(function, fastmath=False, inline="always")


def inner(compiled: Function) -> Function:
    """Mark a kernel that Python never calls, which spares compiling a way in."""
    compiled.targetoptions["no_cpython_wrapper"] = True  # type: ignore[attr-defined]
    return compiled


def either_way(function: Function) -> Function:
    """Leave `function` as Python for Python's callers, and compile it for kernels."""
    return cast(Function, register_jitable(error_model="numpy")(function))


def share_methods(record: type, *names: str) -> None:
    """Let kernels call these methods of the NamedTuple `record`."""
    for name in names:
        method = getattr(record, name)

        def choose(self: Any, *_: Any, method: Any = method) -> Any:
            return method if self.instance_class is record else None

        chooser = functools.wraps(method)(choose)  # Numba wants the same signature.
        options = {"error_model": "numpy"}
        overload_method(numba.types.BaseNamedTuple, name, jit_options=options)(chooser)


def _compile(function: Function, **options: Any) -> Function:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(**{"_nrt": True} | options)(function)
    with contextlib.suppress(RuntimeError):  # Nowhere to write: compile in each process.
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CacheFiles(self._cache_path, self._impl.filename_base, stamp)
        self._sources = _sources_digest()  # Now, since a file may be edited once it is imported.

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        digest = hashlib.sha256()
        for part in _compiled_in(self._py_func, (), set()):
            digest.update(part)
        own = self._sources, digest.hexdigest(), bool(numba.config.BOUNDSCHECK)
        return (*super()._index_key(signature, codegen), *own)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports its whole compiler, which takes 0.4 s. Compiled code
        # needs only the memory manager.
        rtsys.initialize(context)
        try:
            found = self._load_overload(signature, context)
        except Exception:  # A file torn by a power cut can fail in any way; compile afresh.
            found = None
            with contextlib.suppress(OSError):
                self.flush()
        if found is None:
            _explain_the_wait()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk costs the next run time, nothing more.
            super().save_overload(signature, compiled)


class _CacheFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Keeps a label with the code, and trusts that in place of the index.

    Numba writes the index first, and reuses its data files' names. So the index names other code
    after a write that failed, or when two processes compile at once.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (self._label(key), data))

    def load(self, key: Any) -> Any:
        stored = super().load(key)
        return stored[1] if stored is not None and stored[0] == self._label(key) else None

    def _label(self, key: Any) -> Any:
        return numba.__version__, self._source_stamp, key


def _compiled_in(value: Any, names: tuple[str, ...], seen: set[Any]) -> Iterator[bytes]:
    """All that Numba would fix in compiled code that refers to `value`, and uses these `names`."""
    if callable(value):
        value = getattr(value, "__wrapped__", value)  # A compiled function's source.
    if isinstance(value, FunctionType) and value not in seen and not _is_library(value.__module__):
        seen.add(value)
        names = _names_in(value.__code__)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        referred = [value.__globals__[name] for name in names if name in value.__globals__]
        parts = value.__code__, value.__defaults__, *cells, *referred
        yield from _compiled_in(parts, names, seen)
    elif isinstance(value, ModuleType) and not _is_library(value.__name__):
        if (value, names) not in seen:
            seen.add((value, names))
            yield from _compiled_in(tuple(map(vars(value).get, names)), names, seen)
    elif isinstance(value, CodeType):
        yield value.co_code
        yield from _compiled_in((value.co_names, value.co_consts), names, seen)
    elif isinstance(value, type) and issubclass(value, enum.Enum):
        yield repr([*value]).encode()
    elif isinstance(value, tuple):
        for each in value:
            yield from _compiled_in(each, names, seen)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, int | float | complex | str | bytes | np.generic | np.dtype | enum.Enum):
        yield f"{value!r},".encode()


def _names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that `code`, or any function within it, uses."""
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return (*code.co_names, *(name for each in nested for name in _names_in(each)))


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.cache
def _sources_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source = path.read_bytes()
        if b"randori.base.kernels" in source:
            digest.update(source)
    return digest.hexdigest()


@functools.cache
def _explain_the_wait() -> None:
    log.warning("Compiling kernels for this processor. They are cached, so later runs start fast.")
