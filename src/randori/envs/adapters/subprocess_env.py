"""A vector environment whose copies are stepped in several processes, like `SubprocVecEnv`.

This process keeps the first copies, and each child process has a shard of the rest.

If the number of processes is not given, every copy starts here and the steps are timed. If they are
slow enough, children start in the background. Environments cannot be pickled, so each child replays
every call so far from the same seeds, and compares checksums of the steps. That also shows whether
the environment depends on its process. A child takes over its shard once it has caught up and
matched for long enough. So the results are those of a single process, and training never waits for
a child to start.

No replay reveals a counter that copies share, a file that they write or a licence that they take.
So callers allow this automatic move only for environments known to have no side effects.
"""

import contextlib
import itertools
import logging
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError
from randori.base.threads import cores
from randori.base.types import Array, State
from randori.envs.adapters.env_process import Call, EnvProcess, StepSlice, spec_signature
from randori.envs.adapters.gym import GymCopies
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.env import Env, EnvSpec, Step

_CallFactory: TypeAlias = Callable[[slice], Call]  # Makes the call for a given slice of the copies.

_TIMED_STEPS = 16
_MESSAGE_SECONDS = 1.5e-4  # Roughly what it costs to send a step to a child and get its result.
_MAX_PROCESSES = 8
_START_AFTER_SECONDS = 0.1  # Time that children would have saved, before any is started.
_MAX_COST_SECONDS = 0.1  # Time that they would have added, before none is ever started.
_MAX_BACKLOG = 100_000  # Calls. A process that is this far behind is given up.
_MAX_HANDOVER_BACKLOG = 8  # Calls.
_MIN_CHECKED_STEPS = 1000  # Before a handover, unless a whole episode has been checked.
_HINT_SECONDS = 2.0  # Time that they would have saved, before `env_processes` is suggested.

log = logging.getLogger(__name__)


def can_use_subprocesses(env: Env) -> TypeGuard[GymCopies | PythonGameVector]:
    """Whether `env` is Gymnasium or PettingZoo copies, which their seeds can reproduce."""
    if type(env) is GymCopies or type(env) is PythonGameVector:
        return bool(env.parts) and sys.platform != "win32"  # OpenSpiel's have no parts.
    return False


def _broadcast(name: str, arguments: tuple[Any, ...]) -> _CallFactory:
    return lambda _: (name, arguments)


class _Shard:
    """A slice of the copies, and the process that steps it or is catching up to do so.

    `history` is the calls that have brought the copies to `step`.
    """

    process: EnvProcess

    def __init__(self, step: Step, copies: slice, history: Sequence[_CallFactory]) -> None:
        self.copies = copies
        self.rows = StepSlice(step, copies)
        # Calls that the process has yet to replay, each with the checksum that it must give.
        self.backlog: list[tuple[Call, int | None]] = [(call(copies), None) for call in history]
        self.is_started = False
        self.is_checked = False  # Whether the checksums so far are enough to trust the process.
        self._checked_steps = 0
        self._open_call: Call | None = None
        self._is_idle = False

    def start(self, bundle: CodeBundle, changes: State, spec: EnvSpec) -> None:
        """Start the process, which will build its copies with the factory in `bundle`."""
        self.process = EnvProcess()
        self.is_started = True
        count = self.copies.stop - self.copies.start
        self._open_call = "open", (bundle, count, changes, spec_signature(spec))

    def record(self, call: _CallFactory, step: Step | None) -> None:
        """Add `call` to the backlog, with the checksum of the `step` that it gave, if any."""
        self.backlog.append((call(self.copies), None if step is None else self.rows.checksum()))
        if step is not None:
            self._checked_steps += 1
            if self._checked_steps >= _MIN_CHECKED_STEPS or step.finished[self.copies].any():
                self.is_checked = True

    def catch_up(self, wait: bool) -> bool:
        """Send the backlog if the process is idle, and return whether it has nearly caught up.

        With `wait`, block until it has wholly caught up.
        """
        while True:
            if not self._is_idle:
                if not (wait or self.process.has_result()):
                    return False
                if self.process.result() is False:
                    raise RandoriError(
                        "The same seeds and actions gave different steps in a subprocess."
                    )
                self._is_idle = True
            if self._open_call is not None:
                self.process.send_call(self._open_call)
                self._open_call = None
            elif len(self.backlog) > (0 if wait else _MAX_HANDOVER_BACKLOG):
                self.process.send_call(("replay", (self.backlog,)))
                self.backlog = []
            else:
                return True
            self._is_idle = False


class SubprocessEnv(Env):
    """The copies of `local`, split over `processes`; with None, over as many as help. Close it.

    `get_bundle` returns a bundled factory, which makes more copies from a count and `changes`.
    Without it no child is started, and a warning says when children would help.
    """

    def __init__(
        self,
        local: GymCopies | PythonGameVector,
        get_bundle: Callable[[], CodeBundle] | None,
        changes: State,
        processes: int | None,
    ) -> None:
        self.layout, self.copies = local.layout, local.copies
        self._local, self._get_bundle, self._changes = local, get_bundle, changes
        self._processes = processes
        if get_bundle is not None and processes is not None:
            get_bundle()  # So that a mistake shows now.
        self._needs_reset = False  # Whether some copies have come back, and still need a reset.
        self._history: list[_CallFactory] | None = []  # Every call, until the shards are made.
        self._persistent_calls: dict[str, tuple[Any, ...]] = {}  # Calls that outlast a reset.
        self._pending: list[_Shard] = []  # Still stepped here, while their processes catch up.
        self._active: list[_Shard] = []  # Stepped by their processes.
        self._step_seconds: list[float] = []
        self._lost_seconds = 0.0  # That children would have saved so far.

    @property
    def processes(self) -> int:
        """The number of processes that are stepping copies now, including this one."""
        return 1 + len(self._active)

    @property
    def parts(self) -> Sequence[object]:
        """One copy's wrappers, and what they wrap."""
        return self._local.parts

    def reset(self, seeds: Array) -> Step:
        if self._processes is not None and not self._active:  # At first, and after an error.
            self._history = [_broadcast(*call) for call in self._persistent_calls.items()]
            with self._closing_on_error():
                self._make_shards(self._processes)
                self._start_processes()
                self._hand_over()
        saved = seeds.copy()
        self._needs_reset = False
        return self._step_all(lambda copies: ("reset", (saved[copies],)), self._local.reset, seeds)

    def step(self, actions: Sequence[Array]) -> Step:
        if self._needs_reset:
            raise RandoriError("An error has ended the environment's processes. Resume the run.")
        if self._history is None and not (self._active or self._pending):
            return self._local.step(actions)
        saved = actions if self._history is None else [each.copy() for each in actions]

        def call(copies: slice) -> Call:
            return "step", tuple([each[copies].tobytes() for each in saved])

        start = time.perf_counter()
        step = self._step_all(call, self._local.step, actions)
        if not self._active:
            try:
                with self._closing_on_error():
                    self._advance_handover(time.perf_counter() - start)
            except Exception as error:  # Nobody asked for other processes, and none is needed.
                log.debug("The environment stays in this process: %s", error)
        return step

    def pause(self, copies: Array) -> None:
        saved = copies.copy()
        self._call_all(lambda some: ("pause", (saved[some],)))

    def stop_restarting(self) -> None:
        self._call_all(_broadcast("stop_restarting", ()))

    def reveal(self) -> None:
        if isinstance(self._local, PythonGameVector):
            self._call_all(_broadcast("reveal", ()))
            self._persistent_calls["reveal"] = ()

    @property
    def adjustable(self) -> frozenset[str]:
        return self._local.adjustable if isinstance(self._local, GymCopies) else frozenset()

    def adjust(self, arguments: Mapping[str, Any]) -> None:
        self._call_all(_broadcast("adjust", (dict(arguments),)))
        (earlier,) = self._persistent_calls.get("adjust", ({},))
        self._persistent_calls["adjust"] = ({**earlier, **arguments},)

    def close(self, graceful: bool = True) -> None:
        """End the child processes. Their copies return to this process, and need a reset."""
        active, pending = self._active, self._pending
        self._active, self._pending = [], []
        self._history = None
        self._local.own = self.copies
        if active:
            self._needs_reset = True
        started = [shard for shard in pending if shard.is_started]
        for shard in started:
            shard.process.request_exit(is_idle=False)
        for shard in active:
            shard.process.request_exit(is_idle=graceful)
        for shard in started + active:
            shard.process.wait()

    def _step_all(
        self, call: _CallFactory, local_call: Callable[[Any], Step], argument: Any
    ) -> Step:
        """Reset or step every copy: the children's while this process does its own."""
        try:
            for shard in self._active:
                shard.process.send_call(call(shard.copies))
            step = local_call(argument)
            for shard in self._active:
                shard.rows.write(*shard.process.result())
        except BaseException:
            self.close(graceful=False)  # An answer may be half read, and play is abandoned anyway.
            raise
        self._record(call, step)
        return step

    def _call_all(self, call: _CallFactory) -> None:
        name, arguments = call(slice(None))
        getattr(self._local, name)(*arguments)
        with self._closing_on_error():
            for shard in self._active:
                shard.process.send_call(call(shard.copies))
                shard.process.result()
        self._record(call, None)

    def _record(self, call: _CallFactory, step: Step | None) -> None:
        if self._history is not None:
            self._history.append(call)
        for shard in self._pending:
            shard.record(call, step)

    def _advance_handover(self, seconds: float) -> None:
        """Take the next stage of the automatic move, after a step that took `seconds`.

        The stages are: time the steps, start the children, let them catch up, and hand over.
        """
        if self._history is not None:
            self._step_seconds.append(seconds)
            if len(self._step_seconds) == _TIMED_STEPS:
                useful = int(statistics.median(self._step_seconds) / _MESSAGE_SECONDS)
                self._make_shards(min(useful, cores(), _MAX_PROCESSES))
        elif max(len(shard.backlog) for shard in self._pending) > _MAX_BACKLOG:
            raise RandoriError("Another process would gain little, or could not keep up.")
        elif not self._pending[0].is_started:
            share = seconds / (len(self._pending) + 1)
            self._lost_seconds += seconds - share - _MESSAGE_SECONDS
            if self._lost_seconds > (_START_AFTER_SECONDS if self._get_bundle else _HINT_SECONDS):
                self._start_processes()
            elif self._lost_seconds < -_MAX_COST_SECONDS:  # The first steps were the slow ones.
                self.close()
        else:
            # A list, so that every process is sent its backlog.
            ready = [shard.catch_up(wait=False) and shard.is_checked for shard in self._pending]
            if all(ready):
                self._hand_over()

    def _make_shards(self, processes: int) -> None:
        count = max(min(processes, self.copies), 1)
        edges = [math.ceil(self.copies * part / count) for part in range(1, count + 1)]
        history = self._history or []
        self._history = None
        self._pending = [
            _Shard(self._local.latest, slice(*ends), history) for ends in itertools.pairwise(edges)
        ]

    def _start_processes(self) -> None:
        if self._get_bundle is None:
            log.warning(
                "If the environment's copies share no variable or file, `env_processes=%d` would "
                "step them faster, in subprocesses.",
                len(self._pending) + 1,
            )
            self.close()
            return
        for shard in self._pending:
            shard.start(self._get_bundle(), self._changes, self.layout)

    def _hand_over(self) -> None:
        for shard in self._pending:
            shard.catch_up(wait=False)  # So that they all work at once.
        for shard in self._pending:
            shard.catch_up(wait=True)
        self._active, self._pending = self._pending, []
        for shard in self._active:
            shard.process.send_call(("unmute", ()))
            shard.process.result()
            self._local.own = min(self._local.own, shard.copies.start)
        log.debug("%d processes step the environment.", self.processes)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(graceful=False)
            raise
