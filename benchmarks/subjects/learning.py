"""What PPO and the policy gradient learn with one agent, and their default settings."""

import time
from typing import NamedTuple

from harness.common import RECALL, ROOT, peer, results, train, untuned
from harness.tables import Figures, column, median, medians, spread, spreads, table


class Task(NamedTuple):
    env: str
    steps: int
    settings: tuple = ()
    algorithm: str = "ppo"
    reserve: int = 0  # Steps left for the last batch, where batches grow to hold whole episodes.


POPGYM = RECALL, "popgym:popgym-PositionOnlyCartPoleEasy-v0"
TASKS = [
    Task("Hopper-v5", 1_000_000),
    Task("LunarLander-v3", 300_000),
    Task("CartPole-v1", 100_000),
    Task("Acrobot-v1", 300_000),
    Task("Pendulum-v1", 200_000),
]
VARIANTS = [
    *(
        Task(env, 500_000, (("memory", memory),), reserve=4096)
        for env in POPGYM
        for memory in ("lstm", "gru", "none")
    ),
    *(
        Task("CartPole-v1", 300_000, (("baseline", baseline),), algorithm="pg")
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
    env = task.env
    with randori.Trainer(task.algorithm, env, dict(task.settings), seed=seed, out="run") as trainer:
        limit = whole_iterations(trainer, task.steps - task.reserve)
        assert trainer.fit(limit)["steps"] <= task.steps
    return randori.evaluate(env, "run", episodes=100, seed=seed).return_mean


def describe(task):
    own = [f"`{name}={str(value).lower()}`" for name, value in task.settings]
    return ", ".join([f"`{task.algorithm}`", *own])


@table("learning-variants", 15, VARIANTS, 3)
@table("learning-control", 6, TASKS, 5)
def learning(measurements, tasks, seeds):
    rows, jobs = [], {task: (score, *task) for task in tasks}
    for task, returns in measurements.together(jobs, untuned(seeds)).items():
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

    with randori.Trainer("ppo", name, out="warm") as trainer:  # Fill the kernel cache.
        trainer.fit(iterations=2)
    with randori.Trainer("ppo", name, seed=seed, out="run") as trainer:
        # The agent that counts is the last one to be finished in time.
        deadline, result = time.perf_counter() + SECONDS, trainer.result
        while time.perf_counter() < deadline:
            agent, steps = trainer.agent, result["steps"]
            result = trainer.train()
    found = randori.evaluate(name, agent, episodes=EPISODES, seed=seed)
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


TRAFFIC = {"Defaults": None, "`examples/traffic.toml`": str(ROOT / "examples/traffic.toml")}


def waiting(seed, config):
    import randori

    with randori.Trainer("ppo", "traffic", config, seed=seed, out="run") as trainer:
        steps = trainer.fit()["steps"]
    found = {
        player: -randori.evaluate("traffic", player, episodes=200).return_mean
        for player in ("run", "expert")
    }
    return found | {"saved": 1 - found["run"] / found["expert"], "steps": steps}


@table("traffic", 2)
def traffic(measurements):
    jobs = {name: (waiting, config) for name, config in TRAFFIC.items()}
    rows = [
        [name, *medians(runs, steps=",.0f", expert=",.0f"), *spreads(runs, run=",.0f", saved=".1%")]
        for name, runs in measurements.together(jobs, untuned(5)).items()
    ]
    return Figures(["Settings", "Steps", "`expert`", "PPO", "Less than `expert`"], rows)


# The steps are about those that each needs.
LONG_RUNS = [
    Task("cartpole", 50_000),
    Task("pendulum", 100_000),
    Task("cartpole", 100_000, algorithm="impala"),
    Task("cartpole", 200_000, algorithm="pg"),
    Task("cartpole", 20_000, algorithm="muzero"),
    Task("cartpole", 10_000, algorithm="alphazero"),
    Task("two-step", 10_000, algorithm="mappo"),
    Task("two-step", 10_000, algorithm="qmix"),
]


def best_and_last(seed, env, steps, _, algorithm):
    """The agent's returns at its best of ten looks, and at the end of ten times `steps`."""
    import randori

    returns = []

    def look(result):
        if result["steps"] >= steps * (len(returns) + 1):
            found = randori.evaluate(env, trainer.agent, episodes=30, seed=seed)
            returns.append(found.return_mean)

    with randori.Trainer(algorithm, env, seed=seed, out="run") as trainer:
        trainer.fit(10 * steps, progress=look)
    best, last = max(returns), returns[-1]
    return {"best": best, "last": last, "lost": (best - last) / abs(best)}


@table("learning-long", 6)
def long_runs(measurements):
    jobs = {task: (best_and_last, *task) for task in LONG_RUNS}
    rows = [
        [
            *(f"`{task.algorithm}`", task.env, f"{10 * task.steps:,}"),
            *medians(runs, best=",.1f", last=",.1f", lost=".1%"),
        ]
        for task, runs in measurements.together(jobs, untuned(1)).items()
    ]
    return Figures(["", "Task", "Steps", "Best return", "Last", "Below its best"], rows)


ATARI, ATARI_STEPS = "ale_py:PongNoFrameskip-v4", 500_000
# The RL Zoo's PPO, from `ppo/PongNoFrameskip-v4_1/0.monitor.csv` in DLR-RM/rl-trained-agents.
PUBLISHED = -19.7, -20.2, -20.6, -19.7, -18.8


def atari_curve(seed):
    """The mean return of the last ten episodes, at every fifth of the run."""
    train("ppo", ATARI, "--steps", ATARI_STEPS, "--seed", seed, "--set", "window=10", out="run")
    lines = results("run")
    marks = range(ATARI_STEPS // 5, ATARI_STEPS + 1, ATARI_STEPS // 5)
    reached = [next(line for line in lines if line["steps"] >= mark) for mark in marks]
    return [{key: line[key] for key in ("steps", "seconds", "return_mean")} for line in reached]


@table("learning-atari", 20)
def atari(measurements):
    (curve,) = measurements.repeat((atari_curve,), untuned(1))
    rows = [
        [
            f"{round(at['steps'], -4):,}",
            f"{at['seconds'] / 60:.0f}",
            f"{at['return_mean']:.1f}",
            theirs,
        ]
        for at, theirs in zip(curve, PUBLISHED, strict=True)
    ]
    return Figures(["Steps of Pong", "Minutes", "Return", "Published"], rows)
