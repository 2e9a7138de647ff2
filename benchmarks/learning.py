"""The final agent's mean return over 100 fresh episodes of sampled play, after limited steps.

learning.py [TEXT...] runs only the tasks whose name holds one of these. Nothing is timed, so two
runs go side by side.
"""

import functools
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import gymnasium
from common import SEEDS, show, spread

import randori


class Task(NamedTuple):
    env: str
    steps: int
    floor: object = ""
    settings: tuple = ()
    preset: bool = True
    algorithm: str = "ppo"


POPGYM = "popgym:popgym-RepeatPreviousEasy-v0", "popgym:popgym-PositionOnlyCartPoleEasy-v0"
TASKS = [
    Task("Hopper-v5", 1_000_000, "2,200"),
    Task("LunarLander-v3", 300_000, 200),
    Task("CartPole-v1", 100_000),
    Task("Acrobot-v1", 300_000, -90),
    Task("Pendulum-v1", 200_000, -200),
    *(
        Task(env, 500_000, "" if memory == "none" else 0.9, (("memory", memory),), preset=False)
        for env in POPGYM
        for memory in ("lstm", "gru", "none")
    ),
    *(
        Task("CartPole-v1", 300_000, "", (("baseline", baseline),), preset=False, algorithm="pg")
        for baseline in (True, False)
    ),
]


def score(task, seed):
    # Only a name selects a preset, so a factory gets the bare defaults.
    env = task.env if task.preset else functools.partial(gymnasium.make, task.env)
    with tempfile.TemporaryDirectory() as run:
        with randori.Trainer(
            task.algorithm, env, dict(task.settings), seed=seed, out=run
        ) as trainer:
            # The last whole iteration that stays within the limit.
            size = trainer.config["envs"] * trainer.config["rollout"]
            assert trainer.fit(task.steps // size * size)["steps"] <= task.steps
        return randori.evaluate(env, run, episodes=100, seed=seed).return_mean


def describe(task):
    own = [f"`{name}={str(value).lower()}`" for name, value in task.settings]
    return ", ".join([f"`{task.algorithm}`", "preset" if task.preset else "defaults", *own])


if __name__ == "__main__":
    tasks = [task for task in TASKS if any(text in task.env for text in sys.argv[1:] or [""])]
    with ProcessPoolExecutor(2) as pool:
        scores = [[pool.submit(score, task, seed) for seed in SEEDS] for task in tasks]
    rows = []
    for task, futures in zip(tasks, scores, strict=True):
        returns = [future.result() for future in futures]
        form = ".3f" if task.env in POPGYM else ",.1f"
        name = task.env.removeprefix("popgym:popgym-")
        rows.append([name, describe(task), f"{task.steps:,}", spread(returns, form), task.floor])
    show(["", "Settings", "Steps", "Return", "Floor"], rows)
