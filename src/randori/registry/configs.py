"""Settings from the user's config files."""

import functools
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.numerals import read_float
from randori.base.paths import user_path
from randori.base.text import read_text

ConfigLike: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None

_MAX_DEPTH = 4  # Of the tables in a config file in which Python files are looked for.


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
