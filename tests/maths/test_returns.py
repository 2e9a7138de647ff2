import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori.maths.returns import Trajectories, generalised_advantages, upgo_returns, vtrace


def laid_out(rewards, values, ends, cut_values, gamma):
    """`ends` has a letter for each row: t for terminated, c for cut, b for both."""
    return Trajectories(
        rewards=np.array(rewards, float),
        values=np.array(values, float),
        terminated=np.array([end in "tb" for end in ends]),
        cut=np.array([end in "cb" for end in ends]),
        cut_values=np.array(cut_values, float),
        gamma=gamma,
    )


def targets(rewards, values, ends, cut_values, gamma, gae_lambda):
    trajectories = laid_out(rewards, values, ends, cut_values, gamma)
    return trajectories.values + generalised_advantages(trajectories, gae_lambda)


def corrected(trajectories, ratios, max_rho=1, max_c=1, trace_lambda=1):
    ratios = np.array(ratios, float)
    return vtrace(
        trajectories, ratios=ratios, max_rho=max_rho, max_c=max_c, trace_lambda=trace_lambda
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


def test_vtrace_matches_hand_arithmetic_and_stops_at_each_end():
    # With values of 0, each error is its reward. The weight of 4 is truncated to 2, and to 1 in the
    # trace.
    trajectories = laid_out([1, 2, 3, 4], [0] * 4, "--tc", [50], gamma=0.1)
    values, advantages = corrected(trajectories, [0.5, 4, 1, 0.5], max_rho=2)
    assert values == pytest.approx([0.5 + 0.05 * 4.3, 4.3, 3, 4.5])
    assert advantages == pytest.approx([1.43, 2.3, 3, 9])


@given(
    st.integers(1, 10), st.floats(0, 1), st.floats(0.2, 3), st.floats(0.2, 3), st.integers(0, 99)
)
def test_vtrace_equals_the_papers_sum(length, gamma, max_rho, max_c, seed):
    rewards, values, logs = np.random.default_rng(seed).normal(size=(3, length + 1))
    ratios, errors = np.exp(logs[:-1]), rewards[:-1] + gamma * values[1:] - values[:-1]
    rho, c = np.minimum(ratios, max_rho), np.minimum(ratios, max_c)
    v = [
        values[s]
        + sum(gamma ** (t - s) * c[s:t].prod() * rho[t] * errors[t] for t in range(s, length))
        for s in range(length + 1)
    ]
    trajectories = laid_out(rewards[:-1], values[:-1], "-" * (length - 1) + "c", values[-1:], gamma)
    found, advantages = corrected(trajectories, ratios, max_rho, max_c)
    assert found == pytest.approx(v[:-1], abs=1e-9)
    assert advantages == pytest.approx(
        rewards[:-1] + gamma * np.array(v[1:]) - values[:-1], abs=1e-9
    )


@given(st.text("--tcb", max_size=12), st.floats(0, 1), st.integers(0, 99))
def test_on_policy_vtrace_is_the_generalised_estimate(ends, trace_lambda, seed):
    rewards, values, after = np.random.default_rng(seed).normal(size=(3, len(ends) + 1))
    cuts = after[: ends.count("c") + ends.count("b") + 1]
    trajectories = laid_out(rewards, values, f"{ends}c", cuts, 0.9)
    expected = generalised_advantages(trajectories, trace_lambda)
    found, advantages = corrected(trajectories, np.ones(len(values)), trace_lambda=trace_lambda)
    assert found - values == pytest.approx(expected, abs=1e-9)
    assert advantages == pytest.approx(expected, abs=1e-9)


def test_upgo_follows_a_good_next_action_and_bootstraps_before_a_bad_one():
    # The actions' worth is 1.1, 2.9, 3.1, 4 and 5.7; only the third falls short of its value.
    trajectories = laid_out([1, 2, 3, 4, 5], [1, 1, 9, 1, 1], "---tc", [7], gamma=0.1)
    assert upgo_returns(trajectories) == pytest.approx([1.29, 2.9, 3.4, 4, 5.7])
