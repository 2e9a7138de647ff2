"""A tracker in a process of its own, which can crash, hang or hold the interpreter's lock.

Each call is a line of JSON to that process, and each reply a line back.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from randori.base import user_code
from randori.base.errors import RandoriError, describe
from randori.tracking.services import service
from randori.tracking.tracker import FAILED, TrackedRun

_ORPHAN_SECONDS = 30.0  # To finish in, once the trainer has gone.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class SubprocessTracker:
    """A `Tracker` that stands for the one with this `name`, and starts it afresh if it dies.

    It works in the folder `here`.
    """

    def __init__(self, name: str, here: Path) -> None:
        self._name, self._here = name, here
        self._process: subprocess.Popen[str] | None = None
        self._begun = self._killed = False

    def begin(self, run: TrackedRun) -> None:
        self._run = vars(run) | {"folder": str(run.folder)}
        self._require_begun()

    def log(self, metrics: dict[str, float], steps: int) -> None:
        self._require_begun()
        self._call("log", metrics, steps)

    def store(self, folder: Path, iteration: int) -> None:
        self._require_begun()
        self._call("store", str(folder), iteration)

    def end(self, outcome: str) -> None:
        self._require_begun()
        self._call("end", outcome)
        if (process := self._process) is not None:
            process.communicate()  # Its library may have more to do as it exits.

    def kill(self) -> None:
        """End the process for good, whatever it is doing. Any thread may call this."""
        self._killed = True
        if (process := self._process) is not None:
            process.kill()
            process.wait()

    def _require_begun(self) -> None:
        if self._process is None and not self._killed:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, self._name, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="ascii",
                cwd=self._here,
                start_new_session=True,  # Ctrl-C is for the trainer, which has yet to save.
            )
        if not self._begun:
            self._call("begin", self._run)
            self._begun = True

    def _call(self, *call: Any) -> None:
        process, reply = self._process, ""
        if process is not None and process.stdout is not None:
            with contextlib.suppress(OSError):
                print(json.dumps(call), file=process.stdin, flush=True)
                reply = process.stdout.readline()
        if not reply:
            self._process, self._begun = None, False
            if process is not None:
                process.kill()
                process.communicate()
            raise RandoriError("Its process died.")
        if (error := json.loads(reply)) is not None:
            raise RandoriError(error)


def serve(name: str) -> None:
    """Be that process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows has no sessions.
    replies = os.fdopen(os.dup(1), "w", buffering=1, encoding="ascii")
    os.dup2(2, 1)  # The tracker may print.
    calls = _read_ahead()
    tracker, ended = None, False
    while call := calls.get():
        method, *arguments = call
        error, ended = None, method == "end"
        try:
            if method == "begin":
                tracker = _build(name)
                arguments = [TrackedRun(**arguments[0] | {"folder": Path(arguments[0]["folder"])})]
            if method == "store":
                arguments[0] = Path(arguments[0])
            tell(tracker, method, *arguments)
        except Exception as failure:
            error = describe(failure)
        with contextlib.suppress(OSError):
            print(json.dumps(error), file=replies)
        if ended and error is None:  # A fork of the trainer may be holding the pipe open.
            break
    if not ended:  # The trainer was killed.
        with contextlib.suppress(Exception):
            tell(tracker, "end", FAILED)


def tell(tracker: object, method: str, *arguments: Any) -> None:
    """Call one of a tracker's methods, if it has that one."""
    if hasattr(tracker, method):
        getattr(tracker, method)(*arguments)


def _build(name: str) -> Any:
    if user_code.is_reference(name):
        found = user_code.find(name)
        return found() if isinstance(found, type) else found
    kind, _, place = name.partition(":")
    return service(kind).tracker(place)


def _read_ahead() -> queue.SimpleQueue[list[Any] | None]:
    """The calls, and then None. A thread reads them, to see the trainer die during a stall."""
    calls: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
    lines = os.fdopen(os.dup(0), encoding="ascii")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)  # The tracker may ask for input.

    def read() -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in lines:
                calls.put(json.loads(line))
        calls.put(None)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    return calls
