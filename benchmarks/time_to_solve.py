"""Whole processes that reach a last-100 mean of 475 on CartPole-v1. Floor: 3x sooner than SB3."""

import statistics

from common import SEEDS, sb3, show, spread, train


def ours(seed):
    done = train("CartPole-v1", "--seed", seed, "--stop-return", 475, "--steps", 10**6)
    return done, done.json["return_mean"] >= 475


def peer(seed, threads):
    done = sb3("solve", seed, threads)
    return done, done.json["solved"]


CONTENDERS = {
    "Randori": ours,
    "SB3, 1 thread": lambda seed: peer(seed, 1),
    "SB3, 2 threads": lambda seed: peer(seed, 2),
}

if __name__ == "__main__":
    train("CartPole-v1", "--iterations", 20)  # Fill the kernel cache.
    runs = {name: [] for name in CONTENDERS}
    for seed in SEEDS:
        for name, measure in CONTENDERS.items():
            runs[name].append(measure(seed))
    seconds = {name: [done.seconds for done, _ in each] for name, each in runs.items()}
    best = min(statistics.median(each) for name, each in seconds.items() if name.startswith("SB3"))
    rows = [
        [
            name,
            spread(seconds[name], ".1f"),
            spread([done.json["steps"] for done, _ in each], ",.0f"),
            f"{sum(solved for _, solved in each)} of {len(each)}",
            f"{best / statistics.median(seconds[name]):.1f}x",
        ]
        for name, each in runs.items()
    ]
    show(["", "Seconds", "Steps", "Solved", "Sooner than SB3's best"], rows)
