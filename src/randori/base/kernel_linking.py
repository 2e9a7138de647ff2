"""Calls from one kernel to another's machine code.

Numba copies all that a kernel calls into it, and optimises and compiles the copies again, so each
level of large kernels costs seconds. A kernel that is linked separately gives its callers a stub,
which calls its own machine code by a name that is the same in every process.
"""

import functools
import importlib
from typing import Any

from llvmlite import binding, ir


def link_separately(compiled: Any, result: Any, context: Any, symbol: str) -> None:
    """Have callers reach `result`, one version of the kernel `compiled`, through `symbol`."""
    library, description = result.library, result.fndesc
    binding.add_symbol(symbol, library.get_pointer_to_function(description.mangled_name))

    module = context.create_module(symbol)
    stub = context.declare_function(module, description)
    stub.linkage = "linkonce_odr"
    stub.attributes.add("alwaysinline")
    builder = ir.IRBuilder(stub.append_basic_block())
    builder.ret(builder.call(ir.Function(module, stub.function_type, symbol), stub.args))
    library._shared_module = binding.parse_assembly(str(module))

    # Numba stores this with each caller, and runs it before it loads that caller from the cache.
    function = compiled.py_func
    load = functools.partial(_load, function.__module__, function.__name__, result.signature.args)
    library._reload_init = {load}


def _load(module: str, name: str, argument_types: tuple[Any, ...]) -> None:
    getattr(importlib.import_module(module), name).compile(argument_types)
