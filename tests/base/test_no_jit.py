"""With NUMBA_DISABLE_JIT=1, which is how users debug their kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, as_json, code, metric_lines

from randori.envs.builtin import BUILT_IN

SMALL = "--iterations 1 --set envs=2 --set rollout=16 --set hidden=8 --set epochs=2"
SMALL += " --set lr=1e-3 --set minibatch=256"
LINES = [
    "check junction.py:Junction",
    "eval junction.py:Junction random --episodes 3",
    f"train ppo junction.py:Junction {SMALL} --out interpreted",
    "check fake_compiled_games:Bank --steps 200",
    "eval fake_compiled_games:Bank mcts:9 --opponent minimax:2 --episodes 3",
    *(f"eval {name} random --episodes 1" for name in sorted(BUILT_IN)),
]
SCRIPT = """
import json, sys
from helpers import as_json
from randori.nets.fused import atomics
from contract.cases import CASES

for name in ("impala", "alphazero"):
    with CASES[name].short.begin(name) as trainer:
        trainer.fit(iterations=2)
counters = atomics.counters(1)
assert [atomics.raise_to(counters, 0, value) for value in (2, 2, 1)] == [True, False, False]
assert atomics.wait_for(counters, 0, 1) == 2
print(json.dumps([as_json(line) for line in sys.argv[1:]]))
"""


@pytest.mark.slow
def test_interpreted_kernels_check_evaluate_and_train_as_compiled_ones_do():
    end = "-queues[copy].sum()"
    Path("junction.py").write_text(code("docs/extending.md").partition(end)[0] + end)
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", SCRIPT, *LINES],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for line, found in zip(LINES, json.loads(done.stdout), strict=True):
        if line.startswith("eval"):
            returns = [each["results"][0]["returns"] for each in (found, as_json(line))]
            np.testing.assert_allclose(*returns, rtol=1e-5, err_msg=line)
    as_json(f"train ppo junction.py:Junction {SMALL} --out compiled")
    (interpreted,), (compiled,) = metric_lines("interpreted"), metric_lines("compiled")
    for name in ("value_loss", "entropy", "kl"):
        np.testing.assert_allclose(interpreted[name], compiled[name], rtol=1e-3, atol=1e-6)
