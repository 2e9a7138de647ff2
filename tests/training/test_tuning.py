import pytest
from fake_envs import Match
from population import population
from sweep import sweep

import randori
from randori.algorithms.ppo import PPOSettings
from randori.training.tune import _within_range

pytestmark = pytest.mark.xdist_group("ray")


@pytest.mark.slow
def test_the_example_sweep_finds_the_rate_that_learns_with_a_worker_in_each_trial(nodes):
    options = {"config": {"rollout": 16}, "workers": 1}
    results = sweep(Match, steps=4096, rates=(1e-7, 1e-3), seeds=(3,), **options)
    assert [(r.metrics["steps"], r.metrics["healthy_workers"]) for r in results] == [(4096, 1)] * 2
    best = results.get_best_result()
    assert best.config["lr"] == 1e-3
    assert randori.evaluate(Match, best.checkpoint.path).return_mean > 0.6  # Chance is a third.
    with randori.Trainer.resume(best.checkpoint.path, workers=0) as more:
        assert (more.train()["steps"], more.config["lr"]) == (4096 + 256, 1e-3)


@pytest.mark.slow
def test_in_the_example_population_a_weak_trial_takes_over_a_strong_ones_weights(nodes):
    results = population(Match, steps=3 * 4096, rates=(1e-9, 1e-3), generations=3)
    assert results.num_errors == 0
    for result in results:
        assert result.metrics["return_mean"] > 0.9
        assert result.metrics["settings"]["lr"] > 1e-5


@pytest.mark.parametrize("asked", [{"worker_cpus": 4}, {"worker_gpus": 2}])
@pytest.mark.slow
def test_a_trial_that_could_never_start_is_an_error_and_not_a_hang(nodes, asked):
    with pytest.raises(randori.UsageError, match="no room for a trial"):
        randori.trainable("ppo", "cartpole", workers=1, cluster=asked | {"wait_seconds": 0.2})


def test_mutated_values_are_brought_back_within_range():
    mutated = {"gamma": 1.188, "epochs": 0.4, "minibatch": 307.2, "lr": 0.01}
    expected = {"gamma": 1, "epochs": 1, "minibatch": 307, "lr": 0.01}
    assert _within_range(PPOSettings, mutated) == expected


def test_a_mistake_is_refused_before_any_trial():
    with pytest.raises(randori.UsageError, match="Did you mean 'lr'"):
        randori.trainable("ppo", "cartpole", {"lrr": 1})
    with pytest.raises(randori.UsageError, match="Unknown environment"):
        randori.trainable("ppo", "cartpol")
    with pytest.raises(randori.UsageError, match="`learner_cpus` must be"):
        randori.trainable("ppo", "cartpole", learner_cpus=-1)
