"""Each library's PPO with its defaults and no preset, for the same time on five kinds of task."""

import functools
import statistics
import tempfile
import time

import gymnasium
from common import SEEDS, sb3, show, spread

import randori

SECONDS, EPISODES = 20, 50
TASKS = {
    "MountainCarContinuous-v0": "Classic control, rare reward",
    "FrozenLake8x8-v1": "Slippery grid, discrete states",
    "Taxi-v4": "Grid with masks",
    "BipedalWalker-v3": "Box2D, continuous",
    "InvertedDoublePendulum-v5": "MuJoCo",
}


def ours(name, seed):
    env = functools.partial(gymnasium.make, name)  # Only a name would select a preset.
    with tempfile.TemporaryDirectory() as run:
        with randori.Trainer("ppo", env, seed=seed, out=run) as trainer:
            # The agent that counts is the last one to be finished in time.
            deadline, result = time.perf_counter() + SECONDS, trainer.result
            while time.perf_counter() < deadline:
                agent, steps = trainer.agent, result["steps"]
                result = trainer.train()
        found = randori.evaluate(env, agent, episodes=EPISODES, seed=seed)
    return {"steps": steps, "return_mean": found.return_mean}


def peer(name, seed):
    # With networks this small, SB3 is faster on one thread than on two.
    return sb3("defaults", seed, 1, name, SECONDS, EPISODES).json


if __name__ == "__main__":
    for name in TASKS:  # Fill the kernel cache.
        with tempfile.TemporaryDirectory() as run, randori.Trainer("ppo", name, out=run) as trainer:
            trainer.fit(iterations=2)
    rows = []
    for name, kind in TASKS.items():
        both = zip(*((ours(name, seed), peer(name, seed)) for seed in SEEDS), strict=True)
        cells, medians = [], []
        for runs in both:
            returns = [each["return_mean"] for each in runs]
            medians.append(statistics.median(returns))
            form = ",.2f" if max(map(abs, returns)) < 10 else ",.0f"
            cells += [spread(returns, form), f"{statistics.median(r['steps'] for r in runs):,}"]
        verdict = (
            "Tie" if medians[0] == medians[1] else "Randori" if medians[0] > medians[1] else "SB3"
        )
        rows.append([name, kind, *cells, verdict])
    show(["", "Kind", "Randori", "Steps", "SB3", "Steps", "Ahead"], rows)
