"""What an earlier version stored opens whole."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from contract import moments, renew, served, stored
from contract.cases import CASES, assert_finite
from helpers import flat_weights, metric_lines

import randori

EXPECTED = {
    file.parent.name: json.loads(file.read_text("utf-8"))
    for file in sorted(stored.FOLDER.glob(f"*/{stored.EXPECTED}"))
}


def each_of(kind):
    names = [(number, name) for number, expected in EXPECTED.items() for name in expected[kind]]
    return pytest.mark.parametrize(("number", "name"), names)


def copied(number, kind, name):
    source = stored.FOLDER / number / kind / name
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, Path(name))


def test_the_present_format_is_stored_for_every_case(trainer):
    number = str(json.loads((trainer().run / "run.json").read_text())["format"])
    assert number in EXPECTED, "Run `make formats`."
    assert EXPECTED[number]["runs"].keys() >= CASES.keys(), "Run `make formats`."


def test_renewing_adds_a_new_case_and_overwrites_nothing(tmp_path, monkeypatch):
    def content():
        return {path: path.read_bytes() for path in stored.FOLDER.glob("*/runs/ppo/*.json*")}

    monkeypatch.setattr(stored, "FOLDER", shutil.copytree(stored.FOLDER, tmp_path / "formats"))
    monkeypatch.setattr(stored, "CASES", CASES | {"newcomer": CASES["pg"]})
    monkeypatch.setattr(stored, "_require_anonymous", lambda folder: None)  # A host may be "main".
    before = content()
    added = stored.write() / "runs" / "newcomer"
    assert len(metric_lines(added)) == stored.ITERATIONS
    assert content() == before != {}
    with pytest.raises(SystemExit, match="is stored already"):
        renew.main(["formats"])


def test_nothing_that_is_stored_holds_an_absolute_path():
    files = list(stored.FOLDER.rglob("*.json*"))
    assert files
    assert [f for f in files if re.search(r'"(/|[A-Z]:\\)', f.read_text("utf-8"))] == []


@each_of("runs")
def test_each_agent_of_a_stored_run_acts_as_it_did(number, name, caplog):
    run, expected = copied(number, "runs", name), EXPECTED[number]["runs"][name]
    for suffix, answers in expected["answers"].items():
        agent = moments.bare(randori.load(f"{run}{suffix}"))
        moments.assert_alike(moments.answers(agent, expected["episodes"]), answers)
    assert "damaged" not in caplog.text


@each_of("runs")
def test_a_stored_run_resumes_with_nothing_lost_and_trains_on(number, name, caplog):
    run, expected = copied(number, "runs", name), EXPECTED[number]["runs"][name]
    lines, settings = metric_lines(run), json.loads((run / "run.json").read_text())["settings"]
    with randori.Trainer.resume(run) as trainer:
        assert trainer.result.items() >= lines[-1].items()
        assert trainer.config.items() >= settings.items()
        found = moments.answers(moments.bare(trainer.agent), expected["episodes"])
        moments.assert_alike(found, expected["answers"][""])
        before, first = flat_weights(trainer.agent), trainer.train()
        last = trainer.fit(iterations=len(lines) + 4)
        assert not np.array_equal(before, flat_weights(trainer.agent))
    # Any part that was damaged, left out or begun afresh would have had a notice.
    assert [words for words in caplog.messages if "Compiling" not in words] == []
    for count in {"episodes", "members", "replay_games", "replay_steps"} & lines[-1].keys():
        assert first[count] >= lines[-1][count]
    assert all(last[count] > lines[-1][count] for count in ("steps", "updates"))
    assert metric_lines(run)[: len(lines)] == lines
    assert_finite(metric_lines(run))


@pytest.mark.parametrize("number", EXPECTED)
def test_a_stored_server_restarts_with_its_settings_and_the_steps_that_were_waiting(number):
    expected = EXPECTED[number]["served"]
    with served.opened(shutil.copytree(stored.FOLDER / number / "served", "run")) as trainer:
        assert trainer.config.items() >= expected["settings"].items()
        found = trainer.agent.probabilities(served.SEEN)
        assert found.tolist() == pytest.approx(expected["probabilities"], abs=1e-5)
        assert trainer.external_source.queued == 3
        served.play(trainer, 5)
        result = trainer.train()
    assert (result["steps"], result["trained_steps"]) == (16, 16)


@pytest.mark.parametrize("number", EXPECTED)
def test_stored_runs_are_reported(number, caplog):
    runs = [copied(number, "runs", name) for name in EXPECTED[number]["runs"]]
    page = randori.report(runs, "report.html", episodes=0).read_text("utf-8")
    assert [run.name for run in runs if f">{run.name}<" not in page] == []
    assert "main_exploiter-0" in page
    assert caplog.messages == []


@each_of("data")
def test_a_stored_dataset_gives_the_frames_that_it_did_and_is_cloned(number, name):
    data, expected = copied(number, "data", name), EXPECTED[number]["data"][name]
    if name != "extracted":
        assert stored.frames_in(expected["env"], data, "frames") == expected["frames"]
    config = {"epochs": 1, "eval_opponent": None}
    with randori.Trainer("bc", expected["env"], config, data=data, out="run") as trainer:
        assert trainer.fit()["steps"] == sum(frame["weight"] > 0 for frame in expected["frames"])
