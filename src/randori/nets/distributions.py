"""Action distributions: the head that turns a network's outputs into samples and log-probabilities.

Acting uses NumPy arrays and explicit random states, and learning uses tensors with gradients, so a
distribution has methods for each. Tests hold the two to the same numbers.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from randori.base.types import Array
from randori.maths.sampling import HALF_LOG_TWO_PI, MIN_PROB, NO_MASKS, dist_params_of, sample
from randori.nets.fused.views import View

# The logit of an illegal action. Its probability is exactly 0, and unlike -inf it keeps 0 * log 0
# finite.
MASKED_LOGIT = -1e30


class Distribution(Protocol):
    """What acting, recording and a likelihood loss need from a distribution over actions.

    Each method takes the network's `outputs` [row, size], so any parameter may depend on the state.
    `masks` [row, logits] are true where an action is legal. A sample [row, parts] holds an index
    for each categorical part, then a float for each continuous one, where -1 and 1 stand for the
    action's bounds. A distribution that squashes its samples gives them already squashed, and
    includes the change of variables in their log-probabilities.
    """

    size: int  # Of a row of outputs.
    logits: int  # How many of the first outputs belong to categorical parts.
    parts: int  # Of a row of samples.
    params_size: int  # Of a row of the parameters that `dist_params` gives.

    def sample(
        self, outputs: Array, masks: Array | None, rng_states: Array, /, greedy: bool
    ) -> tuple[Array, Array]:
        """A sample for each row, or the mode if `greedy`, and its log-probability."""

    def dist_params(self, outputs: Array, masks: Array | None) -> Array:
        """The parameters [row, params_size] that fix each row's distribution."""

    def params_at(self, samples: Array, std: float) -> Array:
        """The parameters that are certain of `samples`, but for `std`, as a teacher's label."""

    def mode(self, outputs_or_params: Array, masks: Array | None) -> Array:
        """The mode of each row's distribution, as a sample."""

    def score(
        self, outputs: Tensor, masks: Tensor | None, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of `samples` and the entropies, both [row], with gradients.

        An entropy with no closed form may be estimated from the sample.
        """


class Reparameterised(Distribution, Protocol):
    """A distribution whose samples have gradients, as a learner that maximises Q(s, a) needs."""

    def rsample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The samples that standard normal `noise` [row, parts] gives, and their log-probabilities.

        The caller draws the noise, so that its generator can be saved with a checkpoint.
        """


class ActionDistribution(nn.Module):
    """The standard `Distribution`: independent categorical parts, then a diagonal Gaussian.

    `choices` has the number of values of each categorical part. Arrays are laid out as in
    `randori.maths.sampling`. The outputs are the logits and then the means; the log standard
    deviations are a parameter, and do not depend on the state. `bounds` [2, gaussian] are those
    beyond which a sample is clipped before it is played.
    """

    def __init__(
        self, choices: Sequence[int] = (), gaussians: int = 0, bounds: Array | None = None
    ) -> None:
        super().__init__()
        unbounded = np.repeat([[-np.inf], [np.inf]], gaussians, axis=1)
        self.bounds = np.ascontiguousarray(unbounded if bounds is None else bounds, np.float64)
        self.edges = np.cumsum([0, *choices], dtype=np.int64)  # Where each part's logits begin.
        self.logits = int(self.edges[-1])
        self.size = self.logits + gaussians
        self.parts = len(choices) + gaussians
        self.params_size = self.logits + 2 * gaussians
        self.log_stds = nn.Parameter(torch.zeros(gaussians, dtype=torch.float32))
        self._log_stds_view = View("log_stds")
        self._constants: dict[tuple[str, torch.device], Tensor] = {}
        # Neighbouring parts of one size share a softmax call: (how many parts, values in each).
        self._runs = [(len(list(run)), count) for count, run in itertools.groupby(choices)]

    def sample(
        self, outputs: Array, masks: Array | None, rng_states: Array, /, greedy: bool
    ) -> tuple[Array, Array]:
        """A sample for each row, or the mode if `greedy`, and its log-probability."""
        masks = NO_MASKS if masks is None else masks
        return sample(outputs, masks, self.edges, self._log_stds_array(), rng_states, greedy)

    def dist_params(self, outputs: Array, masks: Array | None) -> Array:
        """Each row's parameters: the probabilities, the means and the log standard deviations."""
        masks = NO_MASKS if masks is None else masks
        return dist_params_of(outputs, masks, self.edges, self._log_stds_array())

    def params_at(self, samples: Array, std: float) -> Array:
        """The parameters that are certain of `samples`, but for `std` in the Gaussian parts."""
        dist_params = np.zeros((len(samples), self.params_size), np.float32)
        categoricals = len(self.edges) - 1
        chosen = samples[:, :categoricals].astype(int) + self.edges[:-1]
        np.put_along_axis(dist_params, chosen, 1, axis=1)
        dist_params[:, self.logits : self.size] = samples[:, categoricals:]
        dist_params[:, self.size :] = np.log(std)
        return dist_params

    def mode(self, outputs_or_params: Array, masks: Array | None) -> Array:
        """The mode of each row's distribution, as a sample."""
        outputs = np.ascontiguousarray(outputs_or_params[:, : self.size])
        return self.sample(outputs, masks, np.zeros(len(outputs), np.uint64), greedy=True)[0]

    def means(self, outputs: Tensor) -> Tensor:
        """The mode of the continuous parts [row, part]."""
        return outputs[:, self.logits :]

    def bound_losses(self, outputs: Tensor) -> Tensor:
        """The squared distance [row] by which the means lie beyond the bounds.

        Out there every sample is clipped to the same action. Nothing else is tried, so no policy
        gradient holds a mean in place or could bring it back, and it drifts with the others' steps.
        """
        means = self.means(outputs)
        if not self.bounds.size:
            return means.sum(1)
        low, high = self._constant("bounds", self.bounds.clip(-1e30, 1e30), means)
        return (means - means.clamp(low, high)).square().sum(1)

    def log_probs(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """The log-probability of every value of every categorical part [row, action]."""
        logits = outputs[:, : self.logits]
        if masks is not None:
            logits = logits.masked_fill(~masks, MASKED_LOGIT)
        runs = logits.split([parts * count for parts, count in self._runs], dim=1)
        log_probs = [
            run.unflatten(1, shape).log_softmax(2).flatten(1)
            for run, shape in zip(runs, self._runs, strict=True)
        ]
        return torch.cat(log_probs, 1)

    def score(
        self, outputs: Tensor, masks: Tensor | None, samples: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The joint log-probabilities of `samples`, and the entropies, both [row]."""
        log_probs = entropies = outputs.new_zeros(len(outputs))
        if categoricals := len(self.edges) - 1:
            all_log_probs = self.log_probs(outputs, masks)
            chosen = samples[:, :categoricals].long()
            chosen = chosen + self._constant("offsets", self.edges[:-1], chosen)
            log_probs = all_log_probs.gather(1, chosen).sum(1)
            entropies = -(all_log_probs.exp() * all_log_probs).sum(1)
        if gaussians := len(self.log_stds):
            z = (samples[:, categoricals:] - outputs[:, self.logits :]) / self.log_stds.exp()
            log_normaliser = (self.log_stds + HALF_LOG_TWO_PI).sum()
            log_probs = log_probs - 0.5 * z.square().sum(1) - log_normaliser
            entropies = entropies + log_normaliser + 0.5 * gaussians
        return log_probs, entropies

    def divergence(
        self, outputs: Tensor, masks: Tensor | None, other: Tensor, from_other: bool
    ) -> Tensor:
        """KL(other, own) [row] if `from_other`, or else KL(own, other). `other` is parameters."""
        kl = outputs.new_zeros(len(outputs))
        if self.logits:
            log_probs = self.log_probs(outputs, masks)
            other_probs = other[:, : self.logits]
            log_ratios = log_probs - other_probs.clamp(min=MIN_PROB).log()
            terms = other_probs * -log_ratios if from_other else log_probs.exp() * log_ratios
            kl = terms.sum(1)
        if len(self.log_stds):
            mean_gaps = outputs[:, self.logits :] - other[:, self.logits : self.size]
            own, others = self.log_stds, other[:, self.size :]
            log_std_p, log_std_q = (others, own) if from_other else (own, others)  # KL(p, q)
            ratios = ((2 * log_std_p).exp() + mean_gaps.square()) / (2 * log_std_q).exp()
            kl = kl + (log_std_q - log_std_p + 0.5 * ratios - 0.5).sum(1)
        return kl

    def _constant(self, name: str, array: Array, like: Tensor) -> Tensor:
        """`array` with the type and device of `like`. It is copied to a device only once."""
        if like.is_cpu:
            return torch.from_numpy(array).to(like.dtype)
        if (name, like.device) not in self._constants:
            self._constants[name, like.device] = torch.from_numpy(array).to(like)
        return self._constants[name, like.device]

    def extra_repr(self) -> str:
        parts = [f"{parts} of {count} values" for parts, count in self._runs]
        if len(self.log_stds):
            parts.append(f"{len(self.log_stds)} Gaussian")
        return ", ".join(parts)

    def _log_stds_array(self) -> Array:
        view = self._log_stds_view.of(self)
        return self.log_stds.numpy(force=True) if view is None else view
