"""What docs/extending.md promises to a user's learner holds when it is one of several."""

import inspect
from pathlib import Path

import pytest

from randori import RandoriError
from randori.algorithms import pg

_TROUBLED = """

class Troubled(PGLearner):
    calls = 0

    def learn(self, experiences, steps):
        self.calls += 1
        trouble = RandoriError("Trouble.") if self.calls == 2 else None
        return replace(super().learn(experiences, steps), trouble=trouble)


class Told(PGLearner):
    def begin_task(self):
        self.notes["tasks"] = self.notes.get("tasks", 0) + 1

    def improve(self, rollout):
        return super().improve(rollout) | {"tasks": self.notes.get("tasks", 0)}


TROUBLED, TOLD = (Algorithm("", PGSettings, each, policy_actor) for each in (Troubled, Told))
"""


@pytest.fixture(autouse=True)
def _own_file(_in_a_scratch_folder):
    source = inspect.getsource(pg) + "\nfrom randori import RandoriError\n" + _TROUBLED
    Path("own.py").write_text(source)


def test_the_trouble_of_one_policy_among_several_is_raised(trainer):
    training = trainer("tictactoe", {"policies": "separate"}, "own.py:TROUBLED")
    with pytest.raises(RandoriError, match="Trouble"):
        training.fit(iterations=3)
    assert training.result["iteration"] == 2


def test_trouble_in_the_middle_of_a_leagues_turn_is_raised(trainer):
    config = {"envs": 4, "turn_steps": 256}
    training = trainer("tictactoe", config, "own.py:TROUBLED", league=True)
    with pytest.raises(RandoriError, match="Trouble"):
        training.train()
    assert training.result["steps"] == 2 * 4 * 16


def test_each_of_several_policies_is_told_of_a_new_task(trainer):
    stages = [{"until_steps": 1}, {"env_args": {"max_episode_steps": 30}}]
    training = trainer("skirmish", {"policies": "separate", "stages": stages}, "own.py:TOLD")
    assert [training.train()["tasks"] for _ in range(3)] == [0, 1, 1]
