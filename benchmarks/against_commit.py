"""The speed of this checkout against an earlier commit's: against_commit.py COMMIT

The two take turns, with default settings and the same seeds. Leave the machine idle meanwhile.
"""

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import tarfile
import tempfile
from pathlib import Path

from harness.common import ROOT, cli

# The arguments of `randori train`. A search does a fixed number of simulations for each step.
TASKS = {
    "CartPole-v1": "ppo CartPole-v1 --steps 100000",
    "cartpole": "ppo cartpole --steps 500000",
    "LunarLander-v3": "ppo LunarLander-v3 --steps 60000 --set env_processes=1",
    "alphazero": "alphazero connect4 --steps 20000",
    "muzero": "muzero tictactoe --steps 20000",
}


def steps_per_second(source, arguments, seed):
    """Over all iterations but the first, which loads the kernels."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        cli("train", *arguments.split(), "--seed", seed, "--out", "run", PYTHONPATH=str(source))
        first, *_, last = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        sources = Path(folder, "src"), ROOT / "src"
        for name in options.tasks:
            # The first round compiles, and is left out.
            _, *rounds = (
                [steps_per_second(source, TASKS[name], seed) for source in sources]
                for seed in range(options.seeds + 1)
            )
            then, now = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            ratios = sorted(new / old for old, new in rounds)
            print(
                f"{name}: {then:,.0f} then, {now:,.0f} now. Ratio {statistics.median(ratios):.3f} "
                f"({ratios[0]:.3f} to {ratios[-1]:.3f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
