import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import psutil
import pytest
from fake_failing_env import eventually, is_alive
from helpers import wait_for

import randori
from randori.base import user_code
from randori.base.code_bundle import CodeBundle
from randori.envs.adapters import subprocess_env
from randori.envs.adapters.env_process import EnvProcess, StepSlice
from randori.envs.adapters.subprocess_env import SubprocessEnv
from randori.maths.rng import spawn
from randori.registry import environments
from randori.registry.side_effects import has_no_side_effects

SPREAD = "pettingzoo:mpe2:mpe/simple_spread-v4"
WALK = """
import os, sys, time, gymnasium, numpy as np
from gymnasium.spaces import Box, Dict, Discrete

unflushed = []

class Walk(gymnasium.Env):
    observation_space = Dict({"at": Box(-np.inf, np.inf, (2,)), "time": Discrete(9)})
    action_space, pace, episodes = Discrete(3), 1.0, 0

    def __init__(self, fault=None, shared=False, sleep=0.0):
        self.fault, self.shared, self.sleep = fault, shared, sleep
        self.remote = not {"torch", "pytest"} & sys.modules.keys()

    def set_parameters(self, pace):
        self.pace = pace

    def seen(self):
        mask = self.np_random.permutation(3) > 0
        info = {"action_mask": mask, "pid": os.getpid(), "ray": "ray" in sys.modules}
        return {"at": self.at.astype("f4"), "time": self.time}, info | {"light": self.remote}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.at, self.time = self.np_random.normal(size=2) + [self.episodes, 0], 0
        return self.seen()

    def step(self, action):
        time.sleep(self.sleep)
        if self.remote and self.fault:
            open("pid", "w").write(str(os.getpid()))
            exec(self.fault)
        self.at += self.pace * (action - 1) + self.shared * np.random.normal()
        self.time += 1
        observation, info = self.seen()
        return observation, float(self.at[0]), bool(self.at[1] > 2), self.time == 8, info

    def close(self):
        unflushed.append(open(f"closed-{os.getpid()}", "w"))
        unflushed[-1].write("done")
"""


@pytest.fixture
def walk(tmp_path):
    (tmp_path / "walk.py").write_text(WALK)
    return f"{tmp_path}/walk.py:Walk"


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(subprocess_env, "_START_AFTER_SECONDS", 0)
    monkeypatch.setattr(subprocess_env, "_MESSAGE_SECONDS", 1e-9)
    monkeypatch.setattr(subprocess_env, "cores", lambda: 2)


@contextlib.contextmanager
def plain_and_subprocess_envs(env, processes, **arguments):
    opener = functools.partial(environments.opened, env, 5, arguments)
    bundle = CodeBundle.pack(functools.partial(environments.opened_in_subprocess, env, arguments))
    with (
        opener() as plain,
        opener() as local,
        contextlib.closing(SubprocessEnv(local, lambda: bundle, {}, processes)) as shared,
    ):
        yield plain, shared


def step_both(plain, shared, steps):
    """Step both, and yield after each step."""
    rng = np.random.default_rng(0)
    for _ in steps:
        groups = plain.layout.groups
        actions = [rng.integers(3, size=(5, len(group.seats))) for group in groups]
        known, found = plain.step(actions), shared.step(actions)
        assert StepSlice(found, slice(None)).read() == StepSlice(known, slice(None)).read()
        assert [each.keys() for each in found.infos] == [each.keys() for each in known.infos]
        yield found


def env_processes():
    children = psutil.Process().children()
    return [
        p for p in children if p.status() != "zombie" and EnvProcess.__module__ in str(p.cmdline())
    ]


@pytest.mark.slow
def test_copies_in_other_processes_play_as_they_would_here_and_are_closed(walk):
    with plain_and_subprocess_envs(walk, 3) as (plain, shared):
        for env in (plain, shared):
            env.adjust({"pace": 0.5})
            env.reset(spawn(0, 5))
        *_, step = step_both(plain, shared, range(40))
        pids = [int(info["pid"]) for info in step.infos]
        assert [pids.index(pid) for pid in pids] == [0, 0, 2, 2, 4]
        assert (pids[0], step.infos[4]["light"], step.infos[4]["ray"]) == (os.getpid(), 1, 0)
        for env in (plain, shared):
            env.adjust({"pace": 2.0})
            env.pause(np.arange(5) == 2)
            env.stop_restarting()
        assert not list(step_both(plain, shared, range(9)))[-1].acting.any()
    assert not env_processes()
    assert {path.name for path in Path().glob("closed-*")} == {f"closed-{pid}" for pid in pids}
    assert Path(f"closed-{pids[-1]}").read_text() == "done"


@pytest.mark.slow
def test_a_game_and_its_global_state_move_in_mid_play_without_a_trace(eager):
    with plain_and_subprocess_envs(SPREAD, None) as (plain, shared):
        for env in (plain, shared):
            env.reveal()
            env.reset(spawn(0, 5))
        assert any(shared.processes == 2 for _ in step_both(plain, shared, range(50_000)))
        assert list(step_both(plain, shared, range(60)))[-1].states.all(axis=0).any()


@pytest.mark.slow
@pytest.mark.parametrize("flaw", [{"shared": True}, {"fault": "os._exit(3)"}])
def test_by_default_an_environment_that_plays_otherwise_elsewhere_stays_here(walk, eager, flaw):
    with plain_and_subprocess_envs(walk, None, sleep=1e-3, **flaw) as (_, shared):
        shared.reset(spawn(0, 5))
        started = False
        while (running := bool(env_processes())) or not started:
            started |= running
            step = shared.step([np.ones((5, 1), int)])
            assert {info["pid"] for info in step.infos} == {os.getpid()}
        assert shared.processes == 1


def test_quick_steps_start_no_process(monkeypatch):
    monkeypatch.setattr(subprocess_env, "_START_AFTER_SECONDS", 0)
    monkeypatch.setattr(subprocess_env, "_MESSAGE_SECONDS", 10)
    with plain_and_subprocess_envs("CartPole-v1", None) as (_, shared):
        shared.reset(spawn(0, 5))
        for _ in range(50):
            shared.step([np.ones((5, 1), int)])
        assert not env_processes()


def test_steps_that_another_process_would_hardly_shorten_start_none(monkeypatch):
    clock = itertools.count(0, 2.1 * subprocess_env._MESSAGE_SECONDS)
    monkeypatch.setattr(subprocess_env, "time", mock.Mock(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(subprocess_env, "cores", lambda: 2)
    with plain_and_subprocess_envs("CartPole-v1", None) as (_, shared):
        shared.reset(spawn(0, 5))
        for _ in range(2000):
            shared.step([np.ones((5, 1), int)])
        assert not env_processes()


@pytest.mark.parametrize(("later_seconds", "max_backlog"), [(0, 10**6), (2, 500)])
def test_steps_stop_being_recorded_when_no_process_will_start(
    monkeypatch, later_seconds, max_backlog
):
    lengths = np.multiply([3] * 40 + [later_seconds] * 2000, subprocess_env._MESSAGE_SECONDS)
    clock = itertools.accumulate(lengths)
    monkeypatch.setattr(subprocess_env, "time", mock.Mock(perf_counter=lambda: next(clock)))
    monkeypatch.setattr(subprocess_env, "cores", lambda: 2)
    monkeypatch.setattr(subprocess_env, "_MAX_BACKLOG", max_backlog)
    with plain_and_subprocess_envs("CartPole-v1", None) as (_, shared):
        shared.reset(spawn(0, 5))
        is_recording = []
        for _ in range(1000):
            shared.step([np.ones((5, 1), int)])
            is_recording.append(bool(shared._pending))
    assert (is_recording[100], is_recording[-1]) == (True, False)


@pytest.mark.parametrize("algorithm", ["ppo", "qmix"])
@pytest.mark.slow
def test_a_run_and_its_resume_have_the_same_weights_in_any_number_of_processes(
    trainer, walk, algorithm
):
    env, own = (walk, {}) if algorithm == "ppo" else (SPREAD, {"replay_fill": 100})
    found = []
    for processes in (1, 2):
        with trainer(env, {"env_processes": processes, "envs": 4} | own, algorithm) as training:
            run = training.fit(steps=128)["run"]
        with randori.Trainer.resume(run) as resumed:
            assert resumed.fit(steps=256)["updates"] > 0
            assert len(env_processes()) == processes - 1
        found.append(randori.load(run).state())
    np.testing.assert_equal(*found)


WRAPPED = """
import gymnasium
class Own(gymnasium.Wrapper): ...
def plain(): return gymnasium.make("CartPole-v1").unwrapped
gymnasium.register("Wrapped-v0", lambda: Own(plain()))
gymnasium.register("Made-v0", plain)
POLE = "gymnasium.envs.classic_control:CartPoleEnv"
gymnasium.register("Given-v0", POLE, kwargs={"sutton_barto_reward": plain})
"""


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "mine.py:plain", "Wrapped-v0", "Made-v0", "Given-v0"]
)
def test_by_default_no_code_of_the_users_moves_and_the_run_says_how(
    trainer, eager, monkeypatch, caplog, env
):
    Path("mine.py").write_text(WRAPPED)
    monkeypatch.setattr(subprocess_env, "_HINT_SECONDS", 0)
    monkeypatch.setattr("randori.distributed.cluster.is_connected", lambda: False)
    with mock.patch.dict(gymnasium.registry):
        user_code.find("mine.py:plain")
        trainer(env, {"envs": 2}).fit(iterations=2)
    moves = env == "CartPole-v1"
    assert (len(env_processes()), caplog.text.count("`env_processes=2`")) == (moves, not moves)


def test_an_argument_that_is_not_data_makes_an_environment_the_users():
    assert has_no_side_effects("CartPole-v1", {"gains": [1.0, np.inf]}, [])
    assert not has_no_side_effects("CartPole-v1", {"gains": [1.0, print]}, [])


@pytest.mark.slow
def test_a_file_that_is_edited_in_mid_run_stays_the_same_in_every_process(trainer, walk):
    def edit(control):
        Path("walk.py").write_text(WALK.replace('"pid": os.getpid()', '"edited": 1'))

    stages = [{"until_steps": 64}, {"envs": 6}]
    training = trainer(walk, {"env_processes": 2, "envs": 4, "stages": stages}, callback=edit)
    info = training.fit(iterations=3)["info"]
    assert (info["pid"]["count"], info["light"]["mean"], "edited" in info) == (96, 0.5, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise KeyError('lost')", KeyError, r"(?s)lost.*walk\.py"),
        ("os._exit(3)", randori.RandoriError, "exited with status 3"),
    ],
)
def test_a_failure_elsewhere_gives_its_cause_and_is_no_episodes_end(
    trainer, walk, fault, kind, words
):
    arguments = {"fault": f"if not os.path.exists('mended'): {fault}"}
    training = trainer(walk, {"env_processes": 2, "envs": 4}, env_args=arguments)
    with pytest.raises(kind, match=words):
        training.train()
    assert not env_processes()
    Path("mended").touch()
    result = training.train()
    assert (result["iteration"], result["steps"], len(env_processes())) == (1, 64, 1)


@pytest.mark.slow
def test_processes_that_start_again_have_every_adjustment_and_no_default_timeout(walk):
    socket.setdefaulttimeout(30)
    try:
        with plain_and_subprocess_envs(walk, 2) as (_, shared):
            shared.reset(spawn(0, 5))
            shared.adjust({"pace": 0.5})
            shared.close()
            step = shared.reset(spawn(1, 5))
            before = step.observations[0]["at"][4, 0, 0]
            time.sleep(0.05)  # So that the child has gone to sleep on its socket.
            step = shared.step([np.full((5, 1), 2)])
            assert step.rewards[4, 0] == pytest.approx(before + 0.5)
            assert shared.processes == 2
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.slow
def test_a_process_whose_spaces_differ_is_refused(trainer, walk):
    swap = "Walk.observation_space = Dict(at=Box(-9, 9, (3,)), time=Discrete(9))"
    Path("walk.py").write_text(f"{WALK}if Walk().remote: {swap}")
    with pytest.raises(randori.UsageError, match="different agents or spaces in a subprocess"):
        trainer(walk, {"env_processes": 2, "envs": 4}).train()


HUNG = "time.sleep(999)"
WITHOUT_A_TRAINER = f"""
import functools, sys, numpy as np
from randori.base.code_bundle import CodeBundle
from {SubprocessEnv.__module__} import SubprocessEnv
from {environments.__name__} import {environments.opened.__name__} as opened
from {environments.__name__} import {environments.opened_in_subprocess.__name__} as opened_elsewhere
sys.modules["pytest"] = None  # So that the copy in this process does not hang.
arguments = dict(fault={HUNG!r})
with opened(sys.argv[1], 2, arguments) as local:
    bundle = CodeBundle.pack(functools.partial(opened_elsewhere, sys.argv[1], arguments))
    env = SubprocessEnv(local, lambda: bundle, dict(), 2)
    env.reset(np.arange(2, dtype=np.uint64))
    env.step([np.ones((2, 1), int)])
"""


def pid_once_hung(parent):
    wait_for(lambda: Path("pid").exists() and Path("pid").read_text(), parent)
    return int(Path("pid").read_text())


@pytest.mark.slow
def test_ctrl_c_ends_the_trainer_and_its_hung_process(walk):
    command = [sys.executable, "-m", "randori", "train", "ppo", walk, "--set", "env_processes=2"]
    with subprocess.Popen([*command, "--env-arg", f"fault={HUNG}"]) as parent:
        hung = pid_once_hung(parent)
        parent.send_signal(signal.SIGINT)
        assert parent.wait(60) == 130
    eventually(lambda: not is_alive(hung))


@pytest.mark.slow
def test_a_hung_process_does_not_outlive_a_killed_parent(walk):
    with subprocess.Popen([sys.executable, "-c", WITHOUT_A_TRAINER, walk]) as parent:
        hung = pid_once_hung(parent)
        parent.kill()
    eventually(lambda: not is_alive(hung))


@pytest.mark.parametrize("env", ["cartpole", "openspiel:negotiation"])
def test_an_environment_that_cannot_use_subprocesses_says_so(trainer, env):
    with pytest.raises(randori.UsageError, match="`env_processes` is for Gymnasium"):
        trainer(env, {"env_processes": 2})
