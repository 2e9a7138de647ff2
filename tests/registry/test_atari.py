import gymnasium
import pytest

from randori.envs.adapters.atari import EMULATOR
from randori.registry import environments
from randori.registry.algorithms import find_algorithm
from randori.registry.configs import league_preset_for, preset_for


def settings_for(algorithm, env, env_args=None):
    return find_algorithm(algorithm).settings.parse(preset_for(algorithm, env, env_args))


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "pg", "mappo", "bc", "qmix", "muzero"])
@pytest.mark.parametrize("env", ["ALE/Pong-v5", "ALE/Pong", "ale_py:PongNoFrameskip-v4"])
def test_every_id_has_the_usual_frames_in_every_algorithm(algorithm, env):
    settings = settings_for(algorithm, env)
    assert (settings.frames, settings.image_size, settings.greyscale) == (4, 84, True)


def test_ram_is_read_by_hidden_layers():
    settings = settings_for("ppo", "ALE/Pong-v5", {"obs_type": "ram"})
    assert (settings.hidden, settings.image_size, settings.max_reward) == ((64, 64), None, 1)


def test_a_game_is_known_by_its_emulator_and_not_its_name(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec
    cartpole = gymnasium.spec("CartPole-v1").entry_point
    monkeypatch.setitem(gymnasium.registry, "SALE/Shop-v0", spec("SALE/Shop-v0", cartpole))
    bats = spec("Bats-v0", EMULATOR, kwargs={"game": "pong", "frameskip": 1})
    monkeypatch.setitem(gymnasium.registry, "Bats-v0", bats)
    assert preset_for("ppo", "SALE/Shop-v0") == {}
    assert settings_for("impala", "Bats-v0").frames == 4
    with environments.opened("Bats-v0", 1, {"noop_max": 0}) as batched:
        assert batched.envs[0].step(0)[4]["episode_frame_number"] == 4


def test_a_league_finds_the_same_settings():
    assert league_preset_for("ppo", "ALE/Pong-v5") == preset_for("ppo", "ALE/Pong-v5")
