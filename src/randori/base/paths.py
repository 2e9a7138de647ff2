"""Paths as users give them."""

import contextlib
import os
from pathlib import Path

from randori.base.errors import UsageError, brief


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path that the user gave, with `~` expanded, or an error if it cannot even be looked at."""
    try:
        path = Path(given).expanduser()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(f"The path {brief(given)} cannot be used: {why}") from None
    return path
