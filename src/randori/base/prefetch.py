"""A hint to the processor that a kernel will soon read some memory."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from randori.base.kernels import llvm_kernel


@llvm_kernel(lambda array, offset: None)
def prefetch(typer: Any, array: Any, offset: Any) -> Any:
    """Start to fetch the cache line `offset` bytes into `array`. No address can make it fail."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [arguments[1]])
        flags = [cgutils.int32_t(each) for each in (0, 3, 1)]  # To read, to keep, and as data.
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(each.type for each in flags)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate
