"""A convolution whose training in bfloat16 stays quick on cores that are shared.

In PyTorch's own backward pass on a CPU, the threads spin for each other after every image. If
another program has one's core, an update takes a hundred times as long. Here each thread takes some
images by itself.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from randori.nets.thread_count import CAN_LIMIT, one_thread


class Conv2d(nn.Conv2d):
    """`nn.Conv2d`, with a bias, one group and no dilation."""

    def forward(self, images: Tensor) -> Tensor:
        is_training = torch.is_grad_enabled() and self.weight.requires_grad
        if is_training and images.is_cpu and torch.is_autocast_enabled("cpu"):
            arguments = images.bfloat16(), self.weight, self.bias, self.stride, self.padding
            outputs: Tensor = _Bfloat16Convolution.apply(*arguments)  # type: ignore[no-untyped-call]
            return outputs
        return super().forward(images)


class _Bfloat16Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor, *shape: Any) -> Tensor:
        weight = weight.bfloat16()
        context.save_for_backward(images, weight)
        context.shape = shape  # The stride and the padding.
        return torch.conv2d(images, weight, bias.bfloat16(), *shape)

    @staticmethod
    @once_differentiable
    def backward(context: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        images, weight = context.saved_tensors
        constants = weight, [len(weight)], *context.shape, [1, 1], False, [0, 0], 1

        def grads_of(output_grads: Tensor, images: Tensor, wanted: tuple[bool, ...]) -> Any:
            with torch.no_grad():
                return torch.ops.aten.convolution_backward(output_grads, images, *constants, wanted)

        def parameter_grads_of(*part: Tensor) -> Any:
            with one_thread():
                return grads_of(part[0], part[1], (False, True, True))

        image_grads = None
        if context.needs_input_grad[0]:
            image_grads, _, _ = grads_of(output_grads, images, (True, False, False))
        count = torch.get_num_threads() if CAN_LIMIT else 1
        run = map if count == 1 else _threads(count, os.getpid()).map
        parts = run(parameter_grads_of, output_grads.chunk(count), images.chunk(count))
        _, weight_grads, bias_grads = zip(*parts, strict=True)
        sums = (torch.stack(each).float().sum(0) for each in (weight_grads, bias_grads))
        return image_grads, *sums, None, None


@functools.cache
def _threads(count: int, pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "randori-convolution")  # A fork has none of its parent's.
