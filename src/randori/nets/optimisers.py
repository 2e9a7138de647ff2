"""Optimisers with gradient clipping, over one flat buffer.

`torch.optim` takes a second to import, and on a small network its step costs more than the fused
forward and backward passes together.
"""

import abc
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from randori.base.errors import DivergedError, UsageError
from randori.base.types import Array, State
from randori.nets.fused.adam import BETA_1, BETA_2, StepConfig, adam_step, bias_corrected
from randori.nets.replicas import ALONE

_CACHE_LINE = 16  # In floats.


class Optimiser(abc.ABC):
    """An optimiser that keeps all weights, gradients and moments in flat buffers.

    The parameters and their gradients become views of those, so move a network to its device first.
    Each step is against the mean gradient of the `replicas`.
    """

    replicas = ALONE
    _moment_names: tuple[str, ...]

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if parameters[0].dtype == torch.bfloat16:
            raise UsageError(
                "The network's weights are bfloat16, which is too coarse for small updates. Leave "
                "them float32, and set `precision` to bfloat16."
            )
        # Each parameter begins on a cache line. The gaps have no gradient, and stay zero.
        lengths = [math.ceil(each.numel() / _CACHE_LINE) * _CACHE_LINE for each in parameters]
        self._weights = parameters[0].detach().new_zeros(sum(lengths))
        self._gradient = torch.zeros_like(self._weights)
        self._moments = {name: torch.zeros_like(self._weights) for name in self._moment_names}
        self.steps = 0
        self._was_frozen = False
        # Each parameter, with its part of the flat gradient.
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
        """Make the gradient the sum of these results of `grads`, in order."""
        self.zero_gradient()
        for part in parts:
            for (_, view), grads in zip(self._views, part, strict=True):
                if grads is not None:
                    view += grads

    def freeze(self, trainable: Mapping[nn.Parameter, torch.Tensor]) -> None:
        """Let the coming step move only the entries at which `trainable` is true."""
        self._was_frozen = True
        for parameter, view in self._views:
            offset = view.storage_offset()
            momentum = self._moments[self._moment_names[0]][offset : offset + view.numel()]
            for each in (parameter.grad, momentum.view_as(view)):
                if each is not None:
                    each.mul_(trainable.get(parameter, 0))

    def release(self) -> None:
        """Reset the moments if any weights have been frozen.

        Their gradients were taken for 0, so Adam would now move them far too fast.
        """
        if self._was_frozen:
            self.steps = 0
            self._was_frozen = False
            for moment in self._moments.values():
                moment.zero_()

    def step(
        self,
        lr: float,
        max_norm: float | None,
        momentum: float = BETA_1,
        weight_decay: float = 0.0,
    ) -> float:
        """Take one step, and return the gradient's norm before it was clipped."""
        self._finish_gradient()
        norm = self._step(
            StepConfig(float(lr), float(max_norm or math.inf), float(momentum), float(weight_decay))
        )
        self.count(np.array([norm]))
        return norm

    def queue_step(self, config: StepConfig, wanted: torch.Tensor, queued: int) -> torch.Tensor:
        """`step`, with no wait for the device. It moves nothing unless the flag `wanted` is true.

        It follows so many other `queued` steps. Give the norms of the wanted ones to `count` later.
        """
        self._finish_gradient()
        return self._masked_step(config, wanted, self.steps + queued + 1)

    def count(self, norms: Array) -> None:
        """Note steps whose gradients had these `norms`. One that is not finite moved nothing."""
        self.steps += int(np.isfinite(norms).sum())
        if not np.isfinite(norms).all():
            raise DivergedError("a gradient")

    def _finish_gradient(self) -> None:
        for parameter, view in self._views:
            if parameter.grad is not view:  # PyTorch's zero_grad() lets go of it.
                parameter.grad = (
                    view.zero_() if parameter.grad is None else view.copy_(parameter.grad)
                )
        self.replicas.average(self._gradient)

    def _step(self, config: StepConfig) -> float:
        return float(self._masked_step(config, True, self.steps + 1))

    def _masked_step(
        self, config: StepConfig, wanted: torch.Tensor | bool, number: int
    ) -> torch.Tensor:
        norm: torch.Tensor = torch.linalg.vector_norm(self._gradient)
        mask = (norm.isfinite() & wanted).to(norm.dtype)
        self._gradient.mul_((config.max_norm / norm).clamp(max=1)).nan_to_num_(0, 0, 0)
        if config.weight_decay:
            self._weights.mul_(1 - config.lr * config.weight_decay * mask)
        self._update(config, mask, number)
        return norm

    def state(self) -> State:
        """The moments and the step count."""
        moments = {name: each.numpy(force=True).copy() for name, each in self._moments.items()}
        return {"steps": self.steps, "confined": self._was_frozen, **moments}

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.steps = state["steps"]
        self._was_frozen = state.get("confined", False)
        for name, moment in self._moments.items():
            moment.copy_(torch.from_numpy(state[name]))

    @abc.abstractmethod
    def _update(self, config: StepConfig, mask: torch.Tensor, number: int) -> None:
        """Update the moments and the weights for step `number`, if `mask` is 1 and not 0."""


class Adam(Optimiser):
    """Adam (Kingma and Ba, 2015), as one kernel on the CPU."""

    _moment_names = "first_moment", "second_moment"

    @functools.cached_property
    def arrays(self) -> tuple[Array, ...]:
        """The first arguments of `adam_step`, or none unless they are float32 on the CPU."""
        buffers = self._weights, self._gradient, *self._moments.values()
        is_cpu_float32 = self._weights.is_cpu and self._weights.dtype == torch.float32
        return tuple(each.numpy() for each in buffers) if is_cpu_float32 else ()

    def _step(self, config: StepConfig) -> float:
        if not self.arrays:
            return super()._step(config)
        weights, gradient, first, second = self.arrays
        return adam_step(weights, gradient, first, second, self.steps + 1, config)

    def _update(self, config: StepConfig, mask: torch.Tensor, number: int) -> None:
        gradient = self._gradient.mul_(mask)
        first, second = self._moments.values()
        first.lerp_(gradient, (1 - config.momentum) * mask)
        second.lerp_(gradient * gradient, (1 - BETA_2) * mask)
        step_size, epsilon = bias_corrected(number, config.lr, config.momentum)
        self._weights.addcdiv_(first * mask, second.sqrt().add_(epsilon), value=-step_size)


class SGD(Optimiser):
    """Stochastic gradient descent with momentum."""

    _moment_names = ("velocity",)

    def _update(self, config: StepConfig, mask: torch.Tensor, number: int) -> None:
        velocity = self._moments["velocity"]
        velocity.mul_(1 - (1 - config.momentum) * mask).addcmul_(self._gradient, mask)
        self._weights.addcmul_(velocity, mask, value=-config.lr)
