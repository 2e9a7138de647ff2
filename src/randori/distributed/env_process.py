"""A light local process that holds some copies of an environment, and does as it is told.

It imports neither PyTorch nor Ray. Messages are pickles on a socket that only the two ends have.
It is never started on Windows, which lacks some of these calls.
"""

# mypy: disable-error-code=attr-defined

import contextlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from randori.base.errors import BrokenEnvError, RandoriError, describe
from randori.base.types import Array, State
from randori.envs.env import Env, EnvSpec, Step

Call: TypeAlias = tuple[str, tuple[Any, ...]]  # The name of a method, and its arguments.

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"
_LENGTH = struct.Struct("<Q")
_WATCH_SECONDS = 1e-3  # Waking from sleep costs a tenth of this, or more.
_OFTEN, _CROWDED_SECONDS = 4, 0.25
_CLOSING_SECONDS = 5.0


def outline(layout: EnvSpec) -> object:
    """What two processes must agree on, if their bytes are to mean the same."""
    forms = [form for group in layout.groups for form in (group.observations, group.actions)]
    arrays = [form.zeros(0) for form in (*forms, layout.states) if form is not None]
    seats = [(group.seats, group.masked) for group in layout.groups]
    return layout.names, layout.components, seats, [(each.dtype, each.shape) for each in arrays]


class Rows:
    """Some copies' part of the arrays of `step`, as bytes."""

    def __init__(self, step: Step, copies: slice) -> None:
        def views(*arrays: Array | None) -> list[Any]:
            filled = (each[copies] for each in arrays if each is not None and each.size)
            return [each.reshape(-1).view(np.uint8).data for each in filled]

        self._step, self._copies = step, copies
        outcome = step.terminated, step.truncated, step.finished, step.rewards, step.components
        coming = step.alive, step.acting, step.states, *step.observations, *step.masks
        self._usual = views(*outcome, *coming)
        self._all = self._usual + views(
            step.final_states, step.final_movers, *step.final_observations, *step.final_masks
        )

    def read(self) -> list[bytes]:
        """Last observations are left out unless a life has just ended."""
        parts = list(map(bytes, self._usual))
        if b"\1" in parts[0] or b"\1" in parts[1] or b"\1" in parts[2]:
            parts += map(bytes, self._all[len(parts) :])
        return parts

    def write(self, parts: Sequence[bytes], infos: list[dict[str, float]]) -> None:
        """Take what another's `read` gave."""
        for view, part in zip(self._all, parts, strict=False):
            view[:] = part
        if infos:
            self._step.infos[self._copies] = infos

    def checksum(self) -> int:
        """Of what `read` gives."""
        return zlib.crc32(b"".join(self.read()))


class _Line:
    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # The user's code may have set a default.
        self.end, self._poll = end, select.poll()
        self._poll.register(end, select.POLLIN)
        self._crowded_until = 0.0
        self._displaced = 0.0  # A fading count of the times that it has lost its core.

    def send(self, message: Any) -> None:
        body = pickle.dumps(message)
        self.end.sendall(_LENGTH.pack(len(body)) + body)

    def has_news(self) -> bool:
        return bool(self._poll.poll(0))

    def receive(self) -> Any:
        """The next message. It watches for a while before it sleeps, unless cores are scarce."""
        began = now = time.perf_counter()
        while self._crowded_until < now < began + _WATCH_SECONDS and not self._poll.poll(0):
            os.sched_yield()
            before, now = now, time.perf_counter()
            self._displaced += now - before > _WATCH_SECONDS / 2
        self._displaced *= 0.95
        if self._displaced > _OFTEN:
            self._crowded_until, self._displaced = now + _CROWDED_SECONDS, 0.0
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, count: int) -> bytes:
        found = b""
        while len(found) < count:
            if not (more := self.end.recv(count - len(found), socket.MSG_WAITALL)):
                raise EOFError
            found += more
        return found


class EnvProcess:
    """The process, from outside. It greets us, and after that answers each call once."""

    def __init__(self) -> None:
        near, far = socket.socketpair()
        self._line = _Line(near)
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(far.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,  # It closes when we die.
                pass_fds=[far.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,  # Ctrl-C is for the trainer, which has yet to save.
            )

    def ask(self, call: Call) -> None:
        """Have it begin on `call`."""
        with contextlib.suppress(ConnectionError):  # `answer` will say why.
            self._line.send(call)

    def has_answered(self) -> bool:
        """Whether `answer` would not have to wait."""
        return self._line.has_news()

    def answer(self) -> Any:
        """What the call returned. If it raised an error, so does this."""
        try:
            result, error = self._line.receive()
        except (EOFError, ConnectionError):
            self.dismiss(is_idle=True)
            self.wait()
            status = self._process.returncode
            how = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
            raise RandoriError(
                f"A process that stepped the environment {how}. Resume the run, with "
                "`env_processes=1` to keep every copy in the trainer's own."
            ) from None
        if error is not None:
            raise error
        return result

    def dismiss(self, is_idle: bool) -> None:
        """Have it close its environments and exit. Unless it `is_idle`, it is interrupted."""
        self._line.end.close()
        if not is_idle:
            self._process.terminate()

    def wait(self) -> None:
        """Give it a moment for that, and then end it and whatever it has started."""
        process = self._process
        if process.stdin is None or process.stdin.closed:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_CLOSING_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdin.close()


class _Inside:
    """The calls. Any other is a method of the environment."""

    env: Env

    def __init__(self, held: contextlib.ExitStack) -> None:
        self._held = held
        self._errors = os.dup(2)
        with Path(os.devnull).open("wb") as nowhere:  # The trainer has printed it all once already.
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)

    def do(self, name: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self if hasattr(self, name) else self.env, name)(*arguments)

    def open(self, parcel: Any, copies: int, changes: State, expected: object) -> None:
        scratch = Path(self._held.enter_context(tempfile.TemporaryDirectory()))
        self.env = self._held.enter_context(parcel.open(scratch)(copies, changes))
        if outline(self.env.layout) != expected:
            raise BrokenEnvError(
                "The environment has other agents or spaces in another process. List them in a "
                "fixed order, and not from a set, or use `env_processes=1`."
            )
        groups = self.env.layout.groups
        self._actions = [group.actions.zeros(copies, len(group.seats)) for group in groups]
        self._views = [each.reshape(-1).view(np.uint8).data for each in self._actions]

    def replay(self, calls: Sequence[tuple[Call, int | None]]) -> bool:
        """Whether each call leaves the step with the checksum that is beside it."""
        for call, checksum in calls:
            self.do(*call)
            if checksum is not None and checksum != self._rows.checksum():
                return False
        return True

    def speak_up(self) -> None:
        sys.stdout.flush()
        sys.stdout = sys.stderr  # Standard output may be for JSON.
        for stream in (1, 2):
            os.dup2(self._errors, stream)

    def reset(self, seeds: Array) -> tuple[list[bytes], list[dict[str, float]]]:
        self._rows = Rows(self.env.reset(seeds), slice(None))
        return self._rows.read(), []

    def step(self, *actions: bytes) -> tuple[list[bytes], list[dict[str, float]]]:
        for view, given in zip(self._views, actions, strict=True):
            view[:] = given
        infos = self.env.step(self._actions).infos
        return self._rows.read(), infos


def serve(descriptor: str) -> None:
    """Be that process."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.set_inheritable(int(descriptor), False)
    line = _Line(socket.socket(fileno=int(descriptor)))
    threading.Thread(target=_end_with_the_trainer, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as held:
        inside = _Inside(held)
        line.send((None, None))
        while True:
            call = line.receive()
            reply: tuple[Any, Exception | None]
            try:
                reply = inside.do(*call), None
            except Exception as error:
                reply = None, _portable(error)
            line.send(reply)


def _end_with_the_trainer(pipe: int) -> None:
    os.read(pipe, 1)
    time.sleep(1)  # If it is idle, it has seen the socket close.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLOSING_SECONDS)  # It is still here only if the environment hangs.
    os.killpg(0, signal.SIGKILL)


def _portable(error: Exception) -> Exception:
    trace = "".join(traceback.format_exception(error))
    try:
        sent: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(describe(error))
    if type(sent).__module__.partition(".")[0] not in ("builtins", "randori"):
        sent = RuntimeError(describe(error))  # The trainer may not find its class by that name.
    if not isinstance(sent, RandoriError):
        sent.add_note(f"\nIn a process that stepped the environment:\n{trace}")
    return sent
