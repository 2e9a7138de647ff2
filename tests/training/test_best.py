"""Which checkpoint is the best, and when `stop_return` is met."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import checkpoints, flat_weights, metric_lines

import randori
from randori.cli import fit as training
from randori.training.limits import Limits


class Lever(gymnasium.Env):
    """One step, in which action 1 pays `pay`."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pay * action, True, False, {}


class Auction(randori.Game):
    """Each seat bids once, and the higher bid wins."""

    actions, perfect_information = 10, True

    def reset(self):
        self.bids = []
        return [0]

    def legal_actions(self):
        return range(10)

    def to_move(self):
        return len(self.bids)

    def step(self, action):
        self.bids.append(action)
        won = int(np.sign(self.bids[0] - self.bids[-1]))
        return [0], [won, -won], len(self.bids) == 2


def bids_nothing():
    return 0


def is_best(run, iteration):
    saved = randori.load(Path(run, "checkpoints", f"{iteration:08d}"))
    return np.array_equal(flat_weights(randori.load(f"{run}#best")), flat_weights(saved))


OVERFITTING = {"eval_steps": 1, "eval_episodes": 40, "eval_env_args": {"pay": -1}, "lr": 0.05}


def test_the_best_validated_agent_is_kept_while_the_training_return_rises(trainer):
    training = trainer(Lever, OVERFITTING)
    training.fit(iterations=8)
    lines = metric_lines(training.run)
    scores = [line["score"] for line in lines]
    assert scores == [line["evaluation"]["return_mean"] for line in lines]
    assert lines[-1]["return_mean"] > lines[0]["return_mean"] + 0.1
    assert max(scores) > scores[-1]
    assert is_best(training.run, len(scores) - scores[::-1].index(max(scores)))


def test_evaluation_decides_the_stop(trainer):
    assert trainer(Lever, OVERFITTING).fit(iterations=6, stop_return=0.1)["iteration"] == 6
    generous = OVERFITTING | {"eval_env_args": {"pay": 100}}
    assert trainer(Lever, generous).fit(iterations=6, stop_return=10)["iteration"] == 1


class Glitching(Lever):
    steps = 0

    def step(self, action):
        Glitching.steps += 1
        self.pay = 1e6 if Glitching.steps == 300 else 1.0
        return super().step(1)


def test_one_wild_return_is_reported_but_decides_nothing(trainer, monkeypatch):
    stages = [{"until_return": 5}, {"lr": 1e-4}]
    training = trainer(Glitching, {"stages": stages, "envs": 2, "rollout": 64})
    monkeypatch.setattr(Glitching, "steps", 0)
    assert training.fit(iterations=5)["stage"] == 1
    lines = metric_lines(training.run)
    assert max(line["return_max"] for line in lines) == 1e6
    assert [line["score"] for line in lines] == [1, 1, None, 1, 1]


def test_every_seed_is_evaluated_on_the_same_episodes(trainer):
    def evaluator(agent, play):
        return {"return_mean": 0, "first": play(episodes=3).returns}

    frozen = {"eval_steps": 1, "lr": 1e-12, "normalise_observations": False}
    untrained = trainer(config=frozen).agent
    runs = [trainer(config=frozen, seed=s, init=untrained, evaluator=evaluator) for s in (0, 1)]
    first, second = (each.train()["evaluation"] for each in runs)
    assert first == second


def test_each_task_keeps_its_best(trainer):
    stages = [{"env_args": {"pay": 5}, "until_steps": 500}, {"env_args": {"pay": 1}}]
    staged = trainer(Lever, {"stages": stages})
    staged.fit(iterations=3)
    staged.close()
    with randori.Trainer.resume(staged.run, {"checkpoint_seconds": 0}, env_args={"pay": 2}) as more:
        more.fit(iterations=9)
    assert {2, 3} <= set(checkpoints(staged.run))
    assert not is_best(staged.run, 2)


@pytest.mark.slow
def test_self_play_stops_at_its_strength_against_a_fixed_opponent(trainer, capsys):
    playing = trainer(Auction, {"lr": 0.02, "rollout": 64, "eval_episodes": 20})
    result, evaluated = training.fit(playing, Limits(iterations=30, stop_return=0.7))
    assert result["self_play"]
    assert result["return_mean"] == 0
    assert result["iteration"] < 30
    assert result["score"] == result["evaluation"]["return_mean"] >= 0.7
    said = capsys.readouterr().err + training.closing_line(result, evaluated)
    assert "against random" in said
    assert "return 0" not in said


@pytest.mark.slow
def test_a_weaker_agent_is_not_the_best_though_it_still_beats_the_fixed_opponent(trainer):
    config = {"eval_opponent": f"{__file__}:bids_nothing", "eval_steps": 1, "eval_episodes": 30}
    playing = trainer(Auction, config | {"lr": 0.02, "rollout": 64})
    playing.fit(iterations=8)
    playing.close()
    with randori.Trainer.resume(playing.run, {"entropy_bonus": 10.0}) as forgetting:
        result = forgetting.fit(iterations=14)
    assert result["score"] >= 0.75
    match = randori.evaluate(Auction, f"{playing.run}#best", opponent=playing.run, episodes=100)
    assert match.return_mean > 0.4


def test_a_return_that_self_play_cannot_measure_is_not_waited_for(trainer):
    with pytest.raises(randori.UsageError, match="eval_opponent"):
        trainer(Auction, {"eval_opponent": None}).fit(stop_return=0.5)


def test_a_copy_of_a_checkpoint_under_another_number_is_passed_over(trainer, caplog):
    first = trainer(config={"checkpoint_seconds": 0})
    first.fit(iterations=3)
    first.close()
    folder = first.run / "checkpoints"
    for name in ("20261231", "00000005"):
        shutil.copytree(folder / "00000001", folder / name)
    with randori.Trainer.resume(first.run) as resumed:
        assert resumed.result["iteration"] == 3
        resumed.fit(iterations=7)
    assert "20261231 is not the checkpoint" in caplog.text
    assert {"20261231", "00000005.copy", "00000007"} <= {each.name for each in folder.iterdir()}
    assert not list(folder.glob("*.damaged"))


def test_limits_and_the_first_agent_are_kept_before_any_checkpoint(trainer):
    parent = trainer(seed=5)
    parent.fit(iterations=1)
    child = trainer(init=parent.run, limits={"iterations": 2})
    child.close()
    shutil.rmtree(child.run / "checkpoints")
    with randori.Trainer.resume(child.run) as resumed:
        assert np.array_equal(flat_weights(resumed.agent), flat_weights(parent.agent))
        assert resumed.fit()["iteration"] == 2
