"""Compiled forward and backward passes of an LSTM or a GRU over packed sequences.

Rows are packed as `randori.nets.network.Inputs` describes, so there is no padding to compute or
to mask. `first` [feature + 1, gates] acts on the input and `second` [size + 1, gates] on the
previous output; each ends with its bias. The gates are in PyTorch's order. `d_x` is the loss's
gradient in `x`.
"""

from typing import NamedTuple

import numpy as np

from randori.base.kernels import fast_kernel, inner, kernel
from randori.base.types import Array
from randori.nets.fused.matmul import aligned, multiply, multiply_packed, packed
from randori.nets.fused.mlp import tanh

_TILE = 128
_HALF, _ONE = np.float32(0.5), np.float32(1)


class Tape(NamedTuple):
    """The activations that the forward pass keeps for the backward one. Each is [row, ...]."""

    gates: Array  # After their activations.
    before: Array  # The previous output.
    extra: Array  # An LSTM's previous cell, or a GRU's recurrent term of its candidate.
    after: Array  # The memory after the row: its output, and then an LSTM's cell.


@inner
@fast_kernel
def _sigmoid(x: np.float32) -> np.float32:
    return _HALF + _HALF * tanh(_HALF * x)


@inner
@kernel
def _empty(rows: int | np.intp, columns: int | np.intp) -> Array:
    return aligned(np.intp(rows * columns)).reshape(rows, columns)


@inner
@kernel
def _copy(into: Array, values: Array) -> None:
    for j in range(len(into)):
        into[j] = values[j]


@inner
@fast_kernel
def _lstm_step(gates: Array, recurrent: Array, cell: Array, after: Array) -> None:
    """c' = f * c + i * g and h' = o * tanh(c'), for one row."""
    size = len(cell)
    for j in range(4 * size):
        gates[j] += recurrent[j]
    both, g, o = gates[: 2 * size], gates[2 * size : 3 * size], gates[3 * size :]
    for j in range(2 * size):
        both[j] = _sigmoid(both[j])
    f, new_cell = both[size:], after[size:]
    for j in range(size):
        g[j] = tanh(g[j])
        new_cell[j] = f[j] * cell[j] + both[j] * g[j]
    for j in range(size):
        o[j] = _sigmoid(o[j])
        after[j] = o[j] * tanh(new_cell[j])


@inner
@fast_kernel
def _lstm_grads(
    gates: Array, cell: Array, after: Array, d_output: Array, d_cell: Array, grads: Array
) -> None:
    """Write the `grads` in the gates' inputs, and move `d_cell` back by one step."""
    size = len(cell)
    f, g, o, new_cell = gates[size:], gates[2 * size :], gates[3 * size :], after[size:]
    d_f, d_g, d_o = grads[size:], grads[2 * size :], grads[3 * size :]
    for j in range(size):
        squashed = tanh(new_cell[j])
        d_o[j] = d_output[j] * squashed * o[j] * (_ONE - o[j])
        d_cell[j] += d_output[j] * o[j] * (_ONE - squashed * squashed)
    for j in range(size):
        grads[j] = d_cell[j] * g[j] * gates[j] * (_ONE - gates[j])
        d_g[j] = d_cell[j] * gates[j] * (_ONE - g[j] * g[j])
    for j in range(size):
        d_f[j] = d_cell[j] * cell[j] * f[j] * (_ONE - f[j])
        d_cell[j] *= f[j]


@inner
@fast_kernel
def _gru_step(gates: Array, recurrent: Array, before: Array, term: Array, after: Array) -> None:
    """n = tanh(input term + r * recurrent term) and h' = n + z * (h - n), for one row."""
    size = len(before)
    for j in range(2 * size):
        gates[j] = _sigmoid(gates[j] + recurrent[j])
    _copy(term, recurrent[2 * size :])
    z, n = gates[size:], gates[2 * size :]
    for j in range(size):
        n[j] = tanh(n[j] + gates[j] * term[j])
        after[j] = n[j] + z[j] * (before[j] - n[j])


@inner
@fast_kernel
def _gru_grads(
    gates: Array, before: Array, term: Array, d_output: Array, grads: Array, d_recurrent: Array
) -> None:
    """Write the gradients in both terms of the gates. `d_output` keeps what passes straight on."""
    size = len(before)
    z, n, d_z, d_n = gates[size:], gates[2 * size :], grads[size:], grads[2 * size :]
    for j in range(size):
        d_n[j] = d_output[j] * (_ONE - z[j]) * (_ONE - n[j] * n[j])
        d_z[j] = d_output[j] * (before[j] - n[j]) * z[j] * (_ONE - z[j])
    d_term = d_recurrent[2 * size :]
    for j in range(size):
        grads[j] = d_n[j] * term[j] * gates[j] * (_ONE - gates[j])
        d_term[j] = d_n[j] * gates[j]
        d_output[j] *= z[j]
    _copy(d_recurrent[: 2 * size], grads)


@kernel
def forward(first: Array, second: Array, inputs: Array, memory: Array, counts: Array) -> Tape:
    """Run over `inputs` [row, feature], from `memory` [sequence, ...]."""
    rows, size, width = len(inputs), len(second) - 1, second.shape[1]
    is_lstm = width == 4 * size
    gates, before, extra = _empty(rows, width), _empty(rows, size), _empty(rows, size)
    after, recurrent = _empty(rows, memory.shape[1]), _empty(counts[0], width)
    # The input terms of all time steps are one product. Only the recurrent ones need the loop.
    multiply(gates, inputs, first[:-1], first[-1:])
    start, previous = 0, memory
    panels = packed(second[:-1] if len(counts) > 1 else second[:0])
    for count in counts:
        for k in range(count):
            _copy(before[start + k], previous[k])
        if len(counts) > 1:
            multiply_packed(recurrent[:count], before[start : start + count], panels, second[-1:])
        else:
            multiply(recurrent, before, second[:-1], second[-1:])
        for k in range(count):
            row = start + k
            if is_lstm:
                _copy(extra[row], previous[k, size:])
                _lstm_step(gates[row], recurrent[k], extra[row], after[row])
            else:
                _gru_step(gates[row], recurrent[k], before[row], extra[row], after[row])
        previous = after[start : start + count]
        start += count
    return Tape(gates, before, extra, after)


@kernel
def backward(
    first: Array,
    second: Array,
    inputs: Array,
    counts: Array,
    tape: Tape,
    output_gradient: Array,
    first_gradient: Array,
    second_gradient: Array,
    input_gradient: Array,
) -> None:
    """Add to the two weights' gradients, and write `input_gradient` unless it has no rows.

    The last columns of `output_gradient` [row, ...] are the gradient in each row's output.
    """
    gates, before, extra, after = tape
    rows, size, width = len(inputs), len(second) - 1, second.shape[1]
    is_lstm = width == 4 * size
    grads = _empty(rows, width)
    d_recurrent = grads if is_lstm else _empty(rows, width)
    d_output = np.zeros((counts[0], size), np.float32)
    d_cell = np.zeros((counts[0], size), np.float32)
    zeros = np.zeros((1, max(size, len(first))), np.float32)
    transposed = packed(second[:-1].T)
    end = rows
    for time in range(len(counts) - 1, -1, -1):
        count = counts[time]
        start = end - count
        for k in range(count):
            row, total = start + k, d_output[k]
            given = output_gradient[row, output_gradient.shape[1] - size :]
            for j in range(size):
                total[j] += given[j]
            if is_lstm:
                _lstm_grads(gates[row], extra[row], after[row], total, d_cell[k], grads[row])
            else:
                _gru_grads(gates[row], before[row], extra[row], total, grads[row], d_recurrent[row])
        if time:  # Carry the gradient through the recurrent weights to the previous output.
            carried = d_output[:count]
            multiply_packed(
                carried, d_recurrent[start:end], transposed, zeros if is_lstm else carried
            )
        end = start
    # With every row's gate gradients known, each weight gradient is one product.
    _add_layer_gradient(first_gradient, inputs, grads)
    _add_layer_gradient(second_gradient, before, d_recurrent)
    if len(input_gradient):
        multiply_packed(input_gradient, grads, packed(first[:-1].T), zeros)


@inner
@kernel
def _add_layer_gradient(gradient: Array, inputs: Array, grads: Array) -> None:
    ones = np.ones((1, _TILE), np.float32)
    for top in range(0, len(inputs), _TILE):
        tile = slice(top, top + _TILE)
        multiply_packed(gradient[:-1], inputs[tile].T, packed(grads[tile]), gradient[:-1])
        multiply(gradient[-1:], ones, grads[tile], gradient[-1:])
