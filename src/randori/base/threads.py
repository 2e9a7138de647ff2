"""How many cores there are to use, and a second thread for work that is mostly kernels."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

from randori.base import cgroups

Part = TypeVar("Part")
Result = TypeVar("Result")

_THREAD_NAME = "randori-second"


def parallel_map(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """The result of `work` for each of `parts`. With two cores, the second thread does half."""
    is_second = threading.current_thread().name.startswith(
        _THREAD_NAME
    )  # It would wait for itself.
    if is_second or cores() == 1:
        return list(map(work, parts))
    futures = [_second_thread(os.getpid()).submit(work, part) for part in parts[1::2]]
    try:
        own = [work(part) for part in parts[::2]]
    finally:
        wait(futures)
    return [futures[i // 2].result() if i % 2 else own[i // 2] for i in range(len(parts))]


@contextlib.contextmanager
def alongside(work: Callable[[], object], wanted: bool) -> Iterator[None]:
    """Offer `work` to the second thread while the block runs. It may never be started."""
    future = _second_thread(os.getpid()).submit(work) if wanted else None
    try:
        yield
    finally:
        if future is not None and not future.cancel():
            future.result()


def cores() -> int:
    """The number of usable cores, by CPU affinity, `cpu_quota` and `OMP_NUM_THREADS`."""
    allowed = getattr(os, "sched_getaffinity", None)
    limits = [len(allowed(0)) if allowed else os.cpu_count() or 1, cpu_quota()]
    with contextlib.suppress(ValueError):  # OpenMP too ignores what is not a count.
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit is not None and limit > 0)


@functools.cache
def cpu_quota() -> int | None:
    """How many cores this process's container may keep busy, rounded down but at least 1."""
    quotas = cgroups.cpu_quotas(Path("/"))
    return max(math.floor(min(quotas)), 1) if quotas else None


@functools.cache
def _second_thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, _THREAD_NAME)  # A forked process has none of its parent's threads.
