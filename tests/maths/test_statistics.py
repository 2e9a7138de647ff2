import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments, explained_variance, standardise, whiten


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.sampled_from([0, 1e9]))
def test_merged_moments_equal_those_of_all_the_samples(sizes, offset):
    parts = [np.random.default_rng(size).normal(offset + size, 2, (size, 3)) for size in sizes]
    moments = Moments.initial(3)
    for part in parts:
        moments = moments.merge(Moments.of(part))
    whole = np.concatenate(parts)
    assert moments.count == len(whole)
    assert moments.mean == pytest.approx(whole.mean(0))
    assert moments.variance == pytest.approx(whole.var(0), rel=1e-5, abs=1e-9)


def test_standardising_clips_outliers_and_zeroes_constants():
    moments = Moments.of(np.array([[1, 1000], [3, 1000]]))
    found = standardise(np.array([[4, 1000], [-99, 1000]]), moments.mean, moments.scale)
    assert found.tolist() == [[2, 0], [-10, 0]]


def test_whitening_survives_a_constant_and_a_single_value():
    assert whiten(np.array([1.0, 3.0])) == pytest.approx([-1, 1])
    assert whiten(np.full(4, 7.0)).tolist() == [0] * 4
    assert whiten(np.array([7.0])).tolist() == [0]


def test_explained_variance_by_hand():
    targets = np.array([0.0, 2.0])
    assert explained_variance(predictions=np.array([0.5, 1.5]), targets=targets) == 0.75
    assert explained_variance(predictions=targets, targets=np.ones(2)) is None


def test_a_schedule_joins_its_points_and_then_holds():
    assert [scheduled([4, 2, 3], steps, 100) for steps in (0, 25, 50, 100, 999)] == [4, 3, 2, 3, 3]
    assert scheduled([5], 70, 100) == 5
