"""Microseconds for the pieces of the fast path and for what they replace. Prints JSON."""

import json
import os
import timeit

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Read when NumPy is imported.
os.environ.pop("OPENBLAS_CORETYPE", None)  # Let it pick its best kernels.
os.environ.pop("OPENBLAS_L2_SIZE", None)

import numpy as np
import torch

from randori.nets.fused.matmul import multiply
from randori.nets.mlp import MLP


def microseconds(call):
    call()
    return f"{min(timeit.repeat(call, number=100, repeat=15)) * 1e4:,.0f}"


def product(rows, depth, columns):
    a, b, c = torch.randn(rows, depth), torch.randn(depth, columns), torch.zeros(rows, columns)
    x, y, z = a.numpy(), b.numpy(), c.numpy()
    calls = lambda: multiply(z, x, y, z), lambda: torch.mm(a, b, out=c), lambda: np.matmul(x, y, z)
    return [f"Product, {rows} by {depth} by {columns}", *map(microseconds, calls)]


def both_passes(sizes, rows):
    mlp, inputs = MLP(sizes, "tanh"), torch.randn(rows, sizes[0])
    torch.nn.init.normal_(mlp.weights, std=0.1)
    calls = (
        lambda: mlp(inputs).sum().backward(),
        lambda: mlp.plain(inputs, mlp.weights).sum().backward(),
    )
    name = f"Forward and backward, {'-'.join(map(str, sizes))}, {rows} rows"
    return [name, *map(microseconds, calls), ""]


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [
        product(128, 64, 64),
        both_passes([4, 64, 64, 2], 2048),
        both_passes([17, 256, 256, 6], 256),
    ]
    print(json.dumps(rows))
