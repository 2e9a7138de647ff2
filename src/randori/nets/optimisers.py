"""Optimisers with gradient clipping, over one flat buffer.

`torch.optim` takes a second to import, and on a small network its step costs more than the fused
forward and backward passes together.
"""

import abc
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from randori.base.errors import DivergedError
from randori.base.kernels import either_way, fast_kernel, inner, sum_kernel
from randori.base.types import Array, State

_FIRST_DECAY, _SECOND_DECAY, _EPSILON = 0.9, 0.999, 1e-5
_TINY = np.float32(1e-30)
_LARGEST_NORM = 1e19  # Its square is the largest float32.


class StepConfig(NamedTuple):
    """How to take a step. The weights shrink by `lr * weight_decay`, apart from the gradient."""

    lr: float
    max_norm: float
    momentum: float = _FIRST_DECAY
    weight_decay: float = 0.0


class Optimiser(abc.ABC):
    """The parameters and their gradients become views of its buffers, so move a network to its
    device first.
    """

    _moment_names: tuple[str, ...]

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        # Each parameter begins on a cache line. The gaps have no gradient, and stay zero.
        lengths = [-(-parameter.numel() // 16) * 16 for parameter in parameters]
        self._weights = parameters[0].detach().new_zeros(sum(lengths))
        self._gradient = torch.zeros_like(self._weights)
        self._moments = {name: torch.zeros_like(self._weights) for name in self._moment_names}
        self.steps, self._was_confined = 0, False
        self._views: list[tuple[nn.Parameter, torch.Tensor]] = []
        for index, parameter in enumerate(parameters):
            start = sum(lengths[:index])
            part = slice(start, start + parameter.numel())
            self._weights[part] = parameter.detach().flatten()
            parameter.data = self._weights[part].view_as(parameter)
            parameter.grad = self._gradient[part].view_as(parameter)
            self._views.append((parameter, parameter.grad))

    def zero_gradient(self) -> None:
        """Forget the gradient so far."""
        self._gradient.zero_()

    def grads(self, loss: torch.Tensor) -> Sequence[torch.Tensor | None]:
        """The gradient of `loss` in each parameter. Several threads may ask at once."""
        return torch.autograd.grad(loss, [each for each, _ in self._views], allow_unused=True)

    def set_gradient(self, parts: Iterable[Sequence[torch.Tensor | None]]) -> None:
        """Make the gradient the sum of these `slopes`, in order."""
        self.zero_gradient()
        for part in parts:
            for (_, view), grads in zip(self._views, part, strict=True):
                if grads is not None:
                    view += grads

    def freeze(self, free: Mapping[nn.Parameter, torch.Tensor]) -> None:
        """Let the coming step move only the entries at which `free` is true."""
        self._was_confined = True
        for parameter, view in self._views:
            place = view.storage_offset()
            momentum = self._moments[self._moment_names[0]][place : place + view.numel()]
            for each in (parameter.grad, momentum.view_as(view)):
                if each is not None:
                    each.mul_(free.get(parameter, 0))

    def release(self) -> None:
        """Begin afresh if steps have been confined.

        The other entries' gradients were taken for 0, so Adam would now move them far too fast.
        """
        if self._was_confined:
            self.steps, self._was_confined = 0, False
            for moment in self._moments.values():
                moment.zero_()

    def step(
        self,
        lr: float,
        max_norm: float | None,
        momentum: float = _FIRST_DECAY,
        weight_decay: float = 0.0,
    ) -> float:
        """Take one step, and return the gradient's norm before it was clipped."""
        for parameter, view in self._views:
            if parameter.grad is not view:  # PyTorch's zero_grad() lets go of it.
                parameter.grad = (
                    view.zero_() if parameter.grad is None else view.copy_(parameter.grad)
                )
        norm = self._step(
            StepConfig(float(lr), float(max_norm or math.inf), float(momentum), float(weight_decay))
        )
        self.count(np.array([norm]))
        return norm

    def count(self, norms: Array) -> None:
        """Note steps whose gradients had these `norms`. One that is not finite moved nothing."""
        self.steps += int(np.isfinite(norms).sum())
        if not np.isfinite(norms).all():
            raise DivergedError("a gradient")

    def _step(self, stride: StepConfig) -> float:
        norm = float(torch.linalg.vector_norm(self._gradient))
        if math.isfinite(norm):
            if norm > stride.max_norm:
                self._gradient.mul_(stride.max_norm / norm)
            if stride.weight_decay:
                self._weights.mul_(1 - stride.lr * stride.weight_decay)
            self._move(stride)
        return norm

    def state(self) -> State:
        """The moments and the step count."""
        moments = {name: each.numpy(force=True).copy() for name, each in self._moments.items()}
        return {"steps": self.steps, "confined": self._was_confined, **moments}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.steps, self._was_confined = state["steps"], state.get("confined", False)
        for name, moment in self._moments.items():
            moment.copy_(torch.from_numpy(state[name]))

    @abc.abstractmethod
    def _move(self, stride: StepConfig) -> None:
        """Update the moments, and the weights from them."""


class Adam(Optimiser):
    """Kingma and Ba, 2015."""

    _moment_names = "first_moment", "second_moment"

    @functools.cached_property
    def arrays(self) -> tuple[Array, ...]:
        """The first arguments of `adam_step`, or none if the weights are out of its reach."""
        buffers = self._weights, self._gradient, *self._moments.values()
        in_reach = self._weights.is_cpu and self._weights.dtype == torch.float32
        return tuple(each.numpy() for each in buffers) if in_reach else ()

    def _step(self, stride: StepConfig) -> float:
        if not self.arrays:
            return super()._step(stride)
        weights, gradient, first, second = self.arrays
        return adam_step(weights, gradient, first, second, self.steps + 1, stride)

    def _move(self, stride: StepConfig) -> None:
        gradient, (first, second) = self._gradient, self._moments.values()
        first.lerp_(gradient, 1 - stride.momentum)
        second.lerp_(gradient * gradient, 1 - _SECOND_DECAY)
        size, floor = _corrected(self.steps + 1, stride.lr, stride.momentum)
        self._weights.addcdiv_(first, second.sqrt().add_(floor), value=-size)


class SGD(Optimiser):
    """Stochastic gradient descent with momentum."""

    _moment_names = ("velocity",)

    def _move(self, stride: StepConfig) -> None:
        velocity = self._moments["velocity"].mul_(stride.momentum).add_(self._gradient)
        self._weights.sub_(velocity, alpha=stride.lr)


@fast_kernel
def adam_step(
    weights: Array,
    gradient: Array,
    first: Array,
    second: Array,
    number: int,
    stride: StepConfig,
) -> float:
    """Adam's step with this `number`, in one pass. Returns the gradient's norm."""
    lr, max_norm, momentum, weight_decay = stride
    norm = math.sqrt(_sum_of_squares(gradient))
    if not norm < _LARGEST_NORM:
        return math.inf
    clipped, kept = np.float32(min(max_norm / norm, 1)), np.float32(1 - lr * weight_decay)
    fast, slow = np.float32(1 - momentum), np.float32(1 - _SECOND_DECAY)
    exact = _corrected(number, lr, momentum)
    size, floor = np.float32(exact[0]), np.float32(exact[1])
    for i in range(len(weights)):
        slope = clipped * gradient[i]
        mean, square = (
            first[i] + fast * (slope - first[i]),
            second[i] + slow * (slope * slope - second[i]),
        )
        # A dead unit's moments would decay into denormal numbers, which are often slow.
        first[i] = mean = mean if abs(mean) > _TINY else np.float32(0)
        second[i] = square = square if square > _TINY else np.float32(0)
        weights[i] = kept * weights[i] - size * mean / (np.sqrt(square) + floor)
    return norm


@inner
@sum_kernel
def _sum_of_squares(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) * values[i]
    return total


@either_way
def _corrected(number: int, lr: float, momentum: float) -> tuple[float, float]:
    """The step's size and the floor of its divisor, allowing for moments that began at zero."""
    correction = math.sqrt(1 - _SECOND_DECAY**number)
    return lr * correction / (1 - momentum**number), _EPSILON * correction
