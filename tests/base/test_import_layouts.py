"""The layouts of a project in which the user's code is found."""

import importlib.util
import os
import sys

import gymnasium
import pytest

import randori
from randori.base import user_code
from randori.registry import env_ids, environments
from randori.training import code_digest

MAKE = "\nimport gymnasium\ndef make(): return gymnasium.make('CartPole-v1', max_episode_steps=N)\n"
REGISTER = (
    "import gymnasium\nfor name in ('Mine-v0', 'Other'): gymnasium.register(name, "
    "'gymnasium.envs.classic_control:CartPoleEnv', max_episode_steps=3)"
)
FILES = {
    "package/__init__.py": "",
    "package/helper.py": "N = 1",
    "package/logging.py": "raise RuntimeError",
    "package/bare.py": "from helper import N" + MAKE,
    "package/dotted.py": "import logging\nfrom package.helper import N" + MAKE,
    "package/util/value.py": "N = 5",
    "package/namespace.py": "from util.value import N" + MAKE,
    "package/only_by_call.py": "N = 6",
    "package/dynamic.py": "import importlib\nN = importlib.import_module('only_by_call').N" + MAKE,
    "package/core/__init__.py": "",
    "package/core/first.py": "from core.second import N",
    "package/core/second.py": "N = 7",
    "package/nested.py": "from core.first import N" + MAKE,
    "broken/__init__.py": "import not_installed",
    "broken/alone.py": "N = 3" + MAKE,
    "broken/absolute.py": "from broken.alone import make",
    "broken/with_dots.py": "from .alone import make",
    "constants_of_mine.py": "N = 3",
    "plain/helper.py": "N = 2",
    "plain/ray.py": "cast = 4",
    "plain/go_between.py": "import ray\nN = ray.cast",
    "plain/beside.py": "from helper import N" + MAKE,
    "plain/working.py": "from constants_of_mine import N" + MAKE,
    "plain/relative.py": "from .helper import N" + MAKE,
    "plain/hiding.py": "from ray import cast as N" + MAKE,
    "plain/hiding_further.py": "from go_between import N" + MAKE,
    "plain/players.py": "def left(observation): return 0",
    "my_ids.py": REGISTER,
}
LENGTHS = {
    "package/bare.py:make": 1,
    "package/dotted.py:make": 1,
    "package.dotted:make": 1,
    "package/namespace.py:make": 5,
    "package/dynamic.py:make": 6,
    "package/nested.py:make": 7,
    "broken/alone.py:make": 3,
    "plain/beside.py:make": 2,
    "plain/working.py:make": 3,
    "plain/relative.py:make": 2,
    "plain.relative:make": 2,
    "plain/hiding.py:make": 4,
    "plain/hiding_further.py:make": 4,
    "my_ids:Mine-v0": 3,
    "my_ids:Other": 3,
    "my_ids.py:Mine-v0": 3,
}


def forget(folder):
    """Be like a new process."""
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(folder))]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.startswith(str(folder)) or name in ("plain", "util"):
            del sys.modules[name]
    for name in ("Mine-v0", "Other"):
        gymnasium.registry.pop(name, None)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    forget(tmp_path)


def length_of(env, player="random"):
    return randori.evaluate(env, player, episodes=1).length_mean


@pytest.mark.parametrize(("env", "length"), LENGTHS.items())
def test_each_layout_is_found(env, length):
    assert length_of(env, "plain.players:left") == length


@pytest.mark.slow
def test_each_folder_keeps_its_own_neighbours():
    assert {env: length_of(env) for env in LENGTHS} == LENGTHS


def test_a_neighbour_hides_no_package_from_anyone_else(project):
    user_code.find("plain/hiding.py:make")
    assert not importlib.util.find_spec("ray").origin.startswith(str(project))


def test_an_installed_module_can_be_named():
    with environments.opened("gymnasium.envs.classic_control:CartPoleEnv", 2, {}) as batched:
        assert batched.copies == 2


@pytest.mark.parametrize("file", ["absolute", "with_dots"])
def test_a_file_that_needs_its_broken_package_gets_the_packages_error(file):
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        user_code.find(f"broken/{file}.py:make")


def test_a_missing_module_is_named():
    with pytest.raises(randori.UsageError, match=r"no module `nowhere\.at_all`"):
        length_of("CartPole-v1", "nowhere.at_all:play")


def test_a_module_is_code_that_needs_trust_and_whose_edits_show(project):
    assert env_ids.names_code("package.dotted:make")
    before = code_digest.of("package.dotted:make")
    (project / "package/dotted.py").write_text("N = 9" + MAKE)
    assert code_digest.of("package.dotted:make") not in (None, before)


@pytest.mark.parametrize("env", ["plain/working.py:make", "package.dotted:make", "my_ids:Mine-v0"])
def test_a_run_resumes_from_another_folder(env, project):
    settings = {"envs": 2, "rollout": 8, "hidden": [4]}
    with randori.Trainer("pg", env, settings, out="run") as trainer:
        trainer.fit(steps=16)
    forget(project)
    os.chdir(project.parent)
    with randori.Trainer.resume(project / "run") as trainer:
        assert trainer.fit(steps=32)["length_mean"] == LENGTHS[env]
