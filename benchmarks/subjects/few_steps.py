"""MB-MPO: real steps to a score, against itself with no inner step and against PPO."""

import resource

from harness.common import evaluated, flags, megabytes, timed, train, untuned
from harness.tables import Figures, spreads, table

CHEETAH = "HalfCheetah-v5"
MAX_STEPS = {"mbmpo": 20_000, "ppo": 50_000}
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


def climb(seed, algorithm, env, settings, target):
    """Train until 100 fresh episodes reach `target`. After each iteration, 10 others screen it."""
    train(algorithm, env, *flags(settings), "--updates", 1)  # Fill the kernel cache.
    import randori

    with randori.Trainer(algorithm, env, settings, seed=seed, out="run") as trainer:
        steps, score = 0, -float("inf")
        while score < target and steps < MAX_STEPS[algorithm]:
            steps = trainer.train()["steps"]
            for episodes in (10, 100):
                fresh = {"episodes": episodes, "seed": steps + episodes}
                found = randori.evaluate(env, trainer.agent, **fresh)
                if (score := found.return_mean) < target:
                    break
    peak = megabytes(resource.getrusage(resource.RUSAGE_SELF))
    return {"steps": steps, "score": score, "training": trainer.result["seconds"], "peak": peak}


@table("mbmpo-cartpole", 14, "CartPole-v1", 450)
@table("mbmpo-pendulum", 14, "Pendulum-v1", -250)
def steps_to(measurements, env, target):
    jobs = {name: (climb, "mbmpo", env, own, target) for name, own in VARIANTS.items()}
    jobs["`ppo`, tuned for few steps"] = climb, "ppo", env, FRUGAL_PPO[env], target
    rows = [
        [name, *spreads(runs, steps=",.0f", score=",.0f", training=",.0f", peak=",.0f")]
        for name, runs in measurements.turns(jobs, range(5)).items()
    ]
    header = "Real steps", "Score", "Training seconds", "Peak MB"
    return Figures([f"{env} to {target}", *header], rows)


def swung(seed, gravity):
    """The returns after 3,000 steps, and after training on to 20,000."""
    import randori

    returns, options = [], {"seed": seed, "env_args": {"g": gravity}}
    with randori.Trainer("mbmpo", "Pendulum-v1", out="run", **options) as trainer:
        for steps in (3000, 20_000):
            trainer.fit(steps)
            returns.append(randori.evaluate("Pendulum-v1", "run", **options).return_mean)
    return returns


@table("mbmpo-gravity", 8)
def gravities(measurements):
    found = measurements.together({g: (swung, g) for g in (8.0, 10.0, 12.0)}, untuned(1))
    rows = [[f"{g:g}", *(f"{each:,.0f}" for each in run)] for g, (run,) in found.items()]
    return Figures(["Pendulum-v1's `g`", "After 3,000 steps", "After 20,000"], rows)


def run_cheetah(seed, settings):
    done = timed("mbmpo", CHEETAH, "--steps", 100_000, "--seed", seed, *flags(settings), out="run")
    return done.cost | {"score": evaluated(CHEETAH, "run", "--episodes", 20)["return_mean"]}


@table("mbmpo-cheetah", 20)
def cheetah(measurements):
    rows = [
        [name, *spreads(runs, score=",.0f", seconds=",.0f", peak=",.0f")]
        for name, runs in measurements.turns(
            {n: (run_cheetah, own) for n, own in VARIANTS.items()}
        ).items()
    ]
    return Figures([f"{CHEETAH} after 100,000 steps", "Return", "Seconds", "Peak MB"], rows)
