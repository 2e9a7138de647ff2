"""Settings from presets and from the user's config files."""

import fnmatch
import functools
import os
import tomllib
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from randori.algorithms.mappo import MAPPOSettings
from randori.algorithms.ppo import PPOSettings
from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.numerals import read_float
from randori.base.paths import user_path
from randori.base.settings import Settings
from randori.base.text import read_text
from randori.learning.settings import AgentSettings
from randori.registry.algorithms import find_algorithm
from randori.registry.env_ids import atari_spec

ConfigLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None

# The rewards, frames and network of Mnih et al. (2015). The convolutions end in a dense layer.
_ATARI_REWARDS = {"max_reward": 1}
_ATARI_FRAMES = {"frames": 4, "image_size": 84, "greyscale": True}
_ATARI_NETWORK = {"hidden": [], "lr": 2.5e-4}
# Schulman et al. (2017).
_ATARI_PPO = {
    "envs": 8,
    "epochs": 4,
    "lr": [2.5e-4, 2.5e-5],
    "clip": [0.1, 0.02],
    "entropy_bonus": 0.01,
    "budget": 10_000_000,
}
_MAX_DEPTH = 4  # Of the tables in a config file in which Python files are looked for.


def presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """An algorithm's tuned settings, by the name of the environment."""
    if not algorithm.isidentifier():  # The user's own.
        return {}
    file = resources.files(__package__) / "presets" / f"{algorithm}.toml"
    return tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}


def preset_for(
    algorithm: str, env: object, env_args: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The tuned settings for `env`, if it has any. In a name, a `*` matches any text."""
    registration = atari_spec(env)
    if registration is None:
        return _named_preset(algorithm, env)
    arguments = {**registration.kwargs, **(env_args or {})}
    return _atari_preset(find_algorithm(algorithm).settings, arguments)


def _atari_preset(cls: type[Settings], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The usual Atari settings that `cls` has, for an emulator made with these `arguments`."""
    settings: dict[str, Any] = dict(_ATARI_REWARDS)
    if arguments.get("obs_type") != "ram":
        settings |= _ATARI_FRAMES
        if issubclass(cls, AgentSettings):
            settings |= _ATARI_NETWORK
    if issubclass(cls, PPOSettings | MAPPOSettings):
        settings |= _ATARI_PPO
    return {name: value for name, value in settings.items() if name in cls.model_fields}


def _named_preset(algorithm: str, env: object) -> dict[str, Any]:
    matches = (
        settings
        for pattern, settings in presets(algorithm).items()
        if isinstance(env, str) and any(fnmatch.fnmatchcase(env, p) for p in pattern.split(", "))
    )
    return next(matches, {})


def league_preset_for(algorithm: str, env: object, given: Collection[str] = ()) -> dict[str, Any]:
    """The preset for `env`, overridden by any settings that were tuned for a league.

    Its lineages do not override the settings that the user has `given`.
    """
    preset = preset_for(algorithm, env) | _named_preset(f"league_{algorithm}", env)
    for lineage in preset.get("lineages", {}).values():
        for name in given:
            lineage.pop(name, None)
    return preset


def read_toml(path: Path, what: str, example: str) -> dict[str, Any]:
    """The content of a file that the user wrote. `example` shows a line or two of it."""
    try:
        values = tomllib.loads(read_text(path, what, max_mebibytes=1), parse_float=read_float)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Write lines like {example}."
        ) from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply. It needs only a few levels.") from None
    for name, value in values.items():
        if "\N{REPLACEMENT CHARACTER}" in str(value):
            raise UsageError(f"In {path}, `{name}` has text that is not UTF-8. Save it as UTF-8.")
    return values


def read_config(config: ConfigLike) -> dict[str, Any]:
    """The settings in a mapping or a TOML file, not yet validated."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if not isinstance(config, str | os.PathLike):
        raise UsageError(f"`config` must be a dict or a TOML file's path, not {brief(config)}.")
    path = user_path(config)
    values = read_toml(path, "config file", 'lr = 0.001 or activation = "relu"')
    if isinstance(values.get("stages"), dict):
        raise UsageError(f"{path} has [stages]. Begin each stage with [[stages]].")
    for name, value in values.items():
        values[name] = value if name.endswith("_args") else _resolve_references(path, value)
    return values


def _resolve_references(path: Path, value: Any, depth: int = 0) -> Any:
    """`value`, with each Python file that it names found from the file at `path`."""
    if isinstance(value, str):
        return user_code.beside(path, value) if user_code.is_reference(value) else value
    resolve = functools.partial(_resolve_references, path, depth=depth + 1)
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {resolve(k): v if k.endswith("_args") else resolve(v) for k, v in value.items()}
    return list(map(resolve, value)) if isinstance(value, list) and depth < _MAX_DEPTH else value
