"""A child process that holds some copies of an environment and steps them on request.

It imports neither PyTorch nor Ray by itself, so it starts quickly. Calls are pickles on a socket
pair, with arrays as raw bytes.

Unlike shared memory, that shows a death at once and leaves nothing behind
after `kill -9`, and it costs only microseconds. It is never started on Windows, which lacks some of
these system calls.
"""

# mypy: disable-error-code=attr-defined

import contextlib
import os
import pickle
import select
import signal
import socket
import struct
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from randori.base.child_process import ChildProcess, Parent, kill_process_group
from randori.base.errors import BrokenEnvError, RandoriError, describe
from randori.base.types import Array, State
from randori.envs.env import Env, EnvSpec, Step

Call: TypeAlias = tuple[str, tuple[Any, ...]]  # The name of a method, and its arguments.

_LENGTH = struct.Struct("<Q")
_SPIN_SECONDS = 1e-3  # Of busy-waiting for a message. Waking from sleep costs a tenth of this.
_MAX_PREEMPTIONS = 4  # More recent ones than this show that cores are scarce.
_NO_SPIN_SECONDS = 0.25  # How long busy-waiting then stays off.
_CLOSE_SECONDS = 5.0


def spec_signature(spec: EnvSpec) -> object:
    """The parts of `spec` that two processes must agree on to exchange raw bytes."""
    spaces = [space for group in spec.groups for space in (group.observations, group.actions)]
    arrays = [space.zeros(0) for space in (*spaces, spec.states) if space is not None]
    seats = [(group.seats, group.masked) for group in spec.groups]
    return spec.names, spec.components, seats, [(each.dtype, each.shape) for each in arrays]


class StepSlice:
    """Byte views of the rows that `copies` have in each array of `step`."""

    def __init__(self, step: Step, copies: slice) -> None:
        def views(*arrays: Array | None) -> list[Any]:
            filled = (each[copies] for each in arrays if each is not None and each.size)
            return [each.reshape(-1).view(np.uint8).data for each in filled]

        self._step, self._copies = step, copies
        outcome = step.terminated, step.truncated, step.finished, step.rewards, step.components
        next_inputs = step.alive, step.acting, step.states, *step.observations, *step.masks
        self._every_step = views(*outcome, *next_inputs)
        self._all = self._every_step + views(
            step.final_states, step.final_movers, *step.final_observations, *step.final_masks
        )

    def read(self) -> list[bytes]:
        """The rows as bytes. Final observations are included only if an episode just ended."""
        parts = list(map(bytes, self._every_step))
        # The first three parts are the terminated, truncated and finished flags.
        if b"\1" in parts[0] or b"\1" in parts[1] or b"\1" in parts[2]:
            parts += map(bytes, self._all[len(parts) :])
        return parts

    def write(self, parts: Sequence[bytes], infos: list[dict[str, float]]) -> None:
        """Overwrite the rows with what `read` returned in another process."""
        for view, part in zip(self._all, parts, strict=False):
            view[:] = part
        if infos:
            self._step.infos[self._copies] = infos

    def checksum(self) -> int:
        """The CRC-32 of what `read` returns."""
        return zlib.crc32(b"".join(self.read()))


class _Connection:
    """One end of a socket that carries length-prefixed pickles."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # The user's code may have set a default.
        self.socket = sock
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._no_spin_until = 0.0
        self._preemptions = 0.0  # A decaying count of the times that this process lost its core.

    def send(self, message: Any) -> None:
        body = pickle.dumps(message)
        self.socket.sendall(_LENGTH.pack(len(body)) + body)

    def poll(self) -> bool:
        return bool(self._poll.poll(0))

    def receive(self) -> Any:
        """The next message.

        Waking from sleep costs as much as a cheap step, so this busy-waits first, unless cores are
        scarce.
        """
        start = now = time.perf_counter()
        while self._no_spin_until < now < start + _SPIN_SECONDS and not self._poll.poll(0):
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _SPIN_SECONDS / 2:
                self._preemptions += 1
        self._preemptions *= 0.95
        if self._preemptions > _MAX_PREEMPTIONS:
            self._no_spin_until = now + _NO_SPIN_SECONDS
            self._preemptions = 0.0
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (chunk := self.socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += chunk
        return data


class EnvProcess:
    """The parent's handle on the process. It has one result on starting, then one for each call."""

    def __init__(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        self._connection = _Connection(parent_socket)
        with child_socket:
            self._process = ChildProcess(
                _serve,
                child_socket.fileno(),
                env={"OMP_NUM_THREADS": "1", **os.environ},
                pass_fds=[child_socket.fileno()],
            )

    def send_call(self, call: Call) -> None:
        """Start `call`, without waiting for it."""
        with contextlib.suppress(ConnectionError):  # `result` will say why.
            self._connection.send(call)

    def has_result(self) -> bool:
        """Whether `result` would return at once."""
        return self._connection.poll()

    def result(self) -> Any:
        """The return value of the last call. If the call raised an error, so does this."""
        try:
            value, error = self._connection.receive()
        except (EOFError, ConnectionError):
            self.request_exit(is_idle=True)
            status = self.wait()
            how = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
            raise RandoriError(
                f"A process that stepped the environment {how}. Resume the run, with "
                "`env_processes=1` to step every copy in the trainer's process."
            ) from None
        if error is not None:
            raise error
        return value

    def request_exit(self, is_idle: bool) -> None:
        """Have it close its environments and exit. Unless it `is_idle`, it is interrupted."""
        self._connection.socket.close()
        if not is_idle:
            self._process.terminate()

    def wait(self) -> int:
        """Wait briefly for it to exit, kill what is left of it, and return its exit status."""
        return self._process.close_within(_CLOSE_SECONDS)


class _EnvServer:
    """The child's handler of calls. Those that it does not define go to the environment."""

    env: Env

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._stderr = os.dup(2)
        with Path(os.devnull).open("wb") as devnull:  # The trainer has printed it all once already.
            for stream in (1, 2):
                os.dup2(devnull.fileno(), stream)

    def dispatch(self, name: str, args: tuple[Any, ...]) -> Any:
        return getattr(self if hasattr(self, name) else self.env, name)(*args)

    def open(self, bundle: Any, copies: int, changes: State, expected: object) -> None:
        """Build the copies, and check their `spec_signature` against the `expected` one."""
        scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.env = self._stack.enter_context(bundle.open(scratch)(copies, changes))
        if spec_signature(self.env.layout) != expected:
            raise BrokenEnvError(
                "The environment has different agents or spaces in a subprocess. List them in a "
                "fixed order, and not from a set, or use `env_processes=1`."
            )
        groups = self.env.layout.groups
        self._actions = [group.actions.zeros(copies, len(group.seats)) for group in groups]
        self._views = [each.reshape(-1).view(np.uint8).data for each in self._actions]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """What `function` returns for the environment and `args`."""
        return function(self.env, *args)

    def replay(self, calls: Sequence[tuple[Call, int | None]]) -> bool:
        """Make the `calls`, and return whether each gave a step with the checksum beside it."""
        for call, checksum in calls:
            self.dispatch(*call)
            if checksum is not None and checksum != self._step_slice.checksum():
                return False
        return True

    def unmute(self) -> None:
        """Let the environment print from now on, to standard error."""
        sys.stdout.flush()
        sys.stdout = sys.stderr  # Standard output may be for JSON.
        for stream in (1, 2):
            os.dup2(self._stderr, stream)

    def reset(self, seeds: Array) -> tuple[list[bytes], list[dict[str, float]]]:
        self._step_slice = StepSlice(self.env.reset(seeds), slice(None))
        return self._step_slice.read(), []

    def step(self, *actions: bytes) -> tuple[list[bytes], list[dict[str, float]]]:
        for view, data in zip(self._views, actions, strict=True):
            view[:] = data
        infos = self.env.step(self._actions).infos
        return self._step_slice.read(), infos


def _serve(parent: Parent, descriptor: int) -> None:
    """The child's main loop. It replies to each call with a value and an error, or None."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.set_inheritable(descriptor, False)
    connection = _Connection(socket.socket(fileno=descriptor))
    parent.on_close(_exit_as_orphan)
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as stack:
        server = _EnvServer(stack)
        connection.send((None, None))  # It has started.
        while True:
            call = connection.receive()
            reply: tuple[Any, Exception | None]
            try:
                reply = server.dispatch(*call), None
            except Exception as error:
                reply = None, _picklable_error(error)
            connection.send(reply)


def _exit_as_orphan() -> None:
    time.sleep(1)  # If it is idle, it has seen the socket close.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLOSE_SECONDS)  # It is still here only if the environment hangs.
    kill_process_group(os.getpid())


def _picklable_error(error: Exception) -> Exception:
    """`error`, or a substitute that the trainer is sure to be able to unpickle."""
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
