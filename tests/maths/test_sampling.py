import numpy as np
import pytest
import torch

from randori.maths.rng import Purpose, bits, derive, spawn
from randori.maths.sampling import NO_MASKS, sample


def sample_categorical(logits, masks, rng_states, greedy):
    samples, log_probs = sample(logits, masks, np.array([0, 4]), np.float32([]), rng_states, greedy)
    return samples[:, 0].astype(int), log_probs


def sample_gaussian(means, log_stds, rng_states, greedy):
    return sample(means, NO_MASKS, np.array([0]), log_stds, rng_states, greedy)


@pytest.mark.slow
def test_mixed_parts_are_independent_and_their_probabilities_multiply():
    outputs = np.tile(np.float32([*np.log([1, 3, 2, 2, 4]), 7]), (40_000, 1))
    edges, log_stds = np.array([0, 2, 5]), np.float32([0])
    samples, log_probs = sample(outputs, NO_MASKS, edges, log_stds, spawn(1, 40_000), False)
    first, second = samples[:, :2].astype(int).T
    joint = np.outer([0.25, 0.75], [0.25, 0.25, 0.5])
    assert np.bincount(3 * first + second) / 40_000 == pytest.approx(joint.ravel(), abs=0.007)
    density = np.exp(-((samples[:, 2] - 7) ** 2) / 2) / np.sqrt(2 * np.pi)
    assert np.exp(log_probs) == pytest.approx(joint[first, second] * density, rel=1e-4)


def test_streams_are_splitmix64():
    rng_states = np.zeros(1, np.uint64)
    assert [bits(rng_states, 0), bits(rng_states, 0)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_a_stream_does_not_depend_on_how_many_are_spawned():
    assert spawn(5, 10)[7:].tolist() == spawn(5, 3, first=7).tolist()


def test_neighbouring_seeds_and_purposes_share_no_stream():
    rng_states = [spawn(derive(seed, purpose), 50) for seed in range(4) for purpose in Purpose]
    assert len(np.unique(rng_states)) == 4 * len(Purpose) * 50


def test_categorical_samples_follow_the_legal_probabilities():
    logits = np.tile(np.log([1, 2, 50, 5], dtype=np.float32), (40_000, 1))
    masks = np.tile([True, True, False, True], (40_000, 1))
    actions, log_probs = sample_categorical(logits, masks, spawn(1, 40_000), False)
    expected = np.array([1, 2, 0, 5]) / 8
    assert np.bincount(actions) / 40_000 == pytest.approx(expected, abs=0.007)
    assert 2 not in actions
    assert np.exp(log_probs) == pytest.approx(expected[actions])
    assert set(sample_categorical(logits, masks, spawn(1, 40_000), True)[0]) == {3}


def test_gaussian_samples_are_independent_and_have_the_right_density():
    means = np.tile(np.float32([1, -3]), (40_000, 1))
    stds = np.float32([0.5, 2])
    samples, log_probs = sample_gaussian(means, np.log(stds), spawn(1, 40_000), False)
    assert samples.mean(0) == pytest.approx([1, -3], abs=0.03)
    assert np.cov(samples.T) == pytest.approx(np.diag(stds**2), abs=0.06)
    reference = torch.distributions.Normal(torch.tensor(means), torch.tensor(stds))
    assert log_probs == pytest.approx(reference.log_prob(torch.tensor(samples)).sum(1), abs=1e-4)
    assert (sample_gaussian(means, np.log(stds), spawn(1, 40_000), True)[0] == means).all()
