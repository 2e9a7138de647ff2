import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ppo_minibatches import HEADS, LOSS_WEIGHTS, network_and_batch

from randori.algorithms import ppo
from randori.learning import fused_ppo
from randori.nets.actor_critic import ActorCritic
from randori.nets.distributions import ActionDistribution
from randori.nets.mlp import MLP
from randori.nets.network import Inputs
from randori.nets.optimisers import Adam
from randori.nets.recurrent import Recurrent
from randori.toolkit import Batch


def terms_and_gradient(module, network, batch, fused_parts=False):
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for part in network.modules():
        if isinstance(part, MLP | Recurrent):
            part.allow_fusing = fused_parts or module is fused_ppo
    if module is fused_ppo.fused_loss_backward:
        terms = module(network, batch, LOSS_WEIGHTS)
    elif module is fused_ppo:
        terms = fused_ppo.FusedGradient(network)(batch, LOSS_WEIGHTS)
    else:
        terms = ppo.ppo_backward(network, batch, LOSS_WEIGHTS)
    return terms.numpy(), torch.cat(
        [parameter.grad.ravel() for parameter in network.parameters()]
    ).numpy()


MEMORIES = [None, "lstm", "gru"]


@pytest.mark.parametrize("memory", MEMORIES)
@given(
    HEADS,
    st.sampled_from([1, 30, 513, 1100]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["tanh", "relu"]),
)
def test_the_fused_objective_equals_the_plain_one(memory, parts, rows, shared, masked, activation):
    masked = masked and bool(parts[0])
    network, batch = network_and_batch(
        ActionDistribution(*parts), rows, shared, masked, activation, memory
    )
    plain_terms, plain_gradient = terms_and_gradient(ppo, network, batch)
    for module in (fused_ppo, ppo, fused_ppo.fused_loss_backward):
        terms, gradient = terms_and_gradient(module, network, batch, fused_parts=True)
        assert terms == pytest.approx(plain_terms, rel=1e-4, abs=1e-5)
        scale = np.abs(plain_gradient).max()
        np.testing.assert_allclose(gradient, plain_gradient, rtol=1e-3, atol=1e-5 * max(scale, 1))


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_second_thread_changes_no_bit(memory, monkeypatch):
    network, batch = network_and_batch(ActionDistribution([3], 2), 3000, memory=memory)
    found = []
    for threshold in (1, math.inf):
        monkeypatch.setattr(fused_ppo, "_MIN_WORK_FOR_A_THREAD", threshold)
        terms, gradient = terms_and_gradient(fused_ppo, network, batch)
        found.append((np.asarray(terms).tobytes(), gradient.tobytes()))
    assert found[0] == found[1]


@pytest.mark.parametrize("module", [ppo, fused_ppo])
def test_the_terms_match_hand_arithmetic(module):
    # The new policy is uniform over two actions, so the ratios are 2, 2, 0.625 and 0.625.
    batch = Batch(
        inputs=Inputs(np.zeros((4, 1), np.float32), (), np.zeros((4, 0), np.float32)),
        masks=None,
        samples=np.zeros((4, 1), np.float32),
        log_probs=np.log([0.25, 0.25, 0.8, 0.8], dtype=np.float32),
        advantages=np.float32([1, -1, 1, -1]),
        targets=np.float32([1, 1, 3, 3]),
        teacher_params=np.float32([[1, 0]] * 4),
        magnet_params=np.float32([[0.2, 0.8]] * 4),
    )
    terms, _ = terms_and_gradient(
        module, ActorCritic(1, ActionDistribution([2]), [], "tanh", False), batch
    )
    kl = (1 - math.log(2) - 0.375 - math.log(0.625)) / 2
    own = -(1.2 - 2 + 0.625 - 0.8) / 4, 2.5, math.log(2), kl, 1
    assert terms == pytest.approx((*own, math.log(2), math.log(1.25)), rel=1e-5)


@pytest.mark.parametrize("forward_kl", [False, True])
def test_the_divergence_of_gaussians_is_pytorchs(forward_kl):
    head, normal = ActionDistribution((), 2), torch.distributions.Normal
    head.log_stds.data = torch.tensor([0.3, -1.0])
    means, reference = torch.tensor([[0.5, 2.0]]), torch.tensor([[1.0, -1.0, 0.0, 0.7]])
    pair = [normal(means, head.log_stds.exp()), normal(reference[:, :2], reference[:, 2:].exp())]
    known = torch.distributions.kl_divergence(*(pair[::-1] if forward_kl else pair)).sum()
    assert head.divergence(means, None, reference, forward_kl).item() == pytest.approx(known.item())


@pytest.mark.parametrize("module", [ppo, fused_ppo])
def test_5000_actions_with_few_legal_and_huge_logits_stay_finite(module):
    network, batch = network_and_batch(ActionDistribution([5000]), 16, masked=True)
    with torch.no_grad():
        list(network.policy.mlp.layers())[-1][1].copy_(torch.linspace(-100, 100, 5000))
    logits = network.infer_policy(batch.inputs)[0]
    rng_states = np.arange(16, dtype=np.uint64)
    batch.samples[:], batch.log_probs[:] = network.head.sample(
        logits, batch.masks, rng_states, False
    )
    terms, gradient = terms_and_gradient(module, network, batch)
    assert np.isfinite([*terms, *gradient]).all()
    assert batch.masks[np.arange(16), batch.samples[:, 0].astype(int)].all()
    log_probs = network.head.log_probs(torch.from_numpy(logits), torch.from_numpy(batch.masks))
    assert not log_probs.exp().numpy()[~batch.masks].any()


@pytest.mark.parametrize("memory", MEMORIES)
def test_no_tensor_is_left_behind_when_the_network_is_on_another_device(memory):
    # Like a GPU, the meta device refuses to mix with the CPU.
    network, batch = network_and_batch(ActionDistribution([3, 2], 2), 8, masked=True, memory=memory)
    Adam(network.to("meta").parameters())
    assert not network.fused
    loss, terms = ppo.ppo_loss(network, batch, LOSS_WEIGHTS)
    loss.backward()
    assert all(each.is_meta for each in [terms, *(p.grad for p in network.parameters())])
