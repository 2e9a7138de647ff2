"""What a notebook needs."""

import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from helpers import ROOT

import randori

# Over local sockets, so that the kernel listens on no port.
EXECUTE = """
import sys, nbclient, nbformat
from traitlets.config import Config
notebook = nbformat.read(sys.argv[1], 4)
nbclient.execute(notebook, config=Config({"KernelManager": {"transport": "ipc"}}))
nbformat.write(notebook, "done.ipynb")
"""


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_a_bar():
    subprocess.run([sys.executable, "-c", EXECUTE, ROOT / "examples/notebook.ipynb"], check=True)
    outputs = str([cell.get("outputs") for cell in nbformat.read("done.ipynb", 4).cells])
    for words in '<progress value="1.000">', "<Trainer of ppo on CartPole-v1", "return_mean":
        assert words in outputs


def test_history_has_every_iteration_across_a_resume(trainer, caplog):
    with trainer(out="a") as first:
        first.fit(iterations=2)
    with randori.Trainer.resume("a") as resumed:
        resumed.fit(iterations=3)
        assert [row["iteration"] for row in resumed.history] == [1, 2, 3]
        resumed.fit(iterations=3)
    assert "already met its limit" in caplog.text


def test_callbacks_in_a_list_are_called_in_order(trainer):
    def one(control):
        control.result["order"] = 1

    def two(control):
        control.result["order"] = 10 * control.result["order"] + 2

    assert trainer(callback=[one, two]).train()["order"] == 12


def test_overwrite_replaces_a_run_but_only_by_one_that_could_be_built(trainer):
    with trainer(out="a") as first:
        first.train()
        with pytest.raises(randori.UsageError, match="in use"):
            trainer(out="a", overwrite=True)
    Path("bad.csv").write_text("nonsense")
    with pytest.raises(randori.UsageError, match="moves"):
        trainer(algorithm="bc", data="bad.csv", out="a", overwrite=True)
    assert randori.load("a").origin.iteration == 1
    assert trainer("pendulum", out="a", overwrite=True).train()["iteration"] == 1
    assert sorted(path.name for path in Path().iterdir()) == ["a", "bad.csv"]


def test_a_saved_agent_acts_on_a_batch_as_it_does_on_each_row(trainer):
    training = trainer("pendulum", {"memory": "gru"})
    training.train()
    agent = randori.load(training.agent.save("agent"))
    rows = np.random.default_rng(0).normal(size=(5, 3))
    _, memory = agent.act_batch(rows)
    actions, _ = agent.act_batch(rows, memory, greedy=True)
    singly = [training.agent.act(*row, greedy=True)[0] for row in zip(rows, memory, strict=True)]
    assert actions == pytest.approx(np.array(singly), abs=1e-6)
    with pytest.raises(randori.UsageError, match="overwrite"):
        agent.save("agent")
    assert agent.save("agent", overwrite=True)
