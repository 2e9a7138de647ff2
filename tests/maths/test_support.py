import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from randori.maths.support import Support, squeeze, stretch


def test_the_scale_is_that_of_the_paper():
    assert [squeeze(x) for x in (0.0, 3.0, -99.0)] == pytest.approx([0, 1.003, -9.099])
    assert stretch(1.003) == pytest.approx(3)


@pytest.mark.slow
def test_a_value_is_shared_between_its_two_atoms_beginning_with_the_movers():
    probs = Support(3, 1, 8).spread(np.array([[3.0, -50.0]]), np.array([1]))
    share = 1.003 / 2.008
    assert probs[0] == pytest.approx(np.array([[1, 0, 0], [0, 1 - share, share]]))


@given(st.floats(-1, 1), st.sampled_from([3, 31]), st.sampled_from([0.01, 1, 1000]))
def test_a_value_in_reach_comes_back(share, bins, unit):
    support, firsts = Support(bins, unit, 300 * unit), np.array([2])
    values = np.array([[share, 0, -0.5]]) * support.reach
    logits = np.log(support.spread(values, firsts) + 1e-30).reshape(1, -1)
    assert support.read(logits, 0, 3, firsts) == pytest.approx(values, rel=1e-4, abs=1e-4 * unit)
