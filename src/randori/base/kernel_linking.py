"""Calls from one kernel to another's machine code.

Numba copies all that a kernel calls into it, and optimises and compiles the copies again, so each
level of large kernels costs seconds. A kernel that is linked separately gives its callers a stub,
which calls its own machine code by a name that is the same in every process.

Like `kernel_cache`, this uses parts of Numba that are not its public interface.
"""

import functools
import importlib
from typing import Any

from llvmlite import binding, ir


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
    binding.add_symbol(symbol, result.library.get_pointer_to_function(result.fndesc.mangled_name))
