"""Gathers settings from presets, files and the caller."""

import fnmatch
import os
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.paths import user_path
from randori.base.text import read_text

ConfigLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None


def presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """An algorithm's tuned settings, by the name of the environment."""
    if not algorithm.isidentifier():  # The user's own.
        return {}
    file = resources.files(__package__) / "presets" / f"{algorithm}.toml"
    return tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}


def preset_for(algorithm: str, env: object) -> dict[str, Any]:
    """The tuned settings for `env`, if it is a name that has any. A `*` matches any text."""
    matches = (
        settings
        for pattern, settings in presets(algorithm).items()
        if isinstance(env, str) and any(fnmatch.fnmatchcase(env, p) for p in pattern.split(", "))
    )
    return next(matches, {})


def read_toml(path: Path, what: str, example: str) -> dict[str, Any]:
    """The content of a file that the user wrote. `example` shows a line or two of it."""
    try:
        values = tomllib.loads(read_text(path, what, most_mebibytes=1))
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
    for name, value in values.items():
        if isinstance(value, dict) and not name.endswith("_args"):
            if name == "stages":
                raise UsageError(f"{path} has [stages]. Begin each stage with [[stages]].")
            raise UsageError(f"{path} has a table [{name}]. Put settings at the top level.")
        if isinstance(value, str) and user_code.is_reference(value):
            values[name] = user_code.beside(path, value)
    return values
