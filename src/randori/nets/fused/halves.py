"""The sharing of a run of tasks, such as minibatches' gradients, between two threads in kernels.

The leader posts each task's number and does its first half. Whichever thread claims the second half
does that. The other thread spins on a counter, since waking it would take longer than its half
does. If it is late the leader does both, so a busy core costs little.
"""

from collections.abc import Callable
from typing import TypeVar

from randori.base.kernels import inner, lean_kernel
from randori.base.threads import alongside, cores
from randori.base.types import Array
from randori.nets.fused import atomics

Result = TypeVar("Result")

POSTED, _CLAIMED, _DONE = range(3)  # Indices of the counters, which count tasks from 1.
_NO_MORE = 2**62  # A count that tells the other thread to stop.


def on_two_threads(run: Callable[[bool], Result], counters: Array, wanted: bool) -> Result:
    """The result of `run(True)`, the leader's loop, with `run(False)` beside it if `wanted`."""

    def run_thread(is_leader: bool) -> Result:
        try:
            return run(is_leader)
        except BaseException:  # The other must not wait for ever.
            counters[_DONE] = _NO_MORE
            raise
        finally:
            if is_leader:
                counters[POSTED] = _NO_MORE

    with alongside(lambda: run_thread(False), wanted=wanted and cores() > 1):
        return run_thread(True)


@inner
@lean_kernel
def claim_second_half(counters: Array, task: int, is_leader: bool) -> bool:
    """Whether this thread is to do it. If not, the leader waits here until it has been done."""
    if atomics.raise_to(counters, _CLAIMED, task):
        return True
    if is_leader:
        atomics.wait_for(counters, _DONE, task)
    return False


@inner
@lean_kernel
def finish_second_half(counters: Array, task: int) -> None:
    """Say that it has been done."""
    atomics.raise_to(counters, _DONE, task)


@inner
@lean_kernel
def has_failed(counters: Array) -> bool:
    """Whether the other thread has raised an error."""
    return bool(atomics.read(counters, _DONE) == _NO_MORE)
