"""Simulations a second against mctx, with the same weights, each pinned to one core.

Usage: search.py [PYTHON], where that Python has mctx. It needs Linux, for the pinning.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SEEDS, show, spread

from randori.maths.streams import spawn
from randori.nets.mlp import MLP
from randori.search.guided import Leaves, Style, search

ROOTS, ACTIONS, SIMULATIONS, LATENT, WIDTH, SECONDS = 256, 7, 50, 64, 128, 2.0
PEER = sys.argv[1] if len(sys.argv) > 1 else ".venv-mctx/bin/python"


class Model:
    """Two perceptrons, or for the tree alone a table in their place."""

    def __init__(self, seed, with_model):
        generator = np.random.default_rng(seed)
        self.with_model = with_model
        self.parts = {
            "dynamics": MLP([LATENT + ACTIONS, WIDTH, LATENT], "relu"),
            "prediction": MLP([LATENT, WIDTH, ACTIONS + 1], "relu"),
        }
        for part in self.parts.values():
            part.initialise(generator, blind=False)
        self.first = generator.normal(size=(ROOTS, LATENT)).astype(np.float32)
        self.table = generator.normal(size=(4093, ACTIONS + 1)).astype(np.float32)
        self.rows, self.codes = np.arange(ROOTS), np.eye(ACTIONS, dtype=np.float32)
        first = self.first if with_model else self.rows
        self.states = np.repeat(first[None], SIMULATIONS + 1, axis=0)
        self.rewards, self.movers = np.zeros((ROOTS, 1), np.float32), np.zeros(ROOTS, np.intp)

    def roots(self):
        return self._leaves(self.states[0])

    def expand(self, parents, actions, node):
        states = self.states[parents, self.rows]
        if self.with_model:
            inputs = np.concatenate([states, self.codes[actions]], axis=1)
            self.states[node] = self.parts["dynamics"].infer(inputs)
        else:
            self.states[node] = (states * ACTIONS + actions + 1) % len(self.table)
        return self._leaves(self.states[node])

    def _leaves(self, states):
        outputs = self.parts["prediction"].infer(states) if self.with_model else self.table[states]
        logits, values = outputs[:, :ACTIONS].copy(), outputs[:, ACTIONS:].copy()
        return Leaves(logits, values, self.rewards, self.movers)

    def save(self, file):
        arrays = {"states": self.first, "table": self.table}
        for name, part in self.parts.items():
            for depth, layer in enumerate(part.layers()):
                matrix, bias = (each.detach().numpy() for each in layer)
                arrays |= {f"{name}_{depth}": matrix, f"{name}_{depth}_bias": bias}
        np.savez(file, simulations=SIMULATIONS, seconds=SECONDS, **arrays)


def ours(model, rule):
    style, streams = Style(rule, SIMULATIONS, gamma=0.99), spawn(0, ROOTS)
    depth = search(model, style, 0.01, streams, temperature=1.0).depths.mean()  # Compiles.
    times, began = [], time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        start = time.perf_counter()
        search(model, style, 0.01, streams, temperature=1.0)
        times.append(time.perf_counter() - start)
    return {"rate": ROOTS * SIMULATIONS / statistics.median(times), "depth": depth}


def theirs(model, rule):
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "weights.npz"))
        script, kind = (
            Path(__file__).with_name("mctx_peer.py"),
            ("table", "model")[model.with_model],
        )
        found = json.loads(subprocess.check_output([PEER, script, file, rule, kind]))
    np.testing.assert_allclose(found["values"], model.roots().values[:, 0], atol=1e-4)
    return found


def row(rule, with_model):
    models = [Model(seed, with_model) for seed in SEEDS]
    pairs = [(ours(model, rule), theirs(model, rule)) for model in models]
    rates, depths = (
        [statistics.median(pair[side][key] for pair in pairs) for side in (0, 1)]
        for key in ("rate", "depth")
    )
    return [
        f"{rule}, {'with the model' if with_model else 'tree alone'}",
        *(f"{rate:,.0f}" for rate in rates),
        spread([own["rate"] / peer["rate"] for own, peer in pairs], ".2f"),
        "{:.1f} / {:.1f}".format(*depths),
    ]


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # The peer inherits this.
    show(
        ["Simulations/s", "Randori", "mctx", "Ratio", "Depth of the trees"],
        [row(rule, with_model) for with_model in (True, False) for rule in ("puct", "gumbel")],
    )
