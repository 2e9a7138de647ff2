"""Cases: the `options` with which each episode of an evaluation is reset."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from randori.base import delimited, numerals
from randori.base.errors import UsageError, brief
from randori.base.paths import user_path

Case: TypeAlias = Mapping[str, Any]
CasesLike: TypeAlias = str | os.PathLike[str] | Sequence[Case] | Any  # Or a DataFrame.

MAX_CASES = 100_000
_MAX_MEBIBYTES = 256


def read_cases(given: CasesLike) -> list[Case]:
    """The rows of a CSV or JSON Lines file, of a DataFrame, or of a list of dicts."""
    name = "`cases`"
    if isinstance(given, str | os.PathLike):
        path, name = user_path(given), os.fspath(given)
        if path.is_file() and path.stat().st_size > _MAX_MEBIBYTES * 2**20:
            raise UsageError(f"{name} is larger than {_MAX_MEBIBYTES} MiB, the limit for cases.")
        is_json = not {".jsonl", ".ndjson", ".json"}.isdisjoint(map(str.lower, path.suffixes))
        given = list(_json_rows(path) if is_json else _table_rows(path))
    elif hasattr(given, "notna") and hasattr(given, "columns"):
        frame: Any = given
        rows = zip(frame.to_dict("records"), frame.notna().to_dict("records"), strict=True)
        given = [{k: v for k, v in row.items() if is_filled[k]} for row, is_filled in rows]
    if not (isinstance(given, Sequence) and all(isinstance(each, Mapping) for each in given)):
        raise UsageError(
            f"`cases` must be a file, a DataFrame or a list of dicts, not {brief(given)}."
        )
    if not 1 <= len(given) <= MAX_CASES:
        raise UsageError(f"{name} must have 1 to {MAX_CASES:,} cases, not {len(given):,}.")
    return [dict(each) for each in given]  # type: ignore[arg-type]


def _json_rows(path: Path) -> Iterator[Case]:
    with delimited.reading(path) as file:
        lines = file.readlines()
    for number, line in enumerate(lines, 1):
        _require_utf8(path, number, line)
    return (case for _, case in delimited.json_rows(lines, path))


def _table_rows(path: Path) -> Iterator[Case]:
    with delimited.reading(path) as file:
        table = delimited.DelimitedTable(file, path)
        rows = list(table)
    _require_utf8(path, None, "".join(table.header))
    for number, cells in rows:
        _require_utf8(path, number, "".join(cells))
    columns: dict[str, list[Any]] = {}
    for index, heading in enumerate(table.header):
        if heading in columns:
            raise UsageError(f"{path} has two columns headed {brief(heading)}. Keep one.")
        if heading and not heading.startswith("Unnamed: "):  # Those are a DataFrame's index.
            columns[heading] = _column(table, path, heading, {n: row[index] for n, row in rows})
    for values in zip(*columns.values(), strict=True):
        yield {name: each for name, each in zip(columns, values, strict=True) if each is not None}


def _require_utf8(path: Path, row: int | None, text: str) -> None:
    if "\N{REPLACEMENT CHARACTER}" in text:
        place = "its header" if row is None else f"row {row:,}"
        raise UsageError(f"In {path}, {place} has text that is not UTF-8. Save it as UTF-8.")


def _column(
    table: delimited.DelimitedTable, path: Path, heading: str, cells: dict[int, str]
) -> list[Any]:
    """The values of one column's `cells`, by row. They are all of one type, or None if blank."""
    filled = {row: cell for row, cell in cells.items() if cell}
    words = {cell.casefold() for cell in filled.values()}
    values: dict[int, Any] = dict(filled)
    if words <= {"true", "false"}:
        values = {row: cell.casefold() == "true" for row, cell in filled.items()}
    elif all(word.startswith(("[", "{")) for word in words):
        with contextlib.suppress(ValueError, RecursionError):
            values = {row: json.loads(cell) for row, cell in filled.items()}
    elif any(re.fullmatch(r"0\d+", word) for word in words):
        pass  # Codes, whose zeros matter.
    elif all(re.fullmatch(r"[-+]?\d{1,100}", word) for word in words):
        values = {row: int(cell) for row, cell in filled.items()}
    else:
        numbers = {
            r: None if c.isalpha() else table.number(c, r, heading) for r, c in filled.items()
        }
        others = [row for row, number in numbers.items() if number is None]
        if 0 < 2 * len(others) < len(numbers):
            raise UsageError(
                f"{path}, row {others[0]:,}, column {brief(heading)}: {brief(cells[others[0]])} is "
                "not a number, as most of that column is. Fix it, or use JSON Lines."
            )
        marked = {row: cell for row, cell in filled.items() if "." in cell}
        may_group = marked and all(map(numerals.is_ambiguous, marked.values()))
        if may_group and table.delimiter == ";" and not others:  # As a German spreadsheet saves.
            row, cell = next(iter(marked.items()))
            raise UsageError(
                f"{path}, row {row:,}, column {brief(heading)}: {brief(cell)} is ambiguous. Write "
                "numbers with no mark for thousands, and decimals with a comma."
            )
        values = values if others else numbers
    return [values.get(row) for row in cells]
