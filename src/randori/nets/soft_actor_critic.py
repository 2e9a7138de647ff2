"""SAC's networks: a squashed Gaussian policy, and two critics of an observation and an action."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.maths.rng import normal
from randori.maths.sampling import HALF_LOG_TWO_PI
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import Encoder, EncodingNetwork
from randori.nets.mlp import MLP
from randori.nets.network import Inputs, Outputs

MIN_LOG_STD, MAX_LOG_STD = -10.0, 2.0
MIN_SLOPE = 1e-6  # Of the squashing, under a logarithm.
_MIN_TEACHER_STD = 0.01


class SquashedGaussian(ActionDistribution):
    """A `Reparameterised` distribution: a Gaussian u, squashed to limit · tanh(u / limit).

    `limits` [part] are 1 where an action is bounded. The outputs are the means of u, and then the
    logarithms of its standard deviations.
    """

    limit_tensor: Tensor

    def __init__(self, limits: Array) -> None:
        super().__init__()
        self.limits = limits.astype(np.float32)
        self.register_buffer("limit_tensor", torch.from_numpy(self.limits), persistent=False)
        self.parts = len(limits)
        self.size = self.params_size = 2 * len(limits)

    def sample(
        self, outputs: Array, masks: Array | None, rng_states: Array, /, greedy: bool
    ) -> tuple[Array, Array]:
        noise = np.zeros((len(outputs), self.parts), np.float32)
        if not greedy:
            _fill_normal(noise, rng_states)
        samples, log_probs = np.empty_like(noise), np.empty(len(outputs), np.float32)
        squash(outputs, noise, self.limits, samples, log_probs)
        return samples, log_probs

    def rsample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """As in `Reparameterised`."""
        means, log_stds = outputs.chunk(2, dim=1)
        log_stds = log_stds.clamp(MIN_LOG_STD, MAX_LOG_STD)
        squashed = ((means + log_stds.exp() * noise) / self.limit_tensor).tanh()
        log_slopes = (1 - squashed.square() + MIN_SLOPE).log()
        log_probs = (-0.5 * noise.square() - log_stds - HALF_LOG_TWO_PI - log_slopes).sum(1)
        return self.limit_tensor * squashed, log_probs

    def means(self, outputs: Tensor) -> Tensor:
        return self.limit_tensor * (outputs[:, : self.parts] / self.limit_tensor).tanh()

    def dist_params(self, outputs: Array, masks: Array | None) -> Array:
        """Those of the plain Gaussian that is like it near its mode, for a student."""
        modes = self.sample(outputs, None, np.zeros(0, np.uint64), greedy=True)[0]
        stds = np.exp(outputs[:, self.parts :].clip(max=0)) * (1 - (modes / self.limits) ** 2)
        return np.concatenate([modes, np.log(stds.clip(_MIN_TEACHER_STD))], axis=1)

    def extra_repr(self) -> str:
        return f"{self.parts} squashed Gaussian"


@kernel
def squash(outputs: Array, noise: Array, limits: Array, samples: Array, log_probs: Array) -> None:
    """`rsample`, written into `samples` [row, part] and `log_probs` [row]."""
    parts = len(limits)
    for row in range(len(outputs)):
        log_prob = 0.0
        for part in range(parts):
            log_std = min(max(outputs[row, parts + part], MIN_LOG_STD), MAX_LOG_STD)
            z = noise[row, part]
            squashed = np.tanh((outputs[row, part] + np.exp(log_std) * z) / limits[part])
            samples[row, part] = limits[part] * squashed
            log_slope = np.log(1 - squashed * squashed + MIN_SLOPE)
            log_prob -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI + log_slope
        log_probs[row] = log_prob


@kernel
def _fill_normal(noise: Array, rng_states: Array) -> None:
    for row in range(len(noise)):
        for part in range(noise.shape[1]):
            noise[row, part] = normal(rng_states, row)


class SoftActorCritic(EncodingNetwork):
    """A policy and two critics, over any shared encoder. Its value is theirs of its best action."""

    head: SquashedGaussian
    memory_size = 0

    def __init__(
        self,
        features: int,
        head: SquashedGaussian,
        hidden: Sequence[int],
        activation: str,
        encoder: Encoder | None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.policy = MLP([features, *hidden, head.size], activation)
        self.first_critic = MLP([features + head.parts, *hidden, 1], activation)
        self.second_critic = MLP([features + head.parts, *hidden, 1], activation)
        self.head = head

    @property
    def critics(self) -> tuple[MLP, MLP]:
        """The two."""
        return self.first_critic, self.second_critic

    @property
    def fused(self) -> bool:  # type: ignore[override]
        return self.encoder is None and all(mlp.fused for mlp in (self.policy, *self.critics))

    def initialise(self, generator: np.random.Generator) -> None:
        for mlp in self.policy, *self.critics:
            mlp.initialise(generator)
        if self.encoder is not None:
            self.encoder.initialise(generator)

    def q_values(self, features: Tensor, samples: Tensor) -> Tensor:
        """Each critic's Q-values [critic, row] of the actions `samples`."""
        inputs = torch.cat([features, samples], dim=1)
        return torch.stack([critic(inputs)[:, 0] for critic in self.critics])

    def forward(self, inputs: Inputs) -> Outputs:
        images = [self.tensor(each) for each in inputs.images]
        return self.step(self.tensor(inputs.features), images, self.tensor(inputs.memory))

    def step(self, flat: Tensor, images: Sequence[Tensor], memory: Tensor, /) -> Outputs:
        features = flat if self.encoder is None else self.encoder(flat, images)
        outputs = self.policy.plain(features, self.policy.weights)
        inputs = torch.cat([features, self.head.means(outputs)], dim=1)
        first, second = (critic.plain(inputs, critic.weights)[:, 0] for critic in self.critics)
        return Outputs(outputs, torch.minimum(first, second), memory)

    def infer_policy(self, inputs: Inputs) -> tuple[Array, Array]:
        return self.policy.infer(self.infer_features(inputs)), inputs.memory
