"""A run's `metrics.jsonl`, which has exactly one complete line for each iteration."""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from randori.base.types import State
from randori.storage.files import set_aside, sync, writing


class MetricsLog:
    """A writer that appends to `path`, after dropping a torn line and any after `iteration`.

    If that would drop every line, the checkpoints may have been mislaid, so the file is renamed and
    kept.
    """

    def __init__(self, path: Path, iteration: int) -> None:
        self._path = path
        with writing(path):
            if iteration == 0 and path.exists() and path.stat().st_size:
                set_aside(path, "unsaved")
            self._file = path.open("a+b", buffering=0)
            self._size = self._end_of(iteration)
            self._file.truncate(self._size)

    def append(self, result: State) -> None:
        """Add a line, or none of it."""
        line = memoryview(json.dumps(result, allow_nan=False).encode() + b"\n")
        with writing(self._path):
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)
                raise
        self._size += len(line)

    def sync(self) -> None:
        """Wait until the lines so far are on the disk."""
        with writing(self._path):
            sync(self._file.fileno())

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _end_of(self, iteration: int) -> int:
        """The offset just after the last valid line of `iteration` or earlier."""
        if os.fstat(self._file.fileno()).st_size == 0:
            return 0
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if json.loads(content[start:end])["iteration"] <= iteration:
                        break
                end = start
            return end


def read_results(path: Path) -> Iterator[State]:
    """Each whole result in a log."""
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)
