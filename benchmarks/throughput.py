"""PPO's steps a second on cartpole against Stable-Baselines3 at the same settings. Floor: 4x."""

import json
import statistics
import tempfile
from pathlib import Path

from common import SEEDS, randori, sb3, show, spread

# SB3's defaults, but for the sizes. Only Randori also normalises and writes logs.
SETTINGS = """
envs = 256
rollout = 32
epochs = 4
minibatch = 2048
hidden = [64, 64]
activation = "tanh"
shared_network = false
lr = 3e-4
gae_lambda = 0.95
entropy_bonus = 0
gamma = 0.99
max_kl = "none"
"""


def ours(seed, fused):
    with tempfile.TemporaryDirectory() as folder:
        config, run = Path(folder, "config.toml"), Path(folder, "run")
        config.write_text(f"{SETTINGS}fused = {json.dumps(fused)}")
        arguments = ["--config", config, "--out", run, "--seed", seed, "--iterations", 202]
        randori("train", "ppo", "cartpole", *arguments)
        lines = (run / "metrics.jsonl").read_text().splitlines()
    warm, last = json.loads(lines[1]), json.loads(lines[-1])
    assert last["updates"] == 16 * last["iteration"]  # No epoch was cut short.
    return (last["steps"] - warm["steps"]) / (last["seconds"] - warm["seconds"])


def peer(task, threads):
    return lambda seed: sb3(task, seed, threads).json["steps_per_second"]


CONTENDERS = {
    "Randori": lambda seed: ours(seed, fused=True),
    "Randori, `fused=false`": lambda seed: ours(seed, fused=False),
    "SB3, `DummyVecEnv`, 1 thread": peer("dummy", 1),
    "SB3, `DummyVecEnv`, 2 threads": peer("dummy", 2),
    "SB3, NumPy vector environment, 1 thread": peer("numpy", 1),
    "SB3, NumPy vector environment, 2 threads": peer("numpy", 2),
}

if __name__ == "__main__":
    speeds = {name: [] for name in CONTENDERS}
    for seed in SEEDS:  # In turns, so that a slow spell on the machine touches all alike.
        for name, measure in CONTENDERS.items():
            speeds[name].append(measure(seed))
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    best = max(median for name, median in medians.items() if name.startswith("SB3"))
    rows = [[name, spread(speeds[name], ",.0f"), f"{medians[name] / best:.1f}x"] for name in speeds]
    show(["", "Steps/s", "Against SB3's best"], rows)
