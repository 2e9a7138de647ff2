"""The head turns a network's outputs into a distribution over actions."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.maths.sampling import HALF_LOG_TWO_PI, MIN_CHANCE, NO_MASKS, probs_of, sample
from randori.nets.fused.views import View


class ActionDistribution(nn.Module):
    """Independent categorical parts with `choices` values each, then `gaussians` normal ones.

    Arrays are laid out as in `randori.maths.sampling`. The normal parts' spread is a parameter.
    """

    def __init__(self, choices: Sequence[int] = (), gaussians: int = 0) -> None:
        super().__init__()
        self.edges = np.cumsum([0, *choices], dtype=np.int64)
        self.logits = int(self.edges[-1])
        self.size = self.logits + gaussians  # Of a row of outputs.
        self.parts = len(choices) + gaussians  # Of a row of samples.
        self.params_size = self.logits + 2 * gaussians  # Of a row of odds.
        self.log_stds = nn.Parameter(torch.zeros(gaussians, dtype=torch.float32))
        self._view = View("log_stds")
        # Neighbouring parts of one size are worked on together.
        self._runs = [(len(list(run)), count) for count, run in itertools.groupby(choices)]

    def sample(
        self, outputs: Array, masks: Array | None, streams: Array, greedy: bool
    ) -> tuple[Array, Array]:
        """Samples and their log-probabilities."""
        masks = NO_MASKS if masks is None else masks
        return sample(outputs, masks, self.edges, self._spreads(), streams, greedy)

    def odds(self, outputs: Array, masks: Array | None) -> Array:
        """The whole distribution of each row."""
        masks = NO_MASKS if masks is None else masks
        return probs_of(outputs, masks, self.edges, self._spreads())

    def params_at(self, samples: Array, spread: float) -> Array:
        """Distributions that are sure of `samples`, but for a `spread` in the normal parts."""
        odds, discrete = np.zeros((len(samples), self.params_size), np.float32), len(self.edges) - 1
        np.put_along_axis(odds, samples[:, :discrete].astype(int) + self.edges[:-1], 1, axis=1)
        odds[:, self.logits : self.size] = samples[:, discrete:]
        odds[:, self.size :] = np.log(spread)
        return odds

    def likeliest(self, numbers: Array, masks: Array | None) -> Array:
        """The most probable samples, from either outputs or odds."""
        own = np.ascontiguousarray(numbers[:, : self.size])
        return self.sample(own, masks, np.zeros(len(own), np.uint64), greedy=True)[0]

    def log_probs(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """The log-probability of every value of every categorical part [row, action]."""
        logits = outputs[:, : self.logits]
        if masks is not None:
            # Not -inf: the probability is still exactly 0, and 0 * log 0 stays finite.
            logits = logits.masked_fill(~masks, -1e30)
        runs = logits.split([parts * count for parts, count in self._runs], dim=1)
        pairs = zip(runs, self._runs, strict=True)
        return torch.cat([run.unflatten(1, to).log_softmax(2).flatten(1) for run, to in pairs], 1)

    def score(
        self, outputs: Tensor, masks: Tensor | None, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The joint log-probabilities of `samples`, and the entropies, both [row]."""
        log_probs = entropies = outputs.new_zeros(len(outputs))
        if discrete := len(self.edges) - 1:
            every = self.log_probs(outputs, masks)
            firsts = torch.from_numpy(self.edges[:-1]).to(outputs.device)
            log_probs = every.gather(1, samples[:, :discrete].long() + firsts).sum(1)
            entropies = -(every.exp() * every).sum(1)
        if gaussians := len(self.log_stds):
            distances = (samples[:, discrete:] - outputs[:, self.logits :]) / self.log_stds.exp()
            constant = (self.log_stds + HALF_LOG_TWO_PI).sum()
            log_probs = log_probs - 0.5 * distances.square().sum(1) - constant
            entropies = entropies + constant + 0.5 * gaussians
        return log_probs, entropies

    def divergence(
        self, outputs: Tensor, masks: Tensor | None, odds: Tensor, from_odds: bool
    ) -> Tensor:
        """KL(odds, own) [row] if `from_odds`, and otherwise KL(own, odds)."""
        total, order = outputs.new_zeros(len(outputs)), -1 if from_odds else 1
        if self.logits:
            own, given = self.log_probs(outputs, masks), odds[:, : self.logits]
            gaps = order * (own - given.clamp(min=MIN_CHANCE).log())
            total = ((given if from_odds else own.exp()) * gaps).sum(1)
        if len(self.log_stds):
            gaps = outputs[:, self.logits :] - odds[:, self.logits : self.size]
            first, second = (self.log_stds, odds[:, self.size :])[::order]
            ratios = ((2 * first).exp() + gaps.square()) / (2 * second).exp()
            total = total + (second - first + 0.5 * ratios - 0.5).sum(1)
        return total

    def extra_repr(self) -> str:
        parts = [f"{parts} of {count} values" for parts, count in self._runs]
        return ", ".join(parts + [f"{len(self.log_stds)} Gaussian"] * bool(len(self.log_stds)))

    def _spreads(self) -> Array:
        in_reach = self._view.of(self)
        return self.log_stds.numpy(force=True) if in_reach is None else in_reach
