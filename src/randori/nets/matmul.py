"""A matrix product for small float32 matrices, callable from kernels.

BLAS spends much of a 64-wide product on packing and dispatch, and its results depend on its thread
count. This keeps a block of the result in vector registers and adds terms in one fixed order.
Numba cannot be made to do that from Python loops, so the block is written as LLVM instructions.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from randori.base.kernels import fast_kernel, kernel
from randori.base.types import Array

_LANES = 16  # LLVM splits a vector of this width to suit processors with narrower registers.
_ROWS, _NARROW_ROWS = 4, 8
_LEAST_SPARSE_WIDTH = 256
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Blocks are as large as the registers can hold.
_VECTORS, _NARROW_LANES = (4, 16) if "+avx512f" in _FEATURES else (1, 8)


def _block(rows: int, vectors: int, lanes: int, ragged: bool) -> Any:
    """Make `block(c, a, b, start, row, column)`, which writes one block of a product.

    The block is `rows` by `vectors * lanes`. A ragged one stops at the last column of c.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(4)
        ]
        c, a, b, start = range(4)
        row, column = arguments[4:]
        index, int32 = row.type, ir.IntType(32)
        vector = ir.VectorType(ir.FloatType(), lanes)

        def call(name: str, result: Any, *values: Any) -> Any:
            kind = ir.FunctionType(result, [value.type for value in values])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

        def spread(value: Any) -> Any:
            first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, int32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(int32, lanes)(None))

        def address(which: int, i: Any, j: Any) -> Any:
            kind = signature.args[which]
            return cgutils.get_item_pointer(context, builder, kind, arrays[which], [i, j])

        depth, width = cgutils.unpack_tuple(builder, arrays[b].shape)
        start_rows, _ = cgutils.unpack_tuple(builder, arrays[start].shape)
        repeated = builder.icmp_signed("==", start_rows, index(1))
        numbers = ir.VectorType(index, lanes)(list(range(lanes)))
        inside = builder.icmp_signed("<", numbers, spread(builder.sub(width, column)))

        def load(pointer: Any) -> Any:
            pointer = builder.bitcast(pointer, vector.as_pointer())
            if not ragged:
                return builder.load(pointer, align=4)
            name = f"llvm.masked.load.v{lanes}f32.p0"
            return call(name, vector, pointer, int32(4), inside, vector(None))

        def store(value: Any, pointer: Any) -> Any:
            pointer = builder.bitcast(pointer, vector.as_pointer())
            if not ragged:
                return builder.store(value, pointer, align=4)
            name = f"llvm.masked.store.v{lanes}f32.p0"
            return call(name, ir.VoidType(), value, pointer, int32(4), inside)

        down = [builder.add(row, index(i)) for i in range(rows)]
        across = [builder.add(column, index(j * lanes)) for j in range(vectors)]
        sums = {}
        for i, j in itertools.product(range(rows), range(vectors)):
            first = load(address(start, builder.select(repeated, index(0), down[i]), across[j]))
            sums[i, j] = cgutils.alloca_once_value(builder, first)
        with cgutils.for_range(builder, depth) as loop:
            right = [load(address(b, loop.index, j)) for j in across]
            for i in range(rows):
                left = spread(builder.load(address(a, down[i], loop.index)))
                for j in range(vectors):
                    terms = left, right[j], builder.load(sums[i, j])
                    builder.store(call(f"llvm.fmuladd.v{lanes}f32", vector, *terms), sums[i, j])
        for (i, j), total in sums.items():
            store(builder.load(total), address(c, down[i], across[j]))
        return context.get_dummy_value()

    def block(typer: Any, c: Any, a: Any, b: Any, start: Any, row: Any, column: Any) -> Any:
        floats = all(array.dtype == types.float32 for array in (c, a, b, start))
        if floats and c.layout == b.layout == start.layout == "C":
            return types.void(c, a, b, start, types.intp, types.intp), generate
        return None

    return intrinsic(block)


_wide_block = _block(_ROWS, _VECTORS, _LANES, ragged=False)
_wide_row = _block(1, _VECTORS, _LANES, ragged=False)
_narrow_block = _block(_NARROW_ROWS, 1, _NARROW_LANES, ragged=True)
_narrow_row = _block(1, 1, _NARROW_LANES, ragged=True)


@kernel
def multiply(c: Array, a: Array, b: Array, start: Array) -> None:
    """c = a @ b + start, where `start` is one row, or as large as c, or c itself.

    Only `a` may be a transposed view, and the shapes are not checked.
    """
    height, width = c.shape
    blocked = height - height % _ROWS
    wide = width - width % (_VECTORS * _LANES)
    for column in range(0, wide, _VECTORS * _LANES):
        for row in range(0, blocked, _ROWS):
            _wide_block(c, a, b, start, row, column)
        for row in range(blocked, height):
            _wide_row(c, a, b, start, row, column)
    blocked = height - height % _NARROW_ROWS
    for column in range(wide, width, _NARROW_LANES):
        for row in range(0, blocked, _NARROW_ROWS):
            _narrow_block(c, a, b, start, row, column)
        for row in range(blocked, height):
            _narrow_row(c, a, b, start, row, column)


@kernel
def is_worth_skipping(a: Array, width: int) -> bool:
    """Whether `a` has so many zeros that `multiply_sparse` is the quicker, at this width of b."""
    if width < _LEAST_SPARSE_WIDTH:
        return False
    flat, filled = a.reshape(a.size), 0
    for i in range(len(flat)):
        filled += flat[i] != 0
    return bool(4 * filled < a.size)


@fast_kernel
def multiply_sparse(c: Array, a: Array, b: Array, start: Array) -> None:
    """`multiply`, skipping the zeros of `a`, as in a board or a one-hot code.

    The other terms are added in the same order, so the result is the same.
    """
    found, factors = np.zeros(len(b) + 4, np.intp), np.zeros(len(b) + 4, np.float32)
    for row in range(len(c)):
        count = 0
        for k in range(len(b)):
            found[count], factors[count] = k, a[row, k]
            count += a[row, k] != 0
        for k in range(count, count + 4):
            factors[k] = 0
        sums, first = c[row], start[row if len(start) > 1 else 0]
        if sums.ctypes.data != first.ctypes.data:
            for j in range(len(sums)):
                sums[j] = first[j]
        for k in range(0, count, 4):  # Four at a time, to save on loading and storing the sums.
            b0, b1, b2, b3 = b[found[k]], b[found[k + 1]], b[found[k + 2]], b[found[k + 3]]
            a0, a1, a2, a3 = factors[k], factors[k + 1], factors[k + 2], factors[k + 3]
            for j in range(len(sums)):
                sums[j] = sums[j] + a0 * b0[j] + a1 * b1[j] + a2 * b2[j] + a3 * b3[j]
