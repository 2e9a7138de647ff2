"""Compiled forward and backward passes of a multilayer perceptron.

`sizes` holds the widths from input to output. `weights` is flat: each layer in turn is an
[input, output] matrix followed by its bias. `hidden` is a flat workspace in which the forward pass
leaves each hidden layer's activations [row, width] for the backward pass, and after them
all the factors [layer, row] by which any normalisation scaled them.
"""

import numpy as np

from randori.base.kernels import (
    fast_kernel,
    inner,
    kernel,
    lean_kernel,
    on_demand,
    separate,
    sum_kernel,
)
from randori.base.reshaping import flattened, matrix_at
from randori.base.types import Array
from randori.nets.fused.matmul import (
    aligned,
    is_worth_skipping,
    multiply,
    multiply_sparse,
    multiply_thin,
)

TANH, RELU, RELU_NORM = 0, 1, 2
NORM_EPSILON = 1e-4  # Added to the mean square.

_TILE = 64  # Rows that go through all the layers together, and so stay in the first-level cache.
_THIN = 3  # Outputs so few that a product is quicker with its matrix transposed.

# tanh(x) / x is P(x²) / Q(x²) to a relative error of 2e-8, fitted by minimax on [0, 9]. Beyond 9,
# tanh is 1 in float32.
_P = tuple(map(np.float32, (1, 0.133839803, 0.00349899612, 2.06612634e-05, 1.34198232e-08)))
_Q = tuple(map(np.float32, (1, 0.467173018, 0.0258902066, 0.000329103845, 7.80472987e-07)))
_SATURATED = np.float32(9)
_ONE = np.float32(1)
_NOTHING = np.zeros(0, np.float32)


@inner
@fast_kernel
def tanh(x: np.float32) -> np.float32:
    """tanh without branches or calls, so that a loop over it is vectorised. NaN stays NaN."""
    x = _SATURATED if x > _SATURATED else x
    x = -_SATURATED if x < -_SATURATED else x
    z = x * x
    numerator = _P[0] + z * (_P[1] + z * (_P[2] + z * (_P[3] + z * _P[4])))
    denominator = _Q[0] + z * (_Q[1] + z * (_Q[2] + z * (_Q[3] + z * _Q[4])))
    return x * numerator / denominator


@separate
@fast_kernel
def activate(values: Array, activation: int) -> None:
    """Apply the activation to flat `values` in place. NaN stays NaN."""
    if activation != TANH:
        for i in range(len(values)):
            values[i] *= np.float32(values[i] > 0)  # A choice would become a slow, masked store.
        return
    for i in range(len(values)):
        values[i] = tanh(values[i])


@separate
@inner
@fast_kernel
def _chain_activation(gradient: Array, activations: Array, activation: int) -> None:
    if activation != TANH:
        for i in range(len(gradient)):
            gradient[i] *= np.float32(activations[i] > 0)
        return
    for i in range(len(gradient)):
        gradient[i] *= _ONE - activations[i] * activations[i]


@on_demand
@inner
@sum_kernel
def _normalise(values: Array, scales: Array) -> None:
    """Scale each row of `values` to a root mean square of 1, and write its factor in `scales`."""
    for row in range(len(values)):
        total = np.float32(0)
        for i in range(values.shape[1]):
            total += values[row, i] * values[row, i]
        scale = _ONE / np.sqrt(total / np.float32(values.shape[1]) + np.float32(NORM_EPSILON))
        scales[row] = scale
        for i in range(values.shape[1]):
            values[row, i] *= scale


@on_demand
@inner
@sum_kernel
def _chain_normalisation(gradient: Array, values: Array, scales: Array) -> None:
    for row in range(len(values)):
        total = np.float32(0)
        for i in range(values.shape[1]):
            total += gradient[row, i] * values[row, i]
        mean, scale = total / np.float32(values.shape[1]), scales[row]
        for i in range(values.shape[1]):
            gradient[row, i] = scale * (gradient[row, i] - mean * values[row, i])


@inner
@lean_kernel
def hidden_width(sizes: Array) -> int:
    """How many floats of `hidden` a row needs."""
    total = 0
    for layer in range(1, len(sizes) - 1):
        total += sizes[layer] + 1
    return total


@separate
@inner
@lean_kernel
def _transpose(transposed: Array, matrix: Array) -> None:
    for j in range(len(transposed)):
        for i in range(len(matrix)):
            transposed[j, i] = matrix[i, j]


@separate
@kernel
def forward(
    weights: Array, sizes: Array, activation: int, inputs: Array, hidden: Array, outputs: Array
) -> None:
    """Write `outputs` [row, sizes[-1]] for `inputs` [row, sizes[0]].

    If `hidden` is empty, nothing is kept, and each tile uses the same small workspace.
    """
    held_rows = len(inputs) if len(hidden) else min(len(inputs), _TILE)
    workspace = hidden if len(hidden) else aligned(held_rows * hidden_width(sizes))
    thin = np.empty((sizes[-1] if sizes[-1] <= _THIN else 0, sizes[-2]), np.float32)
    _forward(weights, sizes, activation, inputs, workspace, held_rows, thin, outputs)


@separate
@inner
@lean_kernel
def _forward(
    weights: Array,
    sizes: Array,
    activation: int,
    inputs: Array,
    workspace: Array,
    held_rows: int,
    thin: Array,
    outputs: Array,
) -> None:
    """`forward`, given room for so many rows' activations and a thin last layer's transpose."""
    rows = len(inputs)
    layers = len(sizes) - 1
    keeps_hidden = held_rows == rows
    last = len(weights) - (sizes[-2] + 1) * sizes[-1]
    _transpose(thin, matrix_at(weights, last, sizes[-2], sizes[-1]))
    scales = workspace[held_rows * (hidden_width(sizes) - layers + 1) :]
    for top in range(0, rows, _TILE):
        tile = min(_TILE, rows - top)
        below = inputs[top : top + tile]  # Each layer reads `below` and writes `above`.
        weight_offset = hidden_offset = np.intp(0)
        for layer in range(layers):
            fan_in, fan_out = sizes[layer], sizes[layer + 1]
            matrix = matrix_at(weights, weight_offset, fan_in + 1, fan_out)
            if layer == layers - 1:
                above = outputs[top : top + tile]
            else:
                start = hidden_offset + (top * fan_out if keeps_hidden else 0)
                above = matrix_at(workspace, start, tile, fan_out)
            if layer == layers - 1 and len(thin):
                multiply_thin(above, below, thin, matrix[fan_in:])
            elif layer == 0 and is_worth_skipping(below, fan_out):
                multiply_sparse(above, below, matrix[:fan_in], matrix[fan_in:])
            else:
                multiply(above, below, matrix[:fan_in], matrix[fan_in:])
            if layer < layers - 1:
                activate(flattened(above), activation)
                if activation == RELU_NORM:
                    _normalise(above, scales[layer * held_rows + (top if keeps_hidden else 0) :])
            below = above
            weight_offset += matrix.size
            hidden_offset += held_rows * fan_out


def infer(weights: Array, sizes: Array, activation: int, inputs: Array) -> Array:
    """The outputs of `forward`, with nothing kept."""
    outputs = np.empty((len(inputs), sizes[-1]), np.float32)
    forward(weights, sizes, activation, inputs, _NOTHING, outputs)
    return outputs


@separate
@kernel
def backward(
    weights: Array,
    sizes: Array,
    activation: int,
    inputs: Array,
    hidden: Array,
    output_gradient: Array,
    weight_gradient: Array,
    input_gradient: Array,
) -> None:
    """Add to `weight_gradient`, and write `input_gradient`. Either may be empty, if unwanted."""
    widest = np.intp(0)
    for layer in range(len(sizes) - 1):
        widest = max(widest, sizes[layer])
    is_thin = sizes[-1] <= _THIN and len(weight_gradient) > 0
    workspaces = (
        aligned(len(weights)),
        aligned(2 * _TILE * widest),
        np.ones((1, _TILE), np.float32),
        np.zeros((1, widest), np.float32),
        np.zeros((sizes[-1] if is_thin else 0, sizes[-2]), np.float32),
    )
    gradients = output_gradient, weight_gradient, input_gradient
    _backward(weights, sizes, activation, inputs, hidden, gradients, workspaces)


@separate
@inner
@lean_kernel
def _backward(
    weights: Array,
    sizes: Array,
    activation: int,
    inputs: Array,
    hidden: Array,
    gradients: tuple[Array, ...],
    workspaces: tuple[Array, ...],
) -> None:
    output_gradient, weight_gradient, input_gradient = gradients
    # Layers take turns with the halves of `scratch`. A thin last layer's gradient is gathered
    # transposed in `thin`, and added at the end.
    transposed, scratch, ones, zeros, thin = workspaces
    rows = len(inputs)
    layers = len(sizes) - 1
    # Transpose each matrix through which a gradient must pass, once for all the tiles.
    all_hidden = weight_offset = np.intp(0)
    for layer in range(layers):
        fan_in, fan_out = sizes[layer], sizes[layer + 1]
        if layer > 0 or len(input_gradient):
            matrix = matrix_at(weights, weight_offset, fan_in, fan_out)
            _transpose(matrix_at(transposed, weight_offset, fan_out, fan_in), matrix)
        weight_offset += (fan_in + 1) * fan_out
        all_hidden += rows * fan_in if layer > 0 else 0

    for top in range(0, rows, _TILE):
        tile = min(_TILE, rows - top)
        # `above` is the gradient in a layer's outputs, and `below` that in its inputs.
        above = output_gradient[top : top + tile]
        weight_offset, hidden_offset = np.intp(len(weights)), all_hidden
        for layer in range(layers - 1, -1, -1):
            fan_in, fan_out = sizes[layer], sizes[layer + 1]
            weight_offset -= (fan_in + 1) * fan_out
            if layer > 0:
                hidden_offset -= rows * fan_in
                activations = matrix_at(hidden, hidden_offset + top * fan_in, tile, fan_in)
                below = matrix_at(scratch, layer % 2 * (len(scratch) // 2), tile, fan_in)
            else:
                activations = inputs[top : top + tile]
                below = input_gradient[top : top + tile]
            if len(weight_gradient):  # The gradients of the matrix, and then of the bias.
                matrix = matrix_at(weight_gradient, weight_offset, fan_in + 1, fan_out)
                if layer == layers - 1 and len(thin):
                    multiply(thin, above[:tile].T, activations, thin)
                elif layer == 0 and is_worth_skipping(activations, fan_out):
                    multiply_sparse(matrix[:fan_in], activations.T, above, matrix[:fan_in])
                else:
                    multiply(matrix[:fan_in], activations.T, above, matrix[:fan_in])
                multiply(matrix[fan_in:], ones, above, matrix[fan_in:])
            # Pass the gradient back through the matrix and the activation.
            if len(below):
                multiply(below, above, matrix_at(transposed, weight_offset, fan_out, fan_in), zeros)
            if layer > 0:
                if activation == RELU_NORM:
                    scales = hidden[all_hidden + (layer - 1) * rows + top :]
                    _chain_normalisation(below, activations, scales)
                _chain_activation(flattened(below), flattened(activations), activation)
            above = below
    last = len(weights) - (sizes[-2] + 1) * sizes[-1]
    for j in range(len(thin)):
        for i in range(sizes[-2]):
            weight_gradient[last + i * len(thin) + j] += thin[j, i]
