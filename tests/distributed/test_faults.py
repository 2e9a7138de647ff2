"""Faults on a real Ray with two nodes."""

import json
import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import fake_failing_env
import pytest
import ray
from fake_failing_env import Leaky, Unruly, eventually, players, tell
from helpers import checkpoints, metric_lines, run, start, wait_for

import randori

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("nodes")]

ENV = f"{fake_failing_env.__file__}:Unruly"
OWN = {
    "world.py": """
from pathlib import Path
from unittest import mock
from fake_failing_env import Unruly

class World(Unruly):
    def step(self, action):
        from imported_late import BONUS

        *outcome, info = super().step(action)
        return *outcome, {"bonus": BONUS + int(Path(__file__).with_name("map.txt").read_text())}
""",
    "imported_late.py": "BONUS = 40",
    "map.txt": "2",
    "json.py": """
import torch

class Net(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layer = torch.nn.Linear(1, outputs + 1)

    def forward(self, observations):
        both = self.layer(observations)
        return both[:, 1:], both[:, 0]
""",
}


def test_training_outlasts_each_fault_on_nodes_that_lack_the_users_files(
    trainer, nodes, tmp_path, caplog
):
    Path("own").mkdir()
    for name, text in OWN.items():
        Path("own", name).write_text(text)
    options = {"hang_seconds": 6, "files": "own/map.txt"}
    # The learner checks that a user's network agrees with the copy that acted, so a worker with
    # any weights or statistics but the latest would end the run.
    config = {"envs": 2, "network": "own/json.py:Net", "lr": 0.05}
    training = trainer(
        "own/world.py:World", config, workers=2, cluster=options, env_args={"folder": tmp_path}
    )
    training.train()

    def recovers(restarts, left):
        results = []

        def whole():
            time.sleep(0.2)
            results.append(training.train())
            return (
                results[-1]["worker_restarts"] >= restarts and results[-1]["healthy_workers"] == 2
            )

        eventually(whole)
        assert min(result["healthy_workers"] for result in results) <= left
        before = training.result["steps"]
        assert training.train()["steps"] == before + 64
        assert training.result["worker_restarts"] == restarts
        eventually(lambda: len(players(tmp_path)) == 2)
        assert training.result["info"]["bonus"]["mean"] == 42
        assert training.result["length_min"] == 5  # No crash was taken for an episode's end.

    os.kill(players(tmp_path)[0], signal.SIGKILL)
    recovers(1, left=1)
    assert "died, and is being replaced" in caplog.text

    tell(tmp_path, players(tmp_path)[0], "hang")
    recovers(2, left=1)
    assert "made no progress for 6 s" in caplog.text

    tell(tmp_path, players(tmp_path)[0], "raise")
    recovers(3, left=1)
    assert "raised an error (ZeroDivisionError: as ordered)" in caplog.text

    shutil.rmtree("own")
    (lost,) = nodes.worker_nodes
    nodes.add_node(num_cpus=4, num_gpus=1)  # Later tests share this Ray.
    nodes.remove_node(lost, allow_graceful=False)
    recovers(5, left=2)


def test_a_worker_that_always_fails_ends_the_run_with_its_traceback(tmp_path):
    tell(tmp_path, "all", "raise")
    done = run(f"train ppo {ENV} --env-arg folder={tmp_path} --workers 1 --cluster retries=1")
    assert done.exit_code == 1
    assert "Worker 0 failed 2 times in a row" in done.stderr
    assert 'raise ZeroDivisionError("as ordered")' in done.stderr
    assert len(list(tmp_path.glob("*.pid"))) == 2
    eventually(lambda: not players(tmp_path))


def test_a_simulator_that_never_lasts_a_whole_batch_still_fills_it(trainer):
    training = trainer(
        Leaky, {"envs": 1, "rollout": 10, "batch": 50}, workers=1, cluster={"retries": 1}
    )
    result = training.train()
    assert (result["steps"], result["worker_restarts"]) == (50, 1)


def test_impala_outlasts_a_worker_and_its_service_and_stops_at_a_bad_number(trainer, tmp_path):
    options = {"workers": 1, "cluster": {"inference": "cpu"}, "env_args": {"folder": tmp_path}}
    training = trainer(Unruly, {"envs": 2}, "impala", **options)
    training.train()
    (first,) = players(tmp_path)
    ray.kill(training._loop.setup.source._service.actor_pool.handles[0].actor)
    assert training.fit(iterations=10)["worker_restarts"] == 0
    os.kill(first, signal.SIGKILL)
    assert training.fit(iterations=20)["worker_restarts"] == 1
    assert players(tmp_path) not in ([], [first])
    tell(tmp_path, "all", "nan")
    with pytest.raises(randori.RandoriError, match="The environment gave a reward of nan"):
        training.fit(iterations=10_000)
    assert training.result["worker_restarts"] == 1


def test_a_job_that_keeps_killing_workers_is_reported_and_the_other_players_go_on():
    Path("mine.py").write_text("import os\ndef fatal(): os._exit(1)\ndef wrong(): return 7")
    line = "eval cartpole mine.py:wrong mine.py:fatal random --episodes 1 --json"
    found = json.loads(run(f"{line} --workers 1 --cluster retries=0").stdout)
    assert [each["player"] for each in found["results"]] == ["random"]
    wrong, fatal = (each["error"] for each in found["failures"])
    assert "7" in wrong
    assert "set aside" not in wrong
    assert "set aside after 1 attempt" in fatal


def test_a_killed_driver_leaves_no_worker_and_resumes_with_another_number(nodes, tmp_path):
    flags = "--set", "checkpoint_seconds=0", "--env-arg", f"folder={tmp_path}", "--out", "run"
    driver = start("train", "ppo", ENV, *flags, "--workers", 2, "--address", nodes.address)
    wait_for(
        lambda: Path("run/checkpoints").is_dir() and max(checkpoints("run"), default=0) > 1, driver
    )
    assert len(players(tmp_path)) == 2
    driver.kill()
    driver.communicate()
    eventually(lambda: not players(tmp_path))

    saved = checkpoints("run")[-1]
    with mock.patch.object(ray, "is_initialized", return_value=False):  # As in a new process.
        assert "Give its --address again" in run("resume run").stderr
    assert (
        run(f"resume run --workers 1 --address {nodes.address} --iterations {saved + 2}").exit_code
        == 0
    )
    assert run(f"resume run --workers 0 --iterations {saved + 3}").exit_code == 0
    lines = metric_lines("run")
    assert [line["healthy_workers"] for line in lines] == [2] * saved + [1, 1, 0]
    assert lines[-1]["steps"] == 1024 * (2 * saved + 3)
    assert len({line["return_mean"] for line in lines}) == len(lines)  # No episode came twice.
