"""A matrix product for small float32 matrices, callable from kernels.

BLAS spends much of a 64-wide product on packing and dispatch, and its results depend on its thread
count. This keeps a block of the result in vector registers and adds terms in one fixed order, so
a row's result does not depend on its batch either. Numba cannot be made to do that from Python
loops, so the block is written as LLVM instructions.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features

from randori.base.kernels import (
    fast_kernel,
    inner,
    kernel,
    lean_kernel,
    llvm_kernel,
    on_demand,
    separate,
    sum_kernel,
)
from randori.base.simd import broadcast, call_llvm
from randori.base.types import Array

_LANES = 16  # LLVM splits a vector of this width to suit processors with narrower registers.
_ROWS, _FEWER_ROWS, _NARROW_ROWS = 6, 4, 8
_STRIP = 64  # Columns enough to keep the multipliers busy with a single row.
_MIN_SPARSE_WIDTH = 256
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Blocks are as large as the registers can hold.
_VECTORS, _NARROW_LANES = (4, 16) if "+avx512f" in _FEATURES else (1, 8)
_PANEL = _VECTORS * _LANES  # Columns of b that one pass down a reads.


def _block(rows: int, vectors: int, lanes: int, ragged: bool) -> Any:
    """Make `block(c, a, b, start, row, column, at)`, which writes one block of a product.

    The block is `rows` by `vectors * lanes`, and its columns of b begin `at` that one. Rows past
    the last of c repeat it, and a ragged block stops at the last column.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        arrays = [
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(4)
        ]
        c, a, b, start = range(4)
        row, column, at = arguments[4:]
        index, int32 = row.type, ir.IntType(32)
        vector = ir.VectorType(ir.FloatType(), lanes)

        def address(which: int, i: Any, j: Any) -> Any:
            kind = signature.args[which]
            return cgutils.get_item_pointer(context, builder, kind, arrays[which], [i, j])

        height, width = cgutils.unpack_tuple(builder, arrays[c].shape)
        depth, _ = cgutils.unpack_tuple(builder, arrays[b].shape)
        start_rows, _ = cgutils.unpack_tuple(builder, arrays[start].shape)
        repeated = builder.icmp_signed("==", start_rows, index(1))
        lane_indices = ir.VectorType(index, lanes)(list(range(lanes)))
        remaining = broadcast(builder, builder.sub(width, column), lanes)
        inside = builder.icmp_signed("<", lane_indices, remaining)

        def load(pointer: Any) -> Any:
            pointer = builder.bitcast(pointer, vector.as_pointer())
            if not ragged:
                return builder.load(pointer, align=4)
            name = f"llvm.masked.load.v{lanes}f32.p0"
            return call_llvm(builder, name, vector, pointer, int32(4), inside, vector(None))

        def store(value: Any, pointer: Any) -> Any:
            pointer = builder.bitcast(pointer, vector.as_pointer())
            if not ragged:
                return builder.store(value, pointer, align=4)
            name = f"llvm.masked.store.v{lanes}f32.p0"
            return call_llvm(builder, name, ir.VoidType(), value, pointer, int32(4), inside)

        last = builder.sub(height, index(1))
        down = [builder.add(row, index(i)) for i in range(rows)]
        down = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in down]
        across, b_columns = (
            [builder.add(first, index(j * lanes)) for j in range(vectors)] for first in (column, at)
        )
        # Begin the sums from `start`, add a column of a times a row of b at a time, and store.
        sums = {}
        for i, j in itertools.product(range(rows), range(vectors)):
            first = load(address(start, builder.select(repeated, index(0), down[i]), across[j]))
            sums[i, j] = cgutils.alloca_once_value(builder, first)
        with cgutils.for_range(builder, depth) as loop:
            right = [load(address(b, loop.index, j)) for j in b_columns]
            for i in range(rows):
                left = broadcast(builder, builder.load(address(a, down[i], loop.index)), lanes)
                for j in range(vectors):
                    terms = left, right[j], builder.load(sums[i, j])
                    name = f"llvm.fmuladd.v{lanes}f32"
                    builder.store(call_llvm(builder, name, vector, *terms), sums[i, j])
        for (i, j), total in sums.items():
            store(builder.load(total), address(c, down[i], across[j]))
        return context.get_dummy_value()

    def block(
        typer: Any, c: Any, a: Any, b: Any, start: Any, row: Any, column: Any, at: Any
    ) -> Any:
        floats = all(array.dtype == types.float32 for array in (c, a, b, start))
        if floats and c.layout == b.layout == start.layout == "C":
            return types.void(c, a, b, start, *[types.intp] * 3), generate
        return None

    def plain(c: Array, a: Array, b: Array, start: Array, row: int, column: int, at: int) -> None:
        down = slice(row, min(row + rows, len(c)))
        width = min(vectors * lanes, c.shape[1] - column)
        across = slice(column, column + width)
        first = start[0 if len(start) == 1 else down, across]
        c[down, across] = first + a[down, : len(b)] @ b[:, at : at + width]

    return llvm_kernel(plain)(block)


_tall_block = _block(_ROWS, _VECTORS, _LANES, ragged=False)
_short_block = _block(_FEWER_ROWS, _VECTORS, _LANES, ragged=False)
_strip = _block(1, _STRIP // _LANES, _LANES, ragged=False)
_narrow_block = _block(_NARROW_ROWS, 1, _NARROW_LANES, ragged=True)


@kernel
def aligned(count: int | np.intp) -> Array:
    """Uninitialised floats that begin on a cache line, so that no vector straddles two."""
    buffer = np.empty(count + 16, np.float32)
    start = -np.intp(buffer.ctypes.data) % 64 // 4
    return buffer[start : start + count]


@separate
@lean_kernel
def multiply(c: Array, a: Array, b: Array, start: Array) -> None:
    """c = a @ b + start, where `start` is one row, or as large as c, or c itself.

    Only `a` may be a transposed view, and the shapes are not checked.
    """
    height, width = c.shape
    done = width - width % _STRIP if height < _FEWER_ROWS else 0
    for column in range(0, done, _STRIP):
        for row in range(height):
            _strip(c, a, b, start, row, column, column)
    _multiply_columns(c, a, b, start, done, width, 0 * done)


@kernel
def packed(b: Array) -> Array:
    """`b`, which may be a transposed view, as the panels that `multiply_packed` reads in order."""
    count = (b.shape[1] + _PANEL - 1) // _PANEL
    panels = aligned(count * len(b) * _PANEL).reshape(count, len(b), _PANEL)
    for i in range(count):
        columns = b[:, i * _PANEL : (i + 1) * _PANEL]
        for k in range(len(b)):
            for j in range(columns.shape[1]):
                panels[i, k, j] = columns[k, j]
    return panels


@lean_kernel
def multiply_packed(c: Array, a: Array, panels: Array, start: Array) -> None:
    """`multiply` by a `packed` b, which pays where b is too large for a core's own cache."""
    for i in range(len(panels)):
        first = i * _PANEL
        _multiply_columns(c, a, panels[i], start, first, min(first + _PANEL, c.shape[1]), first)


@separate
@inner
@sum_kernel
def multiply_thin(c: Array, a: Array, transposed: Array, bias: Array) -> None:
    """c = a @ transposed.T + bias, for a c with too few columns to fill a vector."""
    for column in range(len(transposed)):
        for row in range(len(c)):
            total = np.float32(0)
            for k in range(a.shape[1]):
                total += a[row, k] * transposed[column, k]
            c[row, column] = total + bias[0, column]


@separate
@inner
@lean_kernel
def _multiply_columns(
    c: Array, a: Array, b: Array, start: Array, first: int, end: int, absent: int
) -> None:
    """Write c's columns from `first` to `end`. So many of b's first ones are `absent` from it."""
    height, ragged, row = len(c), end - (end - first) % _PANEL, 0
    while row < height:
        tall = height - row > _FEWER_ROWS and height - row != 2 * _FEWER_ROWS
        for column in range(first, ragged, _PANEL):
            if tall:
                _tall_block(c, a, b, start, row, column, column - absent)
            else:
                _short_block(c, a, b, start, row, column, column - absent)
        row += _ROWS if tall else _FEWER_ROWS
    for column in range(ragged, end, _NARROW_LANES):
        for row in range(0, height, _NARROW_ROWS):
            _narrow_block(c, a, b, start, row, column, column - absent)


@separate
@kernel
def is_worth_skipping(a: Array, width: int) -> bool:
    """Whether `a` has so many zeros that `multiply_sparse` is the quicker, at this width of b."""
    if width < _MIN_SPARSE_WIDTH:
        return False
    flat, nonzeros = a.reshape(a.size), 0
    for i in range(len(flat)):
        nonzeros += flat[i] != 0
    return bool(4 * nonzeros < a.size)


@on_demand
@fast_kernel
def multiply_sparse(c: Array, a: Array, b: Array, start: Array) -> None:
    """`multiply`, skipping the zeros of `a`, as in a board or a one-hot code.

    The other terms are added in the same order, so the result is the same.
    """
    nonzero, factors = np.zeros(len(b) + 4, np.intp), np.zeros(len(b) + 4, np.float32)
    for row in range(len(c)):
        count = 0  # List the row's nonzero entries without a branch, then pad to a multiple of 4.
        for k in range(len(b)):
            nonzero[count], factors[count] = k, a[row, k]
            count += a[row, k] != 0
        for k in range(count, count + 4):
            factors[k] = 0
        sums, first = c[row], start[row if len(start) > 1 else 0]
        if sums.ctypes.data != first.ctypes.data:
            for j in range(len(sums)):
                sums[j] = first[j]
        for k in range(0, count, 4):  # Four at a time, to save on loading and storing the sums.
            b0, b1, b2, b3 = b[nonzero[k]], b[nonzero[k + 1]], b[nonzero[k + 2]], b[nonzero[k + 3]]
            a0, a1, a2, a3 = factors[k], factors[k + 1], factors[k + 2], factors[k + 3]
            for j in range(len(sums)):
                sums[j] = sums[j] + a0 * b0[j] + a1 * b1[j] + a2 * b2[j] + a3 * b3[j]
