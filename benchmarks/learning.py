"""PPO's mean return over 100 fresh episodes of sampled play, after a limited number of steps."""

import functools
import tempfile

import gymnasium
from common import SEEDS, show, spread

import randori

TASKS = [("CartPole-v1", 100_000, ""), ("Acrobot-v1", 300_000, -90), ("Pendulum-v1", 200_000, -200)]


def score(env, most_steps, seed):
    with tempfile.TemporaryDirectory() as run:
        with randori.Trainer("ppo", env, seed=seed, out=run) as trainer:
            # The last whole iteration that stays within the limit.
            size = trainer.config["envs"] * trainer.config["rollout"]
            assert trainer.fit(most_steps // size * size)["steps"] <= most_steps
        return randori.evaluate(env, run, episodes=100, seed=seed).return_mean


if __name__ == "__main__":
    rows = []
    for name, steps, floor in TASKS:
        # Only a name selects a preset, so a factory gets the bare defaults.
        ways = name, functools.partial(gymnasium.make, name)
        scores = [spread([score(env, steps, seed) for seed in SEEDS], ".1f") for env in ways]
        rows.append([name, f"{steps:,}", *scores, floor])
    show(["", "Steps", "With its preset", "With the defaults", "Floor"], rows)
