"""The limits that a container, or any other Linux cgroup, puts on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def memory_limits(root: Path) -> list[int]:
    """The memory limits in bytes, according to the files under `root`."""
    return [size for (size,) in _limits(root, "memory", ["memory.limit_in_bytes"])]


def cpu_quotas(root: Path) -> list[float]:
    """The CPU quotas in cores, according to the files under `root`."""
    found = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return [quota / period for quota, period in found if quota > 0]  # No limit may be -1.


def _limits(root: Path, controller: str, version_1_files: list[str]) -> Iterator[list[int]]:
    """The numbers that make up the limit of each of this process's cgroups and their parents."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text("utf-8", "replace").splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, names = root / "sys/fs/cgroup", [f"{controller}.max"]
        elif controller in controllers.split(","):
            mount, names = root / "sys/fs/cgroup" / controller, version_1_files
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or no file.
                text = " ".join((mount / folder / name).read_text("utf-8") for name in names)
                yield [int(word) for word in text.split()]
