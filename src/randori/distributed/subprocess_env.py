"""Steps the copies of a Python environment in several local processes at once.

This process keeps the first copies, and each annex has some of the rest.

Unless it is told how many processes to use, it begins alone and times the steps. If they are slow
enough, annexes start in the background, and replay every call so far from the same seeds. They take
over their copies once they have caught up, and only if the steps came out the same for long enough.
So the run is the one that it would have been, and it never waits for a process to start.
"""

import contextlib
import itertools
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError
from randori.base.threads import cores
from randori.base.types import Array, State
from randori.distributed.env_process import Call, EnvProcess, Rows, outline
from randori.envs.adapters.gym import GymCopies
from randori.envs.adapters.python_games import PythonGameVector
from randori.envs.env import Env, EnvSpec, Step

_Order: TypeAlias = Callable[[slice], Call]  # A call, for whichever copies are to have it.

_TIMED_STEPS = 16
_MIN_SHARE_SECONDS = 1e-4  # Of a step, for each process. Less would mostly go on messages.
_MAX_PROCESSES = 8
_PATIENCE_SECONDS = 0.25  # Of stepping, before it is worth starting anything.
_MAX_BACKLOG = 100_000  # Calls. An annex that is so far behind is given up.
_CAUGHT_UP = 8  # Calls.
_ENOUGH_PROOF = 1000  # Checked calls that will do, if no episode has ended in them.
_HINT_SECONDS = 5.0

log = logging.getLogger(__name__)


def can_use_subprocesses(env: Env) -> TypeGuard[GymCopies | PythonGameVector]:
    """Whether it is made of Gymnasium's copies or PettingZoo's, which follow from their seeds."""
    if type(env) is GymCopies or type(env) is PythonGameVector:
        return bool(env.parts) and sys.platform != "win32"  # OpenSpiel's have no parts.
    return False


def _to_all(name: str, arguments: tuple[Any, ...]) -> _Order:
    return lambda _: (name, arguments)


class _Understudy:
    """Brings an annex to where some `copies` of `step` are, by the `calls` that led there."""

    annex: EnvProcess | None = None

    def __init__(self, step: Step, copies: slice, calls: Sequence[_Order]) -> None:
        self.copies, self.rows = copies, Rows(step, copies)
        self.backlog: list[tuple[Call, int | None]] = [(call(copies), None) for call in calls]
        self._opening: Call | None = None
        self._idle, self._proof = False, 0

    def start(self, parcel: CodeBundle, changes: State, layout: EnvSpec) -> None:
        """Start the annex, which is to open its copies with what is in `parcel`."""
        self.annex = EnvProcess()
        count = self.copies.stop - self.copies.start
        self._opening = "open", (parcel, count, changes, outline(layout))

    def note(self, call: _Order, step: Step | None) -> None:
        """Add to the backlog a `call`, which must lead to `step` if there is one."""
        self.backlog.append((call(self.copies), None if step is None else self.rows.checksum()))
        if step is not None:
            self._proof += _ENOUGH_PROOF if step.finished[self.copies].any() else 1

    @property
    def is_tried(self) -> bool:
        """Whether it will have shown enough, once it has caught up."""
        return self._proof >= _ENOUGH_PROOF

    def keep_up(self, wait: bool) -> bool:
        """Give it more to do if it is idle. Returns whether it has nearly caught up, or with
        `wait`, wholly.
        """
        assert self.annex is not None
        while True:
            if not self._idle:
                if not (wait or self.annex.has_answered()):
                    return False
                if self.annex.answer() is False:
                    raise RandoriError("The same seeds and actions gave other steps there.")
                self._idle = True
            if self._opening is not None:
                self.annex.ask(self._opening)
                self._opening = None
            elif len(self.backlog) > (0 if wait else _CAUGHT_UP):
                self.annex.ask(("replay", (self.backlog,)))
                self.backlog = []
            else:
                return True
            self._idle = False


class SubprocessEnv(Env):
    """`local`, in so many `processes`, or with None in as many as pay. Close it.

    The `recipe` gives a function from a count and `changes` to as many more copies. With none, it
    only says when other processes would pay.
    """

    def __init__(
        self,
        local: GymCopies | PythonGameVector,
        recipe: Callable[[], CodeBundle] | None,
        changes: State,
        processes: int | None,
    ) -> None:
        self.layout, self.copies = local.layout, local.copies
        self._local, self._recipe, self._changes = local, recipe, changes
        self._processes = processes
        if recipe is not None and processes is not None:
            recipe()  # So that a mistake shows now.
        self._stale = False  # Whether some copies have come back, and still need a reset.
        self._calls: list[_Order] | None = []  # Until it is settled who is to have which copies.
        self._lasting: dict[str, tuple[Any, ...]] = {}  # Calls that outlast a reset.
        self._understudies: list[_Understudy] = []
        self._annexes: list[tuple[EnvProcess, slice, Rows]] = []  # That have taken over.
        self._seconds: list[float] = []
        self._spent = 0.0

    @property
    def processes(self) -> int:
        """How many are stepping copies now."""
        return 1 + len(self._annexes)

    def reset(self, seeds: Array) -> Step:
        if self._processes is not None and not self._annexes:  # At first, and after an error.
            self._calls = [_to_all(*call) for call in self._lasting.items()]
            with self._alone_after_an_error():
                self._share_out(self._processes)
                self._start()
                self._hand_over()
        kept, self._stale = seeds.copy(), False
        return self._play(lambda copies: ("reset", (kept[copies],)), self._local.reset, seeds)

    def step(self, actions: Sequence[Array]) -> Step:
        if self._stale:
            raise RandoriError("An error has ended the environment's processes. Resume the run.")
        if self._calls is None and not (self._annexes or self._understudies):
            return self._local.step(actions)
        kept = actions if self._calls is None else [each.copy() for each in actions]

        def call(copies: slice) -> Call:
            return "step", tuple([each[copies].tobytes() for each in kept])

        began = time.perf_counter()
        step = self._play(call, self._local.step, actions)
        if not self._annexes:
            try:
                with self._alone_after_an_error():
                    self._consider(time.perf_counter() - began)
            except Exception as error:  # Nobody asked for other processes, and none is needed.
                log.debug("The environment stays in this process: %s", error)
        return step

    def pause(self, copies: Array) -> None:
        kept = copies.copy()
        self._tell(lambda some: ("pause", (kept[some],)))

    def stop_restarting(self) -> None:
        self._tell(_to_all("stop_restarting", ()))

    def reveal(self) -> None:
        if isinstance(self._local, PythonGameVector):
            self._tell(_to_all("reveal", ()))
            self._lasting["reveal"] = ()

    @property
    def adjustable(self) -> frozenset[str]:
        return self._local.adjustable if isinstance(self._local, GymCopies) else frozenset()

    def adjust(self, arguments: Mapping[str, Any]) -> None:
        self._tell(_to_all("adjust", (dict(arguments),)))
        (earlier,) = self._lasting.get("adjust", ({},))
        self._lasting["adjust"] = ({**earlier, **arguments},)

    def close(self, gently: bool = True) -> None:
        """End the annexes. Any copies that they had come back to this process."""
        working, waiting = self._annexes, self._understudies
        self._annexes, self._understudies, self._calls = [], [], None
        self._local.own, self._stale = self.copies, self._stale or bool(working)
        annexes = [(each.annex, False) for each in waiting if each.annex is not None]
        annexes += [(annex, gently) for annex, _, _ in working]
        for annex, is_idle in annexes:
            annex.dismiss(is_idle)
        for annex, _ in annexes:
            annex.wait()

    def _play(self, call: _Order, own: Callable[[Any], Step], given: Any) -> Step:
        try:
            for annex, copies, _ in self._annexes:
                annex.ask(call(copies))
            step = own(given)
            for annex, _, rows in self._annexes:
                rows.write(*annex.answer())
        except BaseException:
            self.close(gently=False)  # An answer may be half read, and play is abandoned anyway.
            raise
        self._note(call, step)
        return step

    def _tell(self, call: _Order) -> None:
        name, arguments = call(slice(None))
        getattr(self._local, name)(*arguments)
        with self._alone_after_an_error():
            for annex, copies, _ in self._annexes:
                annex.ask(call(copies))
                annex.answer()
        self._note(call, None)

    def _note(self, call: _Order, step: Step | None) -> None:
        if self._calls is not None:
            self._calls.append(call)
        for each in self._understudies:
            each.note(call, step)

    def _consider(self, seconds: float) -> None:
        """Move towards sharing the work, after a step that took `seconds`."""
        if self._calls is not None:
            self._seconds.append(seconds)
            if len(self._seconds) == _TIMED_STEPS:
                worth = int(statistics.median(self._seconds) / _MIN_SHARE_SECONDS)
                self._share_out(min(worth, cores(), _MAX_PROCESSES))
        elif self._understudies[0].annex is None:
            self._spent += seconds
            if self._spent > (_PATIENCE_SECONDS if self._recipe else _HINT_SECONDS):
                self._start()
        elif max(len(each.backlog) for each in self._understudies) > _MAX_BACKLOG:
            raise RandoriError("Another process could not keep up.")
        elif False not in [e.keep_up(wait=False) and e.is_tried for e in self._understudies]:
            self._hand_over()

    def _share_out(self, processes: int) -> None:
        count = max(min(processes, self.copies), 1)
        edges = [-(-self.copies * part // count) for part in range(1, count + 1)]
        calls, self._calls = self._calls or [], None
        self._understudies = [
            _Understudy(self._local.latest, slice(*ends), calls)
            for ends in itertools.pairwise(edges)
        ]

    def _start(self) -> None:
        if self._recipe is None:
            log.warning(
                "If the environment's copies share no variable or file, `env_processes=%d` would "
                "step them sooner.",
                len(self._understudies) + 1,
            )
            self.close()
            return
        for each in self._understudies:
            each.start(self._recipe(), self._changes, self.layout)

    def _hand_over(self) -> None:
        for each in self._understudies:
            each.keep_up(wait=False)  # So that they all work at once.
        for each in self._understudies:
            each.keep_up(wait=True)
        ready, self._understudies = self._understudies, []
        self._annexes = [(each.annex, each.copies, each.rows) for each in ready if each.annex]
        for annex, copies, _ in self._annexes:
            annex.ask(("speak_up", ()))
            annex.answer()
            self._local.own = min(self._local.own, copies.start)
        log.debug("%d processes step the environment.", self.processes)

    @contextlib.contextmanager
    def _alone_after_an_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(gently=False)
            raise
