"""Optimisers with gradient clipping, over one flat buffer.

`torch.optim` takes a second to import, and on a small network its step costs more than the fused
forward and backward passes together.
"""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from randori.base.errors import DivergedError
from randori.base.types import State

_FIRST_DECAY, _SECOND_DECAY, _EPSILON = 0.9, 0.999, 1e-5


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
        self._steps, self._was_confined = 0, False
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

    def slopes(self, loss: torch.Tensor) -> Sequence[torch.Tensor | None]:
        """The gradient of `loss` in each parameter. Several threads may ask at once."""
        return torch.autograd.grad(loss, [each for each, _ in self._views], allow_unused=True)

    def set_gradient(self, parts: Iterable[Sequence[torch.Tensor | None]]) -> None:
        """Make the gradient the sum of these `slopes`, in order."""
        self.zero_gradient()
        for part in parts:
            for (_, view), slopes in zip(self._views, part, strict=True):
                if slopes is not None:
                    view += slopes

    def confine(self, free: Mapping[nn.Parameter, torch.Tensor]) -> None:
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
            self._steps, self._was_confined = 0, False
            for moment in self._moments.values():
                moment.zero_()

    def step(
        self,
        lr: float,
        most_norm: float | None,
        momentum: float = _FIRST_DECAY,
        weight_decay: float = 0.0,
    ) -> float:
        """Take one step, and return the gradient's norm before it was clipped.

        The weights shrink by `lr * weight_decay` of themselves, apart from the gradient.
        """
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
        if weight_decay:
            self._weights.mul_(1 - lr * weight_decay)
        self._move(lr, momentum)
        return norm

    def state(self) -> State:
        """The moments and the step count."""
        moments = {name: each.numpy(force=True).copy() for name, each in self._moments.items()}
        return {"steps": self._steps, "confined": self._was_confined, **moments}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self._steps, self._was_confined = state["steps"], state.get("confined", False)
        for name, moment in self._moments.items():
            moment.copy_(torch.from_numpy(state[name]))

    @abc.abstractmethod
    def _move(self, lr: float, momentum: float) -> None:
        """Update the moments, and the weights from them."""


class Adam(Optimiser):
    """Kingma and Ba, 2015."""

    _moment_names = "first_moment", "second_moment"

    def _move(self, lr: float, momentum: float) -> None:
        gradient, (first, second) = self._gradient, self._moments.values()
        first.lerp_(gradient, 1 - momentum)
        second.lerp_(gradient * gradient, 1 - _SECOND_DECAY)
        correction = math.sqrt(1 - _SECOND_DECAY**self._steps)
        size = lr * correction / (1 - momentum**self._steps)
        self._weights.addcdiv_(first, second.sqrt().add_(_EPSILON * correction), value=-size)


class SGD(Optimiser):
    """Stochastic gradient descent with momentum."""

    _moment_names = ("velocity",)

    def _move(self, lr: float, momentum: float) -> None:
        velocity = self._moments["velocity"].mul_(momentum).add_(self._gradient)
        self._weights.sub_(velocity, alpha=lr)
