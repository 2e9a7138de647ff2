"""Turns Ctrl-C, SIGTERM and a closed terminal into a stop at a moment when the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

from randori.base import watchdog

GRACE_SECONDS = 3.0


class Interrupts:
    """Catches the signals while it is entered, if that is on the main thread.

    The first sets `requested`, for the loop to see when its iteration ends. If that takes longer
    than the grace, or a second signal comes, `KeyboardInterrupt` is raised inside `abandonable`,
    so that a slow or hung environment cannot hold the run. Once the grace is over, two more
    signals raise it anywhere.

    If `abandonable` work is stuck in native code, where Python cannot raise anything, `rescue` is
    called from another thread to save what it can, and the process ends.
    """

    def __init__(self, rescue: Callable[[], object] = lambda: None) -> None:
        self._rescue, self._rescuing = rescue, threading.Lock()
        self._watchdog_stack = contextlib.ExitStack()
        self._signal_count = 0
        self._abandonable = False
        self._previous_handlers: dict[int, Any] = {}
        self._timer = threading.Timer(GRACE_SECONDS, self._interrupt_main_thread)
        self._timer.daemon = True

    @property
    def requested(self) -> bool:
        """Whether a signal has come."""
        return self._signal_count > 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in watchdog.stop_signals():
                self._previous_handlers[number] = signal.signal(number, self._handle)
            self._watchdog_stack.enter_context(watchdog.watching())
            self._watchdog_stack.enter_context(watchdog.before_exit(self._rescue_if_abandonable))
        return self

    def __exit__(self, *exception: object) -> None:
        self._watchdog_stack.close()
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """Mark work that can be broken off without harm to what will be saved."""
        self._abandonable = True
        try:
            yield
        finally:
            with self._rescuing:  # The native code may return after all, in the middle of a rescue.
                self._abandonable = False

    def _rescue_if_abandonable(self) -> None:
        with self._rescuing:
            if not self._abandonable:
                raise watchdog.NotYetError
            self._rescue()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._signal_count += 1
        if self._signal_count == 1:
            self._timer.start()
        elif self._abandonable or self._signal_count > 3:
            self._abandonable = False
            raise KeyboardInterrupt

    @staticmethod
    def _interrupt_main_thread() -> None:
        # Only a signal sent to the main thread itself wakes it from a blocking call.
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)
