import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ppo_minibatches import HEADS, LOSS_WEIGHTS, network_and_batch

from randori import RandoriError
from randori.algorithms.ppo import ppo_backward
from randori.learning import fused_ppo
from randori.learning.factory import allow_fusing
from randori.nets.distributions import ActionDistribution
from randori.nets.fused import halves
from randori.nets.fused.adam import StepConfig
from randori.nets.optimisers import Adam


def compiled(network, batch, size, epochs=2, max_kl=None):
    optimiser = Adam(network.parameters())
    seeds = np.random.default_rng(0).integers(2**63 - 1, size=epochs)
    found = fused_ppo.fused_epochs(
        network, optimiser, batch, LOSS_WEIGHTS, StepConfig(3e-3, 0.5), size, seeds, max_kl
    )
    assert optimiser.steps == len(found[1])
    return *found, optimiser.arrays[0]


def plain(network, batch, size):
    optimiser, generator, terms, norms = (
        Adam(network.parameters()),
        np.random.default_rng(0),
        [],
        [],
    )
    optimiser.arrays, weights = (), optimiser.arrays[0]  # So that it steps in PyTorch.
    allow_fusing(network, False)
    for _ in range(2):
        for minibatch in batch.split(size, None, generator):
            optimiser.zero_gradient()
            terms.append(ppo_backward(network, minibatch, LOSS_WEIGHTS).numpy())
            norms.append(optimiser.step(3e-3, 0.5))
    return np.array(terms), np.array(norms), weights


@given(HEADS, st.sampled_from([(1, 1), (65, 64), (2501, 1300)]), st.booleans(), st.booleans())
def test_compiled_epochs_equal_plain_ones(parts, sizes, shared, masked):
    (rows, size), masked = sizes, masked and bool(parts[0])
    found, known = (
        way(*network_and_batch(ActionDistribution(*parts), rows, shared, masked), size)
        for way in (compiled, plain)
    )
    for own, reference in zip(found, known, strict=True):
        np.testing.assert_allclose(own, reference, rtol=2e-3, atol=2e-3 if own.ndim > 1 else 2e-4)


def test_results_do_not_depend_on_which_thread_takes_the_second_half(monkeypatch):
    found = set()
    for cores in (1, 2, 2, 2):
        monkeypatch.setattr(halves, "cores", lambda cores=cores: cores)
        results = compiled(*network_and_batch(ActionDistribution([3], 2), 6000), 1000, epochs=20)
        found.add(b"".join(each.tobytes() for each in results))
    assert len(found) == 1


def test_a_minibatch_past_the_kl_limit_is_the_last_and_takes_no_step():
    terms, norms, _ = compiled(*network_and_batch(ActionDistribution([3]), 6000), 1000, max_kl=1e-9)
    assert (len(terms), len(norms)) == (2, 1)


def test_a_gradient_that_is_not_finite_stops_the_epochs_before_it_reaches_the_weights():
    network, batch = network_and_batch(ActionDistribution([3]), 6000)
    batch.targets[4000] = math.nan
    with pytest.raises(RandoriError, match="diverged"):
        compiled(network, batch, 1000)
    assert all(each.isfinite().all() for each in network.parameters())


@pytest.mark.slow
def test_the_kernel_that_is_compiled_ahead_is_the_one_that_training_uses():
    script = (
        "import randori\n"
        "from randori.learning.fused_ppo_epochs import _half_gradient, compile_kernels\n"
        "compile_kernels()\n"
        "with randori.Trainer('ppo', 'CartPole-v1') as trainer: trainer.train()\n"
        "print(len(_half_gradient.__wrapped__.signatures))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1"]
