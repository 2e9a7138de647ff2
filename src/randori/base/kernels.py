"""Decorators that compile a function with Numba and keep the result on disk.

Numba checks only a kernel's own file before it reuses a cached copy, so it would run stale code
after a change to a callee in another file. The cache here is keyed on every file with a kernel.
"""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import overload_method, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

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
    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return (*super()._index_key(signature, codegen), _sources_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports its whole compiler, which takes 0.4 s. Compiled code
        # needs only the memory manager.
        rtsys.initialize(context)
        try:
            found = self._load_overload(signature, context)
            # Workers that compile at once can give one file's name to two signatures.
            if found is not None and found.signature.args != tuple(signature):
                found = None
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
