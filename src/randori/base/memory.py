"""The guard against settings and spaces that need more memory than there is."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from randori.base.errors import UsageError

FLOAT_BYTES = 4

_USABLE_SHARE = 0.8  # The rest is for Python, its libraries and the environment.
# Where each version of cgroups keeps a limit, by the controller's name in /proc/self/cgroup.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


class Need(NamedTuple):
    """An estimate of the memory that one part of a run takes."""

    what: str  # It begins a sentence.
    size: float  # In bytes.
    advice: str  # How to make it smaller.


def require_memory(*needs: Need) -> None:
    """Raise `UsageError`, naming the largest, unless all of the `needs` fit at once."""
    total, room = sum(each.size for each in needs), usable_memory()
    if total > room:
        largest = max(needs, key=lambda each: each.size)
        in_all = f", of {_shown(total)} in all" if total > 1.05 * largest.size else ""
        raise UsageError(
            f"{largest.what} would take about {_shown(largest.size)} of memory{in_all}, and there "
            f"is room for {_shown(room)}. {largest.advice}"
        )


@functools.cache
def usable_memory() -> float:
    """The bytes that this process may fill, within any limit of its container or of `ulimit`."""
    limits = [psutil.virtual_memory().total, *container_limits(Path("/"))]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(most - taken)
    return float(_USABLE_SHARE * min(limits))


def container_limits(root: Path) -> list[int]:
    """The memory limits of this process's cgroups and their parents, in the files under `root`."""
    listing, limits = root / "proc/self/cgroup", []
    for line in listing.read_text("utf-8").splitlines() if listing.exists() else []:
        _, controller, place = line.split(":", 2)
        if controller in _CGROUP_FILES:
            (mount, name), group = _CGROUP_FILES[controller], Path(place.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit is "max", or no file.
                    limits.append(int((root / mount / folder / name).read_text("utf-8")))
    return limits


def _shown(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
