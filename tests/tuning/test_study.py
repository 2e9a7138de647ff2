import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest
from helpers import as_json

import randori
from randori.registry.algorithms import ALGORITHMS
from randori.tuning.results import Finalist, winner_of
from randori.tuning.space import Range, default_space, near_defaults, read_space, suggest

LINE = "tune ppo cartpole --steps 4000 --trials 8 --set lr=1e-6 --space space.toml --out study"


@pytest.mark.slow
def test_a_study_survives_a_kill_and_finds_what_matters():
    Path("space.toml").write_text("lr = { low = 1e-4, high = 1e-2, log = true }\nepochs = [4, 5]")
    command = [sys.executable, "-m", "randori", *LINE.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Trial 2 of 8") for line in process.stderr)
        process.kill()
    found = as_json(LINE)
    assert [each["number"] for each in found["trials"]] == list(range(1, 9))
    assert found["best"]["lr"] >= 1e-4
    assert "The final round" in Path("study/report.html").read_text("utf-8")
    assert as_json("train ppo cartpole --config study/best.toml --iterations 1")["lr"] >= 1e-4
    assert as_json(LINE) == found
    with pytest.raises(randori.UsageError, match="another `steps`"):
        randori.tune("ppo", "cartpole", {"lr": 1e-6}, steps=5, space="space.toml", out="study")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithms_own_space_gives_valid_settings(name):
    settings = ALGORITHMS[name].settings.parse({})
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(20):
        values = suggest(study.ask(), default_space(settings), settings.plain())
        assert settings.parse(values).plain()["lr"] == values["lr"]


def test_a_lead_within_the_noise_leaves_the_defaults():
    defaults = Finalist.of(None, {}, [1, 2, 3])
    assert winner_of([defaults, Finalist.of(1, {}, [1, 2, 4])]).trial is None
    assert (
        winner_of([defaults, Finalist.of(1, {}, [9, None, 9]), Finalist.of(2, {}, [4, 5, 6])]).trial
        == 2
    )


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ({"learning_rate": [1]}, "Did you mean 'lr'"),
        ({"lr": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"gamma": {"low": 0.5, "high": 2}}, "gamma"),
        ({"lr": 0.1}, "a list"),
    ],
)
def test_a_bad_space_is_refused_at_once(space, words):
    with pytest.raises(randori.UsageError, match=words):
        read_space(space, ALGORITHMS["ppo"].settings.parse({}))


def test_a_folder_of_the_users_is_left_alone():
    Path("mine").mkdir()
    Path("mine/best.toml").write_text("precious")
    with pytest.raises(randori.UsageError, match="holds no study"):
        randori.tune("ppo", "cartpole", steps=10, out="mine")


def test_a_range_is_whole_where_the_setting_is_even_if_it_has_no_default():
    settings = ALGORITHMS["dqn"].settings.parse({})
    ranges = {"noise_steps": {"low": 2, "high": 9}, "gamma": {"low": 0.5, "high": 1}}
    values = suggest(optuna.create_study().ask(), read_space(ranges, settings), settings.plain())
    assert [type(each) for each in values.values()] == [int, float]


def test_the_first_trials_keep_two_thirds_of_the_defaults():
    space = {"lr": Range(low=1e-4, high=1e-2, log=True), "epochs": [4, 8], "gamma": [0.9, 0.99]}
    base = {"lr": [1e-3, 0], "epochs": 8, "gamma": 0.9}
    found = [near_defaults(space, base, np.random.default_rng(seed)) for seed in range(12)]
    assert {frozenset(each.items()) for each in found} == {
        frozenset(pair)
        for pair in itertools.combinations([("lr", 1e-3), ("epochs", 1), ("gamma", 0)], 2)
    }
