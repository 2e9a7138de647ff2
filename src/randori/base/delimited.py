"""Tables of plain values in text files, as editors and spreadsheets save them."""

import contextlib
import csv
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from randori.base import numerals
from randori.base.errors import UsageError, brief
from randori.base.text import encoding_of

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 20  # Before a header.
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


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


class DelimitedTable:
    """The rows of a CSV or TSV `file`, after any title lines and its `header`.

    A decimal mark is a point, or else a comma throughout.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._path = path
        head = list(itertools.islice(file, MAX_TITLE_LINES))
        # The header is the first line that has as many cells as any.
        filled = {
            (number, delimiter): sum(map(bool, _cells(line, delimiter)))
            for number, line in enumerate(head)
            for delimiter in DELIMITERS
            if not line.startswith(("#", "sep=")) and _is_words(_cells(line, delimiter))
        }
        if not filled:
            raise UsageError(f"{path} has no header. Begin it with a row that names each column.")
        self._skipped, self._delimiter = max(filled, key=filled.__getitem__)
        self.header = _cells(head[self._skipped], self._delimiter)
        lines = itertools.chain(head[self._skipped + 1 :], file)
        self._reader = csv.reader(
            lines, delimiter=self._delimiter, skipinitialspace=True, strict=True
        )
        self._decimal_mark = "." if self._delimiter == "," else None

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with its number in the file and a cell for each heading."""
        width = len(self.header)
        for cells in self._reader:
            number = self._skipped + 1 + self._reader.line_num
            cells = [each.strip() for each in cells]
            if any(cells[width:]):
                raise UsageError(
                    f"{self._path}, row {number:,} has more cells than the header. Put quotes "
                    f"around any cell that contains {self._delimiter!r}."
                )
            if any(cells) and cells != self.header:  # Files that were joined repeat their header.
                yield number, cells[:width] + [""] * (width - len(cells))

    def number(self, cell: str, row: int, heading: str) -> float | None:
        """The number in a cell, or None if it has other text. True is 1, and false 0."""
        text = cell.replace("\N{MINUS SIGN}", "-")
        if not re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?", text):
            return _WORDS.get(text.casefold())
        marks = re.findall("[.,]", text)
        if len(marks) > 1 and len(set(marks)) == 1 and not numerals.is_ambiguous(text):
            return None  # A date, a version or a list.
        may_group = self._delimiter != ";" and marks == [","] and numerals.is_ambiguous(text)
        if marks and self._decimal_mark is None and not may_group:
            self._decimal_mark = marks[-1]
        elif marks == [","] and self._delimiter == "," and not may_group:  # In quotes.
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


def _cells(line: str, delimiter: str) -> list[str]:
    cells: list[str] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [each.strip() for each in cells]


def _is_words(cells: list[str]) -> bool:
    """Whether `cells` could be headings."""
    return any(cells) and not any(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", c) for c in cells)
