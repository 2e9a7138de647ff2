"""Which values are outliers, and what becomes of them."""

import numpy as np
import pytest

from randori.maths.outliers import Outlier, OutlierFilter, Tolerance

REWARDS, OBSERVATIONS = Tolerance(300, 30, known=(0,)), Tolerance(10, 1, min_share=0.01)


def batch(usual, odd=(), rows=1000):
    values = np.resize(np.array(usual, float), rows)
    values[: len(odd)] = odd
    return values[:, None]


@pytest.mark.parametrize("glitch", [1e6, 1e30, 1e300, np.inf])
def test_a_glitch_is_clipped_even_in_the_first_batch(glitch):
    rewards = OutlierFilter(REWARDS, 1, 16)
    clipped, outlier = rewards.update(batch([1], [1, -glitch]))
    assert outlier == Outlier(row=1, feature=0, distance=glitch, low=0, high=1)
    assert clipped.tolist() == batch([1], [1, -30]).tolist()
    assert (rewards.low, rewards.high) == (0, 1)


def test_ordinary_values_are_given_back_untouched():
    observations, generator = OutlierFilter(OBSERVATIONS, 4, 16), np.random.default_rng(0)
    for rows in 64, 1, 2000, 3, 2000:
        values = generator.normal([0, 1e6, 5, 0], [1e-6, 1, 0, 0], (rows, 4))
        values[:, 3] = generator.random(rows) < 0.001
        given_back, outlier = observations.update(values)
        assert given_back is values
        assert outlier is None


def test_a_rare_reward_counts_tenfold_each_time_that_it_recurs_until_it_is_whole():
    rewards = OutlierFilter(REWARDS, 1, 16)
    found = [rewards.update(batch([0, -0.01], [1000]))[0][0, 0] for _ in range(5)]
    assert found == pytest.approx([0.3, 3, 30, 1000, 1000])
    assert rewards.update(batch([0], [1e6]))[0][0, 0] == pytest.approx(1000 + 30 * 1000.01)


def test_one_glitch_in_several_rows_of_a_batch_has_not_recurred():
    assert OutlierFilter(REWARDS, 1, 16).update(batch([1], [1e6] * 16))[0].max() == 31


def test_a_sensor_that_fails_now_and_then_is_never_accepted():
    observations = OutlierFilter(OBSERVATIONS, 1, 16)
    assert {observations.update(batch([-1, 1], [1e6]))[0].max() for _ in range(50)} == {3}


@pytest.mark.parametrize("tolerance", [REWARDS, OBSERVATIONS])
def test_growth_is_accepted_at_once_but_not_a_glitch_that_comes_with_it(tolerance):
    values = OutlierFilter(tolerance, 1, 16)
    for size in 0, 1e3, 1e6:
        assert values.update(batch([0] * 19 + [size]))[1] is None
    clipped, _ = values.update(batch([0] * 19 + [1e9], [1e30]))
    assert clipped[1:].max() == 1e9
    assert clipped[0] == (1 + tolerance.margin) * 1e9


def test_a_feature_that_switches_on_is_accepted_however_small_the_batches():
    observations = OutlierFilter(OBSERVATIONS, 1, 16)
    observations.update(batch([0]))
    found = [observations.update(batch([0], [500], rows=8))[0][0, 0] for _ in range(4)]
    assert found == [1, 10, 500, 500]


def test_a_restored_filter_remembers_its_range_and_what_has_recurred():
    first, second = OutlierFilter(REWARDS, 1, 16), OutlierFilter(REWARDS, 1, 16)
    first.update(batch([2], [1e6]))
    second.restore(first.state())
    assert second.update(batch([0], [1e6]))[0].max() == 2 + 300 * 2


def test_rare_glitches_never_add_up_to_acceptance():
    rewards = OutlierFilter(REWARDS, 1, 16)
    for _ in range(10):
        assert rewards.update(batch([1], [1e6]))[0].max() == 31
        for _ in range(25):
            rewards.update(batch([1]))
