"""Observations, masks and actions as JSON.

One description of a space gives both its validator and its part of the OpenAPI document. What
passes the validator can be put in an array, so nothing fails once calls have been batched.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict
from pydantic import ValidationError
from pydantic_core import SchemaValidator
from pydantic_core import core_schema as core

from randori.agents.agent import one_mask
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs import masks, spaces
from randori.envs.env import SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf
from randori.serving.errors import RequestError
from randori.serving.limits import MAX_NUMBER

_OPEN_RANGE = 10**6  # Of an action's side that has no bound. Its likelihood must stay finite.


class Schema(NamedTuple):
    """What a value must be, in pydantic's terms and in JSON Schema's."""

    checked: core.CoreSchema
    shown: State


class JsonCodec:
    """For the seats of one `group`. Its checks raise `RequestError`."""

    def __init__(self, group: SeatGroup) -> None:
        self.group = group
        self.rules = {
            "observation": _nested(group.observations, functools.partial(_leaf, bounded=False)),
            "action": _nested(group.actions, functools.partial(_leaf, bounded=True)),
            "mask": _nested(group.actions, _mask),
        }
        self._validators = {name: SchemaValidator(r.checked) for name, r in self.rules.items()}
        self._spans = list(itertools.pairwise(group.actions.edges.tolist()))
        self._has_own_mask = group.masked and masks.in_observation(group.observations)
        self.needs_mask = group.masked and not self._has_own_mask

    def check(self, field: str, value: Any) -> Any:
        """`value`, if it is a proper observation, action or mask."""
        try:
            return self._validators[field].validate_python(value)
        except ValidationError as error:
            raise RequestError.of(error, field) from None

    def legal(self, mask: Any, observation: Any) -> list[Any] | None:
        """The flat mask of a call, which may come from its checked `observation`."""
        form = self.group.actions
        if mask is None and self._has_own_mask:
            try:
                found = one_mask(self.group, None, packed(self.group.observations, [observation]))
            except UsageError as error:
                raise RequestError(422, "observation", str(error)) from None
            return None if found is None else list(found[0])
        if mask is None:
            return None
        if not form.choices:
            raise RequestError(422, "mask", "these actions are continuous. Leave it out.")
        mask, flat = self.check("mask", mask), list[Any]()
        for leaf in form.leaves:
            if leaf.counts is not None:
                own = _part(mask, leaf)
                flat += itertools.chain(*own) if isinstance(own[0], list | tuple) else own
        if not all(any(flat[first:end]) for first, end in self._spans):
            raise RequestError(422, "mask", "it must leave each choice one legal value at least.")
        return flat

    def chosen(self, action: Any, legal: list[Any] | None) -> Any:
        """The caller's own `action`, if it is in the space and legal."""
        action, form = self.check("action", action), self.group.actions
        if legal is not None:
            places = form.indices(packed(form, [action]))[0] + form.edges[:-1]
            if not all(legal[place] for place in places.tolist()):
                raise RequestError(422, "action", "the mask says that it is illegal.")
        return action


def packed(form: SpaceSpec, values: Sequence[Any]) -> Array:
    """Checked `values` as an array [row, ...]."""
    rows = form.zeros(len(values))
    for leaf, part in zip(form.leaves, form.parts(rows), strict=True):
        own = [_part(each, leaf) for each in values] if leaf.path else values
        part[...] = np.array(own, part.dtype).reshape(part.shape)
    return rows


def unpacked(form: SpaceSpec, rows: Array) -> list[Any]:
    """Each of `rows` [row, ...] as plain data."""
    columns = [part.tolist() for part in form.parts(rows)]
    if not form.nested:
        return list(columns[0])
    return [spaces.assemble(form.space, iter(row)) for row in zip(*columns, strict=True)]


def _part(value: Any, leaf: Leaf) -> Any:
    """A tuple's parts go by place. A dict's go by name, which in JSON is text even for a number."""
    for key in leaf.path:
        value = value[str(key) if isinstance(value, dict) else key]
    return value


def _nested(form: SpaceSpec, of_leaf: Callable[[Leaf], Schema]) -> Schema:
    def rule(space: Any, leaves: Iterator[Leaf]) -> Schema:
        if spaces.is_left_out(space):
            ignored = core.with_default_schema(core.any_schema(), default=None)
            return Schema(ignored, {"description": "Not read. It may be anything."})
        if (parts := spaces.children(space)) is None:
            return of_leaf(next(leaves))
        inner = {str(key): rule(part, leaves) for key, part in parts}
        return _object(inner) if isinstance(space, Dict) else _tuple(list(inner.values()))

    return rule(form.space, iter(form.leaves))


def _leaf(leaf: Leaf, bounded: bool) -> Schema:
    """A Box's bounds are not enforced on observations, as they are not elsewhere."""
    kind: np.dtype[Any] = np.dtype(leaf.space.dtype)
    if leaf.counts is not None:
        low, high = leaf.starts, leaf.starts + leaf.counts - 1
    elif bounded and isinstance(leaf.space, Box):
        low, high = leaf.space.low, leaf.space.high
        if kind.kind == "f":  # A bound such as 0.7 was rounded, and may have been rounded inwards.
            with np.errstate(over="ignore"):
                low, high = np.nextafter(low, low - np.inf), np.nextafter(high, high + np.inf)
        low, high = low.astype(float), high.astype(float)
        low, high = (
            np.where(low > -MAX_NUMBER, low, np.minimum(high, 0) - _OPEN_RANGE),
            np.where(high < MAX_NUMBER, high, np.maximum(low, 0) + _OPEN_RANGE),
        )
    elif kind.kind == "b":
        low, high = np.zeros(leaf.shape), np.ones(leaf.shape)
    else:
        reach = np.finfo(kind) if kind.kind == "f" else np.iinfo(kind)
        ends = max(float(reach.min), -MAX_NUMBER), min(float(reach.max), MAX_NUMBER)
        low, high = (np.broadcast_to(end, leaf.shape) for end in ends)
    return _array(np.asarray(low), np.asarray(high), whole=kind.kind != "f")


def _mask(leaf: Leaf) -> Schema:
    """One flag for each value of each entry: flat, or else in a row for each entry."""
    if leaf.counts is None:
        return Schema(core.with_default_schema(core.none_schema(), default=None), {"type": "null"})
    flag = _number(0, 1, whole=True)
    flat = _list(flag, leaf.width)
    if not leaf.shape:
        return flat
    rows = _tuple([_list(flag, count) for count in leaf.counts.ravel().tolist()])
    return _either(
        [flat, rows], f"it must be {leaf.width:,} flags, flat or in a row for each entry"
    )


def _array(low: Array, high: Array, whole: bool) -> Schema:
    if low.ndim == 0:
        return _number(low.item(), high.item(), whole)
    if len(low) == 0:
        return _tuple([])
    if (low == low[0]).all() and (high == high[0]).all():
        return _list(_array(low[0, ...], high[0, ...], whole), len(low))
    return _tuple([_array(low[i, ...], high[i, ...], whole) for i in range(len(low))])


def _number(low: float, high: float, whole: bool) -> Schema:
    """Many languages write every number as a float, so 2.0 is whole."""
    if not whole:
        checked = core.float_schema(strict=True, allow_inf_nan=False, ge=low, le=high)
        return Schema(checked, {"type": "number", "minimum": low, "maximum": high})
    low, high = int(low), int(high)
    steps: list[Any] = [core.float_schema(strict=True), core.int_schema(ge=low, le=high)]
    rule = Schema(core.chain_schema(steps), {"type": "integer", "minimum": low, "maximum": high})
    if (low, high) != (0, 1):
        return rule
    truth = Schema(core.bool_schema(strict=True), {"type": "boolean"})
    return _either([rule, truth], "it must be 0 or 1")


def _list(each: Schema, length: int) -> Schema:
    return Schema(
        core.list_schema(
            each.checked, min_length=length, max_length=length, fail_fast=True, strict=True
        ),
        {"type": "array", "items": each.shown, "minItems": length, "maxItems": length},
    )


def _tuple(parts: list[Schema]) -> Schema:
    shown: State = {"type": "array", "minItems": len(parts), "maxItems": len(parts)}
    listed = core.list_schema(min_length=len(parts), max_length=len(parts), strict=True)
    return Schema(
        core.chain_schema([listed, core.tuple_schema([each.checked for each in parts])]),
        shown | ({"prefixItems": [each.shown for each in parts]} if parts else {}),
    )


def _object(parts: dict[str, Schema]) -> Schema:
    needed = [name for name, each in parts.items() if each.checked["type"] != "default"]
    fields = {name: core.typed_dict_field(each.checked) for name, each in parts.items()}
    return Schema(
        core.typed_dict_schema(fields, extra_behavior="forbid"),
        {
            "type": "object",
            "properties": {name: each.shown for name, each in parts.items()},
            "required": needed,
            "additionalProperties": False,
        },
    )


def _either(options: list[Schema], complaint: str) -> Schema:
    return Schema(
        core.union_schema(
            list(map(operator.attrgetter("checked"), options)),
            mode="left_to_right",
            custom_error_type="choice",
            custom_error_message=complaint,
        ),
        {"anyOf": [each.shown for each in options]},
    )
