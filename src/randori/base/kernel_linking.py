"""Calls from one kernel to another's machine code.

Numba copies all that a kernel calls into it, and optimises and compiles the copies again, so each
level of large kernels costs seconds. A kernel that is linked separately gives its callers a stub,
which calls its own machine code by a name that is the same in every process. One that is linked on
demand is not compiled at all until a caller reaches it.

Like `kernel_cache`, this uses parts of Numba that are not its public interface.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.imputils import lower_builtin
from numba.core.types.misc import VarArg, unliteral
from numba.core.typing.templates import AbstractTemplate, infer_global, signature


def link_separately(compiled: Any, result: Any, symbol: str) -> None:
    """Have callers reach `result`, one version of the kernel `compiled`, through `symbol`."""
    _define(symbol, result)
    module = compiled.targetctx.create_module(symbol)
    stub = compiled.targetctx.declare_function(module, result.fndesc)
    stub.linkage = "linkonce_odr"
    stub.attributes.add("alwaysinline")
    builder = ir.IRBuilder(stub.append_basic_block())
    builder.ret(builder.call(ir.Function(module, stub.function_type, symbol), stub.args))
    result.library._shared_module = binding.parse_assembly(str(module))

    # Numba stores this with each caller, and runs it before it loads that caller from the cache.
    place = compiled.py_func.__module__, compiled.py_func.__name__
    result.library._reload_init = {functools.partial(_load, *place, result.signature.args, symbol)}


def _load(module: str, name: str, argument_types: tuple[Any, ...], symbol: str) -> None:
    compiled = getattr(importlib.import_module(module), name)
    compiled.compile(argument_types)
    _define(symbol, compiled.overloads[argument_types])


def _define(symbol: str, result: Any) -> None:
    binding.add_symbol(symbol, _entry_point(result))


def link_on_demand(compiled: Any) -> Callable[..., None]:
    """A function by which Python or a kernel runs `compiled`, which returns nothing."""

    @functools.wraps(compiled, updated=())
    def call(*arguments: Any) -> None:
        compiled(*arguments)

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = call

        def generic(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
            return None if named else signature(types.none, *map(unliteral, arguments))

    infer_global(call, types.Function(Template))

    @lower_builtin(call, VarArg(types.Any))  # type: ignore[untyped-decorator]
    def generate(context: Any, builder: Any, called: Any, arguments: Any) -> Any:
        find = functools.partial(_address_of, call.__module__, call.__name__, called.args)
        kind = context.call_conv.get_function_type(types.none, called.args)
        callee = builder.bitcast(_found_once(context, builder, find), kind.as_pointer())
        status, _ = context.call_conv.call_function(
            builder, callee, types.none, called.args, arguments
        )
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return call


def _found_once(context: Any, builder: Any, find: Callable[[], int]) -> Any:
    """Generate code that gives the address from `find`, which it calls only the first time."""
    name = builder.module.get_unique_name("randori.address")
    kept = cgutils.add_global_variable(builder.module, cgutils.voidptr_t, name)
    kept.linkage, kept.initializer = "internal", cgutils.voidptr_t(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(kept))):
        python = context.get_python_api(builder)
        lock = python.gil_ensure()
        function = python.unserialize(python.serialize_object(find))
        address = python.call_function_objargs(function, ())
        python.decref(function)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
            python.gil_release(lock)
            context.call_conv.return_exc(builder)  # Python's own exception, such as Ctrl-C's.
        builder.store(python.long_as_voidptr(address), kept)
        python.decref(address)
        python.gil_release(lock)
    return builder.load(kept)


def _address_of(module: str, name: str, argument_types: tuple[Any, ...]) -> int:
    compiled = getattr(importlib.import_module(module), name).__wrapped__
    compiled.compile(argument_types)
    return _entry_point(compiled.overloads[argument_types])


def _entry_point(result: Any) -> int:
    return int(result.library.get_pointer_to_function(result.fndesc.mangled_name))
