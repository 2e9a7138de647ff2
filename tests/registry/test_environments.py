import sys
from pathlib import Path

import gymnasium
import pytest
from fake_envs import Counter

import randori
from randori import UsageError
from randori.envs.adapters.gym import GymCopies
from randori.registry.environments import opened

USER_FILE = """
from dataclasses import dataclass
from {neighbour} import LENGTH
from fake_envs import Counter

@dataclass
class Options:
    length: "int"

def make(extra=0):
    return Counter(Options(LENGTH + extra).length)
"""


def length(env, **env_args):
    return randori.evaluate(env, "random", episodes=3, env_args=env_args).length_mean


@pytest.fixture(autouse=True)
def _with_its_own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_users_file_takes_arguments_and_imports_its_neighbours():
    Path("my envs").mkdir()
    Path("my envs/constants_of_mine.py").write_text("LENGTH = 4")
    Path("my envs/random.py").write_text(USER_FILE.format(neighbour="constants_of_mine"))
    assert length("my envs/random.py:make", extra=2) == 6
    assert hasattr(sys.modules["random"], "randint")


def test_a_file_inside_a_package_can_use_relative_imports():
    Path("package_of_mine").mkdir()
    Path("package_of_mine/__init__.py").write_text("LENGTH = 5")
    Path("package_of_mine/env.py").write_text(USER_FILE.format(neighbour="."))
    assert length("package_of_mine/env.py:make") == 5


def test_a_gymnasium_id_is_gymnasiums_own_environment_and_takes_arguments():
    with opened("CartPole-v1", 2, {}) as env:
        assert isinstance(env, GymCopies)
    assert length("Pendulum-v1", max_episode_steps=7, g=1.0) == 7


def test_a_factory_with_num_envs_is_asked_for_the_whole_batch():
    def make(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="sync")

    with opened(make, 5, {}) as env:
        assert env.copies == 5
    assert env._env.closed


def test_a_factory_must_make_a_new_environment_each_time():
    env = Counter()
    with pytest.raises(UsageError, match="one environment twice"):
        length(lambda: env)


def test_a_bug_inside_a_constructor_is_not_taken_for_a_bad_argument():
    with pytest.raises(TypeError, match="has no len"):
        length(lambda size: len(size), size=3)


def test_a_missing_extra_comes_with_its_install_command(monkeypatch):
    for name in [name for name in sys.modules if "box2d" in name]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("Box2D", "ale_py"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError, match=r'pip install "gymnasium\[box2d\]"'):
        length("LunarLander-v3")
    with pytest.raises(UsageError, match=r'pip install "gymnasium\[atari\]"'):
        length("ale_py:ALE/Pong-v5")
