"""The private Ray, from outside the process that starts it."""

import contextlib
import ipaddress
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import fake_failing_env
import psutil
import pytest
from fake_failing_env import eventually, is_alive, players, tell
from helpers import checkpoints, run, start, wait_for

import randori

pytestmark = pytest.mark.xdist_group("private")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    return tmp_path / "home"


def confined(process):
    """The processes under `process` and Ray's folder, once they are seen to keep to loopback."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    sockets = []
    for each in [psutil.Process(process.pid), *descendants]:
        with contextlib.suppress(psutil.NoSuchProcess):  # Some last only a moment.
            sockets += each.net_connections()
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 4
    for end in (end for each in sockets for end in (each.laddr, each.raddr) if end):
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback
    variables = descendants[0].environ()
    assert Path(variables["HOME"], "ray_bootstrap_config.yaml").is_file()
    assert variables["RAY_USAGE_STATS_ENABLED"] == "0"
    return [each.pid for each in descendants], Path(variables["RAY_TMPDIR"])


@pytest.mark.slow
def test_it_listens_only_on_loopback_and_ctrl_c_saves_and_leaves_nothing(tmp_path, home):
    flags = "--env-arg", f"folder={tmp_path}", "--out", "run", "--set", "checkpoint_seconds=0"
    flags += "--set", "envs=1"
    # More CPUs than the machine has.
    flags += "--workers", 1, "--cluster", f"worker_cpus={os.cpu_count() + 1}"
    driver = start("train", "ppo", f"{fake_failing_env.__file__}:Unruly", *flags)
    wait_for(lambda: Path("run/checkpoints").is_dir() and checkpoints("run"), driver)
    descendants, folder = confined(driver)
    (worker,) = players(tmp_path)
    assert worker in descendants
    assert (tmp_path / f"{worker}.pid").read_text() == str(home)

    tell(tmp_path, worker, "hang")
    driver.send_signal(signal.SIGINT)
    said = driver.communicate()[1]
    assert ("The run is saved" in said, "raylet" in said) == (True, False)
    assert driver.returncode == 130
    assert (list(filter(is_alive, descendants)), folder.exists()) == ([], False)
    assert list(home.iterdir()) == []


@pytest.mark.slow
def test_workers_are_forks_and_the_raylet_keeps_its_agents_and_its_death_is_reported(tmp_path):
    flags = "--env-arg", f"folder={tmp_path}", "--out", "run", "--set", "checkpoint_seconds=0"
    flags += "--set", "envs=1", "--workers", 1
    driver = start("train", "ppo", f"{fake_failing_env.__file__}:Unruly", *flags)
    wait_for(lambda: Path("run/checkpoints").is_dir() and checkpoints("run"), driver)
    descendants, folder = confined(driver)
    (worker,) = players(tmp_path)
    assert "fork_server.py" in psutil.Process(worker).parent().cmdline()[2]
    (raylet,) = (each for each in map(psutil.Process, descendants) if each.name() == "raylet")
    # It would end itself ten seconds after it had lost this one.
    assert any("-S" in each.cmdline() for each in raylet.children())

    raylet.kill()
    assert "Ray's raylet died" in driver.communicate(timeout=120)[1]
    eventually(lambda: not any(map(is_alive, descendants)) and not folder.exists())


@pytest.mark.slow
def test_ctrl_c_saves_a_run_of_several_learners_and_leaves_nothing():
    flags = "--cluster", "learners=2", "--out", "run", "--set", "checkpoint_seconds=0"
    driver = start("train", "ppo", "cartpole", "--steps", "1e9", *flags)
    wait_for(lambda: Path("run/checkpoints").is_dir() and checkpoints("run"), driver)
    descendants, folder = confined(driver)
    driver.send_signal(signal.SIGINT)
    assert "The run is saved" in driver.communicate(timeout=120)[1]
    assert (driver.returncode, any(map(is_alive, descendants)), folder.exists()) == (
        130,
        False,
        False,
    )
    logged = len(Path("run/metrics.jsonl").read_text().splitlines())
    with randori.Trainer.resume("run", cluster={"learners": 1}) as trainer:
        assert trainer.train()["iteration"] == logged + 1


@pytest.mark.slow
def test_one_that_a_queue_starts_runs_a_larger_trial_and_ends_with_its_killed_owner(home):
    script = """
import json, os, pathlib, ray, randori  # Ray is imported first, and so has read its variables.
queue = randori.Queue()
ray.remote(lambda q: q.put(os.environ["HOME"])).remote(queue)
print(queue.get(), os.environ["HOME"], "RAY_AUTH_TOKEN" in os.environ, flush=True)
input()
from ray import tune
options = {"workers": 1, "cluster": {"worker_cpus": os.cpu_count()}}  # More than it declares.
trial = randori.trainable("ppo", "cartpole", steps=1, **options)
(result,) = tune.Tuner(trial, run_config=tune.RunConfig(storage_path=os.getcwd())).fit()
record = json.loads(pathlib.Path(result.checkpoint.path, "run.json").read_text())
print("\\nOUTCOME", result.metrics["healthy_workers"], record["on_cluster"], flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        try:
            assert owner.stdout.readline().split() == [str(home), str(home), "False"]
            descendants, folder = confined(owner)
            print(file=owner.stdin, flush=True)
            outcome = next(line for line in owner.stdout if line.startswith("OUTCOME"))
            assert outcome.split() == ["OUTCOME", "1", "False"]
            descendants += [each.pid for each in psutil.Process(owner.pid).children(recursive=True)]
        finally:
            owner.kill()
    eventually(lambda: not any(map(is_alive, descendants)) and not folder.exists())


@pytest.mark.slow
def test_no_workers_never_imports_ray_and_workers_without_it_say_what_to_install():
    script = """
import sys, randori
from randori import *
with Trainer("impala", "tictactoe", {"envs": 2}) as trainer:
    trainer.train()
arena("tictactoe", [trainer.run, "random"], games=2)
assert "ray" not in sys.modules
sys.modules["ray"] = None
evaluate("cartpole", "random", workers=1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.strip().endswith('Run: pip install "randori[ray]"')


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--address 127.0.0.1:1", "Give --workers"),
        ("--cluster retries=1", "Give --workers"),
        ("--workers 1 --address ray://127.0.0.1:10001", "HOST:PORT"),
        ("--workers 1 --address 127.0.0.1", "HOST:PORT"),
        ("--workers 10000", "10,000 workers would take"),
        ("--workers 1 --cluster worker_gpu=1", "Did you mean 'worker_gpus'"),
        ("--workers 1 --cluster worker_gpus=1.5", "a whole number, or a fraction"),
        ("--workers 1 --cluster hang_seconds=0", "`hang_seconds` cannot be 0"),
        ("--workers 1 --cluster inference_gpus=1", "Set `inference`"),
        ("--workers 2 --cluster metrics_workers=2", "workers 0 to 1"),
        ("--workers 1 --cluster files=absent", "no such file"),
    ],
)
def test_a_bad_placement_is_refused_before_anything_starts(flags, message):
    done = run(f"train ppo cartpole --out run {flags}")
    assert (done.exit_code, Path("run").exists()) == (2, False)
    assert message in done.stderr


@pytest.mark.parametrize(("listens", "message"), [(False, "Nothing answers"), (True, "No Ray")])
@pytest.mark.slow
def test_an_address_with_no_ray_is_an_error_and_not_a_hang(monkeypatch, listens, message):
    monkeypatch.setattr("randori.distributed.cluster._JOIN_SECONDS", 1)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        done = run(f"eval cartpole random --workers 1 --address {address}")
    assert done.exit_code == 2
    assert message in done.stderr


def test_what_cannot_reach_a_worker_is_refused_before_ray_starts(trainer, tmp_path):
    with pytest.raises(randori.UsageError, match="not an instance"):
        trainer(fake_failing_env.Unruly(tmp_path), workers=1)
    with socket.socket() as held, pytest.raises(randori.UsageError, match="cannot be sent"):
        trainer(lambda: held and fake_failing_env.Unruly(tmp_path), workers=1)
    with pytest.raises(randori.UsageError, match="no terminal"):
        randori.arena("rps", ["human", "random"], workers=1)
    with pytest.raises(randori.UsageError, match="would take"):
        trainer(config={"envs": 1000, "rollout": 1000}, workers=100)
    with Path("large").open("wb") as file:
        file.truncate(65 * 2**20)
    with pytest.raises(randori.UsageError, match="64 MiB"):
        trainer(workers=1, cluster={"files": ["large"]})
