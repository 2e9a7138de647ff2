import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
from fake_failing_env import eventually
from helpers import flat_weights

import randori
from randori.reporting.history import read_history

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("nodes"), pytest.mark.slow]
ONE = {"cluster": {"eval_workers": 1}}


def test_training_goes_on_and_the_weights_that_were_played_become_the_best(trainer, tmp_path):
    def gated(agent, play):
        """The first call waits to be let through, dies once, and then scores best."""
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        is_first = not (tmp_path / "scored").exists()
        (tmp_path / "scored").touch()
        return {"return_mean": 10 if is_first else 5, "value": agent.value(np.zeros(4))}

    training = trainer(config={"eval_steps": 256, "keep_checkpoints": 2}, evaluator=gated, **ONE)
    training.train()
    first = training.agent
    for _ in range(4):
        assert training.train()["evaluation"] is None
        training.save()
    (tmp_path / "go").touch()
    last = training.fit(iterations=6)
    assert (last["evaluated_steps"], last["score"]) == (last["steps"], 5)
    curve = read_history(training.run / "metrics.jsonl").curves["evaluation/return_mean"]
    assert (curve.steps.tolist(), curve.values.tolist()) == ([256, last["steps"]], [10, 5])
    assert last["evaluation"]["value"] == training.agent.value(np.zeros(4))
    assert np.array_equal(flat_weights(randori.load(f"{training.run}#best")), flat_weights(first))


@pytest.mark.parametrize("held_until", [1280, 2560])  # The second evaluation falls due at 2,048.
def test_a_late_evaluation_stops_the_run_and_is_drawn_at_its_own_steps(
    trainer, tmp_path, held_until
):
    def gated(agent, play):
        """The first call waits to be let through, and alone reaches the goal."""
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        is_first = not (tmp_path / "scored").exists()
        (tmp_path / "scored").touch()
        return {"return_mean": 10 if is_first else 0}

    def let_through(result):
        if result["steps"] == held_until:
            (tmp_path / "go").touch()
            eventually((tmp_path / "scored").exists)
        if result["steps"] >= held_until and result["evaluation"] is None:
            time.sleep(0.5)  # The result is on its way.

    training = trainer(config={"eval_steps": 1024}, evaluator=gated, **ONE)
    last = training.fit(10**7, stop_return=1, progress=let_through)
    assert last["evaluated_steps"] == 1024 < last["steps"]
    curve = read_history(training.run / "metrics.jsonl").curves["evaluation/return_mean"]
    later = [last["steps"]] if last["steps"] >= 2048 else []
    assert curve.steps.tolist() == [1024, *later]
    manifest = training.run / "checkpoints" / "00000004" / "manifest.json"
    assert json.loads(manifest.read_text())["score"] == last["score"] == 10


def test_self_play_has_a_best_and_a_video(trainer):
    config = {"eval_episodes": 10, "eval_video": True, "envs": 16}
    training = trainer("tictactoe", config, **ONE)
    assert training.fit(iterations=12)["evaluation"]["opponent"] == "random"
    assert randori.load(f"{training.run}#best")
    assert (training.run / "evaluation.gif").read_bytes().startswith(b"GIF")


def test_workers_with_nothing_to_evaluate_are_refused():
    with pytest.raises(randori.UsageError, match="Set `eval_steps`"):
        randori.Trainer("ppo", "cartpole", out="run", **ONE)
    assert not Path("run").exists()
