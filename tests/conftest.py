import itertools
import os

import pytest
from hypothesis import settings

import randori

# Tests run side by side, where PyTorch's threads would only fight for the cores.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trainer():
    """Makes small trainers in the runs run-0, run-1 and so on, and closes them afterwards."""
    numbers, made = itertools.count(), []

    def make(env="cartpole", config=None, algorithm="ppo", **options):
        small = {"rollout": 16, "hidden": [16]} | ({"epochs": 2} if algorithm == "ppo" else {})
        options.setdefault("out", f"run-{next(numbers)}")
        made.append(randori.Trainer(algorithm, env, small | (config or {}), **options))
        return made[-1]

    yield make
    for each in made:
        each.close()
