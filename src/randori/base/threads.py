"""A second thread, for work that is mostly kernels. It sleeps when idle."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")

_NAME = "randori-second"


def side_by_side(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """`work` of each of `parts`. Every other one is done on the second thread."""
    if threading.current_thread().name.startswith(_NAME):  # It would wait for itself.
        return list(map(work, parts))
    helped = [_helper(os.getpid()).submit(work, part) for part in parts[1::2]]
    try:
        own = [work(part) for part in parts[::2]]
    finally:
        wait(helped)
    return [helped[i // 2].result() if i % 2 else own[i // 2] for i in range(len(parts))]


@contextlib.contextmanager
def alongside(work: Callable[[], object], wanted: bool) -> Iterator[None]:
    """Offer `work` to the second thread while the block runs. It may never be started."""
    offer = _helper(os.getpid()).submit(work) if wanted else None
    try:
        yield
    finally:
        if offer is not None and not offer.cancel():
            offer.result()


def cores() -> int:
    """How many this process may use."""
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


@functools.cache
def _helper(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, _NAME)  # A forked process has none of its parent's threads.
