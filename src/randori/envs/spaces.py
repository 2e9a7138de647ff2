"""The Gymnasium spaces that Randori understands, and their saved form."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from randori.base.errors import UsageError, brief
from randori.base.types import Array, State

_MOST_ENTRIES = 1_000_000


def require_supported(space: object, role: str) -> None:
    """Refuse, by name, a space that cannot serve as `role` (observation or action)."""
    if not isinstance(space, Box | Discrete):
        fix = " Try gymnasium.wrappers.FlattenObservation." if role == "observation" else ""
        raise UsageError(
            f"The {role} space {brief(space)} is not supported: it must be Gymnasium's Box or "
            f"Discrete.{fix}"
        )
    if not 0 < width(space) <= _MOST_ENTRIES:
        raise UsageError(
            f"The {role} space has {width(space):,} entries; it may have 1 to {_MOST_ENTRIES:,}."
        )


def choices(space: Space[Any]) -> int | None:
    """How many values a discrete space has, or None for any other space."""
    return int(space.n) if isinstance(space, Discrete) else None


def width(space: Space[Any]) -> int:
    """How many numbers a network needs for one value of `space`."""
    return choices(space) or int(np.prod(space.shape or ()))


def zeros(space: Space[Any], *leading: int) -> Array:
    """An array [*leading, ...] that can hold values of `space`."""
    return np.zeros((*leading, *(space.shape or ())), space.dtype)


def find_invalid(space: Space[Any], values: Array) -> Array | None:
    """Which of `values` [row, ...] a network could not read, or None if it can read them all.

    A Box's bounds are not enforced, since many working environments overstep their own.
    """
    if isinstance(space, Discrete):
        valid = (values >= space.start) & (values < space.start + space.n) & (values % 1 == 0)
    else:
        valid = np.isfinite(values)
    return None if valid.all() else ~valid.reshape(len(values), -1).all(axis=1)


def same_form(one: Space[Any], other: Space[Any]) -> bool:
    """Whether the two differ at most in a Box's bounds and number type."""
    if isinstance(one, Box) and isinstance(other, Box):
        return one.shape == other.shape
    if isinstance(one, Discrete) and isinstance(other, Discrete):
        return bool(one.n == other.n and one.start == other.start)
    return False


def same_values(one: Space[Any], other: Space[Any]) -> bool:
    """Whether the two hold the same values, but for rounding."""
    if isinstance(one, Box) and isinstance(other, Box) and one.shape == other.shape:
        same_kind = (one.low.dtype.kind == "f") == (other.low.dtype.kind == "f")
        return same_kind and np.allclose([one.low, one.high], [other.low, other.high], atol=0)
    return same_form(one, other)


def show(space: Space[Any]) -> str:
    """A short name for `space`, for messages."""
    if isinstance(space, Box):
        return f"Box({space.low.min():g} to {space.high.max():g}, shape {space.shape})"
    return str(space)


def describe(space: Space[Any]) -> State:
    """`space` as plain data."""
    if isinstance(space, Discrete):
        return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, Box)
    return {"kind": "box", "low": space.low, "high": space.high}


def rebuild(description: State) -> Space[Any]:
    """The space that `describe` was given."""
    if description["kind"] == "discrete":
        return Discrete(description["n"], start=description["start"])
    low, high = description["low"], description["high"]
    return Box(low, high, low.shape, low.dtype)
