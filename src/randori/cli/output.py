"""A command's output streams, error messages and exit statuses."""

import contextlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import typer

from randori.base import watchdog
from randori.base.errors import RandoriError, UsageError, show_flags
from randori.base.paths import anchored
from randori.base.secrets import scrubbed
from randori.base.text import printable


def say(text: str) -> None:
    """Tell the user something, on standard error, with no secret and no terminal escape."""
    text = "\n".join(map(printable, scrubbed(text).split("\n")))
    with contextlib.suppress(OSError):  # A closed pipe or a full disk must not end a run.
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def working(diverted: bool = True) -> Iterator[None]:
    """Surround a command's work: keep standard output clean, and turn errors into statuses."""
    log = logging.getLogger("randori")
    handler = _LogHandler()
    log.addHandler(handler)
    log.propagate = False
    show_flags()
    previous = {n: signal.signal(n, signal.default_int_handler) for n in watchdog.stop_signals()}
    try:
        output = _output_diverted() if diverted else contextlib.nullcontext()
        with watchdog.watching(), anchored(), output:
            yield
    except RandoriError as error:
        say(f"Error: {error}")
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
    except KeyboardInterrupt:
        say("Interrupted.")
        raise typer.Exit(130) from None
    except (Exception, SystemExit):  # An environment that calls exit() has failed too.
        say(traceback.format_exc().rstrip())
        raise typer.Exit(1) from None
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
        log.removeHandler(handler)
        log.propagate = True
        show_flags(False)


def draw_off_screen() -> None:
    """Keep pygame, with which Gymnasium draws, from looking for a display and complaining."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


def table(rows: list[list[Any]]) -> str:
    """Rows in aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class _LogHandler(logging.Handler):
    """A handler that writes the library's warnings to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        say(printable(record.getMessage()))


@contextlib.contextmanager
def _output_diverted() -> Iterator[None]:
    """Send whatever the user's code prints to standard error, from Python or from C."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            import ctypes

            ctypes.CDLL(None).fflush(None)  # C keeps a buffer of its own.
        os.dup2(original, 1)
        os.close(original)
