import pytest
from helpers import SMALL_LEAGUE

from randori.league.worker import LeagueWorker


@pytest.fixture
def tasks(monkeypatch):
    """Every lineage's turn that a worker is given."""
    seen, train = [], LeagueWorker._train
    monkeypatch.setattr(
        LeagueWorker, "_train", lambda self, task: seen.append(task) or train(self, task)
    )
    return seen


@pytest.fixture
def league(trainer):
    def make(env="tictactoe", config=None, algorithm="ppo", **options):
        return trainer(env, SMALL_LEAGUE | (config or {}), algorithm, league=True, **options)

    return make
