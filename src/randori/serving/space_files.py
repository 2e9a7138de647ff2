"""Spaces as a TOML or JSON file, for a simulator that has no Python side."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pydantic import Field

from randori.base.errors import UsageError, brief, error_context, unknown
from randori.base.numerals import read_float
from randori.base.paths import user_path
from randori.base.setting_types import ANY_CASE, Whole
from randori.base.settings import Checked, validated
from randori.base.text import read_text
from randori.base.types import Array, State
from randori.envs import spaces
from randori.envs.adapters.python_games import MAX_SEATS, grouped
from randori.envs.env import EnvSpec, SeatGroup
from randori.registry import environments
from randori.registry.configs import read_toml
from randori.registry.env_ids import is_space_file

_EXAMPLE = 'observation = { type = "box", shape = [4] }'
_MAX_ENTRIES = 2**24
_NUMBERS = tuple(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))
_NUMBERS += "float16", "float32", "float64", "bool"

Shape = Annotated[list[Annotated[Whole, Field(ge=1)]], Field(max_length=16)]


class _Group(Checked):
    observation: Any
    action: Any
    masked: bool = False
    seats: list[Annotated[Whole, Field(ge=0, lt=MAX_SEATS)]] = Field([0], min_length=1)


class _Box(Checked):
    shape: Shape | None = None
    low: Any = None
    high: Any = None
    dtype: Annotated[Literal[_NUMBERS], ANY_CASE] = "float32"  # type: ignore[valid-type]

    def space(self) -> Space[Any]:
        kind = np.dtype(self.dtype)
        low, high = _bound(self.low, kind, -1), _bound(self.high, kind, 1)
        if self.shape is None and not (low.ndim or high.ndim):
            raise UsageError("A box needs a `shape`, or lists as `low` and `high`.")
        shape = _modest(self.shape if self.shape is not None else low.shape or high.shape)
        low, high = (np.broadcast_to(each, shape).copy() for each in (low, high))
        return Box(low, high, shape, kind)


class _Discrete(Checked):
    n: Whole = Field(ge=1, le=_MAX_ENTRIES)
    start: Whole = Field(0, ge=-(10**15), le=10**15)

    def space(self) -> Space[Any]:
        return Discrete(self.n, start=self.start)


class _MultiDiscrete(Checked):
    n: list[Any]
    start: Any = 0

    def space(self) -> Space[Any]:
        counts, starts = (_bound(each, np.dtype(int), 1) for each in (self.n, self.start))
        return MultiDiscrete(counts, start=np.broadcast_to(starts, counts.shape).copy())


class _MultiBinary(Checked):
    shape: Shape

    def space(self) -> Space[Any]:
        return MultiBinary(self.shape[0] if len(_modest(self.shape)) == 1 else self.shape)


_LEAVES: dict[str, Any] = {
    "box": _Box,
    "discrete": _Discrete,
    "multi-discrete": _MultiDiscrete,
    "multi-binary": _MultiBinary,
}


def find_layout(name: str, env_args: Mapping[str, Any]) -> EnvSpec:
    """The seats and spaces of a file or of an environment, which is not kept open."""
    if not is_space_file(name):
        with environments.opened(name, 1, env_args) as env:
            return env.layout
    if env_args:
        raise UsageError("A file of spaces takes no --env-arg. Leave it out.")
    content = _read(path := user_path(name))
    listed = content["groups"] if content.keys() == {"groups"} else [content]
    with error_context(str(path)):
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise UsageError("`groups` must be a list of tables.")
        groups = tuple(_group(each) for each in listed[: MAX_SEATS + 1])
        seats = sorted(seat for group in groups for seat in group.seats)
        if not seats or seats != list(range(len(seats))):
            raise UsageError(f"`seats` must number each seat once, from 0, not {brief(seats)}.")
    return EnvSpec(groups)


def describe(groups: Sequence[SeatGroup]) -> State:
    """What `find_layout` reads."""
    listed = [
        {
            "observation": _described(group.observation_space),
            "action": _described(group.action_space),
            "masked": group.masked,
            "seats": list(group.seats),
        }
        for group in groups
    ]
    return listed[0] if len(listed) == 1 else {"groups": listed}


def _read(path: Path) -> State:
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


def _group(table: State) -> SeatGroup:
    given = _filled(_Group, table)
    observations, actions = (_space(getattr(given, n), n) for n in ("observation", "action"))
    (group,) = grouped([(observations, actions)], given.masked)
    if given.masked and not group.masked:
        raise UsageError("Only discrete actions can be `masked`.")
    return replace(group, seats=tuple(given.seats))


def _space(table: Any, place: str, depth: int = 0) -> Space[Any]:
    if not isinstance(table, dict) or "type" not in table:
        raise UsageError(f"`{place}` must be a table with a `type`, as in {_EXAMPLE}.")
    if depth > spaces.MAX_DEPTH:
        raise UsageError(f"Spaces may be nested {spaces.MAX_DEPTH} deep at most.")
    rest = dict(table)
    kind = str(rest.pop("type")).lower().replace("_", "-").replace("multi", "multi-")
    kind, parts = kind.replace("--", "-"), rest.get("spaces")
    if kind == "dict" and isinstance(parts, dict) and len(rest) == 1:
        return Dict({key: _space(each, f"{place}.{key}", depth + 1) for key, each in parts.items()})
    if kind == "tuple" and isinstance(parts, list) and len(rest) == 1:
        return Tuple([_space(each, f"{place}.{n}", depth + 1) for n, each in enumerate(parts)])
    with error_context(f"`{place}`"):
        if kind in ("dict", "tuple"):
            raise UsageError("Give only `spaces`: a table for a dict, or a list for a tuple.")
        if kind not in _LEAVES:
            raise unknown("type", table["type"], [*_LEAVES, "dict", "tuple"])
        leaf = _filled(_LEAVES[kind], rest)
        try:
            space: Space[Any] = leaf.space()
        except UsageError:
            raise
        except (ValueError, TypeError, AssertionError) as error:  # Gymnasium's own checks.
            raise UsageError(f"Its parts do not agree: {str(error)[:200]}") from None
    return space


def _filled(model: Any, table: State) -> Any:
    for name, field in model.model_fields.items():
        if field.is_required() and name not in table and table.keys() <= model.model_fields.keys():
            raise UsageError(f"The key `{name}` is missing.")
    return validated(model, table, "key")


def _modest(shape: Sequence[int]) -> tuple[int, ...]:
    if math.prod(shape) > _MAX_ENTRIES:
        raise UsageError(f"A space may have {_MAX_ENTRIES:,} entries at most.")
    return tuple(shape)


def _bound(given: Any, kind: np.dtype[Any], sign: int) -> Array:
    """JSON has no infinity, so null is no bound."""
    if kind.kind == "f":
        widest: Any = sign * math.inf
    else:
        widest = sign > 0 if kind.kind == "b" else getattr(np.iinfo(kind), ("min", "max")[sign > 0])
    entries = np.array(given, object)
    entries[np.equal(entries, None)] = widest  # type: ignore[call-overload]
    if not all(isinstance(each, int | float) and each == each for each in entries.flat):
        raise UsageError(f"{brief(given)} must be a number, or even lists of numbers.")
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        bound = entries.astype(kind)
        if kind.kind == "f" or (bound == entries).all():
            return bound
    raise UsageError(f"{kind} cannot hold {brief(given)}.")


def _described(space: Any) -> State:
    if (parts := spaces.children(space)) is not None:
        if isinstance(space, Dict):
            return {"type": "dict", "spaces": {str(key): _described(part) for key, part in parts}}
        return {"type": "tuple", "spaces": [_described(part) for _, part in parts]}
    if isinstance(space, Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"type": "multi-discrete", "n": space.nvec.tolist(), "start": _short(space.start)}
    if isinstance(space, MultiBinary):
        return {"type": "multi-binary", "shape": list(map(int, space.shape))}
    bounds = {"low": _short(space.low), "high": _short(space.high)}
    return {
        "type": "box",
        "shape": list(map(int, space.shape)),
        **bounds,
        "dtype": str(space.dtype),
    }


def _short(numbers: Array) -> Any:
    """One number if they are all alike, and None for infinity."""
    if numbers.size and (numbers == numbers.flat[0]).all():
        numbers = np.array(numbers.flat[0])
    return np.where(np.isfinite(numbers), numbers.astype(object), None).tolist()  # type: ignore[call-overload]
