import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from randori.algorithms.ppo import fused_objective, objective
from randori.algorithms.ppo.objective import Batch, Objective
from randori.nets.actor_critic import ActorCritic
from randori.nets.adam import Adam
from randori.nets.heads import Categorical, Gaussian

GOAL = Objective(clip=0.2, entropy_bonus=0.3, value_weight=0.7)


def problem(head, rows, shared=False, masked=False, activation="tanh"):
    generator = np.random.default_rng(rows)

    def normal(*shape):
        return generator.normal(size=shape).astype(np.float32)

    network = ActorCritic(5, head, [20, 9], activation, shared)
    for parameter in network.parameters():
        parameter.data = torch.from_numpy(0.3 * normal(*parameter.shape))
    features, masks = normal(rows, 5), None
    if masked:
        masks = np.zeros((rows, head.size), bool)
        np.put_along_axis(masks, generator.integers(head.size, size=(rows, 3)), True, axis=1)
    streams = generator.integers(2**63, size=rows, dtype=np.uint64)
    samples, log_probs = head.sample(network.infer_outputs(features), masks, streams, False)
    moved = log_probs + 0.3 * normal(rows)  # So that ratios are clipped on both sides.
    return network, Batch(features, masks, samples, moved, normal(rows), normal(rows))


def terms_and_gradient(module, network, batch):
    network.zero_grad()
    for mlp in network.mlps:
        mlp.allow_fusing = module is fused_objective
    if module is fused_objective:
        terms = fused_objective.FusedGradient(network)(batch, GOAL)
    else:
        terms = objective.add_gradient(network, batch, GOAL)
    return terms, torch.cat([parameter.grad for parameter in network.parameters()]).numpy()


@given(
    st.sampled_from(["categorical", "masked", "gaussian"]),
    st.integers(1, 6),
    st.sampled_from([1, 30, 513, 1100]),
    st.booleans(),
    st.sampled_from(["tanh", "relu"]),
)
def test_the_fused_objective_equals_the_plain_one(kind, size, rows, shared, activation):
    head = Gaussian(size) if kind == "gaussian" else Categorical(size)
    network, batch = problem(head, rows, shared, kind == "masked", activation)
    terms, gradient = terms_and_gradient(fused_objective, network, batch)
    plain_terms, plain_gradient = terms_and_gradient(objective, network, batch)
    assert terms == pytest.approx(plain_terms, rel=1e-4, abs=1e-5)
    np.testing.assert_allclose(gradient, plain_gradient, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [Categorical, Gaussian])
def test_a_second_thread_changes_no_bit(kind, monkeypatch):
    network, batch = problem(kind(3), 3000)
    found = []
    for threshold in (1, math.inf):
        monkeypatch.setattr(fused_objective, "_WORTH_A_THREAD", threshold)
        terms, gradient = terms_and_gradient(fused_objective, network, batch)
        found.append((terms, gradient.tobytes()))
    assert found[0] == found[1]


@pytest.mark.parametrize("module", [objective, fused_objective])
def test_the_terms_match_hand_arithmetic(module):
    # The new policy is uniform over two actions, so the ratios are 2, 2, 0.625 and 0.625.
    batch = Batch(
        features=np.zeros((4, 1), np.float32),
        masks=None,
        samples=np.zeros(4, np.int64),
        log_probs=np.log([0.25, 0.25, 0.8, 0.8], dtype=np.float32),
        advantages=np.float32([1, -1, 1, -1]),
        targets=np.float32([1, 1, 3, 3]),
    )
    terms, _ = terms_and_gradient(module, ActorCritic(1, Categorical(2), [], "tanh", False), batch)
    kl = (1 - math.log(2) - 0.375 - math.log(0.625)) / 2
    assert terms == pytest.approx((-(1.2 - 2 + 0.625 - 0.8) / 4, 2.5, math.log(2), kl, 1), rel=1e-5)


@pytest.mark.parametrize("module", [objective, fused_objective])
def test_5000_actions_with_few_legal_and_huge_logits_stay_finite(module):
    network, batch = problem(Categorical(5000), 16, masked=True)
    with torch.no_grad():
        list(network.policy.layers())[-1][1].copy_(torch.linspace(-100, 100, 5000))
    logits = network.infer_outputs(batch.features)
    streams = np.arange(16, dtype=np.uint64)
    batch.samples[:], batch.log_probs[:] = network.head.sample(logits, batch.masks, streams, False)
    terms, gradient = terms_and_gradient(module, network, batch)
    assert np.isfinite([*terms, *gradient]).all()
    assert batch.masks[np.arange(16), batch.samples].all()
    log_probs = network.head.log_probs(torch.from_numpy(logits), torch.from_numpy(batch.masks))
    assert not log_probs.exp().numpy()[~batch.masks].any()


@pytest.mark.parametrize("kind", [Categorical, Gaussian])
def test_no_tensor_is_left_behind_when_the_network_is_on_another_device(kind):
    # Like a GPU, the meta device refuses to mix with the CPU.
    network, batch = problem(kind(3), 8, masked=kind is Categorical)
    Adam(network.to("meta").parameters())
    assert not network.fused
    loss, terms = objective.loss_and_terms(network, batch, GOAL)
    loss.backward()
    assert all(each.is_meta for each in [terms, *(p.grad for p in network.parameters())])
