import itertools

import pytest
from hypothesis import settings

import randori

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trainer():
    """Makes small PPO trainers in the runs run-0, run-1 and so on, and closes them afterwards."""
    numbers, made = itertools.count(), []

    def make(env="cartpole", config=None, **options):
        small = {"rollout": 16, "epochs": 2, "hidden": [16]}
        options.setdefault("out", f"run-{next(numbers)}")
        made.append(randori.Trainer("ppo", env, small | (config or {}), **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
