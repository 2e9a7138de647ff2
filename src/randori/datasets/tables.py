"""Reads game records as people keep them: CSV, TSV or JSON Lines, from an editor or a spreadsheet.

This finds the rows and their columns. What a cell means is left to `randori.datasets.cells`.
"""

import collections
import contextlib
import csv
import functools
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from randori.base.errors import UsageError, brief
from randori.base.text import encoding_of
from randori.experience.data_settings import FLAGS

SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson"
_MOST_CHARACTERS = 100_000  # In a row.
GLANCE = 10_000  # Rows from which the habits of a file are judged.
NOT_UTF8 = "It has text that is not UTF-8; save it as CSV UTF-8"
_MOST_TITLE_LINES, _MOST_ROW_LINES, _MOST_KEYS = 20, 100, 1000
_BY_SEAT = "rating", "weight"
_HEADINGS = {
    "moves": ("moves", "actions"),
    "result": ("result", "outcome"),
    "winner": ("winner",),
    "rating": ("rating", "ratings", "elo"),
    "weight": ("weight", "weights"),
    "version": ("version", "gameversion"),
    "seed": ("seed",),
    "check": ("check",),
    "random_steps": ("randomsteps",),
    "split": ("split",),
    "validation": ("validation", "isvalidation"),
    "train": ("train", "istrain"),
}


class Row(NamedTuple):
    """The cells that are not blank, by their roles. A seat's own column is `rating_0` or so."""

    line: int
    cells: dict[str, Any]
    fault: str | None = None


class Headings:
    """Works out the role of each column. `own` are the user's headings for some roles."""

    def __init__(self, own: Mapping[str, str | None]) -> None:
        self._own = {_folded(name): role for role, name in own.items() if name is not None}
        replaced = set(own) | (set(FLAGS) if any(map(own.get, FLAGS)) else set())
        usual = ((role, name) for role, names in _HEADINGS.items() for name in names)
        self._usual = {name: role for role, name in usual if role not in replaced}
        self._replaced, self.wanted = replaced, own.get("moves") or "moves"

    def checked_roles(self, headings: Sequence[str], path: Path) -> list[str | None]:
        """`roles`, unless they lack one of the user's, or have one twice."""
        for name in self._own.keys() - set(map(_folded, headings)):
            raise UsageError(f"`columns` names {name!r}, but {path} has only {brief(headings)}.")
        roles = self.roles(headings)
        for role, count in collections.Counter(filter(None, roles)).items():
            if count > 1:
                raise UsageError(f"{path} has {count} columns that could be `{role}`. Keep one.")
        return roles

    def roles(self, headings: Sequence[str]) -> list[str | None]:
        """Each column's, or None if it is to be ignored."""
        names = list(map(_folded, headings))
        roles = [self._own.get(name) or self._usual.get(name) for name in names]
        for column, name in enumerate(names):
            found = re.fullmatch(r"([a-z]+)([0-9]{1,3})", name)
            if found and not roles[column] and self._usual.get(found[1]) in _BY_SEAT:
                role = f"{self._usual[found[1]]}_{int(found[2])}"
                roles[column] = None if role in self._replaced else role
        for stem in _BY_SEAT:
            seats = {
                c: int(r[len(stem) + 1 :]) for c, r in enumerate(roles) if r and f"{stem}_" in r
            }
            if len(seats) > 1 and min(seats.values()) > 0:  # People count from 0 or from 1.
                for column, seat in seats.items():
                    roles[column] = f"{stem}_{seat - 1}"
        return roles


def rows_of(path: Path, headings: Headings) -> Iterator[Row]:
    """Every row that is not blank. A file that cannot be read as records is an error."""
    try:
        with _opened(path) as file:
            lines = _lines(file, path)
            head = list(itertools.islice((x for x in lines if x[1].strip()), _MOST_TITLE_LINES))
            is_json = any(re.match(r'\s*\{\s*"', text) for _, text in head[:2])
            is_json |= any(each.lower() in (".jsonl", ".ndjson") for each in path.suffixes[-2:])
            if head and re.match(r"\s*\[\s*(\{|$)", head[0][1]):
                raise UsageError(f"{path} is one JSON list. Write one object on each line.")
            if is_json:
                yield from _json_rows(path, itertools.chain(head, lines), headings)
            else:
                yield from _delimited_rows(path, head, lines, headings)
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(f"Could not read the records in {path}: {why}.") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        start = file.read(64)
    encoding = encoding_of(start)
    if "\0" in start.decode(encoding, errors="replace"):
        raise UsageError(
            f"{path} is not text in UTF-8 or marked UTF-16. Save a workbook as CSV, and give a "
            "Minari dataset by its folder."
        )
    with opener(path, "rt", encoding=encoding, errors="replace") as text:
        yield text


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    for number in itertools.count(1):
        if not (text := file.readline(_MOST_CHARACTERS + 2)):
            return
        if len(text.rstrip("\n")) > _MOST_CHARACTERS:
            raise UsageError(
                f"{path}, row {number} has over {_MOST_CHARACTERS:,} characters, which is the "
                "limit. Keep such long episodes in a Minari dataset."
            )
        yield number, text


def _json_rows(path: Path, lines: Iterator[tuple[int, str]], headings: Headings) -> Iterator[Row]:
    """A key that a row leaves out is a blank, so the keys of the first rows serve as a header."""
    fold, keys = functools.lru_cache(_MOST_KEYS)(_folded), dict[str, None]()
    with _opened(path) as file:
        for _, fields in itertools.islice(_objects(_lines(file, path)), GLANCE):
            keys |= dict.fromkeys(map(fold, fields or ()) if len(keys) < _MOST_KEYS else ())
    roles = dict(zip(keys, headings.checked_roles(list(keys), path), strict=True))
    flags = _blank_flags(roles.values())
    for number, fields in _objects(lines):
        if fields is None:
            yield Row(number, {}, "it is not a JSON object")
        else:
            own = [roles[k] if k in roles else headings.roles([k])[0] for k in map(fold, fields)]
            yield Row(number, flags | _cells(own, fields.values()))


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
    place, mark, titles = _find_header(path, head, headings)
    roles = headings.checked_roles(titles, path)
    flags = _blank_flags(roles)
    for number, cells in _split(itertools.chain(head[place + 1 :], lines), mark):
        if cells is None:
            yield Row(number, {}, "it has a quotation mark that does not close a cell")
        elif not any(cells) or cells == titles:  # Files that were joined repeat their header.
            continue
        elif len(titles) == 1:
            yield Row(number, _cells(roles, [" ".join(cells)]))
        elif any(cells[len(titles) :]):
            why = f"it has more cells than the header. Put quotes round any that holds {mark!r}"
            yield Row(number, {}, why)
        else:
            yield Row(number, flags | _cells(roles, cells))


def _find_header(
    path: Path, head: list[tuple[int, str]], headings: Headings
) -> tuple[int, str, list[str]]:
    """Its place in `head`, the delimiter, and its cells. It is the widest line that names moves."""
    found = []
    for (place, (_, text)), mark in itertools.product(enumerate(head), ",;\t|"):
        for _, cells in _split(iter([(0, text)]), mark):
            if cells and "moves" in (roles := headings.roles(cells)):
                found.append((sum(map(bool, roles)), sum(map(bool, cells)), place, mark, cells))
    if not found:
        start = f"It begins {brief(head[0][1].strip())}" if head else "It is empty"
        if any("\N{REPLACEMENT CHARACTER}" in text for _, text in head):
            start = NOT_UTF8
        raise UsageError(
            f"{path} has no column headed `{headings.wanted}` in its first {_MOST_TITLE_LINES} "
            f"rows. {start}. Add a header, or name the column with --set columns.moves=HEADING."
        )
    return max(found, key=lambda each: each[:2])[2:]


def _split(lines: Iterator[tuple[int, str]], mark: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line and its cells. A stray quotation mark spoils only its own row."""
    ahead: collections.deque[tuple[int, str]] = collections.deque()

    def following(first: str) -> Iterator[str]:
        yield first
        for index in range(_MOST_ROW_LINES - 1):
            ahead.extend(itertools.islice(lines, int(index == len(ahead))))
            if index == len(ahead):
                return
            yield ahead[index][1]

    while line := ahead.popleft() if ahead else next(lines, None):
        number, text = line
        cells: list[str] | None = text.split(mark)
        if '"' in text:
            reader = csv.reader(following(text), delimiter=mark, strict=True, skipinitialspace=True)
            try:
                cells = next(reader)
            except csv.Error:
                cells = None
            else:
                for _ in range(reader.line_num - 1):
                    ahead.popleft()
        yield number, cells and list(map(str.strip, cells))


def _cells(roles: Sequence[str | None], values: Iterable[Any]) -> dict[str, Any]:
    pairs = zip(roles, values, strict=False)
    return {role: value for role, value in pairs if role and value is not None and value != ""}


def _blank_flags(roles: Collection[str | None]) -> dict[str, Any]:
    """Under a flag that some rows have, a blank says something too."""
    return {role: "" for role in FLAGS if role in roles}


def _folded(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())
