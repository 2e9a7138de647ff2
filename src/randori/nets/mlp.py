"""A multilayer perceptron that runs on compiled kernels where it can, and PyTorch elsewhere.

Plain PyTorch is the reference, and tests hold the kernels to its outputs and gradients.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.nets.fused import mlp as fused
from randori.nets.fused.matmul import aligned
from randori.nets.fused.views import View
from randori.nets.network import orthogonal


def _relu_norm(inputs: Tensor) -> Tensor:
    values = inputs.relu()
    return values * (values.square().mean(-1, keepdim=True) + fused.NORM_EPSILON).rsqrt()


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "relu_norm": _relu_norm,
    "elu": nn.functional.elu,
    "gelu": nn.functional.gelu,
    "silu": nn.functional.silu,
}
_FUSED_ACTIVATIONS = {"tanh": fused.TANH, "relu": fused.RELU, "relu_norm": fused.RELU_NORM}

# Weights that fit in one core's cache. Up to here the kernels win.
_MAX_FUSED_WEIGHTS = 200_000
_FIRST_BIAS_NORM = 3.0


class MLP(nn.Module):
    """Linear layers of widths `sizes`, from input to output, with an activation between them.

    All the weights are one flat parameter, laid out as `randori.nets.fused.mlp` describes.
    """

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.activation = activation
        self.allow_fusing = True
        count = sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(sizes))
        self.weights = nn.Parameter(torch.zeros(count, dtype=torch.float32))
        self._sizes = np.array(sizes, np.int64)
        self._view = View("weights")
        self.hidden_width = sum(size + 1 for size in sizes[1:-1])  # Of the kernels' workspace.
        self._fusable = count <= _MAX_FUSED_WEIGHTS and activation in _FUSED_ACTIVATIONS

    def initialise(self, generator: np.random.Generator, zero_last_layer: bool = True) -> None:
        """Make the layers orthogonal, but with `zero_last_layer` leave the last one at zero.

        The first outputs are then zero for any input, so the first policy does not depend on
        observation statistics that have yet to be measured.
        """
        with torch.no_grad():
            self.weights.zero_()
            for matrix, _ in list(self.layers())[: -1 if zero_last_layer else None]:
                matrix.copy_(orthogonal(generator, len(matrix), matrix.shape[1], math.sqrt(2)))
            if self.activation == "relu_norm" and len(self.sizes) > 2:
                # With no bias, the normalisation would hide the size of the inputs.
                _, bias = next(self.layers())
                bias.copy_(orthogonal(generator, 1, len(bias), _FIRST_BIAS_NORM)[0])

    def layers(self, weights: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of each layer's [..., input, output] matrix, and its bias [..., output]."""
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in itertools.pairwise(self.sizes)]
        flat = self.weights if weights is None else weights
        for part, shape in zip(flat.split([a * b for a, b in shapes], -1), shapes, strict=True):
            matrix, bias = part.view(*flat.shape[:-1], *shape).split([shape[0] - 1, 1], -2)
            yield matrix, bias.squeeze(-2)

    @property
    def fused(self) -> bool:
        """Whether the kernels can run this network as it is now."""
        return self.allow_fusing and self._fusable and self._view.of(self) is not None

    def forward(self, inputs: Tensor) -> Tensor:
        """Outputs [..., sizes[-1]] for `inputs` [..., sizes[0]]."""
        if self.fused and inputs.dim() == 2 and inputs.dtype == torch.float32:
            outputs: Tensor = _FusedFunction.apply(inputs, self.weights, self)  # type: ignore[no-untyped-call]
            return outputs
        return self.plain(inputs, self.weights)

    def plain(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """The reference: the same function in ordinary PyTorch operations.

        With `weights` [member, weight] it is several networks, for `inputs` [member, row, ...].
        """
        for depth, (matrix, bias) in enumerate(self.layers(weights)):
            activations = _ACTIVATIONS[self.activation](inputs) if depth else inputs
            if weights.dim() == 1:
                inputs = nn.functional.linear(activations, matrix.T, bias)
            else:
                inputs = torch.baddbmm(bias[:, None], activations, matrix)
        return inputs

    def infer(self, inputs: Array) -> Array:
        """Outputs for float32 `inputs` [row, feature], without gradients."""
        weights = self._view.of(self) if self.allow_fusing and self._fusable else None
        if weights is not None:
            activation = _FUSED_ACTIVATIONS[self.activation]
            return fused.infer(weights, self._sizes, activation, self._checked(inputs))
        with torch.no_grad():
            tensor = torch.from_numpy(inputs).to(self.weights.device)
            return self.plain(tensor, self.weights).cpu().numpy()

    def kernel_arguments(self) -> tuple[Array, Array, int]:
        """The first three arguments of the fused kernels."""
        weights = self._view.of(self)
        assert weights is not None
        return weights, self._sizes, _FUSED_ACTIVATIONS[self.activation]

    def run_kernel(self, inputs: Array) -> tuple[Array, tuple[Array, Array, int, Array, Array]]:
        """The fused outputs, and the arguments with which a backward pass begins."""
        hidden = aligned(len(inputs) * self.hidden_width)
        arguments = (*self.kernel_arguments(), self._checked(inputs), hidden)
        outputs = np.empty((len(inputs), self.sizes[-1]), np.float32)
        fused.forward(*arguments, outputs)
        return outputs, arguments

    def extra_repr(self) -> str:
        return f"{' > '.join(map(str, self.sizes))}, {self.activation}"

    def _checked(self, inputs: Array) -> Array:
        if inputs.ndim != 2 or inputs.shape[1] != self.sizes[0]:
            raise ValueError(f"Expected inputs [row, {self.sizes[0]}], not {inputs.shape}.")
        return np.ascontiguousarray(inputs)


class _FusedFunction(torch.autograd.Function):
    """The kernels behind autograd, so that any loss that is written in PyTorch gains from them."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weights: Tensor, mlp: MLP) -> Tensor:
        context.save_for_backward(inputs, weights)
        outputs, context.arguments = mlp.run_kernel(inputs.detach().numpy())
        context.mlp = mlp
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(context: Any, output_grads: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weights = context.saved_tensors
        if torch.is_grad_enabled():  # A second derivative will follow, and needs a real graph.
            wanted = [tensor for tensor in (inputs, weights) if tensor.requires_grad]
            outputs = context.mlp.plain(inputs, weights)
            grads = iter(torch.autograd.grad(outputs, wanted, output_grads, create_graph=True))
            return next(grads) if inputs.requires_grad else None, next(grads, None), None
        weight_grads = torch.zeros_like(weights)
        input_grads = inputs.new_empty(inputs.shape if inputs.requires_grad else (0, 0))
        all_grads = output_grads.contiguous(), weight_grads, input_grads
        fused.backward(*context.arguments, *(each.numpy() for each in all_grads))
        return input_grads if inputs.requires_grad else None, weight_grads, None


def gradient_of(parameter: nn.Parameter) -> Array:
    """A CPU parameter's gradient, as an array that kernels can add to."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad.numpy()
