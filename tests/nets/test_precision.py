from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from randori.nets import precision
from randori.nets.convolution import Conv2d
from randori.nets.encoders import Convolutions, ImageSpec
from randori.nets.recurrent import Recurrent
from randori.nets.thread_count import one_thread


@pytest.mark.parametrize(
    ("side", "setting", "has_it", "expected"),
    [
        (84, "auto", True, True),
        (84, "auto", False, False),
        (84, "float32", True, False),
        (10, "auto", True, False),
        (10, "bfloat16", False, True),
    ],
)
def test_bfloat16_is_for_large_networks_and_is_near_float32(
    side, setting, has_it, expected, monkeypatch
):
    monkeypatch.setattr(precision, "_has_bfloat16", lambda _: has_it)
    encoder = Convolutions(1, [ImageSpec(4, side, side, 255)])
    inputs = torch.rand(2, 1), [torch.randint(256, (2, side, side, 4), dtype=torch.uint8)]
    exact = encoder(*inputs)
    precision.set_precision(encoder, setting)
    found = encoder(*inputs)
    assert torch.equal(found, exact) != expected
    assert torch.equal(found[:, 0], inputs[0][:, 0])
    torch.testing.assert_close(found, exact, atol=0.01, rtol=0.02)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_vendors_recurrent_kernel_has_the_same_outputs_and_gradients(kind):
    core, counts = Recurrent(kind, 3, 5), np.array([4, 3, 3, 1])
    for weights in core.parameters():
        torch.nn.init.normal_(weights, std=0.5)
    arguments = torch.randn(11, 3), torch.randn(4, core.memory_size), counts
    found, known = (
        (outputs, *torch.autograd.grad(outputs.square().sum(), core.parameters()))
        for outputs in (core.vendor_outputs(*arguments), core(*arguments)[0])
    )
    torch.testing.assert_close(found, known, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("algorithm", ["muzero", "alphazero"])
@pytest.mark.slow
def test_a_residual_network_searches_and_learns_in_bfloat16(algorithm, trainer):
    config = {"architecture": "resnet", "channels": 8, "blocks": 1, "precision": "bfloat16"}
    made = trainer("tictactoe", config | {"simulations": 2, "eval_opponent": None}, algorithm)
    assert made.fit(updates=1)["updates"] >= 1


@pytest.mark.parametrize(("threads", "rows"), [(1, 5), (2, 5), (3, 1)])
def test_convolutions_in_bfloat16_have_pytorchs_gradients_on_any_number_of_threads(threads, rows):
    layer = Conv2d(4, 16, 3, 2, 1)
    images = torch.randn(rows, 4, 9, 9, generator=torch.Generator().manual_seed(0)).requires_grad_()
    before, found = torch.get_num_threads(), []
    torch.set_num_threads(threads)
    try:
        for forward in (Conv2d.forward, torch.nn.Conv2d.forward):
            with torch.autocast("cpu", torch.bfloat16):
                loss = forward(layer, images).float().square().mean()
            found.append(torch.autograd.grad(loss, [images, *layer.parameters()]))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    for own, known in zip(*found, strict=True):
        assert (own - known).norm() < 0.01 * known.norm()


def test_a_limit_of_one_thread_reaches_no_other_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with one_thread(), ThreadPoolExecutor() as pool:
            counts = [torch.get_num_threads(), pool.submit(torch.get_num_threads).result()]
        assert [*counts, torch.get_num_threads()] == [1, 3, 3]
    finally:
        torch.set_num_threads(before)
