"""Heads turn a network's outputs [row, size] into a distribution over actions."""

from typing import TypeAlias

import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.maths.sampling import HALF_LOG_TWO_PI, sample_categorical, sample_gaussian


class Categorical(nn.Module):
    """One of `size` actions. The outputs are logits, and masks are true where one is legal."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def sample(
        self, outputs: Array, masks: Array | None, streams: Array, greedy: bool
    ) -> tuple[Array, Array]:
        """Samples and their log-probabilities."""
        return sample_categorical(outputs, masks, streams, greedy)

    def log_probs(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """Every action's log-probability [row, action]."""
        if masks is not None:
            # Not -inf: the probability is still exactly 0, and 0 * log 0 stays finite.
            outputs = outputs.masked_fill(~masks, -1e30)
        return outputs.log_softmax(-1)

    def score(
        self, outputs: Tensor, masks: Tensor | None, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of `samples`, and the entropies, both [row]."""
        log_probs = self.log_probs(outputs, masks)
        entropies = -(log_probs.exp() * log_probs).sum(-1)
        return log_probs.gather(-1, samples[:, None])[:, 0], entropies

    def extra_repr(self) -> str:
        return str(self.size)


class Gaussian(nn.Module):
    """`size` independent normal variables. The outputs are means; the spread is a parameter."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.log_stds = nn.Parameter(torch.zeros(size, dtype=torch.float32))

    def sample(
        self, outputs: Array, masks: Array | None, streams: Array, greedy: bool
    ) -> tuple[Array, Array]:
        """Samples and their log-densities."""
        return sample_gaussian(outputs, self.log_stds.numpy(force=True), streams, greedy)

    def score(
        self, outputs: Tensor, masks: Tensor | None, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-densities of `samples`, and the entropies, both [row]."""
        distances = (samples - outputs) / self.log_stds.exp()
        constant = (self.log_stds + HALF_LOG_TWO_PI).sum()
        log_probs = -0.5 * distances.square().sum(-1) - constant
        return log_probs, (constant + 0.5 * self.size).expand(len(samples))

    def extra_repr(self) -> str:
        return str(self.size)


Head: TypeAlias = Categorical | Gaussian
