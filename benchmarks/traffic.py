"""Waiting on `traffic`, for PPO with its preset and for the expert, on 200 fresh episodes."""

import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor

from common import SEEDS, show, spread

import randori

GRIDS = {"2 by 2 (the default)": {}, "3 by 3": {"rows": 3, "columns": 3}}


def waiting(player, grid):
    return -randori.evaluate("traffic", player, episodes=200, env_args=grid).return_mean


def learned(grid, seed):
    with tempfile.TemporaryDirectory() as run:
        with randori.Trainer("ppo", "traffic", seed=seed, out=run, env_args=grid) as trainer:
            trainer.fit()
        return waiting(run, grid)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:  # Nothing is timed.
        runs = {
            n: [pool.submit(learned, grid, seed) for seed in SEEDS] for n, grid in GRIDS.items()
        }
    rows = []
    for name, grid in GRIDS.items():
        ours, expert = [run.result() for run in runs[name]], waiting("expert", grid)
        saved = 1 - statistics.median(ours) / expert
        blind = waiting("random", grid)
        rows.append([name, f"{blind:,.0f}", f"{expert:,.0f}", spread(ours, ",.0f"), f"{saved:.1%}"])
    show(["Grid", "`random`", "`expert`", "PPO", "Less than `expert`"], rows)
