"""Simulators that hang in native code, use up the process's files, or change its folder."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from helpers import as_json, checkpoints

from randori.cli import fit
from randori.training.limits import Limits

SIMULATORS = """
import ctypes, os, resource, signal
import gymnasium, numpy as np
from randori.base import watchdog

watchdog.STUCK_SECONDS = 0.5


class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Base.steps += 1
        if Base.steps == 100:
            self.misbehave()
        return np.zeros(1, np.float32), 1.0, True, False, {}

    def close(self):
        Base.steps = 0  # Those of the copies that are tested first do not count.


class Hangs(Base):
    def misbehave(self):
        print("stuck", flush=True)
        c, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        c.pthread_mutex_lock(mutex), c.pthread_mutex_lock(mutex)


class Leaks(Base):
    def misbehave(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        while True:
            os.open(os.devnull, os.O_RDONLY)
"""


def train(simulator):
    Path("sims.py").write_text(SIMULATORS)
    command = f"-m randori train ppo sims.py:{simulator} --out run --set envs=2 --set rollout=16"
    return subprocess.Popen([sys.executable, *command.split()], stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_run_that_is_stuck_in_native_code_is_saved_and_ends_on_one_signal():
    with train("Hangs") as process:
        assert "stuck\n" in process.stderr
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 130
    assert checkpoints("run") == [3]


@pytest.mark.slow
def test_a_run_is_saved_when_the_simulator_has_taken_every_file_descriptor():
    with train("Leaks") as process:
        assert "Too many open files" in process.stderr.read()
        assert process.wait() == 1
    assert checkpoints("run") == [3]


class Moving(gymnasium.Wrapper):
    """Works in a folder of its own, as a simulator that loads a model may."""

    def __init__(self, folder):
        super().__init__(gymnasium.make("CartPole-v1"))
        os.chdir(folder)


@pytest.mark.slow
def test_paths_start_where_the_command_was_typed(tmp_path):
    (model := tmp_path / "model").mkdir()
    env = [f"{__file__}:Moving", "--env-arg", f"folder={model}"]
    for command in [
        ["train", "ppo", *env, "--out", "run", "--iterations", "1", "--set", "rollout=8"],
        ["train", "ppo", *env, "--init", "run", "--iterations", "1", "--set", "rollout=8"],
        ["resume", "run", "--iterations", "2"],
        ["eval", *env, "run", "random", "--episodes", "2", "--out", "results.csv"],
        ["record", *env, "run", "--episodes", "2", "--out", "games.jsonl"],
        ["report", "run", "--out", "report.html", "--episodes", "1"],
    ]:
        os.chdir(tmp_path)
        as_json(shlex.join(command))
    assert not list(model.iterdir())
    made = {"run", "runs", "results.csv", "games.jsonl", "report.html"}
    assert made <= {each.name for each in tmp_path.iterdir()}


def test_a_name_with_terminal_escapes_stays_text(trainer, capsys):
    result, _ = fit.fit(trainer(out="a\x1b[2Jb"), Limits(iterations=1))
    said = capsys.readouterr().err + fit.closing_line(result, None)
    assert said.count(r"a\x1b[2Jb") == 2
    assert "\x1b" not in said
