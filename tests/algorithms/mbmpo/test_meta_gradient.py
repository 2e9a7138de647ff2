"""The outer loss, against finite differences and hand arithmetic."""

import numpy as np
import pytest
import torch

from randori.algorithms.mbmpo.learner import (
    FunctionalPolicy,
    MetaLossConfig,
    adapt_kl_weight,
    inner_step,
    outer_loss,
)
from randori.nets.actor_critic import ActorCritic
from randori.nets.distributions import ActionDistribution
from randori.nets.network import Inputs
from randori.toolkit import Batch

ROWS = 24


def problem(choices, gaussians, inner_steps, dtype=np.float64):
    """Batches that were played with other weights, so that no ratio is 1."""
    generator = np.random.default_rng(0)
    network = ActorCritic(3, ActionDistribution(choices, gaussians), [5], "tanh", shared=False)
    network = network.double() if dtype is np.float64 else network
    weights = {
        name: torch.tensor(generator.normal(0, 0.4, each.shape).astype(dtype), requires_grad=True)
        for name, each in network.named_parameters()
    }
    network.head.bounds = np.tile([[-0.3], [0.3]], gaussians)
    policy, batches = FunctionalPolicy(network), []
    for _ in range(inner_steps + 1):
        inputs = Inputs(generator.normal(size=(ROWS, 3)).astype(dtype), (), np.zeros((ROWS, 0)))
        parts = [generator.integers(count, size=(ROWS, 1)) for count in choices]
        samples = np.hstack([*parts, generator.normal(size=(ROWS, gaussians))]).astype(dtype)
        noise, *rest = generator.normal(size=(3, ROWS)).astype(dtype)
        own = policy.evaluate(weights, Batch(inputs, None, samples, noise, *rest)).log_probs
        batches.append(Batch(inputs, None, samples, own.detach().numpy() + noise / 5, *rest))
    return policy, weights, batches


def loss_config(inner_steps, first_order=False):
    return MetaLossConfig(0.3, first_order, [0.7, 0.2][:inner_steps], 0.2, 0.05, 0.5)


def gradient(policy, weights, batches, loss_config):
    loss, _ = outer_loss(policy, weights, batches, loss_config)
    grads = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
    return torch.cat(grads).numpy()


def finite_differences(policy, weights, batches, loss_config):
    found = []
    for values in (each.detach().numpy() for each in weights.values()):
        for i, middle in enumerate(values.tolist()):
            losses = []
            for values[i] in (middle + 1e-6, middle - 1e-6):
                losses.append(outer_loss(policy, weights, batches, loss_config)[0].item())
            values[i] = middle
            found.append((losses[0] - losses[1]) / 2e-6)
    return np.array(found)


@pytest.mark.parametrize(
    ("choices", "gaussians", "inner_steps"), [((), 2, 1), ((3,), 0, 1), ((2,), 1, 2), ((2,), 1, 0)]
)
def test_the_meta_gradient_is_the_finite_difference(choices, gaussians, inner_steps):
    parts = problem(choices, gaussians, inner_steps)
    expected = finite_differences(*parts, loss_config(inner_steps))
    np.testing.assert_allclose(gradient(*parts, loss_config(inner_steps)), expected, atol=1e-8)
    shortcut = np.abs(gradient(*parts, loss_config(inner_steps, first_order=True)) - expected).max()
    assert shortcut > 1e-3 if inner_steps else shortcut < 1e-8


def test_first_order_takes_the_gradient_at_the_adapted_weights():
    policy, weights, batches = problem((2,), 1, 1)
    only = MetaLossConfig(0.3, True, [0], 0.2, 0.05, 0)
    after = inner_step(weights, policy.evaluate(weights, batches[0]), 0.3, first_order=True)
    after = {name: each.detach().requires_grad_() for name, each in after.items()}
    expected = gradient(policy, after, batches[1:], only._replace(kl_weights=[]))
    np.testing.assert_allclose(gradient(policy, weights, batches, only), expected, atol=1e-12)


def test_the_fused_kernels_give_the_same_meta_gradient():
    fused, exact = (problem((2,), 1, 2, dtype) for dtype in (np.float32, np.float64))
    assert fused[0].network.fused
    np.testing.assert_allclose(
        gradient(*fused, loss_config(2)), gradient(*exact, loss_config(2)), atol=1e-5
    )


def test_an_inner_step_by_hand():
    # For a standard normal, d log p(x) is x for the mean and x² - 1 for the log std.
    policy = FunctionalPolicy(ActorCritic(1, ActionDistribution((), 1), [], "tanh", shared=False))
    weights, features = dict(policy.network.named_parameters()), np.float32([[0], [0]])
    samples, advantages = np.float32([[2], [-1]]), np.float32([1, -1])
    log_probs = -0.5 * samples[:, 0] ** 2 - np.float32(0.5 * np.log(2 * np.pi))
    batch = Batch(
        Inputs(features, (), features[:, :0]), None, samples, log_probs, *[advantages] * 2
    )
    after = inner_step(weights, policy.evaluate(weights, batch), 0.1, first_order=False)
    assert after["policy.mlp.weights"].tolist() == pytest.approx([0, 0.1 * (2 + 1) / 2])
    assert after["head.log_stds"].item() == pytest.approx(0.1 * (3 - 0) / 2)
    assert after["critic.mlp.weights"] is weights["critic.mlp.weights"]


def test_the_penalty_follows_the_kl_within_bounds():
    assert [adapt_kl_weight(1, kl, 0.01) for kl in (0.001, 0.01, 0.1)] == [0.5, 1, 2]
    assert (adapt_kl_weight(1e-3, 0, 0.01), adapt_kl_weight(1e3, 1, 0.01)) == (1e-3, 1e3)
