"""Parsers of numbers and `key=value` pairs as people type them."""

import ast
import contextlib
import functools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

import typer

from randori.base import numerals
from randori.base.errors import UsageError, brief

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_MAX_CHARACTERS = 10_000


def count(text: str | int) -> int:
    """A whole number, written as 1000000, 1_000_000 or 1e6."""
    if numerals.is_ambiguous(text):
        raise typer.BadParameter(f"{text} is ambiguous. {numerals.ADVICE}.")
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        if (number := float(text)).is_integer():
            return int(number)
    raise typer.BadParameter(f"{brief(text)} is not a whole number such as 1000000 or 1e6.")


def pairs(texts: Sequence[str] | None, flag: str) -> dict[str, Any]:
    """The `key=value` arguments of a repeated `flag`. The last of a key wins."""
    found = {}
    for text in texts or ():
        key, equals, rest = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise UsageError(f"{flag} takes key=value, not {brief(text)}.")
        if len(rest) > _MAX_CHARACTERS:
            raise UsageError(f"A value of {flag} may have {_MAX_CHARACTERS:,} characters at most.")
        found[key] = _value(rest)
        # Settings know whether they are whole numbers, but an environment's arguments do not.
        if flag == "--env-arg" and _may_group_thousands(rest):
            raise UsageError(
                f"In {flag} {key}, {rest} is ambiguous. {numerals.ADVICE}. For text, write "
                f"""'{key}="{rest}"'."""
            )
    return found


def _may_group_thousands(text: str) -> bool:
    """Whether `text` is like 1,500 or 1.000.000, and not a decimal, a version or an IP address."""
    return numerals.is_ambiguous(text) and ("," in text or text.endswith(".000"))


def seat_numbers(text: str | None) -> list[int] | None:
    """The seats in a list such as 0,2."""
    if text is not None and not re.fullmatch(r"\[? *[0-9]{1,9}([ ,]+[0-9]{1,9})* *\]?", text):
        raise UsageError(f"--seats takes seat numbers such as 0 or 0,2, not {brief(text)}.")
    return None if text is None else list(map(int, re.findall("[0-9]+", text)))


def _value(text: str) -> Any:
    """A number, true, false, none, a list or dict as JSON or Python writes it, or else text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?\d[\d_]*", text):
        with contextlib.suppress(ValueError):
            return int(text)
    with contextlib.suppress(ValueError):
        if math.isfinite(number := numerals.read_float(text)):
            # A count written as 1e6 must work wherever 1000000 would.
            return int(number) if re.fullmatch(r"\d+[eE]\+?\d{1,2}", text) else number
    if text.startswith(("[", "(", "{", '"', "'")):
        read_json = functools.partial(json.loads, parse_float=numerals.read_float)
        for parse in (read_json, ast.literal_eval):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                value = parse(text)
                return list(value) if isinstance(value, tuple) else value
    return text
