"""A structured array as plain ones, which is how files hold it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from randori.base.types import Array


def columns(rows: Array, name: str = "") -> Iterator[tuple[str, Array]]:
    """A view of each plain field of structured `rows`, however deep."""
    if rows.dtype.names is None:
        yield name, rows
    for field in rows.dtype.names or ():
        yield from columns(rows[field], f"{name}/{field}".lstrip("/"))


def as_columns(rows: Array) -> dict[str, Array]:
    """A copy of its `columns`, since a checkpoint cannot hold a structured array."""
    return {name: column.copy() for name, column in columns(rows)}


def from_columns(kind: np.dtype[Any], count: int, arrays: dict[str, Array]) -> Array:
    """The `count` rows that have these `columns`."""
    rows = np.zeros(count, kind)
    for name, column in columns(rows):
        column[...] = arrays[name]
    return rows
