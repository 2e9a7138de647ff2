"""PPO's steps a second against Stable-Baselines3 and sb3-contrib, at the same settings.

throughput.py [NAME...] runs only the named comparisons.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from common import SEEDS, flags, randori, sb3, show, spread

RECALL = "popgym:popgym-RepeatPreviousEasy-v0"
# SB3's defaults, but for the sizes. Only Randori also normalises and writes logs.
SAME = {"lr": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "entropy_bonus": 0, "max_kl": "none"}
SMALL = SAME | {"envs": 256, "rollout": 32, "epochs": 4, "minibatch": 2048}
# As in sb3-contrib, only an episode's end or the rollout's cuts a sequence.
LSTM = SAME | {"envs": 16, "rollout": 128, "sequence": 128, "epochs": 8, "minibatch": 256}
ATARI = SAME | {"envs": 8, "rollout": 128, "epochs": 4, "minibatch": 256}


def ours(env, settings, warm, timed):
    def measure(seed):
        with tempfile.TemporaryDirectory() as run:
            limits = "--seed", seed, "--iterations", warm + timed
            randori("train", "ppo", env, "--out", run, *limits, *flags(settings))
            lines = Path(run, "metrics.jsonl").read_text().splitlines()
        first, last = json.loads(lines[warm - 1]), json.loads(lines[-1])
        # No epoch was cut short.
        assert last["updates"] >= 0.95 * settings["epochs"] * last["steps"] / settings["minibatch"]
        return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])

    return measure


def peer(task, threads, *arguments):
    return lambda seed: sb3(task, seed, threads, *arguments).json["steps_per_second"]


def recurrent(size):
    return {
        "Randori": ours(RECALL, LSTM | {"memory": "lstm", "memory_size": size}, 1, 8),
        "sb3-contrib, 1 thread": peer("recurrent", 1, RECALL, size),
        "sb3-contrib, 2 threads": peer("recurrent", 2, RECALL, size),
    }


COMPARISONS = {
    "cartpole": {
        "Randori": ours("cartpole", SMALL, 2, 200),
        "Randori, `fused=false`": ours("cartpole", SMALL | {"fused": False}, 2, 30),
        "SB3, `DummyVecEnv`, 1 thread": peer("throughput", 1, "dummy"),
        "SB3, NumPy vector environment, 1 thread": peer("throughput", 1, "numpy"),
        "SB3, NumPy vector environment, 2 threads": peer("throughput", 2, "numpy"),
    },
    "lstm-64": recurrent(64),
    "lstm-256": recurrent(256),
    "pong": {
        "Randori": ours("ale_py:ALE/Pong-v5", ATARI, 1, 3),
        "SB3, `DummyVecEnv`, 2 threads": peer("pong", 2, "dummy"),
        "SB3, `SubprocVecEnv`, 2 threads": peer("pong", 2, "subprocess"),
    },
}

if __name__ == "__main__":
    for title in sys.argv[1:] or COMPARISONS:
        speeds = {name: [] for name in COMPARISONS[title]}
        for seed in SEEDS:  # In turns, so that a slow spell on the machine touches all alike.
            for name, measure in COMPARISONS[title].items():
                speeds[name].append(measure(seed))
        medians = {name: statistics.median(values) for name, values in speeds.items()}
        best = max(median for name, median in medians.items() if not name.startswith("Randori"))
        rows = [[n, spread(speeds[n], ",.0f"), f"{medians[n] / best:.1f}x"] for n in speeds]
        show([title, "Steps/s", "Against the peer's best"], rows)
