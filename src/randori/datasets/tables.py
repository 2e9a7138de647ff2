"""The reading of tables of games (CSV, TSV or JSON Lines), as editors and spreadsheets save them.

This finds the rows, and each column's role, such as moves or result. `cells` parses the values.
"""

import collections
import contextlib
import csv
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from randori.base.delimited import open_text
from randori.base.errors import UsageError, brief
from randori.datasets.settings import SPLIT_COLUMNS

SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson"
_MAX_CHARACTERS = 100_000  # In a row.
_MAX_TITLE_LINES, _MAX_ROW_LINES = 20, 100
_NO_HEADING = re.compile(r"(Unnamed: [0-9]+)?")  # Blank, or what pandas writes for a blank.
_ROLES = {  # By heading, in lower case and without punctuation.
    **{
        role: role
        for role in ("moves", "result", "winner", "version", "seed", "check", *SPLIT_COLUMNS)
    },
    **dict.fromkeys(("rating", "ratings", "elo"), "rating"),
    **dict.fromkeys(("weight", "weights"), "weight"),
    "actions": "moves",
    "outcome": "result",
    "gameversion": "version",
    "randomsteps": "random_steps",
    "isvalidation": "validation",
    "istrain": "train",
}


class Row(NamedTuple):
    """One row's cells that are not blank, by their roles. A player's own is `rating_0` or so."""

    line: int
    cells: dict[str, Any]
    fault: str | None = None


class Headings:
    """A map from headings to roles, for a game of `seats`. `user_headings` override some."""

    def __init__(self, user_headings: Mapping[str, str | None], seats: int) -> None:
        self._user_roles = {
            _normalise_heading(name): role
            for role, name in user_headings.items()
            if name is not None
        }
        self._replaced = set(user_headings) | (
            set(SPLIT_COLUMNS) if any(map(user_headings.get, SPLIT_COLUMNS)) else set()
        )
        self._seats = seats
        self.moves_heading = user_headings.get("moves") or "moves"

    def role(self, heading: str) -> str | None:
        """The role of a column, or None if it is to be ignored."""
        name = _normalise_heading(heading)
        stem = name.rstrip("0123456789")
        role = _ROLES.get(stem)
        number = name[len(stem) :]
        if number:
            is_per_player = role in ("rating", "weight") and len(number) < 4
            role = f"{role}_{int(number)}" if is_per_player else None
        return self._user_roles.get(name) or (None if role in self._replaced else role)

    def roles(self, headings: Sequence[str], path: Path) -> list[str | None]:
        """The roles in a whole header, with its players counted from 0."""
        for name in self._user_roles.keys() - set(map(_normalise_heading, headings)):
            raise UsageError(f"`columns` names {name!r}, but {path} has no such column.")
        roles = list(map(self.role, headings))
        for role, count in collections.Counter(filter(None, roles)).items():
            if count > 1:
                raise UsageError(f"{path} has {count} columns that could be `{role}`. Keep one.")
        # A player's own column is `rating_N` or `weight_N`. Both prefixes have 7 characters.
        players = {role: int(role[7:]) for role in roles if role and role[7:].isdecimal()}
        numbers = set(players.values())
        starts = [start for start in (0, 1) if numbers <= set(range(start, start + self._seats))]
        if not starts or (len(starts) == 2 and players.keys() - self._user_roles.values()):
            raise UsageError(
                f"In {path}, the columns {', '.join(players)} do not show whether the "
                f"{self._seats} players are counted from 0 or from 1. Name each, counting from 0, "
                f"as in --set columns.{min(players)[:7]}0=HEADING."
            )
        from_zero = {role: f"{role[:7]}{number - starts[0]}" for role, number in players.items()}
        return [role and from_zero.get(role, role) for role in roles]


def rows_of(path: Path, headings: Headings) -> Iterator[Row]:
    """Every row that is not blank. A file that cannot be read as records is an error."""
    try:
        with open_text(path) as file:
            lines = _lines(file, path)
            head = list(itertools.islice((x for x in lines if x[1].strip()), _MAX_TITLE_LINES))
            is_json = any(re.match(r'\s*\{\s*"', text) for _, text in head[:2])
            is_json |= any(each.lower() in (".jsonl", ".ndjson") for each in path.suffixes[-2:])
            if head and re.match(r"\s*\[\s*(\{|$)", head[0][1]):
                raise UsageError(f"{path} is one JSON list. Write one object on each line.")
            if is_json:
                yield from _json_rows(path, itertools.chain(head, lines), headings)
            else:
                yield from _delimited_rows(path, head, lines, headings)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Could not read the records in {path}: {reason}.") from None


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for number in itertools.count(1):
        if not (text := file.readline(_MAX_CHARACTERS + 2)):
            return
        if len(text.rstrip("\n")) > _MAX_CHARACTERS:
            raise UsageError(
                f"{path}, row {number} has over {_MAX_CHARACTERS:,} characters, which is the "
                "limit. Keep such long episodes in a Minari dataset."
            )
        yield number, text


def _json_rows(path: Path, lines: Iterator[tuple[int, str]], headings: Headings) -> Iterator[Row]:
    """The keys of all the rows serve as a header. One that a row leaves out is a blank."""
    found: dict[str, None] = {}
    with open_text(path) as file:
        for _, fields in _objects(_lines(file, path)):
            found |= {key: None for key in fields or () if key not in found and headings.role(key)}
    names = list(dict.fromkeys(map(_normalise_heading, found)))
    by_name = dict(zip(names, headings.roles(names, path), strict=True))
    roles = {key: by_name[_normalise_heading(key)] for key in found}
    flags = {role: "" for role in SPLIT_COLUMNS if role in roles.values()}
    for number, fields in _objects(lines):
        if fields is None:
            yield Row(number, {}, "it is not a JSON object")
        else:
            yield Row(number, flags | _cells(map(roles.get, fields), fields.values()))


def _objects(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any] | None]]:
    for number, text in (line for line in lines if line[1].strip()):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        yield number, fields if isinstance(fields, dict) else None


def _delimited_rows(
    path: Path, head: list[tuple[int, str]], lines: Iterator[tuple[int, str]], headings: Headings
) -> Iterator[Row]:
    index, delimiter, header = _find_header(path, head, headings)
    roles = headings.roles(header, path)
    flags = {role: "" for role in SPLIT_COLUMNS if role in roles}  # Under these, a blank means no.
    # Moves may have a cell each, from their own column up to the next one that has a heading.
    start = roles.index("moves")
    later = range(start + 1, len(header))
    end = next((column for column in later if not _NO_HEADING.fullmatch(header[column])), None)
    for number, cells in _split(itertools.chain(head[index + 1 :], lines), delimiter):
        if cells is None:
            yield Row(number, {}, "it has a quotation mark that does not close a cell")
        elif any(cells) and cells != header:  # Files that were joined repeat their header.
            if start < len(cells) and " " not in cells[start]:
                moves = cells[start:end]
                cells[start:end] = [" ".join(moves).strip()] + [""] * (len(moves) - 1)
            if any(cells[len(header) :]):
                reason = (
                    "it has more cells than the header. Put quotes around any cell that contains "
                    f"{delimiter!r}"
                )
                yield Row(number, {}, reason)
            else:
                yield Row(number, flags | _cells(roles, cells))


def _find_header(
    path: Path, head: list[tuple[int, str]], headings: Headings
) -> tuple[int, str, list[str]]:
    """The header's index in `head`, delimiter and cells: the widest line with moves."""
    found = []
    for (index, (_, text)), delimiter in itertools.product(enumerate(head), ",;\t|"):
        for _, cells in _split(iter([(0, text)]), delimiter):
            if cells and "moves" in (roles := list(map(headings.role, cells))):
                found.append(
                    (sum(map(bool, roles)), sum(map(bool, cells)), index, delimiter, cells)
                )
    if not found:
        start = f"It begins {brief(head[0][1].strip())}" if head else "It is empty"
        raise UsageError(
            f"{path} has no column headed `{headings.moves_heading}` in its first "
            f"{_MAX_TITLE_LINES} rows. {start}. Add a header, or name the column with --set "
            "columns.moves=HEADING. For a row for each step, give columns.observation and "
            "columns.action. "
            "Save a workbook as CSV UTF-8, and give a Minari dataset by its folder."
        )
    return max(found, key=lambda each: each[:2])[2:]


def _split(
    lines: Iterator[tuple[int, str]], delimiter: str
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line and its cells. A stray quotation mark spoils only its own row."""
    (lines,) = itertools.tee(lines, 1)  # So that a copy can look ahead, for a cell of many lines.
    for number, text in lines:
        cells = _split_quoted(text, lines, delimiter) if '"' in text else text.split(delimiter)
        yield number, cells and list(map(str.strip, cells))


def _split_quoted(text: str, lines: Iterator[tuple[int, str]], delimiter: str) -> list[str] | None:
    ahead = (line for _, line in itertools.islice(itertools.tee(lines)[1], _MAX_ROW_LINES - 1))
    source = itertools.chain([text], ahead)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        cells = next(reader)
        list(itertools.islice(lines, reader.line_num - 1))  # Those lines were part of this row.
        return cells
    return None


def _cells(roles: Iterable[str | None], values: Iterable[Any]) -> dict[str, Any]:
    pairs = zip(roles, values, strict=False)
    return {role: value for role, value in pairs if role and value is not None and value != ""}


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())
