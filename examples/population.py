"""Population-based training with Ray Tune. Run it as: python examples/population.py"""

from pathlib import Path

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import randori


def population(env="CartPole-v1", steps=60_000, rates=(1e-6, 1e-5, 1e-3, 3e-3), generations=4):
    # Make this first. Tune would start Ray with defaults that reach outside this machine.
    trial = randori.trainable("ppo", env, steps=steps, report_steps=steps // generations)
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",  # Count reports. By default it counts seconds.
        perturbation_interval=1,
        hyperparam_mutations={"lr": tune.loguniform(1e-4, 1e-2), "gamma": tune.uniform(0.95, 1)},
        quantile_fraction=0.5,
        synch=True,
    )
    tuner = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search(list(rates)), "gamma": 0.99},
        tune_config=tune.TuneConfig(
            metric="return_mean", mode="max", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(storage_path=str(Path("runs").resolve()), verbose=0),
    )
    return tuner.fit()


if __name__ == "__main__":
    for result in population():
        print(f"{result.metrics['settings']} reached {result.metrics['return_mean']:.0f}.")
