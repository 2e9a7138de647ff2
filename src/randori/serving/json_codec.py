"""The JSON form of observations, masks and actions.

One `Schema` of a space gives both its validator and its part of the OpenAPI document, so they
cannot drift apart. Whatever passes the validator fits in an array, so a bad call is refused before
it is batched with others.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict
from pydantic import ValidationError
from pydantic_core import SchemaValidator
from pydantic_core import core_schema as core

from randori.agents.agent import checked_mask
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs import masks, spaces
from randori.envs.env import SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.serving.limits import MAX_NUMBER
from randori.serving.messages import RequestError

_OPEN_RANGE = 10**6  # Of an action's side that has no bound. Its likelihood must stay finite.


class Schema(NamedTuple):
    """The constraints on a value, both for pydantic and as JSON Schema."""

    validator: core.CoreSchema
    json_schema: State


class JsonCodec:
    """The validators for the spaces of one seat `group`. They raise `RequestError`."""

    def __init__(self, group: SeatGroup) -> None:
        self.group = group
        self.schemas = {
            "observation": _space_schema(
                group.observations, functools.partial(_leaf_schema, bounded=False)
            ),
            "action": _space_schema(group.actions, functools.partial(_leaf_schema, bounded=True)),
            "mask": _space_schema(group.actions, _mask_schema),
        }
        self._validators = {name: SchemaValidator(r.validator) for name, r in self.schemas.items()}
        self._spans = list(itertools.pairwise(group.actions.edges.tolist()))
        self._has_own_mask = group.masked and masks.in_observation(group.observations)
        self.needs_mask = group.masked and not self._has_own_mask

    def check(self, field: str, value: Any) -> Any:
        """The validated `value` of the `field` "observation", "action" or "mask"."""
        try:
            return self._validators[field].validate_python(value)
        except ValidationError as error:
            raise RequestError.from_validation(error, field) from None

    def flat_mask(self, mask: Any, observation: Any) -> list[Any] | None:
        """The flat mask of a call, which may come from its checked `observation`."""
        space_spec = self.group.actions
        if mask is None and self._has_own_mask:
            try:
                found = checked_mask(
                    self.group, None, packed(self.group.observations, [observation])
                )
            except UsageError as error:
                raise RequestError(422, "observation", str(error)) from None
            return None if found is None else list(found[0])
        if mask is None:
            return None
        if not space_spec.choices:
            raise RequestError(422, "mask", "these actions are continuous. Leave it out.")
        mask = self.check("mask", mask)
        flat: list[Any] = []
        for leaf in space_spec.leaves:
            if leaf.counts is not None:
                flags = _leaf_value(mask, leaf)
                flat += itertools.chain(*flags) if isinstance(flags[0], list | tuple) else flags
        if not all(any(flat[first:end]) for first, end in self._spans):
            raise RequestError(
                422, "mask", "it must leave at least one legal value for each part of the action."
            )
        return flat

    def check_logged_action(self, action: Any, flat_mask: list[Any] | None) -> Any:
        """The client's own `action`, if it is in the space and legal."""
        action = self.check("action", action)
        space_spec = self.group.actions
        if flat_mask is not None:
            columns = space_spec.indices(packed(space_spec, [action]))[0] + space_spec.edges[:-1]
            if not all(flat_mask[column] for column in columns.tolist()):
                raise RequestError(422, "action", "the mask says that it is illegal.")
        return action


def packed(space_spec: SpaceSpec, values: Sequence[Any]) -> Array:
    """The array [row, ...] of validated `values`."""
    rows = space_spec.zeros(len(values))
    for leaf, part in zip(space_spec.leaves, space_spec.parts(rows), strict=True):
        part_values = [_leaf_value(each, leaf) for each in values] if leaf.path else values
        part[...] = np.array(part_values, part.dtype).reshape(part.shape)
    return rows


def unpacked(space_spec: SpaceSpec, rows: Array) -> list[Any]:
    """The JSON value of each of `rows` [row, ...]."""
    columns = [part.tolist() for part in space_spec.parts(rows)]
    if not space_spec.nested:
        return list(columns[0])
    return [spaces.assemble(space_spec.space, iter(row)) for row in zip(*columns, strict=True)]


def _leaf_value(value: Any, leaf: Leaf) -> Any:
    """A tuple's parts go by place. A dict's go by name, which in JSON is text even for a number."""
    for key in leaf.path:
        value = value[str(key) if isinstance(value, dict) else key]
    return value


def _space_schema(space_spec: SpaceSpec, of_leaf: Callable[[Leaf], Schema]) -> Schema:
    def schema_of(space: Any, leaves: Iterator[Leaf]) -> Schema:
        if spaces.is_left_out(space):
            ignored = core.with_default_schema(core.any_schema(), default=None)
            return Schema(ignored, {"description": "Not read. It may be anything."})
        if (parts := spaces.children(space)) is None:
            return of_leaf(next(leaves))
        inner = {str(key): schema_of(part, leaves) for key, part in parts}
        return _object(inner) if isinstance(space, Dict) else _tuple(list(inner.values()))

    return schema_of(space_spec.space, iter(space_spec.leaves))


def _leaf_schema(leaf: Leaf, bounded: bool) -> Schema:
    """A Box's bounds are not enforced on observations, as they are not elsewhere."""
    dtype: np.dtype[Any] = np.dtype(leaf.space.dtype)
    if leaf.counts is not None:
        low, high = leaf.starts, leaf.starts + leaf.counts - 1
    elif bounded and isinstance(leaf.space, Box):
        low, high = leaf.space.low, leaf.space.high
        if dtype.kind == "f":  # A bound such as 0.7 was rounded, and may have been rounded inwards.
            with np.errstate(over="ignore"):
                low, high = np.nextafter(low, low - np.inf), np.nextafter(high, high + np.inf)
        low, high = low.astype(float), high.astype(float)
        low, high = (
            np.where(low > -MAX_NUMBER, low, np.minimum(high, 0) - _OPEN_RANGE),
            np.where(high < MAX_NUMBER, high, np.maximum(low, 0) + _OPEN_RANGE),
        )
    elif dtype.kind == "b":
        low, high = np.zeros(leaf.shape), np.ones(leaf.shape)
    else:
        type_info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        ends = max(float(type_info.min), -MAX_NUMBER), min(float(type_info.max), MAX_NUMBER)
        low, high = (np.broadcast_to(end, leaf.shape) for end in ends)
    return _array(np.asarray(low), np.asarray(high), integer=dtype.kind != "f")


def _mask_schema(leaf: Leaf) -> Schema:
    """One flag for each value of each entry: flat, or else in a row for each entry."""
    if leaf.counts is None:
        return Schema(core.with_default_schema(core.none_schema(), default=None), {"type": "null"})
    flag = _number(0, 1, integer=True)
    flat = _list(flag, leaf.width)
    if not leaf.shape:
        return flat
    rows = _tuple([_list(flag, count) for count in leaf.counts.ravel().tolist()])
    return _either(
        [flat, rows], f"it must be {leaf.width:,} flags, flat or in a row for each entry"
    )


def _array(low: Array, high: Array, integer: bool) -> Schema:
    if low.ndim == 0:
        return _number(low.item(), high.item(), integer)
    if len(low) == 0:
        return _tuple([])
    if (low == low[0]).all() and (high == high[0]).all():
        return _list(_array(low[0, ...], high[0, ...], integer), len(low))
    return _tuple([_array(low[i, ...], high[i, ...], integer) for i in range(len(low))])


def _number(low: float, high: float, integer: bool) -> Schema:
    """Many languages write every number as a float, so 2.0 is whole."""
    if not integer:
        validator = core.float_schema(strict=True, allow_inf_nan=False, ge=low, le=high)
        return Schema(validator, {"type": "number", "minimum": low, "maximum": high})
    low, high = int(low), int(high)
    steps: list[Any] = [core.float_schema(strict=True), core.int_schema(ge=low, le=high)]
    schema = Schema(core.chain_schema(steps), {"type": "integer", "minimum": low, "maximum": high})
    if (low, high) != (0, 1):
        return schema
    boolean = Schema(core.bool_schema(strict=True), {"type": "boolean"})
    return _either([schema, boolean], "it must be 0 or 1")


def _list(each: Schema, length: int) -> Schema:
    return Schema(
        core.list_schema(
            each.validator, min_length=length, max_length=length, fail_fast=True, strict=True
        ),
        {"type": "array", "items": each.json_schema, "minItems": length, "maxItems": length},
    )


def _tuple(parts: list[Schema]) -> Schema:
    json_schema: State = {"type": "array", "minItems": len(parts), "maxItems": len(parts)}
    listed = core.list_schema(min_length=len(parts), max_length=len(parts), strict=True)
    return Schema(
        core.chain_schema([listed, core.tuple_schema([each.validator for each in parts])]),
        json_schema | ({"prefixItems": [each.json_schema for each in parts]} if parts else {}),
    )


def _object(parts: dict[str, Schema]) -> Schema:
    required = [name for name, each in parts.items() if each.validator["type"] != "default"]
    fields = {name: core.typed_dict_field(each.validator) for name, each in parts.items()}
    return Schema(
        core.typed_dict_schema(fields, extra_behavior="forbid"),
        {
            "type": "object",
            "properties": {name: each.json_schema for name, each in parts.items()},
            "required": required,
            "additionalProperties": False,
        },
    )


def _either(options: list[Schema], message: str) -> Schema:
    return Schema(
        core.union_schema(
            [each.validator for each in options],
            mode="left_to_right",
            custom_error_type="choice",
            custom_error_message=message,
        ),
        {"anyOf": [each.json_schema for each in options]},
    )
