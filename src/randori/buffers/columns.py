"""Conversion between a structured array and plain columns, which are what files can hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from randori.base.types import Array


def columns(rows: Array, name: str = "") -> Iterator[tuple[str, Array]]:
    """The name and a view of each plain field of structured `rows`, however deeply nested."""
    if rows.dtype.names is None:
        yield name, rows
    for field in rows.dtype.names or ():
        yield from columns(rows[field], f"{name}/{field}".lstrip("/"))


def as_columns(rows: Array) -> dict[str, Array]:
    """A copy of each of the `columns` of `rows`, by name."""
    return {name: column.copy() for name, column in columns(rows)}


def from_columns(dtype: np.dtype[Any], count: int, arrays: dict[str, Array]) -> Array:
    """A structured array of `count` rows, filled from what `as_columns` gave."""
    rows = np.zeros(count, dtype)
    for name, column in columns(rows):
        column[...] = arrays[name]
    return rows
