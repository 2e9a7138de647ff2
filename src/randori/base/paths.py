"""Paths as users give them."""

import os
import shlex
import subprocess
from pathlib import Path

from randori.base.errors import UsageError, brief

_INVALID_NAME = 123


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path that the user gave, with `~` expanded, or an error if it cannot even be looked at."""
    try:
        path = Path(given).expanduser()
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
