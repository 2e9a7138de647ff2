import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from randori.nets.fused import matmul
from randori.nets.fused import mlp as fused
from randori.nets.fused.matmul import multiply
from randori.nets.mlp import MLP


def random_mlp(sizes, activation):
    mlp, generator = MLP(sizes, activation), torch.Generator().manual_seed(sum(sizes))
    with torch.no_grad():
        for matrix, bias in mlp.layers():
            matrix.normal_(0, len(matrix) ** -0.5, generator=generator)
            bias.normal_(0, 0.3, generator=generator)
    return mlp, generator


@given(st.integers(0, 21), st.integers(0, 9), st.integers(1, 150), st.booleans())
def test_the_product_is_right_and_writes_nothing_beyond_its_matrix(rows, depth, columns, turned):
    generator = np.random.default_rng(columns)
    a, b = (generator.normal(size=s).astype(np.float32) for s in ((rows, depth), (depth, columns)))
    padded = np.ones((rows + 1, columns), np.float32)
    c, bias = padded[:rows], generator.normal(size=(1, columns)).astype(np.float32)
    for start in (bias, c):
        multiply(c, np.asfortranarray(a) if turned else a, b, start)
    np.testing.assert_allclose(c, bias + 2 * a @ b, atol=2e-5)
    assert (padded[rows] == 1).all()


@given(st.sampled_from([1, 3, 5, 8, 13, 40]), st.sampled_from([7, 64, 200]), st.booleans())
def test_packing_changes_no_bit_and_nor_does_the_batch(rows, columns, turned):
    generator = np.random.default_rng(rows)
    a, b, bias = (
        generator.normal(size=s).astype("f4") for s in ((rows, 90), (90, columns), (1, columns))
    )
    whole, packed, single = np.zeros((3, rows, columns), np.float32)
    multiply(whole, a, b, bias)
    matmul.multiply_packed(packed, a, matmul.packed(np.asfortranarray(b) if turned else b), bias)
    for row in range(rows):
        multiply(single[row : row + 1], a[row : row + 1], b, bias)
    np.testing.assert_allclose(whole, a @ b + bias, atol=5e-5)
    assert whole.tobytes() == packed.tobytes() == single.tobytes()


def test_the_kernels_follow_weights_that_are_moved_or_copied():
    (mlp, _), inputs = random_mlp([3, 8, 2], "tanh"), np.ones((1, 3), np.float32)
    first, twin = mlp.infer(inputs), copy.deepcopy(mlp)
    twin.weights.detach().zero_()
    assert not twin.infer(inputs).any()
    assert (mlp.infer(inputs) == first).all()
    mlp.weights.data = torch.zeros_like(mlp.weights)
    assert not mlp.infer(inputs).any()


@pytest.mark.slow
def test_the_product_is_also_right_on_a_processor_without_wide_vectors():
    check = test_the_product_is_right_and_writes_nothing_beyond_its_matrix.__name__
    plain = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": "cache"}
    subprocess.run([sys.executable, "-m", "pytest", f"{__file__}::{check}"], env=plain, check=True)


def test_the_compiled_tanh_is_as_good_as_float32_allows():
    x = np.concatenate([np.linspace(-12, 12, 200_001), [1e-30, np.inf, -np.inf, np.nan]])
    found = x.astype(np.float32)
    fused.activate(found, fused.TANH)
    np.testing.assert_allclose(found, np.tanh(x), rtol=5e-7)


@given(
    st.lists(st.sampled_from([1, 3, 16, 17, 64, 70]), min_size=2, max_size=5),
    st.sampled_from([0, 1, 7, 64, 65, 200]),
    st.sampled_from(["tanh", "relu", "relu_norm"]),
)
def test_fused_outputs_and_gradients_equal_plain_pytorch(sizes, rows, activation):
    mlp, generator = random_mlp(sizes, activation)
    inputs = torch.randn(rows, sizes[0], generator=generator).requires_grad_()
    grads = torch.randn(rows, sizes[-1], generator=generator)
    found = []
    for mlp.allow_fusing in (True, False):
        outputs = mlp(inputs)
        assert ("Fused" in outputs.grad_fn.name()) == mlp.allow_fusing
        inferred = torch.from_numpy(mlp.infer(inputs.detach().numpy()))
        found.append(
            [outputs, inferred, *torch.autograd.grad(outputs, [inputs, mlp.weights], grads)]
        )
    # Normalising a row that is nearly all zeros magnifies its rounding.
    slack = 100 if activation == "relu_norm" else 1
    torch.testing.assert_close(*found, atol=3e-5 * slack, rtol=1e-4 * slack)


def test_the_plain_path_is_pytorchs_own_layers():
    mlp, generator = random_mlp([3, 5, 2], "silu")
    reference = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.SiLU(), torch.nn.Linear(5, 2))
    for layer, (matrix, bias) in zip(reference[::2], mlp.layers(), strict=True):
        layer.weight.data, layer.bias.data = matrix.T, bias
    inputs = torch.randn(4, 3, generator=generator)
    assert not mlp.fused
    torch.testing.assert_close(mlp(inputs), reference(inputs))


def test_second_derivatives_through_a_fused_network_are_right():
    mlp, generator = random_mlp([3, 8, 2], "tanh")
    inputs = torch.randn(5, 3, generator=generator)
    found = []
    for mlp.allow_fusing in (True, False):
        (first,) = torch.autograd.grad(mlp(inputs).square().sum(), mlp.weights, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), mlp.weights))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)


def test_a_rows_output_does_not_depend_on_its_batch():
    mlp, generator = random_mlp([4, 64, 64, 2], "tanh")
    inputs = torch.randn(77, 4, generator=generator).numpy()
    assert (mlp.infer(inputs) == np.concatenate([mlp.infer(row[None]) for row in inputs])).all()


def test_inputs_of_the_wrong_width_never_reach_the_kernels():
    with pytest.raises(ValueError, match=r"\[row, 4\]"):
        MLP([4, 2], "tanh")(torch.zeros(3, 5))


def test_hidden_layers_start_orthogonal_and_outputs_at_zero():
    mlp = MLP([3, 8, 2], "tanh")
    mlp.initialise(np.random.default_rng(0))
    matrix = next(mlp.layers())[0]
    torch.testing.assert_close(matrix @ matrix.T, 2 * torch.eye(3))
    assert not mlp(torch.ones(1, 3)).any()


@pytest.mark.parametrize("share", [0, 0.1, 1])
def test_skipping_zeros_changes_no_bit_of_a_product(share):
    generator = np.random.default_rng(0)
    a, b, c = (generator.normal(size=s).astype(np.float32) for s in [(21, 13), (21, 70), (13, 70)])
    a *= generator.random(a.shape) < share
    for start in (lambda sums: sums, lambda sums: c[:1]):
        dense, sparse = c.copy(), c.copy()
        matmul.multiply(dense, a.T, b, start(dense))
        matmul.multiply_sparse(sparse, a.T, b, start(sparse))
        np.testing.assert_array_equal(sparse, dense)
    assert matmul.is_worth_skipping(a, 512) == (share < 1)
