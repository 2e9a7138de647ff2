"""Keeps a tracker at arm's length: training only ever leaves things for a thread to deliver."""

import collections
import logging
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from randori.base.errors import describe
from randori.storage.run import copy_agent
from randori.tracking.subprocess_tracker import SubprocessTracker, tell
from randori.tracking.tracker import TrackedRun

MAX_WAITING = 2000  # Results.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0  # Seconds after a failure. They double while it lasts.

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    number: int
    metrics: dict[str, float]
    steps: int


class AsyncTracker:
    """Delivers to one tracker, in order. Only the latest checkpoint waits its turn."""

    def __init__(self, name: str, tracker: object, run: TrackedRun) -> None:
        self._name, self._tracker, self._run = name, tracker, run
        self._news = threading.Condition()
        self._results: collections.deque[_Result] = collections.deque()
        self._count, self._stride = 0, 1  # Of results so far, and of those that may wait.
        self._checkpoint: Path | None = None
        self._unsent: Path | None = None  # The latest checkpoint, until it has been stored.
        self._closing = self._abandoned = False
        self._undelivered = self._failures = 0
        self._reported: set[str] = set()
        self._thread = threading.Thread(target=self._deliver, name="tracker", daemon=True)
        self._thread.start()

    def log(self, metrics: dict[str, float], steps: int) -> None:
        """Leave a result. Once too many wait, only evenly spaced ones and the latest are kept."""
        with self._news:
            if not self._results:
                self._stride = 1
            elif len(self._results) >= MAX_WAITING:
                self._stride *= 2
                kept = [each for each in self._results if each.number % self._stride == 0]
                self._results = collections.deque(kept)
                self._report("behind", "is falling behind, so it will miss some results.")
            elif self._results[-1].number % self._stride:
                self._results.pop()
            self._results.append(_Result(self._count, metrics, steps))
            self._count += 1
            self._undelivered += 1
            self._news.notify()

    def store(self, checkpoint: Path) -> None:
        """Leave a checkpoint."""
        with self._news:
            if hasattr(self._tracker, "store"):
                self._checkpoint = self._unsent = checkpoint
            self._news.notify()

    def finish(self, outcome: str) -> None:
        """Say that no more is coming."""
        with self._news:
            self._closing, self._outcome = True, outcome
            self._news.notify()

    def wait(self, seconds: float) -> bool:
        """After `finish`, wait up to so long. Returns whether it is done."""
        self._thread.join(max(seconds, 0))
        return not self._thread.is_alive()

    def hurry(self) -> None:
        """Drop all but the last result, so that a slow tracker still gets that and is ended."""
        with self._news:
            self._results = collections.deque(list(self._results)[-1:])

    def abandon(self) -> None:
        """Deliver no more, and say what was missed."""
        self._abandoned = True
        if self._thread.is_alive():
            log.warning("The tracker %s is left unfinished. See `track_seconds`.", self._name)
        if self._undelivered:
            log.warning(
                "The tracker %s missed %s of the results. The run's folder has them all.",
                *(self._name, f"{self._undelivered:,}"),
            )
        if self._unsent is not None:
            log.warning(
                "The tracker %s lacks the last checkpoint. Resume the run to send it.", self._name
            )
        if isinstance(self._tracker, SubprocessTracker):
            self._tracker.kill()

    def _deliver(self) -> None:
        while True:
            last_chance = self._closing
            if self._attempt("begin", lambda: tell(self._tracker, "begin", self._run)):
                break
            if last_chance:
                return
        while not self._abandoned:
            with self._news:
                self._news.wait_for(lambda: self._results or self._checkpoint or self._closing)
                checkpoint, self._checkpoint = self._checkpoint, None
                result = self._results.popleft() if self._results else None
            if result is not None:
                self._log(result.metrics, result.steps)
            if checkpoint is not None:
                self._store(checkpoint)
            if result is None and checkpoint is None:
                if self._unsent is not None:  # It is the one that will be asked for.
                    self._store(self._unsent)
                self._attempt("end", lambda: tell(self._tracker, "end", self._outcome))
                return

    def _log(self, metrics: dict[str, float], steps: int) -> None:
        if self._attempt("log", lambda: tell(self._tracker, "log", metrics, steps)):
            with self._news:
                self._undelivered -= 1
        elif self._closing and self._failures > 2:
            self.hurry()

    def _store(self, checkpoint: Path) -> None:
        def send() -> None:
            with tempfile.TemporaryDirectory(prefix="randori-") as scratch:
                try:
                    copy_agent(checkpoint, Path(scratch))
                except FileNotFoundError:
                    if self._checkpoint is None:  # If not, it was pruned for the one that waits.
                        raise
                else:
                    tell(self._tracker, "store", Path(scratch), int(checkpoint.name))

        if self._attempt("store", send):
            with self._news:
                self._unsent = None if self._unsent == checkpoint else self._unsent

    def _attempt(self, method: str, call: Callable[[], None]) -> bool:
        if self._abandoned:
            return False
        try:
            call()
        except BaseException as error:  # Even one that calls exit().
            self._report(
                method, f"failed in `{method}`, which stops nothing else. {describe(error)}"
            )
            pause = min(_FIRST_PAUSE * 2 ** min(self._failures, 16), _LONGEST_PAUSE)
            self._failures += 1
            with self._news:
                self._news.wait_for(lambda: self._closing, pause)
            return False
        self._failures = 0
        return True

    def _report(self, kind: str, text: str) -> None:
        if kind not in self._reported and not self._abandoned:
            self._reported.add(kind)
            log.warning("The tracker %s %s", self._name, text[:1000])
