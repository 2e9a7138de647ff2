import gc
import json
import random
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_envs import Counter, Match, ShortOrLong, lean
from helpers import COMMAND, assert_same_run, checkpoints, flat_weights, metric_lines

import randori
from randori import Trainer, UsageError


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_same_seed_gives_the_same_weights_on_gymnasiums_environments(trainer, env):
    runs = [trainer(env, seed=seed) for seed in (3, 3, 4)]
    for _ in range(3):
        for each in runs:
            each.train()
    first, again, other = (flat_weights(each.agent).tobytes() for each in runs)
    assert first == again != other


@pytest.mark.slow
def test_ten_iterations_equal_five_and_five_more_in_a_new_process(trainer):
    config = {"batch": 1024, "minibatch": 1024, "hidden": [64, 64]}  # Enough for a second thread.
    config |= {"schedule_steps": 2000, "lr": [3e-3, 1e-4], "window": 20}
    trainer("corridor", config, out="whole").fit(iterations=10)
    with trainer("corridor", config, out="split") as first:
        first.fit(iterations=5)
    shutil.move("split", "moved")
    subprocess.run([*COMMAND, "resume", "moved", "--iterations", "10"], check=True)
    assert_same_run("whole", "moved")


def test_training_leaves_global_state_alone(trainer):
    def global_state():
        legacy = np.random.get_state()[1].tolist()  # noqa: NPY002
        return random.getstate(), legacy, torch.get_rng_state().tolist(), torch.get_num_threads()

    torch.set_num_threads(2)
    before = global_state()
    trainer().fit(iterations=2)
    after = global_state()
    torch.set_num_threads(1)
    assert after == before


def test_resume_may_change_settings_and_steps_keep_counting(trainer, caplog):
    with trainer() as first:
        first.fit(512)
    with Trainer.resume("run-0", config={"lr": 1e-4, "envs": 4}) as second:
        result = second.train()
    assert (result["steps"], result["iteration"], result["lr"]) == (512 + 64, 3, 1e-4)
    assert "fresh episodes" in caplog.text
    with Trainer.resume("run-0") as third:
        assert third.train()["lr"] == 1e-4
    changes = json.loads(Path("run-0/run.json").read_text())["changes"]
    assert changes[0] == {"steps": 512, "setting": "envs", "old": 16, "new": 4}


def test_a_refused_resume_changes_nothing_and_frees_the_run(trainer):
    with trainer() as first:
        first.train()
    before = {path: path.read_bytes() for path in Path("run-0").rglob("*.*")}
    with pytest.raises(UsageError, match="`hidden` is fixed when"):
        Trainer.resume("run-0", {"hidden": [8]})
    with pytest.raises(UsageError, match="does not fit"):
        Trainer.resume("run-0", {"lr": 0.5}, env="pendulum")
    assert {path: path.read_bytes() for path in Path("run-0").rglob("*.*")} == before
    Trainer.resume("run-0", {"hidden": [16]}).close()


def test_a_resumed_gymnasium_run_acts_with_its_saved_weights_from_the_first_step(trainer):
    with trainer(Match, {"lr": 0.01, "window": 0}, env_args={"offset": 1000.0}) as first:
        assert first.fit(iterations=40)["return_mean"] > 0.9
    with Trainer.resume("run-0") as second:
        assert second.train()["return_mean"] > 0.9


@pytest.mark.parametrize(
    ("limits", "iterations"),
    [
        ({"steps": 513}, 3),
        ({"updates": 4}, 2),
        ({"steps": 10**6, "iterations": 4}, 4),
        ({"seconds": 1e-9}, 1),
        ({"steps": 10**6, "stop_return": 6}, 2),
        ({}, 5),
    ],
)
def test_training_stops_at_the_first_limit_and_saves(trainer, limits, iterations):
    seen = []
    result = trainer(Counter, {"budget": 1100}).fit(**limits, progress=seen.append)
    assert [result["iteration"]] == [len(seen)] == checkpoints("run-0") == [iterations]


def test_a_resume_without_limits_goes_on_to_those_it_had(trainer):
    def fail(result):
        raise KeyError

    with pytest.raises(KeyError), trainer() as first:
        first.fit(1024, progress=fail)
    with Trainer.resume("run-0") as second:
        assert second.fit()["steps"] == second.fit()["steps"] == 1024
        assert second.fit(seconds=1e-9)["steps"] == 1280


def test_the_best_checkpoint_outlives_later_ones(trainer):
    trainer(config={"checkpoint_seconds": 0, "window": 0, "lr": 1e-9}).fit(iterations=30)
    best = max(metric_lines("run-0"), key=lambda line: line["return_mean"])["iteration"]
    assert best < 28
    assert checkpoints("run-0") == [best, 28, 29, 30]
    named = randori.load(f"run-0/checkpoints/{best:08d}")
    assert randori.load("run-0#best").returns.count == named.returns.count == 256 * best


def test_a_run_is_never_overwritten_or_shared(trainer):
    first = trainer(out="a")
    with pytest.raises(UsageError, match="already a run"):
        trainer(out="a")
    with pytest.raises(UsageError, match="in use"):
        Trainer.resume("a")
    with pytest.raises(UsageError, match="no checkpoint yet"):
        randori.load("a")
    first.close()
    for occupied in (".", "a/run.json"):
        with pytest.raises(UsageError, match="not an empty folder"):
            trainer(out=occupied)
    names = [trainer(out=None).result["run"] for _ in range(2)]
    assert names == [str(Path(f"runs/ppo-cartpole-{n}")) for n in (1, 2)]


def test_a_run_in_a_newer_format_says_so(trainer):
    trainer().close()
    Path("run-0/run.json").write_text('{"format": 99}')
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        Trainer.resume("run-0")


def test_an_instance_is_one_copy_stays_open_and_must_be_given_again():
    env = Counter()
    with Trainer("ppo", env, out="a") as first:
        assert (first.config["envs"], first.train()["steps"]) == (1, 2048)
    assert not env.closed
    with pytest.raises(UsageError, match="env="):
        Trainer.resume("a")
    with Trainer.resume("a", env=env) as second:
        assert second.train()["steps"] == 4096
    with pytest.raises(UsageError, match="`envs` is 4"):
        Trainer("ppo", env, {"envs": 4})


def test_importable_classes_functions_and_plain_arguments_are_remembered(trainer):
    with trainer(Counter, env_args={"length": 4}) as first:
        first.train()
    with Trainer.resume("run-0") as second:
        assert second.train()["length_mean"] == 4
    with trainer(metrics=lean) as first:
        first.train()
    with Trainer.resume("run-1") as second:
        assert "lean" in second.train()["custom"]


def test_literal_arguments_come_back_as_they_were_and_others_are_asked_for(trainer, caplog):
    seen = []

    def make(**arguments):
        seen.append(arguments)
        return Counter()

    trainer(make, env_args={"n": np.int64(4), "size": (2, 3), "rule": len}).close()
    assert "cannot keep the argument `rule`" in caplog.text
    with pytest.raises(UsageError, match="store the environment argument `rule`"):
        Trainer.resume("run-0", env=make)
    Trainer.resume("run-0", env=make, env_args={"rule": max}).close()
    assert seen[-1] == {"n": 4, "size": (2, 3), "rule": max}


def test_returns_from_before_a_change_of_task_count_for_nothing(trainer):
    with trainer("corridor", {"checkpoint_seconds": 0}, env_args={"length": 1}) as first:
        assert first.fit(iterations=3, stop_return=0.5)["iteration"] == 1
    Trainer.resume("run-0", env_args={"length": 20}).close()
    with Trainer.resume("run-0") as second:
        assert second.fit(iterations=6, stop_return=0.5)["iteration"] == 6
    assert not metric_lines("run-0")[1]["window_episodes"]
    assert checkpoints("run-0") == [1, 4, 5, 6]
    assert json.loads(Path("run-0/run.json").read_text())["changes"] == [
        {"steps": 256, "setting": "env_args", "old": {"length": 1}, "new": {"length": 20}}
    ]


def test_short_episodes_that_end_first_neither_stop_a_run_nor_make_it_the_best(trainer):
    class ShortIsBetter(ShortOrLong):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -reward, *rest

    training = trainer(ShortIsBetter, {"envs": 200, "checkpoint_seconds": 0})
    result = training.fit(iterations=10, stop_return=-0.1)
    first = metric_lines("run-0")[0]
    assert (first["return_mean"], first["window_episodes"] >= 100) == (0, True)
    assert (result["iteration"], result["return_settled"]) == (10, True)
    assert min(checkpoints("run-0")) >= 7


def test_what_a_caller_does_to_a_result_cannot_spoil_the_save(trainer):
    with trainer() as training:
        training.fit(iterations=2, progress=lambda result: result["info"].update(x=object()))
        training.train()["mine"] = float("nan")
    assert checkpoints("run-0") == [2, 3]


def test_a_damaged_record_is_replaced_and_metrics_outlive_mislaid_checkpoints(trainer, caplog):
    with trainer() as first:
        first.train()
    Path("run-0/run.json").write_text("{")
    Trainer.resume("run-0").close()
    assert "run.json is damaged" in caplog.text
    metrics = Path("run-0/metrics.jsonl").read_text()
    shutil.rmtree("run-0/checkpoints")
    Trainer.resume("run-0").close()
    assert Path("run-0/metrics.jsonl.unsaved").read_text() == metrics


@pytest.mark.slow
def test_memory_stays_flat_over_100000_one_step_episodes(trainer):
    config = {"envs": 256, "epochs": 1, "checkpoint_seconds": 0}
    training = trainer("corridor", config, env_args={"max_episode_steps": 1})
    training.train()
    sizes = []
    tracemalloc.start()
    try:
        for steps in (20_000, 120_000):
            training.fit(steps)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert training.result["episodes"] >= 120_000
    assert sizes[1] - sizes[0] < 100_000
