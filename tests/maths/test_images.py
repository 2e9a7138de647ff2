import numpy as np
import pytest

from randori.maths.images import LUMA, channels_last, overlaps, resized


def test_halving_takes_the_mean_of_each_square():
    image = np.array([[0, 10, 100, 100], [20, 30, 200, 200]], np.uint8)
    assert resized(image[None, None], (1, 1, 2)).tolist() == [[[[15, 150]]]]


@pytest.mark.parametrize("shape", [(6, 9, 9), (2, 9, 9), (2, 21, 16), (6, 40, 5), (2, 1, 1)])
@pytest.mark.parametrize("rows", [0, 3])
def test_resizing_is_the_nearest_whole_number_to_the_matrix_products(shape, rows):
    planes = np.random.default_rng(0).integers(256, size=(rows, 6, 21, 16), dtype=np.uint8)
    exact = overlaps(shape[1], 21) @ planes.astype(float) @ overlaps(shape[2], 16).T
    if shape[0] == 2:
        exact = np.einsum("rfcyx,c->rfyx", exact.reshape(rows, 2, 3, *shape[1:]), LUMA)
    found = resized(planes, shape)
    assert found.shape == exact.shape
    assert (np.abs(found - exact) < 0.501).all()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_channels_move_to_the_end(channels):
    planes = np.random.default_rng(0).integers(256, size=(2, channels, 7, 5), dtype=np.uint8)
    moved = channels_last(planes)
    assert moved.flags.c_contiguous
    np.testing.assert_array_equal(moved, planes.transpose(0, 2, 3, 1))
