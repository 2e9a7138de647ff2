"""An encoder, a torso and a distribution can be built apart and put together in new ways."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from randori.agents.network_config import NetworkConfig, build_encoder, example_inputs
from randori.agents.player import ActInput
from randori.agents.policy import InferenceResult, Policy
from randori.envs.env import SeatGroup
from randori.nets.actor_critic import build_tower
from randori.toolkit import normal

GROUP = SeatGroup((0,), Box(0, 255, (8, 8, 3), np.uint8), Box(-2, 2, (1,)))
CONFIG = NetworkConfig((8,), "tanh", shared_network=False, normalise_observations=False)


class SquashedGaussian:
    """A `Reparameterised` distribution whose outputs are a mean and a log standard deviation."""

    size, logits, parts, params_size = 2, 0, 1, 2

    def rsample(self, outputs, noise):
        samples = torch.tanh(outputs[:, :1] + outputs[:, 1:].exp() * noise)
        return samples, self.score(outputs, None, samples)[0]

    def score(self, outputs, masks, samples):
        gaussian = torch.distributions.Normal(outputs[:, :1], outputs[:, 1:].exp())
        log_probs = (gaussian.log_prob(samples.atanh()) - torch.log1p(-samples.square())).sum(1)
        return log_probs, -log_probs

    def sample(self, outputs, masks, rng_states, greedy):
        noise = [[0.0 if greedy else normal(rng_states, row)] for row in range(len(outputs))]
        samples, log_probs = self.rsample(torch.from_numpy(outputs), torch.tensor(noise))
        return samples.numpy(), log_probs.numpy()

    def dist_params(self, outputs, masks):
        return outputs

    def params_at(self, samples, std):
        return np.hstack([np.arctanh(samples), np.full_like(samples, math.log(std))])

    def mode(self, outputs, masks):
        return np.tanh(outputs[:, :1])


class SquashedPolicy(Policy):
    def __init__(self):
        super().__init__(GROUP, CONFIG)
        self.head = SquashedGaussian()
        self.encoder = build_encoder(CONFIG, self.observations, 0, {})
        self.torso = build_tower(self.encoder.features, CONFIG.hidden, self.head.size, "tanh")
        self._set_memory_size(0)

    def encode(self, flat, images):
        return self.encoder(torch.from_numpy(flat), list(map(torch.from_numpy, images)))

    def draw(self, request):
        features = self.encode(*self.observations.encode(request.preprocessed_obs))
        outputs = self.torso.mlp.infer(features.detach().numpy())
        samples, log_probs = self.head.sample(outputs, None, request.streams, request.greedy)
        return InferenceResult(samples, log_probs, request.memory, outputs)

    def restore(self, state):
        raise AssertionError("It is never saved.")


def test_a_policy_acts_through_a_distribution_of_another_kind():
    policy = SquashedPolicy()
    *_, (_, bias) = policy.torso.mlp.layers()
    bias.detach()[0] = 0.5  # The mean, since all the other weights are 0.
    row, memory = np.zeros(1, int), np.zeros((1, 0), np.float32)
    obs, rng_states = GROUP.observations.zeros(1), np.zeros(1, np.uint64)
    output = policy.choose(ActInput(GROUP, row, row, obs, None, memory, rng_states, greedy=True))
    assert output.actions[0, 0] == pytest.approx(2 * math.tanh(0.5))


def test_the_gradient_of_a_q_function_reaches_the_policy_through_its_action():
    policy = SquashedPolicy()
    critic = build_tower(policy.encoder.features + 1, (), 1, "tanh")
    ((matrix, _),) = critic.mlp.layers()
    matrix.detach()[-1] = 3  # Q(s, a) = 3a
    example = example_inputs(policy.observations, 0)
    features, memory = policy.encode(example.features, example.images), torch.zeros(2, 0)
    actions, _ = policy.head.rsample(policy.torso.step(features, memory)[0], torch.ones(2, 1))
    critic.step(torch.cat([features, actions], 1), memory)[0].mean().backward()
    slope = 3 * (1 - math.tanh(1) ** 2)  # In both the mean and the log standard deviation.
    assert policy.torso.mlp.weights.grad[-2:].tolist() == pytest.approx([slope, slope])
