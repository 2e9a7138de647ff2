"""Turns Ctrl-C, SIGTERM and a closed terminal into a stop at a moment when the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

GRACE_SECONDS = 3.0


def hang_up() -> int | None:
    """The signal of a closed terminal, unless the system has none or nohup has it ignored."""
    number = getattr(signal, "SIGHUP", None)
    return None if number is None or signal.getsignal(number) == signal.SIG_IGN else number


def stop_signals() -> list[int]:
    """The signals that ask a command to stop."""
    return [number for number in (signal.SIGINT, signal.SIGTERM, hang_up()) if number is not None]


class Interrupts:
    """Catches the signals while it is entered, if that is on the main thread.

    The first sets `requested`, for the loop to see when its iteration ends. If that takes longer
    than the grace, or a second signal comes, `KeyboardInterrupt` is raised inside `abandonable`,
    so that a slow or hung environment cannot hold the run. Once the grace is over, two more
    signals raise it anywhere.
    """

    def __init__(self) -> None:
        self._count = 0
        self._abandonable = False
        self._previous: dict[int, Any] = {}
        self._timer = threading.Timer(GRACE_SECONDS, self._nudge)
        self._timer.daemon = True

    @property
    def requested(self) -> bool:
        """Whether a signal has come."""
        return self._count > 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """Mark work that can be broken off without harm to what will be saved."""
        self._abandonable = True
        try:
            yield
        finally:
            self._abandonable = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._count += 1
        if self._count == 1:
            self._timer.start()
        elif self._abandonable or self._count > 3:
            self._abandonable = False
            raise KeyboardInterrupt

    @staticmethod
    def _nudge() -> None:
        # Only a signal sent to the main thread itself wakes it from a blocking call.
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)
