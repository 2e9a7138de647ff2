import gymnasium

from randori.registry import environments

PACKAGE = """
import gymnasium

def register_envs():
    gymnasium.register("Arcade/Pole-v0", gymnasium.spec("CartPole-v1").entry_point)
"""


def test_an_id_is_found_through_its_packages_entry_point(tmp_path, monkeypatch):
    (tmp_path / "arcade_plugin.py").write_text(PACKAGE)
    (info := tmp_path / "arcade-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: arcade\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[gymnasium.envs]\nArcade = arcade_plugin:register_envs")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        with environments.opened("Arcade/Pole-v0", 2, {}) as env:
            assert env.layout.groups[0].observation_space.shape == (4,)
    finally:
        gymnasium.registry.pop("Arcade/Pole-v0", None)
