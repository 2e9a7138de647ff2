"""Whatever ends a run, resuming it gives the run that was never broken."""

import errno
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fake_envs import FILE, Faulty
from helpers import assert_same_run, checkpoints, metric_lines, start, wait_for

import randori
from randori import RandoriError, Trainer, UsageError
from randori.storage import files, tensorboard

SMALL = {"rollout": 16, "epochs": 2, "hidden": [16], "checkpoint_seconds": 0, "keep_checkpoints": 2}
SMALL |= {"schedule_steps": 10_000}  # So that a run is the same whatever its limit.
FLAGS = [word for name, value in SMALL.items() for word in ("--set", f"{name}={value}")]


def unbroken(iterations, out="unbroken"):
    with Trainer("ppo", "cartpole", SMALL, out=out) as trainer:
        trainer.fit(iterations=iterations)


@pytest.fixture(scope="module")
def six_iterations(tmp_path_factory):
    """An unbroken run, to compare others with."""
    run = tmp_path_factory.mktemp("crashes") / "unbroken"
    unbroken(6, run)
    return run


def finish(run, iterations):
    with Trainer.resume(run) as trainer:
        trainer.fit(iterations=iterations)


def line_count(run):
    path = Path(run, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.slow
def test_a_crash_before_any_call_to_the_file_system_loses_nothing():
    """Copies the folder at every such moment, which is just what kill -9 would leave."""
    moments, watched = [], {"write", "truncate", "fsync", "replace", "mkdir", "unlink", "rmdir"}
    seen = []

    def copy_the_run(frame, event, function):
        if event == "c_call" and function.__name__ in watched and Path("unbroken").exists():
            content = {p: p.is_file() and p.read_bytes() for p in Path("unbroken").rglob("*")}
            if content not in seen:
                seen.append(content)
                moments.append(shutil.copytree("unbroken", f"moment-{len(moments)}"))

    unbroken(1, "compiled")
    sys.setprofile(copy_the_run)
    try:
        unbroken(4)
    finally:
        sys.setprofile(None)
    assert len(moments) > 40
    assert any(Path().glob("moment-*/checkpoints/*.partial/agent.json"))
    for moment in moments:
        if Path(moment, "run.json").exists():
            finish(moment, 4)
        else:
            unbroken(4, moment)
        assert_same_run(moment, "unbroken")


@pytest.mark.slow
def test_a_process_killed_and_killed_again_still_gives_the_unbroken_run():
    delays = random.Random(0)
    command = ["train", "ppo", "cartpole", "--out", "killed", *FLAGS]
    for _ in range(2):
        goal = line_count("killed") + 3
        with start(*command, "--steps", "1e9") as process:
            try:
                wait_for(lambda goal=goal: line_count("killed") >= goal, process)
                with pytest.raises(UsageError, match="in use by another process"):
                    Trainer.resume("killed")
                assert randori.load("killed").act(np.zeros(4))[0] in (0, 1)
                time.sleep(delays.uniform(0, 0.02))
            finally:
                process.kill()
        command = ["resume", "killed"]
    end = line_count("killed") + 2
    finish("killed", end)
    unbroken(end)
    assert_same_run("killed", "unbroken")
    assert not any(Path("killed").rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_each_signal_saves_every_iteration_so_far(number, hang_ups, six_iterations):
    def send(result):
        if result["iteration"] == 3:
            signal.raise_signal(number)

    with Trainer("ppo", "cartpole", SMALL | {"checkpoint_seconds": 1e6}, out="stopped") as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(iterations=6, progress=send)
        assert checkpoints("stopped") == [3]
    finish("stopped", 6)
    assert_same_run("stopped", six_iterations)


@pytest.mark.slow
def test_ctrl_c_saves_every_iteration_so_far_and_exits_130():
    flags = [*FLAGS, "--set", "checkpoint_seconds=1e6", "--steps", "1e9"]
    with start("train", "ppo", "cartpole", "--out", "stopped", *flags) as process:
        wait_for(lambda: line_count("stopped") >= 3, process)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "randori resume stopped" in errors
    assert "Traceback" not in errors
    assert checkpoints("stopped") == [line_count("stopped")]
    end = line_count("stopped") + 2
    finish("stopped", end)
    unbroken(end)
    assert_same_run("stopped", "unbroken")


@pytest.mark.slow
def test_a_signal_saves_even_when_the_environment_hangs():
    arguments = ["--env-arg", "fault=hang", "--out", "hung", "--set", "rollout=16"]
    with start("train", "ppo", f"{FILE}:Faulty", *arguments) as process:
        try:
            wait_for(Path("hanging").exists, process)
            process.terminate()
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
    assert checkpoints("hung") == [6]


def test_a_signal_between_calls_to_train_is_saved_too_and_handlers_are_put_back(trainer):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    training = trainer()
    training.train()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    with pytest.raises(KeyboardInterrupt), training:
        raise KeyboardInterrupt
    assert checkpoints("run-0") == [1]


@pytest.mark.parametrize("writes_left", range(0, 24, 2))
def test_a_disk_that_fills_during_a_save_loses_nothing(monkeypatch, writes_left, six_iterations):
    real, calls = files.write_synced, itertools.count()

    def write_until_full(path, content):
        if next(calls) <= writes_left:
            return real(path, content)
        path.write_bytes(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_synced", write_until_full)
        with pytest.raises(RandoriError, match="No space left"):
            unbroken(6, "full")
    finish("full", 6)
    assert_same_run("full", six_iterations)


@pytest.mark.parametrize("with_board", [False, True])
@pytest.mark.slow
def test_a_disk_that_fills_in_the_middle_of_a_line_leaves_no_torn_one(monkeypatch, with_board):
    if not with_board:
        monkeypatch.setattr(tensorboard.TensorBoardWriter, "add_result", lambda *_: None)
    unbroken(40)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(RandoriError, match="tensorboard" if with_board else "metrics.jsonl"):
            unbroken(40, "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 1 < len(metric_lines("full")) < 40
    finish("full", 40)
    assert_same_run("full", "unbroken")


def test_a_damaged_checkpoint_is_set_aside_and_its_iterations_are_done_again(caplog):
    unbroken(4, "damaged")
    Path("damaged/checkpoints/00000004/trainer.safetensors").write_text("oops")
    finish("damaged", 5)
    assert "00000004 is damaged: trainer.safetensors" in caplog.text
    assert Path("damaged/checkpoints/00000004.damaged/agent.json").exists()
    unbroken(5)
    assert_same_run("damaged", "unbroken")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("reward", RandoriError, "a reward of nan at its step 100"),
        (
            "observation",
            RandoriError,
            r"an observation that is not finite, \[inf\], at its step 100",
        ),
        ("raise", ZeroDivisionError, "the simulator broke"),
    ],
)
def test_a_fault_at_step_100_stops_there_and_the_saved_run_is_clean(trainer, fault, error, message):
    env, config = Faulty(fault), {"rollout": 16, "schedule_steps": 1000}
    with pytest.raises(error, match=message):
        trainer(env, config).fit(1000)
    assert env.total == 100
    trainer(Faulty(None), config).fit(96)
    assert checkpoints("run-0") == [6]
    first, second = (Path(f"run-{n}/checkpoints/00000006/agent.safetensors") for n in (0, 1))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("env", "config"),
    [
        ("pendulum", {"lr": 1e30}),
        ("pendulum", {"lr": 1e4, "epochs": 1}),  # The harm is done by the last step.
        ("cartpole", {"lr": 1e38, "epochs": 1}),
    ],
)
def test_a_diverged_update_is_never_saved(trainer, env, config):
    with trainer(env) as first:
        first.train()
    with Trainer.resume("run-0", config) as second:
        with pytest.raises(RandoriError, match="diverged"):
            second.train()
        with pytest.raises(RandoriError, match=r"Trainer\.resume"):
            second.save()
    assert checkpoints("run-0") == [1]
