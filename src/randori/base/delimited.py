"""Tables of plain values in text files, as editors and spreadsheets save them."""

import contextlib
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from randori.base import numerals
from randori.base.errors import UsageError, brief
from randori.base.text import encoding_of

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20  # Before a header.
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_TOTALS = "total", "totals", "grand total"


def open_text(path: Path) -> IO[str]:
    """The file, which may be gzipped, as text."""
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        encoding = encoding_of(file.read(2))
    text: IO[str] = opener(path, "rt", encoding=encoding, errors="replace")
    return text


@contextlib.contextmanager
def reading(path: Path) -> Iterator[IO[str]]:
    """`open_text`, with any failure to read explained."""
    try:
        with open_text(path) as file:
            yield file
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Could not read {path}: {reason}.") from None


def json_rows(lines: Iterable[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object in the `lines` of a JSON Lines file, with its number in the file."""
    for number, line in enumerate(lines, 1):
        fields = None
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(line)
        if isinstance(fields, dict):
            yield number, fields
        elif line.strip():
            raise UsageError(
                f"{path}, row {number:,} is not a JSON object. Write one on each line."
            )


class DelimitedTable:
    """The rows of a CSV or TSV `file`, after any title lines and its `header`.

    A decimal mark is a point, or else a comma throughout.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._path = path
        head = list(itertools.islice(file, MAX_TITLE_LINES))
        if (found := _find_header(head)) is None:
            raise UsageError(f"{path} has no header. Begin it with a row that names each column.")
        self._skipped, self.delimiter = found
        self.header = _cells(head[self._skipped], self.delimiter)
        lines = itertools.chain(head[self._skipped + 1 :], file)
        self._reader = csv.reader(
            lines, delimiter=self.delimiter, skipinitialspace=True, strict=True
        )
        self._decimal_mark = "." if self.delimiter == "," else None

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with its number in the file and a cell for each heading."""
        width = len(self.header)
        total_row = None
        for cells in self._reader:
            number = self._skipped + 1 + self._reader.line_num
            cells = [each.strip() for each in cells]
            if any(cells[width:]):
                raise UsageError(
                    f"{self._path}, row {number:,} has more cells than the header. Put quotes "
                    f"around any cell that contains {self.delimiter!r}."
                )
            if not any(cells) or cells == self.header:  # Files that were joined repeat the header.
                continue
            if cells[0].startswith("```"):  # The fence of a table that was pasted from Markdown.
                continue
            total_row = number if cells[0].casefold().rstrip(":") in _TOTALS else None
            yield number, cells[:width] + [""] * (width - len(cells))
        if total_row is not None:
            raise UsageError(f"{self._path}, row {total_row:,} is a row of totals. Delete it.")

    def number(self, cell: str, row: int, heading: str) -> float | None:
        """The number in a cell, or None if it has other text. True is 1, and false 0."""
        text = cell.replace("\N{MINUS SIGN}", "-")
        if not re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?", text):
            return _WORDS.get(text.casefold())
        marks = re.findall("[.,]", text)
        if len(marks) > 1 and len(set(marks)) == 1 and not numerals.is_ambiguous(text):
            return None  # A date, a version or a list.
        may_group = self.delimiter != ";" and marks == [","] and numerals.is_ambiguous(text)
        if marks and self._decimal_mark is None and not may_group:
            self._decimal_mark = marks[-1]
        elif marks == [","] and self.delimiter == "," and not may_group:  # In quotes.
            return float(text.replace(",", "."))
        if marks and marks != [self._decimal_mark]:
            raise UsageError(
                f"{self._path}, row {row:,}, column {brief(heading)}: {brief(cell)} is ambiguous. "
                "Write numbers with no mark for thousands, and one kind of decimal mark."
            )
        return float(text.replace(",", "."))

    @property
    def has_decimal_points(self) -> bool:
        """Whether its decimal mark is known to be a point."""
        return self._decimal_mark == "."


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The index of the header among a file's first `lines`, and its delimiter."""
    scores: dict[tuple[int, str], tuple[int, int, int]] = {}
    for delimiter in DELIMITERS:
        rows = {
            number: _cells(line, delimiter)
            for number, line in enumerate(lines)
            if line.strip() and not line.startswith(("#", "sep=", "```"))
        }
        # With this delimiter, the header is the first line that has as many headings as any. The
        # first column may be an index, which has none.
        widths = {n: 1 + sum(map(bool, cells[1:])) for n, cells in rows.items() if _is_words(cells)}
        if not widths:
            continue
        number = max(widths, key=widths.__getitem__)
        # Text may hold any mark, so the delimiter is the one that splits the most lines in a row.
        onwards = (cells for n, cells in rows.items() if n >= number)
        split = len(list(itertools.takewhile(lambda cells: len(cells) > 1, onwards)))
        scores[number, delimiter] = split, widths[number], -number
    return max(scores, key=scores.__getitem__, default=None)


def _cells(line: str, delimiter: str) -> list[str]:
    cells: list[str] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [each.strip() for each in cells]


def _is_words(cells: list[str]) -> bool:
    """Whether `cells` could be headings."""
    return any(cells) and not any(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", c) for c in cells)
