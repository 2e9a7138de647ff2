"""MB-MPO: real steps to a score, against itself with no inner step and against PPO.

Name some of pendulum, cartpole and cheetah to run only those.
"""

import json
import sys
import tempfile

from common import SEEDS, flags, python, randori, show, spread

CHEETAH = "HalfCheetah-v5"
MOST_STEPS = {"mbmpo": 20_000, "ppo": 50_000}
VARIANTS = {"`mbmpo`": {}, "`mbmpo`, `inner_steps=0`": {"inner_steps": 0}}
# The best of some 60 and 90 settings that were tried for the fewest steps.
FRUGAL_PPO = {
    "Pendulum-v1": {
        **{"envs": 2, "rollout": 128, "minibatch": 128, "epochs": 30, "lr": 0.001, "clip": 0.2},
        **{"gamma": 0.95, "gae_lambda": 0.5, "entropy_bonus": 0.01, "activation": "relu"},
    },
    "CartPole-v1": {
        **{"envs": 4, "rollout": 64, "minibatch": 64, "epochs": 20, "lr": 0.002, "clip": 0.3},
        **{"gamma": 0.98, "gae_lambda": 0.8, "entropy_bonus": 0, "activation": "relu"},
    },
}


def climb(algorithm, env, settings, target, seed):
    """Train until 100 fresh episodes reach `target`. After each iteration, 10 others screen it."""
    import randori

    with (
        tempfile.TemporaryDirectory() as run,
        randori.Trainer(algorithm, env, settings, seed=seed, out=run) as trainer,
    ):
        steps, score = 0, -float("inf")
        while score < target and steps < MOST_STEPS[algorithm]:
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


def run_cheetah(settings, seed):
    with tempfile.TemporaryDirectory() as run:
        limits = "--steps", 100_000, "--seed", seed, "--out", run
        done = randori("train", "mbmpo", CHEETAH, *limits, *flags(settings), "--json")
        (result,) = randori("eval", CHEETAH, run, "--episodes", 20, "--json").json["results"]
    return result["return_mean"], done.seconds, done.peak_megabytes


def cheetah():
    rows = []
    for name, settings in VARIANTS.items():
        found = [run_cheetah(settings, seed) for seed in SEEDS]
        rows.append([name, *(spread(column, ",.0f") for column in zip(*found, strict=True))])
    show([f"{CHEETAH} after 100,000 steps", "Return", "Seconds", "Peak MB"], rows)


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
