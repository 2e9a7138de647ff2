"""A child Python process, from both ends: `ChildProcess` in the parent and `Parent` in the child.

The child is a new interpreter and not a fork, since a fork of a process with threads can hang. It
has its own session, so Ctrl-C reaches only the parent, which has yet to save its run. The two
exchange lines of JSON, and the child can tell when its parent has died, even by `kill -9`.
"""

import contextlib
import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from randori.base.errors import show_flags

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _run; _run()"
_POLL_SECONDS = 0.25


class ChildProcess:
    """A process that runs `main(parent, *args)`, with this process's import path.

    `main` is a top-level function, `args` are JSON values, and the rest are as for `Popen`.
    """

    def __init__(
        self,
        main: Callable[..., None],
        *args: Any,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stderr: IO[bytes] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        call = json.dumps([main.__module__, main.__name__, args, os.getpid()])
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, call, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="ascii",
            env=env,
            cwd=cwd,
            pass_fds=pass_fds,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # For Windows.
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._to_child, self._from_child = self._process.stdin, self._process.stdout

    def send(self, message: Any) -> None:
        """Send a JSON value. If the child has died, the next `receive` says so."""
        with contextlib.suppress(OSError):
            print(json.dumps(message), file=self._to_child, flush=True)

    def receive(self) -> Any:
        """The child's next message. Raises `EOFError` if the child has died."""
        line = self._from_child.readline()
        if not line:
            raise EOFError
        return json.loads(line)

    def terminate(self) -> None:
        """Send SIGTERM. On Windows, where that would kill outright, do nothing."""
        if sys.platform != "win32":
            self._process.terminate()

    def kill(self) -> None:
        """Kill the child and wait until it is gone. Any thread may call this."""
        self._process.kill()
        self._process.wait()

    def close(self) -> int:
        """Close the pipes, wait for the child to exit, and return its exit status."""
        self._from_child.close()
        with contextlib.suppress(OSError):
            self._to_child.close()
        return self._process.wait()

    def close_within(self, seconds: float) -> int:
        """`close`, after the child has had `seconds` to exit by itself.

        Whatever is then left of it, and of the processes that it started, is killed.
        """
        if not self._from_child.closed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            kill_process_group(self._process.pid)
        return self.close()


class Parent:
    """The child's connection to its parent.

    It takes over standard input and output, so that other code in the child cannot disturb the
    messages: that code reads nothing, and prints to standard error.
    """

    def __init__(self, pid: int) -> None:
        """`pid` comes from the parent itself, which may have died before this process started."""
        if sys.platform == "win32":
            pid = os.getppid()  # A virtual environment's launcher may be in between.
        self._from_parent = os.fdopen(os.dup(0), encoding="ascii")
        self._to_parent = os.fdopen(os.dup(1), "wb", buffering=0)
        with Path(os.devnull).open("rb") as devnull:
            os.dup2(devnull.fileno(), 0)
        os.dup2(2, 1)
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closed = threading.Event()
        # Threads do the watching, so that the parent's death is seen while the main thread hangs.
        threading.Thread(target=self._read_messages, daemon=True).start()
        threading.Thread(target=self._watch_pid, args=[pid], daemon=True).start()

    def send(self, message: Any) -> None:
        """Send a JSON value, unless the parent has gone."""
        with contextlib.suppress(OSError):
            self._to_parent.write(f"{json.dumps(message)}\n".encode())

    def receive(self) -> Any:
        """The parent's next message, or None once it has died or called `close`."""
        return self._messages.get()

    def on_close(self, callback: Callable[[], object]) -> None:
        """Run `callback` on a daemon thread once the parent has died or called `close`."""

        def wait_and_call() -> None:
            self._closed.wait()
            callback()

        threading.Thread(target=wait_and_call, daemon=True).start()

    def _read_messages(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in self._from_parent:
                self._messages.put(json.loads(line))
        self._closed.set()

    def _watch_pid(self, pid: int) -> None:
        """A fork of the parent may hold the pipe open after the parent itself has died."""
        while os.getppid() == pid and not self._closed.wait(_POLL_SECONDS):
            pass
        self._closed.set()
        self._messages.put(None)


def kill_process_group(pid: int) -> None:
    """Kill the child with this `pid`, and (except on Windows) the processes that it started."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _run() -> None:
    module, function, args, parent_pid = json.loads(sys.argv[1])
    parent = Parent(parent_pid)  # First, since an import may print.
    show_flags()
    getattr(importlib.import_module(module), function)(parent, *args)
