"""MB-MPO: real steps to a score, against itself with no inner step and against PPO.

Name some of pendulum, cartpole and cheetah to run only those.
"""

import json
import sys
import tempfile

from common import SEEDS, flags, python, randori, show, spread

EVERY = 200  # Real steps between evaluations.
MOST_STEPS = {"mbmpo": 20_000, "ppo": 100_000}
VARIANTS = {"`mbmpo`": {}, "`mbmpo`, `inner_steps=0`": {"inner_steps": 0}}
# The best of a random search for the fewest steps, on other seeds than these.
FRUGAL_PPO = {
    "Pendulum-v1": {},
    "CartPole-v1": {},
}


def climb(algorithm, env, settings, target, seed):
    """Train until 100 fresh episodes reach `target`. Ten others say when that is worth trying."""
    import randori

    with (
        tempfile.TemporaryDirectory() as run,
        randori.Trainer(algorithm, env, settings, seed=seed, out=run) as trainer,
    ):
        steps, score = 0, -float("inf")
        while score < target and steps < MOST_STEPS[algorithm]:
            due = steps + EVERY
            while steps < due:
                steps = trainer.train()["steps"]
            for episodes in (10, 100):
                fresh = {"episodes": episodes, "seed": steps + episodes}
                found = randori.evaluate(env, trainer.agent, **fresh)
                if (score := found.return_mean) < target:
                    break
        return steps, score, trainer.result["seconds"]


def steps_to(env, target):
    contenders = {name: ("mbmpo", settings) for name, settings in VARIANTS.items()}
    contenders["`ppo`, tuned for few steps"] = "ppo", FRUGAL_PPO[env]
    rows = []
    for name, (algorithm, settings) in contenders.items():
        orders = (json.dumps([algorithm, env, settings, target, seed]) for seed in range(5))
        found = [python(__file__, "--climb", order) for order in orders]
        columns = zip(*([*each.json, each.peak_megabytes] for each in found), strict=True)
        rows.append([name, *(spread(column, ",.0f") for column in columns)])
    show([f"{env} to {target}", "Real steps", "Score", "Training seconds", "Peak MB"], rows)


def cheetah():
    env, rows = "HalfCheetah-v5", []
    for name, settings in VARIANTS.items():
        with tempfile.TemporaryDirectory() as run:
            limits = "--steps", 100_000, "--seed", SEEDS[0], "--out", run
            done = randori("train", "mbmpo", env, *limits, *flags(settings), "--json")
            (result,) = randori("eval", env, run, "--episodes", 30, "--json").json["results"]
        figures = result["return_mean"], done.json["imagined_steps"], done.seconds
        rows.append([name, *(f"{each:,.0f}" for each in (*figures, done.peak_megabytes))])
    show([f"{env} after 100,000 steps", "Return", "Imagined steps", "Seconds", "Peak MB"], rows)


PARTS = {
    "pendulum": lambda: steps_to("Pendulum-v1", -250),
    "cartpole": lambda: steps_to("CartPole-v1", 450),
    "cheetah": cheetah,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--climb"]:
        print(json.dumps(climb(*json.loads(sys.argv[2]))))
    else:
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
