"""The default settings for an Atari game, in any algorithm."""

from collections.abc import Mapping
from typing import Any

from randori.algorithms.ppo import PPOSettings
from randori.base.settings import Settings
from randori.learning.settings import AgentSettings

# The rewards, frames and network of Mnih et al. (2015). The convolutions end in a dense layer.
_REWARDS = {"max_reward": 1}
_FRAMES = {"frames": 4, "image_size": 84, "greyscale": True}
_POLICY_NETWORK = {"hidden": [], "lr": 2.5e-4}
# Schulman et al. (2017).
_PPO = {
    "envs": 8,
    "epochs": 4,
    "lr": [2.5e-4, 2.5e-5],
    "clip": [0.1, 0.02],
    "entropy_bonus": 0.01,
    "schedule_steps": 10_000_000,
    "budget": 10_000_000,
}


def atari_settings(kind: type[Settings], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `kind` has, for an emulator that is made with these `arguments`."""
    settings: dict[str, Any] = dict(_REWARDS)
    if arguments.get("obs_type") != "ram":
        settings |= _FRAMES
        if issubclass(kind, AgentSettings):
            settings |= _POLICY_NETWORK
    if issubclass(kind, PPOSettings):
        settings |= _PPO
    return {name: value for name, value in settings.items() if name in kind.model_fields}
