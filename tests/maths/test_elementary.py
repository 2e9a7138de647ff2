import numpy as np

from randori.maths.elementary import add_logs, exponentiate
from randori.maths.rng import shuffled


def test_the_exponential_is_as_good_as_float32_allows():
    x = np.linspace(-87, 88, 200_001, dtype=np.float32)
    exponentiate(found := x.copy())
    np.testing.assert_allclose(found, np.exp(x.astype(float)), rtol=2e-7)


def test_the_exponential_is_exact_where_masks_and_ratios_need_it():
    exponentiate(found := np.float32([0, -88, -np.inf, np.nan, np.inf]))
    np.testing.assert_array_equal(found[:4], [1, 0, 0, np.nan])
    assert 1e38 < found[4] < np.inf


def test_the_logarithm_is_as_good_as_float32_allows():
    x = np.float32([1, np.nan, *np.geomspace(1e-30, 1e30, 200_001)])
    add_logs(found := np.zeros_like(x), x)
    np.testing.assert_allclose(found, np.log(x.astype(float)), rtol=3e-7)


def test_a_shuffle_gives_every_order_alike():
    seeds = np.random.default_rng(0).integers(2**63, size=6000)
    orders, counts = np.unique([shuffled(3, seed) for seed in seeds], axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert len(counts) == 6
    assert np.abs(counts - 1000).max() < 120
