"""Paths as users give them."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from randori.base.errors import UsageError, brief

_INVALID_NAME = 123

_anchor: ContextVar[Path | None] = ContextVar("anchor", default=None)


@contextlib.contextmanager
def anchored() -> Iterator[None]:
    """Have relative paths start from the present folder, even if a simulator moves to another."""
    token = _anchor.set(starting_folder())
    try:
        yield
    finally:
        _anchor.reset(token)


def starting_folder() -> Path:
    """The folder from which the user's relative paths start."""
    return _anchor.get() or _working_folder()


def _working_folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # It has been deleted, which absolute paths do not mind.
        return Path()


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path that the user gave, with `~` expanded, or an error if it cannot even be looked at.

    It stays relative where it can, for messages. To keep it while the user's code runs, make it
    absolute.
    """
    try:
        path = Path(given).expanduser()
        if (start := starting_folder()) != _working_folder():
            path = start / path
        try:
            path.stat()
        except OSError as error:
            # On Windows, a glob is a name that nothing can have.
            absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            if not absent and getattr(error, "winerror", None) != _INVALID_NAME:
                raise
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(f"The path {brief(given)} cannot be used: {why}") from None
    return path


def quoted(path: str) -> str:
    """`path` as this system's shell must be given it."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(path)
