"""What PPO and the policy gradient learn with one agent: with presets, and with bare defaults."""

import time
from typing import NamedTuple

from harness.common import RECALL, peer, unnamed
from harness.tables import Figures, column, median, medians, spread, table


class Task(NamedTuple):
    env: str
    steps: int
    settings: tuple = ()
    preset: bool = True
    algorithm: str = "ppo"


POPGYM = RECALL, "popgym:popgym-PositionOnlyCartPoleEasy-v0"
TASKS = [
    Task("Hopper-v5", 1_000_000),
    Task("LunarLander-v3", 300_000),
    Task("CartPole-v1", 100_000),
    Task("Acrobot-v1", 300_000),
    Task("Pendulum-v1", 200_000),
    *(
        Task(env, 500_000, (("memory", memory),), preset=False)
        for env in POPGYM
        for memory in ("lstm", "gru", "none")
    ),
    *(
        Task("CartPole-v1", 300_000, (("baseline", baseline),), preset=False, algorithm="pg")
        for baseline in (True, False)
    ),
]


def whole_iterations(trainer, steps):
    """The steps of the last iteration that stays within the limit."""
    size = trainer.config["envs"] * trainer.config["rollout"]
    return steps // size * size


def score(seed, *fields):
    """The final agent's mean return over 100 fresh episodes of sampled play."""
    import randori

    task = Task(*fields)
    env = task.env if task.preset else unnamed(task.env)
    with randori.Trainer(task.algorithm, env, dict(task.settings), seed=seed, out="run") as trainer:
        assert trainer.fit(whole_iterations(trainer, task.steps))["steps"] <= task.steps
    return randori.evaluate(env, "run", episodes=100, seed=seed).return_mean


def describe(task):
    own = [f"`{name}={str(value).lower()}`" for name, value in task.settings]
    return ", ".join([f"`{task.algorithm}`", "preset" if task.preset else "defaults", *own])


@table("learning", 25)
def learning(measurements):
    rows = []
    for task, returns in measurements.together({task: (score, *task) for task in TASKS}).items():
        form = ".3f" if task.env in POPGYM else ",.1f"
        name = task.env.removeprefix("popgym:popgym-")
        rows.append([name, describe(task), f"{task.steps:,}", spread(returns, form)])
    return Figures(["", "Settings", "Steps", "Return"], rows)


SECONDS, EPISODES = 20, 50
KINDS = {
    "MountainCarContinuous-v0": "Classic control, rare reward",
    "FrozenLake8x8-v1": "Slippery grid, discrete states",
    "Taxi-v4": "Grid with masks",
    "BipedalWalker-v3": "Box2D, continuous",
    "InvertedDoublePendulum-v5": "MuJoCo",
}


def both_defaults(seed, name):
    import randori

    with randori.Trainer("ppo", unnamed(name), out="warm") as trainer:  # Fill the kernel cache.
        trainer.fit(iterations=2)
    with randori.Trainer("ppo", unnamed(name), seed=seed, out="run") as trainer:
        # The agent that counts is the last one to be finished in time.
        deadline, result = time.perf_counter() + SECONDS, trainer.result
        while time.perf_counter() < deadline:
            agent, steps = trainer.agent, result["steps"]
            result = trainer.train()
    found = randori.evaluate(unnamed(name), agent, episodes=EPISODES, seed=seed)
    # With networks this small, SB3 is faster on one thread than on two.
    theirs = peer("sb3", "defaults", seed, 1, name, SECONDS, EPISODES).json
    return {"steps": steps, "return": found.return_mean}, theirs


@table("defaults", 16)
def defaults(measurements):
    rows = []
    for name, pairs in measurements.turns({name: (both_defaults, name) for name in KINDS}).items():
        sides, cells = list(zip(*pairs, strict=True)), []
        for runs in sides:
            returns = column(runs, "return")
            form = ",.2f" if max(map(abs, returns)) < 10 else ",.0f"
            cells += [spread(returns, form), *medians(runs, steps=",.0f")]
        ours, theirs = (median(runs, "return") for runs in sides)
        verdict = "Tie" if ours == theirs else "Randori" if ours > theirs else "SB3"
        rows.append([name, KINDS[name], *cells, verdict])
    return Figures(["", "Kind", "Randori", "Steps", "SB3", "Steps", "Ahead"], rows)


GRIDS = {"2 by 2 (the default)": {}, "3 by 3": {"rows": 3, "columns": 3}}


def waiting(seed, grid):
    import randori

    with randori.Trainer("ppo", "traffic", seed=seed, out="run", env_args=grid) as trainer:
        steps = trainer.fit()["steps"]
    found = {
        player: -randori.evaluate("traffic", player, episodes=200, env_args=grid).return_mean
        for player in ("run", "expert", "random")
    }
    return found | {"saved": 1 - found["run"] / found["expert"], "steps": steps}


@table("traffic", 5)
def traffic(measurements):
    rows = [
        [
            name,
            *medians(runs, random=",.0f", expert=",.0f"),
            spread(column(runs, "run"), ",.0f"),
            *medians(runs, saved=".1%"),
        ]
        for name, runs in measurements.together(
            {n: (waiting, grid) for n, grid in GRIDS.items()}
        ).items()
    ]
    return Figures(["Grid", "`random`", "`expert`", "PPO", "Less than `expert`"], rows)
