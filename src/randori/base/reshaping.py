"""Views of contiguous arrays in another shape, for kernels' inner loops.

Numba's `reshape` calls a general routine, which costs as much as a small product. These check
nothing, and do not keep their array alive, so they are for the arguments of a `lean_kernel`.
"""

from typing import Any

from numba.core import types
from numba.np.arrayobj import populate_array

from randori.base.kernels import llvm_kernel


@llvm_kernel(
    lambda flat, start, rows, columns: flat[start:][: rows * columns].reshape(rows, columns)
)
def matrix_at(typer: Any, flat: Any, start: Any, rows: Any, columns: Any) -> Any:
    """The matrix [rows, columns] that begins at `start` in `flat`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(flat)(context, builder, arguments[0])
        data = builder.gep(source.data, [arguments[1]])
        strides = builder.mul(arguments[3], source.itemsize), source.itemsize
        view = context.make_array(signature.return_type)(context, builder)
        return populate_array(view, data, arguments[2:], strides, source.itemsize, None)._getvalue()

    if flat.layout == "C":
        return flat.copy(ndim=2)(flat, *[types.intp] * 3), generate
    return None


@llvm_kernel(lambda array: array.reshape(array.size))
def flattened(typer: Any, array: Any) -> Any:
    """`array` with one axis."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        view = context.make_array(signature.return_type)(context, builder)
        shape, strides = [source.nitems], [source.itemsize]
        return populate_array(view, source.data, shape, strides, source.itemsize, None)._getvalue()

    return (array.copy(ndim=1)(array), generate) if array.layout == "C" else None
