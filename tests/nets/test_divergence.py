import numpy as np
import pytest
import torch

from randori.nets.divergence import weighted_kl


@pytest.mark.parametrize("fused", [False, True])
def test_a_sure_target_costs_the_log_of_its_probability(fused):
    probs = np.array([[1, 0, 0, 0], [0, 0, 0, 0]], np.float32)  # The second row has no target.
    loss = weighted_kl(probs, torch.zeros(2, 4), np.array([0.5, 9]), fused)
    assert loss.item() == pytest.approx(0.5 * np.log(4))


@pytest.mark.parametrize("shape", [(1, 2), (37, 7), (20, 3, 21)])
def test_the_kernel_gives_pytorchs_loss_and_gradient(shape):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.ones(shape[-1]), shape[:-1]) * (rng.random(shape) < 0.7)
    weights = rng.random(shape[0])
    wide = torch.tensor(5 * rng.normal(size=(shape[0], probs[0].size + 3))).float().requires_grad_()
    found = []
    for fused in (False, True):
        loss = weighted_kl(probs, wide[:, 3:], weights, fused)
        found.append((loss, *torch.autograd.grad(2 * loss, wide)))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)
