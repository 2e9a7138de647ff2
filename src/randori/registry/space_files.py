"""Spaces as a TOML or JSON file, for a simulator that has no Python side.

The schema of a space is that of `spaces.describe` and `spaces.rebuild`, which checkpoints store and
which alone know Gymnasium's classes. A file is a shorthand for it that people can write: it has
defaults, one number in place of an array, and null for infinity.
"""

import contextlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from randori.base.errors import UsageError, brief, error_context, unknown
from randori.base.numerals import read_float
from randori.base.paths import user_path
from randori.base.setting_types import ANY_CASE, Whole
from randori.base.settings import Checked, validated
from randori.base.text import read_text
from randori.base.types import Array, State
from randori.datasets import minari_reading, store
from randori.envs import spaces
from randori.envs.adapters.python_games import MAX_SEATS, seat_groups
from randori.envs.env import Env, EnvSpec, SeatGroup, Step
from randori.registry import environments
from randori.registry.configs import read_toml
from randori.registry.env_ids import is_space_file

_EXAMPLE = 'observation = { type = "box", shape = [4] }'
_MAX_ENTRIES = 2**24
_DTYPES = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_DTYPES += "float16", "float32", "float64", "bool"

Shape = Annotated[list[Annotated[Whole, Field(ge=1)]], Field(max_length=16)]


class _GroupTable(Checked):
    observation: Any
    action: Any
    masked: bool = False
    seats: list[Annotated[Whole, Field(ge=0, lt=MAX_SEATS)]] = Field([0], min_length=1)


class _BoxTable(Checked):
    shape: Shape | None = None
    low: Any = None
    high: Any = None
    dtype: Annotated[Literal[_DTYPES], ANY_CASE] = "float32"  # type: ignore[valid-type]

    def description(self) -> State:
        dtype = np.dtype(self.dtype)
        low, high = _bound(self.low, dtype, -1), _bound(self.high, dtype, 1)
        if self.shape is None and not (low.ndim or high.ndim):
            raise UsageError("A box needs a `shape`, or lists as `low` and `high`.")
        shape = _check_size(self.shape if self.shape is not None else low.shape or high.shape)
        low, high = (np.broadcast_to(each, shape).copy() for each in (low, high))
        return {"low": low, "high": high}


class _DiscreteTable(Checked):
    n: Whole = Field(ge=1, le=_MAX_ENTRIES)
    start: Whole = Field(0, ge=-(10**15), le=10**15)

    def description(self) -> State:
        return {"n": self.n, "start": self.start}


class _MultiDiscreteTable(Checked):
    n: list[Any]
    start: Any = 0

    def description(self) -> State:
        counts, starts = (_bound(each, np.dtype(int), 1) for each in (self.n, self.start))
        return {"n": counts, "start": np.broadcast_to(starts, counts.shape).copy()}


class _MultiBinaryTable(Checked):
    shape: Shape

    def description(self) -> State:
        return {"shape": list(_check_size(self.shape))}


_LEAF_TABLES: dict[str, Any] = {
    "box": _BoxTable,
    "discrete": _DiscreteTable,
    "multi-discrete": _MultiDiscreteTable,
    "multi-binary": _MultiBinaryTable,
}
_CONTAINERS = {"dict": dict, "tuple": list}  # With the type of their `spaces`.


def find_env_spec(name: str, env_args: Mapping[str, Any]) -> EnvSpec:
    """The seats and spaces of a file or of an environment, which is not kept open."""
    if not is_space_file(name):
        with environments.opened(name, 1, env_args) as env:
            return env.layout
    if env_args:
        raise UsageError("A file of spaces takes no --env-arg. Leave it out.")
    path = user_path(name)
    if path.name == store.MANIFEST and store.is_store(path.parent):
        return store.spaces_of(path.parent)
    if path.name == minari_reading.METADATA and path.parent.name == "data":
        return minari_reading.spaces_of(path.parent)
    content = _read_file(path)
    tables = content["groups"] if content.keys() == {"groups"} else [content]
    with error_context(str(path)):
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            raise UsageError("`groups` must be a list of tables.")
        groups = tuple(_read_group(each) for each in tables[: MAX_SEATS + 1])
        seats = sorted(seat for group in groups for seat in group.seats)
        if not seats or seats != list(range(len(seats))):
            raise UsageError(f"`seats` must number each seat once, from 0, not {brief(seats)}.")
    return EnvSpec(groups)


class SpacesOnly(Env):
    """An environment that has spaces, and cannot be played."""

    copies = 1

    def __init__(self, env_spec: EnvSpec) -> None:
        self.layout = env_spec

    def reset(self, seeds: Array) -> Step:
        raise UsageError("This needs the environment itself, and not only its spaces. Give ENV.")

    def step(self, actions: Sequence[Array]) -> Step:
        return self.reset(actions[0])


def without_simulator(env: Any) -> Any:
    """`env`, or if it is a file of spaces then a stand-in that has those."""
    name = os.fspath(env) if isinstance(env, os.PathLike) else env
    is_file = isinstance(name, str) and is_space_file(name)
    return SpacesOnly(find_env_spec(name, {})) if is_file else env


def own_space_file(data: object) -> str:
    """The file in which a dataset states its spaces."""
    if isinstance(data, Path) and store.is_store(data):
        return str(data / store.MANIFEST)
    if isinstance(data, Path) and (folder := minari_reading.data_folder(data)) is not None:
        return str(folder / minari_reading.METADATA)
    raise UsageError(f"{data} does not state its spaces. Give ENV, or --spaces FILE.toml.")


def describe(groups: Sequence[SeatGroup]) -> State:
    """The content of a file of spaces for `groups`, which `find_env_spec` reads back."""
    tables = [
        {
            "observation": _to_table(spaces.describe(group.observation_space)),
            "action": _to_table(spaces.describe(group.action_space)),
            "masked": group.masked,
            "seats": list(group.seats),
        }
        for group in groups
    ]
    return tables[0] if len(tables) == 1 else {"groups": tables}


def _read_file(path: Path) -> State:
    if path.suffix.lower() == ".toml":
        return read_toml(path, "file of spaces", _EXAMPLE)
    text = read_text(path, "file of spaces", max_mebibytes=1)
    try:
        content = json.loads(text, parse_float=read_float)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold an object with an `observation` and an `action`.")
    return content


def _read_group(table: State) -> SeatGroup:
    given = _validate(_GroupTable, table)
    observations = spaces.rebuild(_from_table(given.observation, "observation"))
    actions = spaces.rebuild(_from_table(given.action, "action"))
    (group,) = seat_groups([(observations, actions)], given.masked)
    if given.masked and not group.masked:
        raise UsageError("Only discrete actions can be `masked`.")
    return replace(group, seats=tuple(given.seats))


def _from_table(table: Any, place: str, depth: int = 0) -> State:
    """The description of the space in a file's `table`. Errors name its `place` in the file."""
    if not isinstance(table, dict) or "type" not in table:
        raise UsageError(f"`{place}` must be a table with a `type`, as in {_EXAMPLE}.")
    if depth > spaces.MAX_DEPTH:
        raise UsageError(f"Spaces may be nested {spaces.MAX_DEPTH} deep at most.")
    fields = dict(table)
    # MultiDiscrete, multi_discrete and multi-discrete are all the same.
    kind = str(fields.pop("type")).lower().replace("_", "-")
    kind = kind.replace("multi", "multi-").replace("--", "-")

    with error_context(f"`{place}`"):
        if kind in _LEAF_TABLES:
            return _leaf_from_table(kind, fields)
        if kind not in _CONTAINERS:
            raise unknown("type", table["type"], [*_LEAF_TABLES, *_CONTAINERS])
        if fields.keys() != {"spaces"} or not isinstance(fields["spaces"], _CONTAINERS[kind]):
            raise UsageError("Give only `spaces`: a table for a dict, or a list for a tuple.")
    children = fields["spaces"].items() if kind == "dict" else enumerate(fields["spaces"])
    parts = [[key, _from_table(child, f"{place}.{key}", depth + 1)] for key, child in children]
    return {"kind": kind, "parts": parts}


def _leaf_from_table(kind: str, fields: State) -> State:
    table = _validate(_LEAF_TABLES[kind], fields)
    try:
        description = {"kind": kind, **table.description()}
        spaces.rebuild(description)  # Gymnasium's own checks, while the place is known.
    except UsageError:
        raise
    except (ValueError, TypeError, AssertionError) as error:
        raise UsageError(f"Its keys do not agree: {str(error)[:200]}") from None
    return description


def _validate(model: Any, table: State) -> Any:
    for name, field in model.model_fields.items():
        if field.is_required() and name not in table and table.keys() <= model.model_fields.keys():
            raise UsageError(f"The key `{name}` is missing.")
    return validated(model, table, "key")


def _check_size(shape: Sequence[int]) -> tuple[int, ...]:
    if math.prod(shape) > _MAX_ENTRIES:
        raise UsageError(f"A space may have {_MAX_ENTRIES:,} entries at most.")
    return tuple(shape)


def _bound(given: Any, dtype: np.dtype[Any], sign: int) -> Array:
    """The array of a lower (`sign` -1) or upper (1) bound. Null is the widest that fits."""
    if dtype.kind == "f":
        widest: Any = sign * math.inf
    elif dtype.kind == "b":
        widest = sign > 0
    else:
        widest = np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min
    entries = np.array(given, object)
    entries[np.equal(entries, None)] = widest  # type: ignore[call-overload]
    if not all(isinstance(each, int | float) and each == each for each in entries.flat):
        raise UsageError(f"{brief(given)} must be a number, or a rectangular array of numbers.")
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        bound = entries.astype(dtype)
        if dtype.kind == "f" or (bound == entries).all():
            return bound
    raise UsageError(f"{dtype} cannot hold {brief(given)}.")


def _to_table(description: State) -> State:
    """The inverse of `_from_table`."""
    kind = description["kind"]
    fields = {key: value for key, value in description.items() if key != "kind"}
    match kind:
        case "dict":
            fields = {"spaces": {str(key): _to_table(part) for key, part in fields["parts"]}}
        case "tuple":
            fields = {"spaces": [_to_table(part) for _, part in fields["parts"]]}
        case "multi-discrete":
            fields = {"n": fields["n"].tolist(), "start": _compact(fields["start"])}
        case "box":
            low, high = fields["low"], fields["high"]
            fields = {
                "shape": list(low.shape),
                "low": _compact(low),
                "high": _compact(high),
                "dtype": str(low.dtype),
            }
    return {"type": kind, **fields}


def _compact(values: Array) -> Any:
    """One number if they are all alike, and None for infinity."""
    if values.size and (values == values.flat[0]).all():
        values = np.array(values.flat[0])
    return np.where(np.isfinite(values), values.astype(object), None).tolist()  # type: ignore[call-overload]
