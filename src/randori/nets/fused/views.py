"""A cached NumPy view of a parameter, for kernels."""

from typing import Any

import torch
from torch import nn

from randori.base.types import Array


class View:
    """The array that shares the memory of the parameter with this `name`.

    Asking PyTorch for it costs more than a small network's forward pass, so it is kept until the
    parameter moves. Keeping it also keeps that address from being used again.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._cached: tuple[int, Array] | None = None

    def of(self, module: nn.Module) -> Array | None:
        """The array, unless the parameter is not float32 on the CPU."""
        parameter = module._parameters[self._name]
        cached = self._cached
        if parameter is None or not parameter.is_cpu or parameter.dtype != torch.float32:
            return None
        if cached is None or cached[0] != parameter.data_ptr():
            cached = self._cached = parameter.data_ptr(), parameter.detach().numpy()
        return cached[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self._name,)  # A copy of a module has other memory.
