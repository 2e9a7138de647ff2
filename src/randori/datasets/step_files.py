"""Tables with a row for each step, read a batch of rows at a time from any of their formats."""

import contextlib
import itertools
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from randori.base import delimited
from randori.base.errors import UsageError, brief, missing_extra
from randori.base.types import Array

BINARY_SUFFIXES = ".parquet", ".pq", ".npz"
_BATCH_CELLS = 200_000


class MemoryTable:
    """A DataFrame, or a dict of arrays."""

    def __init__(self, table: Any) -> None:
        self.columns = {str(heading): table[heading] for heading in table}

    def __str__(self) -> str:
        return "the table"


Data: TypeAlias = Path | MemoryTable
DataLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Any  # Or a DataFrame.


class RowBatch(NamedTuple):
    """Consecutive rows of some columns."""

    rows: Array  # [row] their numbers, as the user would count them
    columns: dict[str, Array]  # Floats [row, entry] with NaN for a blank, or any type for labels.
    texts: dict[tuple[str, int], str]  # The cells that are no numbers, by heading and index.


class StepFile(NamedTuple):
    """An open table. `batches` takes the headings of numbers and of labels, and a batch's rows."""

    headings: list[str]
    batches: Callable[[Sequence[str], Sequence[str], int], Iterator[RowBatch]]


def plain_heading(heading: str) -> str:
    """A heading in lower case, with one underscore for any other marks."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def holds_steps(data: Data, named: Mapping[str, object]) -> bool:
    """Whether a file has a row for each step, and not for each game. `named` is `columns`."""
    if isinstance(data, MemoryTable) or data.suffix.lower() in BINARY_SUFFIXES:
        return True
    if any(role.startswith(("observation", "action")) for role in named):
        return True
    with contextlib.suppress(UsageError), delimited.reading(data) as file:
        start = file.read(100_000).splitlines()[: delimited.MAX_TITLE_LINES]
        cells = {plain_heading(c) for line in start for c in re.split("[,;\t|:]", line)}
        is_seen = any(re.fullmatch(r"obs(ervations?)?(_\w+)?", each) for each in cells)
        return is_seen and "moves" not in cells and "moves" not in named
    return False


@contextlib.contextmanager
def opened(data: Data) -> Iterator[StepFile]:
    """The table, in whichever format it is."""
    if isinstance(data, MemoryTable):
        yield _in_memory(data)
        return
    suffixes = {each.lower() for each in data.suffixes[-2:]}
    if data.suffix.lower() in BINARY_SUFFIXES:
        try:
            with data.open("rb") as binary:
                yield _npz(binary, data) if ".npz" in suffixes else _parquet(binary)
        except UsageError:
            raise
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"Could not read {data}: {brief(str(error))}.") from None
        return
    with delimited.reading(data) as file:
        yield _json_lines(file, data) if suffixes & {".jsonl", ".ndjson"} else _csv(file, data)


def _batch(first: int, values: Mapping[str, Any], labels: Sequence[str]) -> RowBatch:
    """A batch from columns that are typed already. Their rows are counted from 0."""
    columns, texts = {}, {}
    for heading, given in values.items():
        if heading in labels:
            columns[heading] = np.asarray(given)
            continue
        try:
            array = np.asarray(given)
            array = np.stack(list(array)) if array.dtype == object else array
            if array.dtype.kind not in "biuf":
                raise ValueError
        except (TypeError, ValueError):  # Some are blank, or text.
            cells = [_numbers(each) for each in given]
            width = max((each.size for each in cells if each is not None), default=1)
            array = np.full((len(cells), width), np.nan)
            for row, (cell, own) in enumerate(zip(given, cells, strict=True)):
                if own is not None and own.size == width:
                    array[row] = own
                elif cell is not None and str(cell) not in ("<NA>", "nan", ""):
                    texts[heading, row] = str(cell)
        columns[heading] = array.reshape(len(array), -1).astype(float)
    return RowBatch(first + np.arange(len(next(iter(columns.values())))), columns, texts)


def _numbers(cell: Any) -> Array | None:
    try:
        return None if cell is None else np.asarray(cell, float).ravel()
    except (TypeError, ValueError):
        return None


def _in_memory(table: MemoryTable) -> StepFile:
    def batches(numbers: Sequence[str], labels: Sequence[str], size: int) -> Iterator[RowBatch]:
        columns = {name: table.columns[name] for name in (*numbers, *labels)}
        count = _common_length(
            table, {n: len(c) if hasattr(c, "__len__") else 0 for n, c in columns.items()}
        )
        for first in range(0, count, size):
            rows = slice(first, first + size)
            yield _batch(
                first, {n: getattr(c, "iloc", c)[rows] for n, c in columns.items()}, labels
            )

    return StepFile(list(table.columns), batches)


def _common_length(data: Data, lengths: Mapping[str, int]) -> int:
    (short, count), (long, most) = (f(lengths.items(), key=lambda x: x[1]) for f in (min, max))
    if count != most:
        raise UsageError(
            f"In {data}, `{short}` has {count:,} rows and `{long}` has {most:,}. Give each one row "
            "for each step."
        )
    return count


def _npz(file: IO[bytes], path: Path) -> StepFile:
    archive = zipfile.ZipFile(file)

    def column(heading: str, size: int) -> tuple[int, Iterator[Array]]:
        member = archive.open(f"{heading}.npy")
        is_old = np.lib.format.read_magic(member) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        )
        shape, is_fortran, dtype = read_header(member)
        if dtype.hasobject or not shape:
            raise UsageError(f"In {path}, `{heading}` must be an array of numbers, with no pickle.")

        def parts() -> Iterator[Array]:
            if is_fortran and len(shape) > 1:  # Its rows are not stored one after another.
                whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F")
                yield from (whole[first : first + size] for first in range(0, len(whole), size))
            while content := member.read(size * dtype.itemsize * math.prod(shape[1:])):
                yield np.frombuffer(content, dtype).reshape(-1, *shape[1:])

        return shape[0], parts()

    def batches(numbers: Sequence[str], labels: Sequence[str], size: int) -> Iterator[RowBatch]:
        columns = {heading: column(heading, size) for heading in (*numbers, *labels)}
        _common_length(path, {heading: count for heading, (count, _) in columns.items()})
        for number, parts in enumerate(zip(*(each for _, each in columns.values()), strict=True)):
            yield _batch(number * size, dict(zip(columns, parts, strict=True)), labels)

    return StepFile([name.removesuffix(".npy") for name in archive.namelist()], batches)


def _parquet(file: IO[bytes]) -> StepFile:
    try:
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("parquet", "Parquet needs PyArrow") from None
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)

    def batches(numbers: Sequence[str], labels: Sequence[str], size: int) -> Iterator[RowBatch]:
        headings, first = list(dict.fromkeys([*numbers, *labels])), 0
        for batch in table.iter_batches(size, columns=headings, use_threads=False):
            yield _batch(
                first, {n: batch[n].to_numpy(zero_copy_only=False) for n in headings}, labels
            )
            first += batch.num_rows

    return StepFile(table.schema_arrow.names, batches)


def _json_lines(file: IO[str], path: Path) -> StepFile:
    rows = delimited.json_rows(file, path)
    head = list(itertools.islice(rows, 1000))

    def batches(numbers: Sequence[str], labels: Sequence[str], size: int) -> Iterator[RowBatch]:
        every_row = itertools.chain(head, rows)
        while some := list(itertools.islice(every_row, _text_rows(size, numbers))):
            values = {name: [row.get(name) for _, row in some] for name in (*numbers, *labels)}
            yield _batch(0, values, labels)._replace(rows=np.array([number for number, _ in some]))

    return StepFile(list(dict.fromkeys(name for _, row in head for name in row)), batches)


def _csv(file: IO[str], path: Path) -> StepFile:
    table = delimited.DelimitedTable(file, path)

    def batches(numbers: Sequence[str], labels: Sequence[str], size: int) -> Iterator[RowBatch]:
        every_row = iter(table)
        while some := list(itertools.islice(every_row, _text_rows(size, table.header))):
            rows, cells = zip(*some, strict=True)
            by_heading = dict(zip(table.header, zip(*cells, strict=True), strict=True))
            batch = RowBatch(
                np.array(rows), {name: np.array(by_heading[name]) for name in labels}, {}
            )
            for heading in numbers:
                values = _parsed(table, heading, by_heading[heading], batch)
                batch.columns[heading] = values[:, None]
            yield batch

    return StepFile(table.header, batches)


def _parsed(
    table: delimited.DelimitedTable, heading: str, cells: Sequence[str], batch: RowBatch
) -> Array:
    """The numbers [row] in one column. Any other text is noted in `batch`."""
    if table.has_decimal_points:
        with contextlib.suppress(ValueError):
            return np.array(cells, float)
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        if (number := table.number(cell, int(batch.rows[index]), heading)) is not None:
            values[index] = number
        elif cell.casefold() not in ("", "nan"):
            batch.texts[heading, index] = cell
    return values


def _text_rows(size: int, headings: Sequence[str]) -> int:
    """The rows in a batch of text, each of whose cells is a Python object."""
    return min(size, max(_BATCH_CELLS // len(headings), 1))
