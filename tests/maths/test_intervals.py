import numpy as np
import pytest
from scipy import stats

from randori.maths.intervals import interquartile_interval, interquartile_mean, mean_interval


@pytest.mark.parametrize(("wins", "games"), [(2, 100), (5, 20), (200, 400)])
def test_wins_and_losses_get_the_exact_binomial_interval(wins, games):
    exact = stats.binomtest(wins, games).proportion_ci()
    assert mean_interval(1.0 * (np.arange(games) < wins)) == pytest.approx(exact, abs=0.006)


def test_no_interval_is_given_for_too_few_samples_or_equal_ones():
    assert mean_interval(np.arange(19.0)) is None
    assert mean_interval(np.full(1000, 0.3) + np.arange(1000) % 2 * 1e-16) is None
    assert interquartile_interval(np.arange(900.0).reshape(9, 100)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "count"),
    [(stats.norm(), 20), (stats.expon(), 20), (stats.bernoulli(0.03), 100)],
)
def test_the_interval_of_a_mean_holds_the_truth(distribution, count):
    samples = distribution.rvs((200, count), np.random.default_rng(0)).astype(float)
    shown = filter(None, map(mean_interval, samples))
    assert np.mean([low <= distribution.mean() <= high for low, high in shown]) >= 0.94


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean(np.array([1000, 2, 4, -1000])) == 3
    assert interquartile_mean(np.array([0, 10, 80])) == pytest.approx(20)  # 1/6, 2/3 and 1/6.


def test_the_interval_of_ten_runs_holds_the_truth_when_some_fail_and_all_share_their_luck():
    generator, held = np.random.default_rng(0), []
    for _ in range(40):
        returns = (generator.random((10, 1)) < 0.7) + generator.normal(0, 0.3, 20)
        low, high = interquartile_interval(returns)
        held.append(low <= 0.9 <= high)  # A tenth of the middle half fails.
    assert np.mean(held) >= 0.94
