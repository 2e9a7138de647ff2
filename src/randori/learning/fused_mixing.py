"""QMIX's mixing network and its gradient, as kernels. `Mixer.mix` has the plain form.

A row of `outputs`, from the hypernetwork, is w1 [slot, unit], b1 [unit], w2 [unit] and b2.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from randori.base.kernels import sum_kernel
from randori.base.types import Array
from randori.maths.elementary import exponentiate

_ZERO, _ONE = np.float32(0), np.float32(1)


class FusedMixing(torch.autograd.Function):
    """The team's Q-values [row] = |w2| . elu(|w1| q + b1) + b2, for `q_values` [row, slot]."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, q_values: Tensor) -> Tensor:
        arrays = [np.ascontiguousarray(each.numpy(force=True)) for each in (outputs, q_values)]
        rows, slots = q_values.shape
        hidden, derivatives = np.empty((2, rows, (outputs.shape[1] - 1) // (slots + 2)), np.float32)
        team_qs = np.empty(rows, np.float32)
        _forward(arrays[0], arrays[1], hidden, derivatives.reshape(-1), team_qs)
        context.arrays = *arrays, hidden, derivatives
        return torch.from_numpy(team_qs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, team_grads: Tensor) -> tuple[Tensor, Tensor]:
        outputs, q_values, hidden, derivatives = context.arrays
        output_grads, q_grads = np.empty_like(outputs), np.empty_like(q_values)
        given = team_grads.contiguous().numpy()
        _backward(outputs, q_values, hidden, derivatives, given, output_grads, q_grads)
        return torch.from_numpy(output_grads), torch.from_numpy(q_grads)


@sum_kernel
def _forward(
    outputs: Array, q_values: Array, hidden: Array, derivatives: Array, team_qs: Array
) -> None:
    """Write the `hidden` units [row, unit], the ELU's flat `derivatives` there, and `team_qs`."""
    slots, units = q_values.shape[1], hidden.shape[1]
    for row in range(len(outputs)):
        own = hidden[row]
        b1 = outputs[row, slots * units :]
        own_derivatives = derivatives[row * units :]
        for unit in range(units):
            own[unit] = b1[unit]
        for slot in range(slots):
            w1, q_value = outputs[row, slot * units :], q_values[row, slot]
            for unit in range(units):
                own[unit] += abs(w1[unit]) * q_value
        for unit in range(units):
            own_derivatives[unit] = _ZERO if own[unit] > 0 else own[unit]
    # elu(x) = max(x, 0) + exp(min(x, 0)) - 1, and its derivative is that exponential.
    exponentiate(derivatives)
    for row in range(len(outputs)):
        own = hidden[row]
        w2 = outputs[row, (slots + 1) * units :]
        own_derivatives = derivatives[row * units :]
        total = w2[units]  # b2
        for unit in range(units):
            own[unit] = own[unit] if own[unit] > 0 else own_derivatives[unit] - _ONE
            total += abs(w2[unit]) * own[unit]
        team_qs[row] = total


@sum_kernel
def _backward(
    outputs: Array,
    q_values: Array,
    hidden: Array,
    derivatives: Array,
    team_grads: Array,
    output_grads: Array,
    q_grads: Array,
) -> None:
    """Write the gradients in `outputs` and `q_values`, from the last layer to the first."""
    slots, units = q_values.shape[1], hidden.shape[1]
    for row in range(len(outputs)):
        grad = team_grads[row]
        w2 = outputs[row, (slots + 1) * units :]
        b1_grads = output_grads[row, slots * units :]
        w2_grads = b1_grads[units:]
        w2_grads[units] = grad  # b2
        for unit in range(units):
            w2_grads[unit] = grad * hidden[row, unit] * np.sign(w2[unit])
        for unit in range(units):
            b1_grads[unit] = grad * abs(w2[unit]) * derivatives[row, unit]
        for slot in range(slots):
            w1, w1_grads = outputs[row, slot * units :], output_grads[row, slot * units :]
            q_value = q_values[row, slot]
            total = _ZERO
            for unit in range(units):
                w1_grads[unit] = b1_grads[unit] * q_value * np.sign(w1[unit])
                total += b1_grads[unit] * abs(w1[unit])
            q_grads[row, slot] = total
