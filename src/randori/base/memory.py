"""The guard against settings and spaces that need more memory than there is."""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from randori.base import cgroups
from randori.base.errors import UsageError

FLOAT_BYTES = 4

_USABLE_SHARE = 0.8  # The rest is for Python, its libraries and the environment.


class Need(NamedTuple):
    """An estimate of the memory that one part of a run takes."""

    what: str  # It begins a sentence.
    size: float  # In bytes.
    advice: str  # How to make it smaller.


def require_memory(*needs: Need) -> None:
    """Raise `UsageError`, naming the largest, unless all of the `needs` fit at once."""
    total = sum(each.size for each in needs)
    room = usable_memory()
    if total > room:
        largest = max(needs, key=lambda each: each.size)
        in_all = f", of {_format_size(total)} in all" if total > 1.05 * largest.size else ""
        raise UsageError(
            f"{largest.what} would take about {_format_size(largest.size)} of memory{in_all}, "
            f"and there is room for {_format_size(room)}. {largest.advice}"
        )


@functools.cache
def usable_memory() -> float:
    """The bytes that this process may fill, within any limit of its container or of `ulimit`."""
    limits = [psutil.virtual_memory().total, *cgroups.memory_limits(Path("/"))]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - taken)
    return float(_USABLE_SHARE * min(limits))


def _format_size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
