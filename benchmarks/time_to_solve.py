"""Whole processes that reach a mean return over 100 episodes, against SB3 with the Zoo's settings.

time_to_solve.py [ENV...] runs only those.
"""

import statistics
import sys

from common import SEEDS, sb3, show, spread, train

GOALS = {"CartPole-v1": 475, "LunarLander-v3": 200}
LONG = 600  # Seconds. After a run as long as this, the peer is given no further seed.


def ours(env, seed):
    done = train(env, "--seed", seed, "--stop-return", GOALS[env], "--steps", 10**6)
    return done, done.json["return_mean"] >= GOALS[env]


def peer(env, seed):
    # With networks this small, SB3 is faster on one thread than on two.
    done = sb3("solve", seed, 1, env, GOALS[env])
    return done, done.json["solved"]


if __name__ == "__main__":
    train("CartPole-v1", "--iterations", 20)  # Fill the kernel cache.
    for env in sys.argv[1:] or GOALS:
        runs = {"Randori": [], "SB3": []}
        for seed in SEEDS:
            runs["Randori"].append(ours(env, seed))
            if all(done.seconds < LONG for done, _ in runs["SB3"]):
                runs["SB3"].append(peer(env, seed))
        seconds = {name: [done.seconds for done, _ in each] for name, each in runs.items()}
        rows = [
            [
                name,
                spread(seconds[name], ".1f"),
                spread([done.json["steps"] for done, _ in each], ",.0f"),
                f"{sum(solved for _, solved in each)} of {len(each)}",
                f"{statistics.median(seconds['SB3']) / statistics.median(seconds[name]):.1f}x",
            ]
            for name, each in runs.items()
        ]
        show([f"{env} to {GOALS[env]}", "Seconds", "Steps", "Solved", "Sooner than SB3"], rows)
