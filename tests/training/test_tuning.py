import numpy as np
import pytest
from fake_envs import Match
from helpers import flat_weights, metric_lines, timeless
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
    """All of this holds whichever mutation Tune draws."""
    results = population(Match, steps=2 * 4096, rates=(1e-9, 1e-3), generations=2)
    assert results.num_errors == 0
    weak, strong = trials = sorted(results, key=lambda result: result.metrics["trial_id"])
    taken, kept = (list(map(timeless, metric_lines(each.checkpoint.path))) for each in trials)
    assert taken[:4] == kept[:4]  # The first generation, which the weak one has from the strong.
    # Each then plays once more before it learns, and only the same weights play alike.
    assert taken[4]["return_mean"] == kept[4]["return_mean"] > 0.5  # Chance is a third.
    assert not np.array_equal(*(flat_weights(randori.load(r.checkpoint.path)) for r in trials))

    assert strong.metrics["settings"] == {"lr": 1e-3, "gamma": 0.99}
    assert weak.metrics["settings"] == {
        "lr": weak.config["lr"],
        "gamma": min(weak.config["gamma"], 1),
    }
    assert [line["lr"] for line in taken] == [1e-3] * 4 + [weak.config["lr"]] * 4
    assert 1e-4 <= weak.config["lr"] != 1e-3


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
