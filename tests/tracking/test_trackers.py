import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import types
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from helpers import as_json, assert_same_run, flat_weights, metric_lines, run, wait_for

import randori
from randori.serving.online_training import ServedTrainer
from randori.tracking import async_tracker
from randori.tracking.subprocess_tracker import SubprocessTracker
from randori.tracking.tracker import TrackedRun
from randori.training.limits import Limits

# Each writes what it is told into calls.jsonl, from a process of its own.
OWN = """
import ctypes, json, os, re

def note(*call):
    with open("calls.jsonl", "a") as file:
        print(json.dumps([os.getpid(), *call]), file=file)

class FileTracker:
    def begin(self, run): print("chatter"); note("begin", run.id)
    def log(self, metrics, steps): note("log", steps)
    def end(self, outcome): note("end", outcome)

class Crashing(FileTracker):
    def log(self, metrics, steps):
        super().log(metrics, steps)
        if metrics["iteration"] == 2:
            os._exit(1)

class Spinning(FileTracker):
    def log(self, metrics, steps):
        super().log(metrics, steps)
        re.fullmatch("(a+)+", "a" * 99 + "b")  # It holds the interpreter's lock for ever.

class Needy:
    def __init__(self, key): ...
    def log(self, metrics, steps): ...
"""


class RecordingTracker(randori.Tracker):
    def __init__(self):
        self.logged, self.stored, self.ended = [], {}, []

    def begin(self, run):
        self.run = run

    def log(self, metrics, steps):
        self.logged.append((steps, metrics))

    def store(self, folder, iteration):
        self.stored[iteration] = randori.load(folder)
        self.files = sorted(path.name for path in folder.rglob("*.*"))

    def end(self, outcome):
        self.ended.append(outcome)


@pytest.fixture(autouse=True)
def _own_trackers(_in_a_scratch_folder):
    Path("own.py").write_text(OWN)


def calls():
    file = Path("calls.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def test_a_tracker_gets_every_number_flat_and_changes_nothing_in_the_run(trainer):
    recorded, config = RecordingTracker(), {"eval_steps": 512, "eval_episodes": 2}
    for track in (recorded, None):
        with trainer(config=config, track=track, metrics=lambda t: {"a": 2}) as each:
            each.fit(iterations=3)
    lines = metric_lines("run-0")
    assert [steps for steps, _ in recorded.logged] == [256, 512, 768]
    second = recorded.logged[1][1]
    assert second["evaluation/return_mean"] == lines[1]["evaluation"]["return_mean"]
    assert (second["custom/a/mean"], second["policy_loss"]) == (2, lines[1]["policy_loss"])
    assert {type(value) for _, metrics in recorded.logged for value in metrics.values()} == {float}
    assert (recorded.run.name, recorded.run.config["env"], recorded.run.config["rollout"]) == (
        "run-0",
        "cartpole",
        16,
    )
    assert (recorded.stored, recorded.ended) == ({}, ["finished"])
    assert_same_run("run-0", "run-1")


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ("kl, *_loss", {"kl", "policy_loss", "value_loss"}),
        (["*_loss", "!value_*", "kI"], {"policy_loss"}),
        (["!*", "kl"], {"kl"}),
    ],
)
def test_patterns_choose_the_metrics_and_one_that_matches_none_is_named(
    patterns, names, trainer, caplog
):
    with trainer(
        config={"track_metrics": patterns}, track=(recorded := RecordingTracker())
    ) as training:
        training.train()
    assert set(recorded.logged[0][1]) == names
    assert ("No metric matched `kI`" in caplog.text) == ("kI" in patterns)


def test_a_stored_checkpoint_is_just_the_agent_and_a_late_tracker_gets_the_latest(trainer):
    with trainer(
        config={"track_checkpoints": True}, track=(first := RecordingTracker())
    ) as training:
        training.fit(iterations=2)
    assert first.files == ["agent.json", "agent.safetensors", "manifest.json", "run.json"]
    assert (flat_weights(first.stored[2]) == flat_weights(randori.load("run-0"))).all()
    Path("run-0").rename("moved")
    randori.Trainer.resume("moved", track=(second := RecordingTracker())).close()
    assert (list(second.stored), second.run.id) == ([2], first.run.id)
    shutil.copytree("moved", "copy")
    for name, is_same in (("copy", False), ("moved", True)):
        randori.Trainer.resume(name, track=second).close()
        assert (second.run.id == first.run.id) == is_same


def test_an_error_in_training_reaches_the_tracker_as_a_failure(trainer):
    recorded = RecordingTracker()
    with (
        pytest.raises(ZeroDivisionError),
        trainer(track=recorded, callback=lambda c: 1 / 0) as training,
    ):
        training.train()
    assert (len(recorded.logged), recorded.ended) == (1, ["failed"])


@pytest.mark.parametrize("method", ["begin", "log", "store", "end"])
@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_tracker_that_raises_is_named_once_and_stops_nothing(method, error, trainer, caplog):
    def fail(*arguments):
        raise error("no route")

    bad, good = RecordingTracker(), RecordingTracker()
    setattr(bad, method, fail)
    with trainer(config={"track_checkpoints": True}, track=[bad, good]) as training:
        assert training.fit(iterations=6)["iteration"] == 6
    assert caplog.text.count(f"failed in `{method}`") == 1
    assert ("missed 6 of the results" in caplog.text) == (method in ("begin", "log"))
    assert ("lacks the last checkpoint" in caplog.text) == (method in ("begin", "store"))
    assert bad.ended == ["finished"] * (method in ("log", "store"))
    assert (len(good.logged), list(good.stored), good.ended) == (6, [6], ["finished"])


@pytest.mark.parametrize(
    ("error", "outcome"), [(KeyboardInterrupt, "interrupted"), (KeyError, "failed")]
)
def test_what_ends_the_with_block_is_the_outcome(error, outcome, trainer):
    with contextlib.suppress(error), trainer(track=(recorded := RecordingTracker())) as training:
        training.train()
        raise error
    assert recorded.ended == [outcome]


@pytest.mark.slow
def test_a_trainer_that_is_never_closed_still_finishes_its_trackers():
    script = "import randori; randori.Trainer('ppo', 'cartpole', track='own.py:FileTracker').fit(1)"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert [call[1:] for call in calls()[1:]] == [["log", 1024], ["end", "finished"]]


def test_a_server_that_stops_at_its_limit_has_not_failed():
    with ServedTrainer.opened(
        "ppo", "cartpole", Path("a"), {}, {}, track=(recorded := RecordingTracker())
    ) as served:
        served.external_source.shut()
        (stopping := threading.Event()).set()
        served.learn_from(
            types.SimpleNamespace(named_player=mock.Mock()), Limits(), print, stopping
        )
    assert recorded.ended == ["finished"]


def test_the_last_checkpoint_gets_a_second_try(trainer):
    flaky, tries = RecordingTracker(), []
    flaky.store = lambda folder, iteration: (tries.append(iteration), 1 / (len(tries) - 1))
    with trainer(config={"track_checkpoints": True}, track=flaky) as training:
        training.fit(iterations=2)
    assert tries == [2, 2]


def test_a_service_that_is_down_at_first_gets_everything_once_it_is_up(trainer):
    late, tried, up = RecordingTracker(), threading.Event(), threading.Event()
    late.begin = lambda run: up.is_set() or (tried.set(), 1 / 0)
    with trainer(track=late) as training:
        training.fit(iterations=3)
        assert tried.wait(60)
        up.set()
    assert len(late.logged) == 3


def test_a_stalled_tracker_holds_up_nothing_and_its_backlog_is_thinned_evenly(
    trainer, monkeypatch, caplog
):
    monkeypatch.setattr(async_tracker, "MAX_BACKLOG", 8)
    slow, released = RecordingTracker(), threading.Event()
    slow.begin = lambda run: released.wait()
    with trainer(track=slow) as training:
        training.fit(iterations=64)
        assert not slow.logged
        released.set()
    iterations = [metrics["iteration"] for _, metrics in slow.logged]
    assert len(iterations) <= 8
    assert iterations == sorted(iterations)
    assert max(b - a for a, b in zip([0, *iterations], iterations, strict=False)) <= 16
    assert iterations[-1] == 64
    assert f"missed {64 - len(iterations)} of" in caplog.text


@pytest.mark.slow
def test_a_slow_tracker_still_gets_the_last_result_and_its_ending(trainer):
    class Slow(RecordingTracker):
        def log(self, metrics, steps):
            time.sleep(0.1)
            super().log(metrics, steps)

    with trainer(config={"track_seconds": 2}, track=(slow := Slow())) as training:
        training.fit(iterations=40)
    assert (slow.logged[-1][1]["iteration"], slow.ended) == (40, ["finished"])


def test_a_named_tracker_is_restarted_after_a_crash_and_kept_by_a_resume():
    train = "train ppo cartpole --set rollout=16 --iterations 3 --out a --track own.py:Crashing"
    assert as_json(train)["iteration"] == 3
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):  # The tracker goes on writing where it began.
        assert as_json("resume ../a --iterations 4")["iteration"] == 4
    assert as_json("resume a --iterations 5 --track none")["iteration"] == 5
    run_id = json.loads(Path("a/run.json").read_text())["id"]
    begin, end = ["begin", run_id], ["end", "finished"]
    logs = [["log", 256 * n] for n in range(1, 5)]
    assert [call for _, *call in calls()] == [
        begin,
        *logs[:2],
        begin,
        logs[2],
        end,
        begin,
        logs[3],
        end,
    ]
    assert os.getpid() not in {process for process, *_ in calls()}


def test_a_named_tracker_that_never_lets_go_of_the_interpreter_is_killed(trainer, caplog):
    with trainer(config={"track_seconds": 0.2}, track="own.py:Spinning") as training:
        while len(calls()) < 2:
            training.train()
        training.fit(iterations=training.result["iteration"] + 3)
    assert "did not finish in time" in caplog.text
    assert not psutil.pid_exists(calls()[0][0])


def test_after_kill_9_the_tracker_is_told_of_a_failure_and_ends():
    script = f"""
import pathlib, time, types
from {SubprocessTracker.__module__} import SubprocessTracker
tracker = SubprocessTracker("own.py:FileTracker", pathlib.Path.cwd())
tracker.begin(types.SimpleNamespace(id="a", name="a", folder="a", config=dict()))
tracker.log(dict(), 1)
time.sleep(999)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", script], **pipes)
    wait_for(lambda: len(calls()) > 1, process)
    process.kill()
    output, errors = process.communicate(timeout=60)  # Its tracker holds the same pipe.
    assert calls()[-1][1:] == ["end", "failed"]
    assert (output, "chatter" in errors, "Traceback" in errors) == ("", True, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--track mlfow", "Did you mean 'mlflow'"),
        ("--track neptune", "file.py:name"),
        ("--track mlflow:http://localhost:5000", "MLFLOW_TRACKING_URI"),
        ("--track own.py:note", "needs a method log"),
        ("--track own.py:Needy", "no arguments"),
        ("--track gone.py:FileTracker", "no file gone.py"),
        ("--set track=mlflow", "Pass it as --track"),
        ("--track mlflow " * 17, "may have 16"),
    ],
)
def test_a_mistake_is_refused_before_a_run_begins(flags, message):
    done = run(f"train ppo cartpole --out a {flags}")
    assert (done.exit_code, message in done.stderr, Path("a").exists()) == (2, True, False)


def test_a_missing_client_is_named_and_a_resume_can_do_without_it(trainer, monkeypatch):
    with trainer() as training:
        training.train()
    record = Path("run-0/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"trackers": ["wandb:x"]}))
    monkeypatch.setitem(sys.modules, "wandb", None)
    done = run("resume run-0 --iterations 2")
    assert (done.exit_code, "[wandb]" in done.stderr, "--track none" in done.stderr) == (
        2,
        True,
        True,
    )
    assert as_json("resume run-0 --iterations 2 --track none")["iteration"] == 2


def test_a_trackers_process_ends_though_another_holds_its_pipe():
    Path("quiet.py").write_text("class Quiet: ...")
    tracker = SubprocessTracker("quiet.py:Quiet", Path.cwd())
    tracker.begin(SimpleNamespace(**dict.fromkeys(TrackedRun.__annotations__, "a")))
    with os.fdopen(os.dup(tracker._process._to_child.fileno()), "w"):  # As a fork would.
        tracker.end("finished")
    assert tracker._process.close() == 0
