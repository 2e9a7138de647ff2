import gymnasium
import pytest

import randori
from randori.envs.adapters.atari import EMULATOR
from randori.registry import environments


def settings_for(algorithm, env, env_args=None):
    config = {"envs": 1, "rollout": 8}
    with randori.Trainer(algorithm, env, config, env_args=env_args) as trainer:
        return trainer.config


def pong():
    return gymnasium.make("ale_py:ALE/Pong-v5")


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("ppo", "ALE/Pong"), ("impala", "ale_py:PongNoFrameskip-v4"), ("pg", pong), ("muzero", pong)],
)
@pytest.mark.slow
def test_the_emulators_screen_has_the_usual_frames_however_it_was_made(algorithm, env):
    settings = settings_for(algorithm, env)
    assert (settings["frames"], settings["image_size"], settings["greyscale"]) == (4, 84, True)


@pytest.mark.slow
def test_ram_is_read_by_hidden_layers():
    settings = settings_for("ppo", "ALE/Pong-v5", {"obs_type": "ram"})
    assert [settings[name] for name in ("hidden", "image_size", "max_reward")] == [
        [64, 64],
        None,
        1,
    ]


def test_a_screen_that_the_user_has_preprocessed_is_left_alone():
    with environments.opened(lambda: gymnasium.wrappers.GrayscaleObservation(pong()), 1, {}) as env:
        assert not env.layout.is_atari


def test_a_game_is_known_by_its_emulator_and_not_its_name(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec
    cartpole = gymnasium.spec("CartPole-v1").entry_point
    monkeypatch.setitem(gymnasium.registry, "SALE/Shop-v0", spec("SALE/Shop-v0", cartpole))
    bats = spec("Bats-v0", EMULATOR, kwargs={"game": "pong", "frameskip": 1})
    monkeypatch.setitem(gymnasium.registry, "Bats-v0", bats)
    assert settings_for("ppo", "SALE/Shop-v0")["frames"] == 1
    with environments.opened("Bats-v0", 1, {"noop_max": 0}) as batched:
        assert batched.layout.is_atari
        assert batched.envs[0].step(0)[4]["episode_frame_number"] == 4
