"""Atomic and durable file writes: a crash leaves either the old version or the new one."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from randori.base.errors import RandoriError, UsageError

Model = TypeVar("Model", bound=BaseModel)

FORMAT = 1  # Of runs and checkpoints.
PARTIAL = ".partial"  # Ends the name of anything that is not yet, or no longer, whole.
_RETRY_SECONDS = 0.01, 0.05, 0.25, 1.0, 4.0
_RESUME_ADVICE = (
    "What was saved before is intact. Free some space or fix the cause, then resume the run."
)
TRY_AGAIN = "Free some space or fix the cause, then try again."


def parse_versioned(model: type[Model], content: bytes, path: Path) -> Model | None:
    """The JSON `content` of `path`, or None if it is damaged. A later release's is refused."""
    try:
        fields = json.loads(content)
        if (version := fields["format"]) <= FORMAT:
            return model.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    raise UsageError(
        f"{path} is in format {version}, which is newer than this Randori reads (up to {FORMAT}). "
        "Upgrade Randori to open it."
    )


def partial(path: Path) -> Path:
    """The temporary name of `path`, while it is being written or deleted."""
    return path.with_name(path.name + PARTIAL)


def set_aside(path: Path, label: str) -> None:
    """Rename `path` to an unused name that ends in `label`, so that it is kept."""
    names = (f"{path.name}.{label}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    with writing(path):
        rename_synced(path, next(new for new in map(path.with_name, names) if not new.exists()))


def sync(descriptor: int) -> None:
    """Wait until what was written to an open file is on the disk."""
    if sys.platform == "darwin":  # There, fsync leaves it in the drive's cache.
        import fcntl

        with contextlib.suppress(OSError):  # Some file systems, such as SMB, have only fsync.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def write_synced(path: Path, content: bytes) -> None:
    """Write a file, and wait until it is on the disk."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        sync(file.fileno())


def rename_synced(old: Path, new: Path) -> None:
    """Rename in one step, and wait until the new name is on the disk."""
    for seconds in _RETRY_SECONDS if os.name == "nt" else ():  # Windows refuses an open file.
        try:
            old.replace(new)
            break
        except PermissionError:
            time.sleep(seconds)
    else:
        old.replace(new)
    sync_folder(new.parent)


def sync_folder(folder: Path) -> None:
    """Wait until a folder's entries are on the disk, on systems that can say so."""
    with contextlib.suppress(OSError):  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def replace_atomically(path: Path, content: bytes) -> None:
    """Replace a run's file atomically. For a path that the user names, use `Output`."""
    draft = partial(path)
    with writing(path):
        write_synced(draft, content)
        rename_synced(draft, path)


@contextlib.contextmanager
def writing(path: Path, advice: str = _RESUME_ADVICE) -> Iterator[None]:
    """Explain a failure to write `path`, such as a full disk."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise RandoriError(f"Could not write {path}: {reason}. {advice}") from error
