import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori.maths.returns import generalised_advantages


def targets(rewards, values, ends, cut_values, gamma, gae_lambda):
    """`ends` has a letter for each row: t for terminated, c for cut, b for both."""
    values = np.array(values, float)
    return values + generalised_advantages(
        rewards=np.array(rewards, float),
        values=values,
        terminated=np.array([end in "tb" for end in ends]),
        cut=np.array([end in "cb" for end in ends]),
        cut_values=np.array(cut_values, float),
        gamma=gamma,
        gae_lambda=gae_lambda,
    )


def test_each_digit_shows_one_reward_at_a_discount_of_a_tenth():
    found = targets([1, 2, 3, 4, 5, 6], [9] * 6, "--t-cb", [7, 8], gamma=0.1, gae_lambda=1)
    assert found == pytest.approx([1.23, 2.3, 3, 4.57, 5.7, 6])


@pytest.mark.parametrize(("gae_lambda", "of_a"), [(0, 0.54), (0.5, 0.72), (1, 0.9)])
def test_a_then_b_then_reward_matches_hand_arithmetic_wherever_it_is_cut(gae_lambda, of_a):
    # With V(A) = 0.2 and V(B) = 0.6, A's target is 0.9 * ((1 - lambda) * 0.6 + lambda * 1).
    assert targets([0, 1], [0.2, 0.6], "-t", [], 0.9, gae_lambda) == pytest.approx([of_a, 1])
    assert targets([0, 1], [0.2, 0.6], "ct", [0.6], 0.9, gae_lambda) == pytest.approx([0.54, 1])
    found = targets([1, 0, 1, 0], [0.6, 0.2, 0.6, 0.2], "t-tc", [0.6], 0.9, gae_lambda)
    assert found == pytest.approx([1, of_a, 1, 0.54])


@given(st.integers(1, 12), st.floats(0, 1), st.floats(0, 1), st.integers(0, 999))
def test_targets_are_the_lambda_mixture_of_n_step_returns(length, gamma, gae_lambda, seed):
    rewards, values = np.random.default_rng(seed).normal(size=(2, length + 1))
    n_step = [
        sum(gamma**k * rewards[k] for k in range(n)) + gamma**n * values[n]
        for n in range(1, length + 1)
    ]
    weights = [(1 - gae_lambda) * gae_lambda**n for n in range(length - 1)]
    expected = np.dot([*weights, 1 - sum(weights)], n_step)
    ends = "-" * (length - 1) + "c"
    found = targets(rewards[:-1], values[:-1], ends, values[-1:], gamma, gae_lambda)
    assert found[0] == pytest.approx(expected, abs=1e-9)


def test_a_missing_cut_value_is_refused():
    with pytest.raises(ValueError, match="one cut value"):
        targets([1], [0], "c", [], 0.9, 1)
