"""Downloads of agents from tracking services, by names such as `mlflow:EXPERIMENT?FILTER`.

A tracker stores a run with one checkpoint's agent. So once downloaded into the cache it is an
ordinary player, with checksums and with settings to filter by.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from randori.base.errors import RandoriError, UsageError, brief, describe
from randori.base.paths import user_path
from randori.storage import checkpoints, files
from randori.storage.run import checkpoints_of, is_run
from randori.tracking.services import SERVICES, service
from randori.tracking.tracker import Stored

_MAX_RUNS = 1000
_PINNED = re.compile(r"(\w+):([^?]+)@([0-9]+-[0-9a-f]{8}|v[0-9]+)")

log = logging.getLogger(__name__)


def is_tracked(player: object) -> bool:
    """Whether `player` names runs in a service."""
    return isinstance(player, str) and player.startswith(tuple(f"{each}:" for each in SERVICES))


def pin(name: str) -> list[str]:
    """A name for each run that `name` picks, with the version of its latest agent."""
    if _PINNED.fullmatch(name):
        return [name]
    service_name, _, rest = name.partition(":")
    location, _, where = rest.partition("?")
    if not location:
        raise UsageError(
            f"Say which runs of {SERVICES[service_name]} to take, as in {service_name}:randori."
        )
    if location.endswith(("#best", "#all")):
        raise UsageError("A tracker gives only a run's latest agent. Leave out the # and the rest.")
    with _service_errors(service_name):
        found = service(service_name).search(location, where, _MAX_RUNS + 1)
    if not found:
        raise UsageError(
            f"{brief(name)} has no run with a checkpoint. Check any filter, and train with "
            "--set track_checkpoints=true."
        )
    if len(found) > _MAX_RUNS:
        raise UsageError(f"{brief(name)} has over {_MAX_RUNS:,} runs. Pick fewer, with ?FILTER.")
    return [f"{service_name}:{each.run}@{each.version}" for each in found]


def pin_one(name: str) -> str:
    """`pin`, for where only one run will do."""
    name, *others = pin(name)
    if others:
        raise UsageError(f"That matches {len(others) + 1} runs. Name just one, such as {name}.")
    return name


def fetch(name: str) -> Path:
    """The folder in the cache of the one agent that `name` picks."""
    name = pin_one(name)
    parts = _PINNED.fullmatch(name)
    if parts is None:
        raise UsageError(f"{brief(name)} was not stored by Randori.")
    service_name, run, version = parts.groups()
    # No text from a server becomes a path.
    folder = _cache() / service_name / hashlib.sha256(run.encode()).hexdigest()[:20] / version
    if not _is_complete(folder):
        with files.writing(folder, "Set RANDORI_CACHE to a folder with room."):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.parent / "lock"):
                if not _is_complete(folder):  # Another process may have fetched it meanwhile.
                    log.warning("Downloading %s.", name)
                    _download(service_name, Stored(run, version), folder)
    return folder


def _download(service_name: str, stored: Stored, folder: Path) -> None:
    partial = files.partial(folder)
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        with _service_errors(service_name):
            service(service_name).download(stored, partial)
        if not _is_complete(partial):
            raise UsageError(
                f"{SERVICES[service_name]} has no complete agent as {stored.version} of that run."
            )
        files.rename_synced(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_complete(folder: Path) -> bool:
    with contextlib.suppress(checkpoints.DamagedError):
        for latest in checkpoints_of(folder).newest_first()[:1]:
            checkpoints.read(latest, ["agent"])
            return is_run(folder)
    return False


def _cache() -> Path:
    return user_path(os.environ.get("RANDORI_CACHE") or platformdirs.user_cache_dir("randori"))


@contextlib.contextmanager
def _service_errors(service_name: str) -> Iterator[None]:
    try:
        yield
    except RandoriError:
        raise
    except Exception as error:
        raise RandoriError(
            f"{SERVICES[service_name]} did not answer: {describe(error)[:500]}"
        ) from error
