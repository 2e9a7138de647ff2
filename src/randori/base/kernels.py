"""Decorators that compile a function with Numba and keep the result on disk."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import intrinsic, is_jitted, overload, overload_method, register_jitable

from randori.base.kernel_cache import KernelCache
from randori.base.kernel_compiler import KernelCompiler
from randori.base.kernel_linking import link_on_demand

Function = TypeVar("Function", bound=Callable[..., Any])

_thread = threading.local()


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
    """Mark a kernel that Python never calls, so that no Python wrapper is compiled for it."""
    getattr(compiled, "targetoptions", {})["no_cpython_wrapper"] = True
    return compiled


def separate(compiled: Function) -> Function:
    """Mark a large kernel at the top of a module, so that its callers do not compile it again."""
    if isinstance(cache := getattr(compiled, "_cache", None), KernelCache):
        cache.is_separate = True
    return compiled


def on_demand(compiled: Function) -> Function:
    """Mark a kernel to be compiled when it is first reached, and not along with its callers.

    That suits one that few runs reach, or that another process can compile meanwhile. It must be
    at the top of a module, and return nothing.
    """
    return compiled if numba.config.DISABLE_JIT else cast(Function, link_on_demand(compiled))


def precompile(compiled: Any, *arguments: Any) -> None:
    """Compile a kernel for arguments of the same types as these, and do not run it."""
    dispatcher = compiled if is_jitted(compiled) else compiled.__wrapped__  # If it is on demand.
    dispatcher.compile(tuple(map(numba.typeof, arguments)))


def jitable(function: Function) -> Function:
    """Leave `function` as Python for Python's callers, and compile it for kernels."""
    return cast(Function, register_jitable(error_model="numpy")(function))


def lean_inline(function: Function) -> Function:
    """A `jitable` that counts no references, like a `lean_kernel`, and that LLVM always inlines."""
    options = {"error_model": "numpy", "_nrt": False, "forceinline": True}
    return cast(Function, register_jitable(**options)(function))


def kernel_form(plain: Callable[..., Any]) -> Callable[[Function], Function]:
    """Numba's `overload`: from types, a function gives what kernels call in place of `plain`."""

    def register(definition: Function) -> Function:
        plain.__wrapped__ = definition  # type: ignore[attr-defined]  # The cache follows this.
        return cast(Function, overload(plain, strict=False)(definition))

    return register


def llvm_kernel(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Numba's `intrinsic`, with a `plain` function that does the same when nothing is compiled."""
    return lambda definition: plain if numba.config.DISABLE_JIT else intrinsic(definition)


def share_methods(record: type, *names: str, **options: bool) -> None:
    """Let kernels call these methods of the NamedTuple `record`, with Numba's `options`."""
    for name in names:
        method = getattr(record, name)

        def choose(self: Any, *_: Any, method: Any = method, **__: Any) -> Any:
            return method if self.instance_class is record else None

        chooser = functools.wraps(method)(choose)  # Numba wants the same signature.
        jit_options = {"error_model": "numpy", **options}
        overload_method(numba.types.BaseNamedTuple, name, jit_options=jit_options)(chooser)


def _compile(function: Function, **options: Any) -> Function:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    if numba.config.DISABLE_JIT:  # Users debug their kernels so.
        return _interpreted(function)
    compiled = numba.njit(pipeline_class=KernelCompiler, **{"_nrt": True} | options)(function)
    with contextlib.suppress(RuntimeError):  # Nowhere to write: compile in each process.
        compiled._cache = KernelCache(compiled)
    return cast(Function, compiled)


def _interpreted(function: Function) -> Function:
    """`function` as if it were compiled: it overflows silently, and returns Python's numbers."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if getattr(_thread, "is_in_kernel", False):
            return function(*arguments, **named)
        _thread.is_in_kernel = True
        try:
            with np.errstate(all="ignore"):
                return _as_python(function(*arguments, **named))
        finally:
            _thread.is_in_kernel = False

    return cast(Function, call)


def _as_python(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_as_python, value))
    return value.item() if isinstance(value, np.number | np.bool_) else value
