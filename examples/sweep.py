"""A sweep of learning rates and seeds with Ray Tune. Run it as: python examples/sweep.py"""

from pathlib import Path

from ray import tune

import randori


def sweep(env="CartPole-v1", steps=50_000, rates=(1e-4, 1e-3, 1e-2), seeds=(0, 1), **options):
    # Make this first. Tune would start Ray with defaults that reach outside this machine.
    trial = randori.trainable("ppo", env, steps=steps, report_steps=steps // 2, **options)
    tuner = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search(list(rates)), "seed": tune.grid_search(list(seeds))},
        tune_config=tune.TuneConfig(metric="return_mean", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(Path("runs").resolve()), verbose=0),
    )
    return tuner.fit()


if __name__ == "__main__":
    best = sweep().get_best_result()
    print(f"{best.config} reached {best.metrics['return_mean']:.0f}.")
    print(f"Try: randori eval CartPole-v1 {best.checkpoint.path}")
