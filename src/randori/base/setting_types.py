"""The pydantic types of settings, with their checks and the ways that people type them."""

import inspect
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
)

from randori.base import numerals, user_code
from randori.base.paths import user_path
from randori.base.plain import plain


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _reject_ambiguous(value: Any) -> Any:
    if numerals.is_ambiguous(value):
        raise ValueError(f"its point or comma is ambiguous. {numerals.ADVICE}")
    return _reject_bool(value)


def _none_by_name(value: Any) -> Any:
    # TOML has no null.
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def split(value: Any) -> Any:
    """A list, from one value or from text with commas."""
    return value.split(",") if isinstance(value, str) else _as_list(value)


def _split_integers(value: Any) -> Any:
    # 64,128 is plainly two numbers, but 1,024 and 1,536 are not.
    if isinstance(value, str) and re.search(r"[0-9],0[0-9]{2}\b|\b[1-9],[0-9]{3}\b", value):
        raise ValueError(
            "a comma is ambiguous. Write no mark for thousands, and a list as in [8, 1024]"
        )
    return split(value)


def split_decimals(value: Any) -> Any:
    """`split`, for numbers that might have a decimal comma."""
    if isinstance(value, str) and "." not in value and re.search(r"(^|[ ,])[0-9]+,[0-9]", value):
        raise ValueError("a comma is ambiguous. Write a number as in 0.5, and a list as in [1, 0]")
    return _split_integers(value)


def _reject_huge(value: int) -> int:
    if value > 10**15:
        raise ValueError("it must be at most 1e15")
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def as_reference(value: Any) -> Any:
    """The name by which the user's code can be found again, or None."""
    if (value := _none_by_name(value)) is None:
        return None
    if isinstance(value, str) and user_code.is_reference(value):
        return user_code.absolute(value)
    if not (isinstance(value, type) or inspect.isroutine(value) or isinstance(value, partial)):
        raise ValueError("it must be path/to/file.py:name, or in Python a class or a function")
    return user_code.hold(value)


def _as_file(value: Any) -> Any:
    """A path that a resume finds from any folder."""
    value = _none_by_name(value)
    return str(user_path(value).absolute()) if isinstance(value, str | os.PathLike) else value


def _plain(value: Any) -> Any:
    return plain(value, "It")


ANY_CASE = BeforeValidator(_lower_case)
OR_NONE = BeforeValidator(_none_by_name)
NONE_AS_WORD = BeforeValidator(lambda value: "none" if value is None else value)
Code = Annotated[str | None, BeforeValidator(as_reference)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_plain)]
Whole = Annotated[int, BeforeValidator(_reject_ambiguous), AfterValidator(_reject_huge)]
Number = Annotated[float, BeforeValidator(_reject_bool)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
TextOrNone = Annotated[str | None, OR_NONE]
FileOrNone = Annotated[str | None, BeforeValidator(_as_file)]
PositiveOrNone = Annotated[Positive | None, OR_NONE]
CountOrNone = Annotated[Annotated[Whole, Field(ge=1)] | None, OR_NONE]
QueueSize = Annotated[Annotated[Whole, Field(ge=1, le=100_000)] | None, OR_NONE]
Megabytes = Annotated[Positive, Field(le=2**20)]
Widths = Annotated[
    tuple[Annotated[Whole, Field(ge=1, le=4096)], ...],
    Field(max_length=16),
    BeforeValidator(_split_integers),
]
Patterns = Annotated[
    tuple[Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)], ...],
    Field(max_length=100),
    BeforeValidator(split),
]

Seats = Annotated[
    Annotated[tuple[Whole, ...], Field(max_length=1000), BeforeValidator(split)] | None, OR_NONE
]


def _as_teams(value: Any) -> Any:
    value = list(value.values()) if isinstance(value, Mapping) else value
    rows: Any = value if isinstance(value, list | tuple) else [None]
    if not all(isinstance(team, list | tuple) for team in rows):
        raise ValueError('it must have a list of seats for each team, as in [[0, 1], ["a", "b"]]')
    if not all(type(seat) in (int, str) for team in rows for seat in team):
        raise ValueError("each seat must be a number or a name")
    if not 1 <= sum(map(len, rows)) <= 1000:
        raise ValueError("it must have 1 to 1,000 seats")
    return value


TeamsOrNone = Annotated[
    Annotated[tuple[tuple[int | str, ...], ...], BeforeValidator(_as_teams)] | None, OR_NONE
]

# One number is a constant; see `randori.maths.schedules`.
_POINTS = Field(min_length=1, max_length=100)
Schedule = Annotated[tuple[NotNegative, ...], _POINTS, BeforeValidator(split_decimals)]
PositiveSchedule = Annotated[tuple[Positive, ...], _POINTS, BeforeValidator(split_decimals)]
ProbabilitySchedule = Annotated[tuple[Share, ...], _POINTS, BeforeValidator(split_decimals)]
