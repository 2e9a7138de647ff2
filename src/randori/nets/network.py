"""The interface of a policy and value network, whether it is Randori's or a user's."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.errors import UsageError
from randori.base.threads import cpu_quota, parallel_map
from randori.base.types import Array
from randori.nets.distributions import ActionDistribution

# Limits on the rows of one forward pass, which bound the activations that are held at once.
_MAX_ROWS = 4096
_MAX_IMAGES = 256
_MAX_LOG_STD = 44  # Beyond this, a variance or its inverse overflows float32.

CPU = torch.device("cpu")

# PyTorch counts the host's cores, and threads beyond a container's quota only get it throttled.
if (_quota := cpu_quota()) is not None and torch.get_num_threads() > _quota:
    torch.set_num_threads(_quota)


@dataclass(frozen=True)
class Inputs:
    """A batch of encoded observations, with the hidden states to read them with.

    Without `counts`, each row is one step, read with its own row of `memory`. With `counts`, the
    rows are sequences packed without padding: the first step of every sequence, longest sequence
    first, then the second step of each that has one, and so on. `counts` [time] says how many
    rows each time has, and `memory` has a row for each sequence.
    """

    features: Array  # [row, feature] float32: all but the images
    images: tuple[Array, ...]  # Each [row, height, width, channel] uint8.
    memory: Array  # [row or sequence, memory_size] float32
    counts: Array | None = None

    def __len__(self) -> int:
        return len(self.features)

    @property
    def times(self) -> Array:
        """The number of rows at each time step [time]."""
        return np.array([len(self)]) if self.counts is None else self.counts

    def take(self, rows: Array, counts: Array | None = None) -> Self:
        """A copy of `rows` of these single steps, as packed sequences if there are `counts`."""
        first_steps = rows if counts is None else rows[: counts[0]]
        return replace(
            self,
            features=take_rows(self.features, rows),
            images=tuple(take_rows(images, rows) for images in self.images),
            memory=take_rows(self.memory, first_steps)
            if self.memory.shape[1]
            else self.memory[: len(first_steps)],
            counts=counts,
        )

    def chunks(self) -> list["Inputs"]:
        """Views of these single steps, each small enough for one forward pass."""
        size = max_rows(bool(self.images))
        spans = (slice(start, start + size) for start in range(0, len(self), size))
        return [
            Inputs(
                self.features[rows], tuple(each[rows] for each in self.images), self.memory[rows]
            )
            for rows in spans
        ]


def take_rows(array: Array, rows: Array) -> Array:
    """A copy of `rows` of `array`. Both may instead be tensors on a device."""
    return array.take(rows, 0) if isinstance(array, np.ndarray) else array[rows]


class Outputs(NamedTuple):
    """A network's outputs, with gradients."""

    policy: Tensor  # [row, head.size]
    values: Tensor  # [row]
    memory: Tensor  # [row, memory_size] after each row


class Network(nn.Module, abc.ABC):
    """A policy and a value function."""

    head: ActionDistribution
    memory_size: int  # Of its hidden state.
    starts_with_zero_outputs = False  # Whether a fresh one's outputs ignore its inputs.
    fused = False  # Whether all of it runs on the compiled kernels.

    @abc.abstractmethod
    def forward(self, inputs: Inputs) -> Outputs:
        """The outputs for every row."""

    @abc.abstractmethod
    def step(self, flat: Tensor, images: Sequence[Tensor], memory: Tensor, /) -> Outputs:
        """`forward` for single steps, in plain PyTorch that can be traced for any batch."""

    @property
    def device(self) -> torch.device:
        """The device that its weights are on."""
        return self.head.log_stds.device

    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights, for the parts that did not draw their own when they were built."""

    def tensor(self, array: Array | Tensor) -> Tensor:
        """`array` on the network's device. A tensor is taken to be there already."""
        if isinstance(array, Tensor):
            return array
        if not array.size:  # There is nothing to copy.
            return torch.empty_like(torch.from_numpy(array), device=self.device)
        return torch.from_numpy(array).to(self.device)

    def infer_policy(self, inputs: Inputs) -> tuple[Array, Array]:
        """The head's outputs and the next memory, without gradients."""
        with torch.no_grad():
            policy, _, memory = self.forward(inputs)
        return policy.contiguous().numpy(force=True), memory.numpy(force=True)

    def uploaded(self, inputs: Inputs) -> Inputs:
        """`inputs` as tensors on the network's device, unless that is the CPU."""
        if self.device.type == "cpu":
            return inputs
        tensors: list[Any] = [*map(self.tensor, (inputs.features, inputs.memory, *inputs.images))]
        return Inputs(tensors[0], tuple(tensors[2:]), tensors[1], inputs.counts)

    def infer_values(self, *parts: Inputs) -> Array:
        """The values of any number of single steps, part after part, without gradients."""
        chunks = [chunk for part in parts for chunk in part.chunks()]
        if chunks and self.device.type != "cpu":
            return self.value_tensor(*parts).numpy(force=True)
        infer = self._infer_some_values
        in_parallel = len(chunks) > len(parts) and self.fused
        values = parallel_map(infer, chunks) if in_parallel else map(infer, chunks)
        return np.concatenate([np.zeros(0, np.float32), *values], dtype=np.float32)

    def value_tensor(self, *parts: Inputs) -> Tensor:
        """`infer_values`, left on the device."""
        with torch.no_grad():
            return torch.cat([self(chunk).values for part in parts for chunk in part.chunks()])

    def value_only(self, inputs: Inputs) -> dict[nn.Parameter, Tensor]:
        """Masks of the weights that affect only the value, as the gradients at `inputs` show."""
        weights = [each for each in self.parameters() if each.requires_grad]
        policy, _, memory = self.forward(inputs)
        policy_total = policy.sum() + memory.sum() + self.head.log_stds.sum()
        grads = torch.autograd.grad(policy_total, weights, allow_unused=True)
        return {w: torch.ones_like(w) for w, g in zip(weights, grads, strict=True) if g is None}

    def is_finite(self, inputs: Inputs) -> Tensor:
        """Whether the outputs for `inputs` are usable, the variance of actions included."""
        if self.fused:  # Its kernels take a tenth of the time without PyTorch around them.
            arrays = [*self.infer_policy(inputs), self.infer_values(inputs)]
            is_usable = (np.abs(self.head.log_stds.numpy(force=True)) < _MAX_LOG_STD).all()
            return torch.tensor(is_usable and all(np.isfinite(each).all() for each in arrays))
        with torch.no_grad():
            outputs = torch.cat([each.flatten() for each in self.forward(inputs)])
            return outputs.isfinite().all() & (self.head.log_stds.abs() < _MAX_LOG_STD).all()

    def _infer_some_values(self, inputs: Inputs) -> Array:
        with torch.no_grad():
            return self.forward(inputs).values.numpy(force=True)


def max_rows(maps: bool) -> int:
    """The most rows to put through a network at once: fewer if it makes feature `maps` of them."""
    return _MAX_IMAGES if maps else _MAX_ROWS


def summarise(network: nn.Module, fused: bool) -> str:
    """A few lines that describe `network`."""
    count = sum(parameter.numel() for parameter in network.parameters())
    return f"{network}\n{count:,} parameters, on {'fused kernels' if fused else 'PyTorch'}"


def find_device(name: str) -> torch.device:
    """The device with this name, if it works."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each backend fails in its own way.
        reason = str(error).partition("\n")[0][:120]
        raise UsageError(f"The device {name!r} cannot be used ({reason}). Try cpu.") from None
    return device


def any_accelerator() -> torch.device | None:
    """This machine's GPU or other accelerator, if it has one."""
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def orthogonal(generator: np.random.Generator, rows: int, columns: int, gain: float) -> Tensor:
    """A random matrix whose rows or columns, whichever are fewer, are orthogonal."""
    q, r = np.linalg.qr(generator.normal(size=(max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r)) * gain
    return torch.from_numpy(q if rows >= columns else q.T)
