"""SIMD vectors of float32 for kernels, where a loop is too short for LLVM to vectorise it.

A vector has +, -, * and / with another or with a number, and `>` gives 1 or 0 in each lane. Sums
are added in one fixed order. When nothing is compiled, a vector is a NumPy array.

The kernel cache does not see a change to the operators, so raise its `_FORMAT` with one.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import lower_builtin, models, register_model, type_callable

from randori.base.kernels import lean_inline, llvm_kernel
from randori.base.types import Array

LANES = 8
Vector: TypeAlias = Any

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    """Numba's type for a vector."""


_VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _shuffled(builder: Any, vector: Any, lanes: Any) -> Any:
    order = ir.VectorType(_INT32, len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector, order)


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """Generate a vector that has `value` in all its lanes."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT32(0))
    return _shuffled(builder, first, [0] * lanes)


def _as_vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The `arguments`, with each number repeated in all the lanes."""
    return [
        value
        if kind == _VECTOR
        else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _define(operation: Callable[..., Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    @type_callable(operation)  # type: ignore[untyped-decorator]
    def typer(context: Any) -> Any:
        return lambda left, right: _VECTOR if _VECTOR in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_as_vectors(context, builder, signature, arguments))

    for kinds in (_VECTOR, _VECTOR), (_VECTOR, types.Number), (types.Number, _VECTOR):
        lower_builtin(operation, *kinds)(generate)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
_define(operator.gt, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), _FLOATS))


@llvm_kernel(lambda value: np.full(LANES, value, np.float32))
def full(typer: Any, value: Any) -> Any:
    """A vector with `value` in every lane."""
    return _VECTOR(value), lambda *arguments: _as_vectors(*arguments)[0]


@llvm_kernel(lambda: np.arange(LANES, dtype=np.float32))
def lane_numbers(typer: Any) -> Any:
    """The vector 0, 1, 2 and so on."""
    return _VECTOR(), lambda *_: _FLOATS(list(map(float, range(LANES))))


def _load_up_to(builder: Any, pointer: Any, count: Any, lanes: int) -> Any:
    """Generate a vector of the floats at `pointer`, which reads no more than `count` of them."""
    vector = ir.VectorType(ir.FloatType(), lanes)
    pointer = builder.bitcast(pointer, vector.as_pointer())
    numbers = ir.VectorType(_INT32, lanes)(list(range(lanes)))
    inside = builder.icmp_signed("<", numbers, broadcast(builder, count, lanes))
    name = f"llvm.masked.load.v{lanes}f32.p0"
    return call_llvm(builder, name, vector, pointer, _INT32(4), inside, vector(None))


def _plain_load_fields(records: Array, first: int) -> tuple[Array, ...]:
    part = records[first : first + LANES]
    fields = [part[name].astype(np.float32) for name in part.dtype.names or ()]
    return tuple(np.pad(each, (0, LANES - len(part))) for each in fields)


@llvm_kernel(_plain_load_fields)
def load_fields(typer: Any, records: Any, first: Any) -> Any:
    """A vector for each field of the `records` from `first` on, with 0 past the last record.

    The fields are float32 or int32.
    """
    kinds = [kind for _, kind in records.dtype.members]
    stride = len(kinds)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(records)(context, builder, arguments[0])
        pointer = builder.gep(array.data, [arguments[1]])
        left = builder.trunc(builder.sub(array.nitems, arguments[1]), _INT32)
        words = _load_up_to(builder, pointer, builder.mul(left, _INT32(stride)), LANES * stride)
        fields = []
        for offset, kind in enumerate(kinds):
            field = _shuffled(builder, words, range(offset, LANES * stride, stride))
            if kind == types.int32:
                integers = builder.bitcast(field, ir.VectorType(_INT32, LANES))
                field = builder.sitofp(integers, _FLOATS)
            fields.append(field)
        return context.make_tuple(builder, signature.return_type, fields)

    if records.layout == "C" and set(kinds) <= {types.float32, types.int32}:
        return UniTuple(_VECTOR, stride)(records, types.intp), generate
    return None


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _FLOATS.as_pointer())


@llvm_kernel(lambda values, first: values[first : first + LANES].copy())
def load(typer: Any, values: Any, first: Any) -> Any:
    """The vector at `first` in flat float32 `values`, whose length is `padded`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments), align=4)

    return _VECTOR(types.float32[::1], types.intp), generate


@llvm_kernel(lambda values, first, vector: np.copyto(values[first : first + LANES], vector))
def store(typer: Any, values: Any, first: Any, vector: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(types.float32[::1], types.intp, _VECTOR), generate


def padded(count: int) -> int:
    """`count`, rounded up to whole vectors."""
    return math.ceil(count / LANES) * LANES


@llvm_kernel(np.where)
def where(typer: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where `condition` is not 0, and elsewhere `other`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        condition, *choices = _as_vectors(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered("!=", condition, _FLOATS(None)), *choices)

    return _VECTOR(condition, chosen, other), generate


@lean_inline
def maximum(left: Vector, right: Vector) -> Vector:
    """The greater in each lane."""
    return where(left > right, left, right)


def _folded(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """All the lanes combined."""
    for bit in reversed(range(int(math.log2(LANES)))):
        distance = 2**bit
        vector = combine(vector, _shuffled(builder, vector, [i ^ distance for i in range(LANES)]))
    return builder.extract_element(vector, _INT32(0))


@llvm_kernel(np.sum)
def total(typer: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _folded(builder, arguments[0], builder.fadd)

    return types.float32(_VECTOR), generate


def _extreme(comparison: str) -> Callable[..., Any]:
    """Make a function of a vector, which gives the lane that wins every such comparison."""

    def extreme(typer: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def winner(left: Any, right: Any) -> Any:
                return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)

            return _folded(builder, arguments[0], winner)

        return types.float32(_VECTOR), generate

    return extreme


# Of a vector's lanes, none of which may be NaN.
greatest = llvm_kernel(np.max)(_extreme(">"))
least = llvm_kernel(np.min)(_extreme("<"))


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Generate a call to one of LLVM's own functions."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)
