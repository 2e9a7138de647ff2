"""An algorithm with a new kind of agent needs nothing but `randori` and `randori.toolkit`."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import randori
from randori import Trainer, UsageError

SOURCE = Path(__file__).with_name("tabular_q.py")
SETTINGS = {"envs": 4, "rollout": 25}


def begin(source, out, **options):
    return Trainer(f"{source}:TABULAR_Q", f"{source}:Corridor", SETTINGS, out=out, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return shutil.copy(SOURCE, tmp_path_factory.mktemp("code"))


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    with begin(source, tmp_path_factory.mktemp("runs") / "run") as trainer:
        trainer.fit(iterations=20)
    return trainer.run


def test_the_example_imports_only_public_modules():
    nodes = list(ast.walk(ast.parse(SOURCE.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert modules == {"numpy", "gymnasium.spaces", "randori", "randori.toolkit"}


def test_it_learns_the_true_values(run):
    agent = randori.load(run, trust_code=True)
    assert [agent.value(cell) for cell in range(3)] == pytest.approx([0.81, 0.9, 1], abs=1e-3)
    assert agent.act(0) == (1, None)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(source, tmp_path):
    with begin(source, tmp_path / "unbroken") as unbroken:
        expected = unbroken.fit(iterations=3)
    with begin(source, tmp_path / "broken") as broken:
        broken.fit(iterations=1)
        early = broken.agent.q_values
    with Trainer.resume(tmp_path / "broken") as resumed:
        result = resumed.fit(iterations=3)
    assert not np.array_equal(early, resumed.agent.q_values)
    np.testing.assert_array_equal(resumed.agent.q_values, unbroken.agent.q_values)
    for key in ("steps", "episodes", "return_mean"):
        assert result[key] == expected[key]


@pytest.mark.slow
def test_a_new_process_loads_and_evaluates_it(source, run, tmp_path):
    script = (
        "import sys, randori\n"
        "agent = randori.load(sys.argv[1], trust_code=True)\n"
        "result = randori.evaluate(sys.argv[2], agent, episodes=4)\n"
        "print(type(agent).__name__, result.return_mean, result.length_mean)"
    )
    command = [sys.executable, "-c", script, str(run), f"{source}:Corridor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["QTable", "1.0", "3.0"], done.stderr


def test_loading_it_needs_trust(run):
    with pytest.raises(UsageError, match=r"tabular_q\.py:QTable.*trust_code=True"):
        randori.load(run)


def test_it_starts_another_run_of_its_own_algorithm(source, run, tmp_path):
    with begin(source, tmp_path / "next", init=run, trust_code=True) as trainer:
        assert trainer.agent.value(2) == pytest.approx(1, abs=1e-3)


def test_an_agent_of_another_kind_cannot_start_its_run(source, tmp_path):
    with Trainer("ppo", f"{source}:Corridor", SETTINGS, out=tmp_path / "ppo") as other:
        agent = other.agent
    with pytest.raises(UsageError, match="needs a QTable"):
        begin(source, tmp_path / "next", init=agent)


def test_a_method_that_it_lacks_is_named(run):
    with pytest.raises(UsageError, match=r"QTable has no probabilities\(\)"):
        randori.load(run, trust_code=True).probabilities(0)
