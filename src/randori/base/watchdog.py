"""A watchdog that ends a process that was asked to stop while it is stuck in native code.

Python runs signal handlers only between bytecodes of the main thread, so a simulator that waits for
ever in C would ignore Ctrl-C. A thread learns of each signal from `signal.set_wakeup_fd`, and then
tests whether handlers still run by sending the main thread a harmless signal of its own.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

STUCK_SECONDS = 4.0
_PROBE_SECONDS = 1.0  # Between tests, since it may be closing the simulator that hangs.
_FORCE_AFTER_SIGNALS = 4  # After so many signals, nothing is waited for.
_INTERRUPTED = 130

_exit_callbacks: list[Callable[[], object]] = []
_is_watching = threading.Lock()

log = logging.getLogger(__name__)


class NotYetError(Exception):
    """Raised by a `before_exit` function, if the work in hand is slow but should be finished."""


def hang_up() -> int | None:
    """The signal of a closed terminal, unless the system has none or nohup has it ignored."""
    number = getattr(signal, "SIGHUP", None)
    return None if number is None or signal.getsignal(number) == signal.SIG_IGN else number


def stop_signals() -> list[int]:
    """The signals that ask a command to stop."""
    return [number for number in (signal.SIGINT, signal.SIGTERM, hang_up()) if number is not None]


@contextlib.contextmanager
def before_exit(function: Callable[[], object]) -> Iterator[None]:
    """Have the watchdog's thread call `function` if it must end the process, the latest first."""
    _exit_callbacks.append(function)
    try:
        yield
    finally:
        _exit_callbacks.remove(function)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Run the watchdog, unless it is running. Enter this on the main thread, with handlers set."""
    if sys.platform == "win32" or not _is_watching.acquire(blocking=False):
        yield  # Windows cannot signal one thread. There, Ctrl-Break ends any process.
        return
    answered = threading.Event()
    stopped = threading.Event()
    with contextlib.ExitStack() as undo:
        undo.callback(_is_watching.release)
        reader, writer = map(undo.enter_context, socket.socketpair())
        writer.setblocking(False)
        handler = signal.signal(signal.SIGURG, lambda *_: answered.set())
        undo.callback(signal.signal, signal.SIGURG, handler or signal.SIG_DFL)
        previous_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        thread = threading.Thread(
            target=_watch,
            args=(reader, previous_fd, set(stop_signals()), answered, stopped),
            daemon=True,
        )
        thread.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous_fd)
            stopped.set()
            answered.set()
            writer.shutdown(socket.SHUT_WR)
            thread.join()


def _stop_watching_in_child() -> None:
    """A forked process shares the socket, where its own signals would pass for its parent's."""
    if _is_watching.locked():
        signal.set_wakeup_fd(-1)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_watching_in_child)


def _watch(
    reader: socket.socket,
    previous_fd: int,
    stop_numbers: set[int],
    answered: threading.Event,
    stopped: threading.Event,
) -> None:
    count = 0
    while not stopped.is_set():
        with contextlib.suppress(TimeoutError):
            numbers = reader.recv(256)
            count += sum(number in stop_numbers for number in numbers)
            if previous_fd != -1 and (others := bytes(n for n in numbers if n not in stop_numbers)):
                with contextlib.suppress(OSError):
                    os.write(previous_fd, others)  # An event loop is waiting for them.
        if count and not stopped.wait(_PROBE_SECONDS) and _is_stuck(answered, stopped):
            with contextlib.suppress(NotYetError):
                _exit_process(force=count >= _FORCE_AFTER_SIGNALS)
                count = 0
        reader.settimeout(0.01 if count else None)


def _is_stuck(answered: threading.Event, stopped: threading.Event) -> bool:
    answered.clear()
    if sys.platform != "win32" and not stopped.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        return not answered.wait(STUCK_SECONDS)
    return False


def _exit_process(force: bool) -> None:
    for function in reversed(list(_exit_callbacks)):
        try:
            function()
        except NotYetError:
            if not force:
                raise
        except Exception as error:
            log.warning("Could not save before stopping: %s", error)
    log.warning("Interrupted in native code that does not return.")
    if not hasattr(sys, "ps1"):  # A notebook or a prompt holds more of the user's work than this.
        os._exit(_INTERRUPTED)
