"""Adam with gradient clipping, over one flat buffer.

`torch.optim` takes a second to import, and on a small network its step costs more than the fused
forward and backward passes together.
"""

import math
from collections.abc import Iterable

import torch
from torch import nn

from randori.base.errors import DivergedError
from randori.base.types import State

_FIRST_DECAY, _SECOND_DECAY, _EPSILON = 0.9, 0.999, 1e-5


class Adam:
    """Adam (Kingma and Ba, 2015). The parameters and their gradients become views of its buffers,
    so move a network to its device first.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        # Each parameter begins on a cache line. The gaps have no gradient, and stay zero.
        lengths = [-(-parameter.numel() // 16) * 16 for parameter in parameters]
        self._weights = parameters[0].detach().new_zeros(sum(lengths))
        self._gradient = torch.zeros_like(self._weights)
        self._first_moment = torch.zeros_like(self._weights)
        self._second_moment = torch.zeros_like(self._weights)
        self._steps = 0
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

    def step(self, lr: float, most_norm: float | None) -> float:
        """Take one step, and return the gradient's norm before it was clipped."""
        for parameter, view in self._views:
            if parameter.grad is not view:  # PyTorch's zero_grad() lets go of it.
                parameter.grad = (
                    view.zero_() if parameter.grad is None else view.copy_(parameter.grad)
                )
        gradient = self._gradient
        norm = float(torch.linalg.vector_norm(gradient))
        if not math.isfinite(norm):
            raise DivergedError("a gradient")
        if most_norm is not None and norm > most_norm:
            gradient.mul_(most_norm / norm)
        self._steps += 1
        self._first_moment.lerp_(gradient, 1 - _FIRST_DECAY)
        self._second_moment.lerp_(gradient * gradient, 1 - _SECOND_DECAY)
        correction = math.sqrt(1 - _SECOND_DECAY**self._steps)
        size = lr * correction / (1 - _FIRST_DECAY**self._steps)
        spread = self._second_moment.sqrt().add_(_EPSILON * correction)
        self._weights.addcdiv_(self._first_moment, spread, value=-size)
        return norm

    def state(self) -> State:
        """The moments and the step count."""
        return {
            "steps": self._steps,
            "first_moment": self._first_moment.numpy(force=True).copy(),
            "second_moment": self._second_moment.numpy(force=True).copy(),
        }

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self._steps = state["steps"]
        self._first_moment.copy_(torch.from_numpy(state["first_moment"]))
        self._second_moment.copy_(torch.from_numpy(state["second_moment"]))
