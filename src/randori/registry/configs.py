"""Gathers settings from presets, files and the caller."""

import fnmatch
import functools
import os
import tomllib
from collections.abc import Collection, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.numerals import read_float
from randori.base.paths import user_path
from randori.base.text import read_text
from randori.registry.algorithms import find_algorithm
from randori.registry.atari_settings import atari_settings
from randori.registry.env_ids import atari_spec

ConfigLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None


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
    if (game := atari_spec(env)) is not None:
        return atari_settings(
            find_algorithm(algorithm).settings, {**game.kwargs, **(env_args or {})}
        )
    return _named_preset(algorithm, env)


def _named_preset(algorithm: str, env: object) -> dict[str, Any]:
    matches = (
        settings
        for pattern, settings in presets(algorithm).items()
        if isinstance(env, str) and any(fnmatch.fnmatchcase(env, p) for p in pattern.split(", "))
    )
    return next(matches, {})


def league_preset_for(algorithm: str, env: object, given: Collection[str] = ()) -> dict[str, Any]:
    """`preset_for`, under any settings that were tuned for a league.

    Its lineages do not override the settings that the user has `given`.
    """
    preset = preset_for(algorithm, env) | _named_preset(f"league_{algorithm}", env)
    for table in preset.get("lineages", {}).values():
        for name in given:
            table.pop(name, None)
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
        values[name] = value if name.endswith("_args") else _beside(path, value)
    return values


def _beside(path: Path, value: Any, depth: int = 0) -> Any:
    """`value`, with each Python file that it names found from the file at `path`."""
    if isinstance(value, str):
        return user_code.beside(path, value) if user_code.is_reference(value) else value
    inner = functools.partial(_beside, path, depth=depth + 1)
    if isinstance(value, dict) and depth < 4:
        return {inner(k): v if k.endswith("_args") else inner(v) for k, v in value.items()}
    return list(map(inner, value)) if isinstance(value, list) and depth < 4 else value
