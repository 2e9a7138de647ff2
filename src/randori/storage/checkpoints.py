"""Checkpoints: folders of named state trees, each whole or absent, with checksums."""

import contextlib
import functools
import hashlib
import logging
import math
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from randori.base.errors import UsageError
from randori.base.types import Shard, State
from randori.storage import files, shards, trees

_MANIFEST = "manifest.json"
_SUFFIXES = (".json", ".safetensors")

log = logging.getLogger(__name__)


class DamagedError(UsageError):
    """A checkpoint is not as it was written."""

    def __init__(self, folder: Path, flaw: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {flaw}.")


class _Manifest(BaseModel):
    format: int
    score: float | None  # The mean return when it was saved, if that had settled.
    task: int  # As in the run's record. Scores from different tasks cannot be compared.
    sha256: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    """The parts that were read from one folder."""

    folder: Path
    parts: dict[str, State]


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` looks like a checkpoint, whole or not."""
    parts = (each for each in folder.glob("*.safetensors") if each.with_suffix(".json").is_file())
    listed = (folder / _MANIFEST).is_file() and any(parts)  # Many a project has a manifest.
    return listed or any(folder.glob("agent.safetensors"))


def holds(folder: Path, part: str) -> bool:
    """Whether `folder` is a checkpoint that was written with this part."""
    return is_checkpoint(folder) and part + _SUFFIXES[0] in _read_manifest(folder).sha256


def read(folder: Path, parts: Iterable[str]) -> Checkpoint:
    """Read `parts`, checking each file against its checksum."""
    manifest = _read_manifest(folder)

    def content(name: str) -> bytes:
        data = _read_file(folder, name)
        if hashlib.sha256(data).hexdigest() != manifest.sha256.get(name):
            raise DamagedError(folder, f"{name} does not match its checksum")
        return data

    def tree(part: str) -> State:
        text, tensors = (content(part + suffix) for suffix in _SUFFIXES)
        return trees.decode(text, tensors, functools.partial(shards.find, folder))

    return Checkpoint(folder, {part: tree(part) for part in parts})


def write(
    folder: Path, parts: Mapping[str, State], score: float | None = None, task: int = 0
) -> None:
    """Make a checkpoint, which takes its name only when all of it is on the disk."""
    aside = files.partial(folder)
    stored: dict[Shard, str] = {}

    def store(shard: Shard) -> str:
        stored[shard] = shards.store(shard, aside)
        return stored[shard]

    try:
        with files.writing(folder):
            aside.mkdir(parents=True, exist_ok=True)
            sums = {}
            for part, tree in parts.items():
                for suffix, content in zip(_SUFFIXES, trees.encode(tree, store), strict=True):
                    files.write_synced(aside / (part + suffix), content)
                    sums[part + suffix] = hashlib.sha256(content).hexdigest()
            manifest = _Manifest(format=files.FORMAT, score=score, task=task, sha256=sums)
            files.write_synced(aside / _MANIFEST, manifest.model_dump_json(indent=2).encode())
            files.sync_folder(aside)
            files.rename_synced(aside, folder)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    for shard, name in stored.items():
        shard.file = folder / name


def copy_part(folder: Path, part: str, copy: Path) -> None:
    """Make a new folder from which that one part can be read. It must have no shards."""
    copy.mkdir(parents=True)
    for name in (_MANIFEST, *(part + suffix for suffix in _SUFFIXES)):
        shutil.copyfile(folder / name, copy / name)


def _read_file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except PermissionError as error:  # No damage: it must not be passed over or set aside.
        raise UsageError(f"Could not read {folder / name}: {error.strerror}.") from None
    except OSError as error:
        raise DamagedError(folder, f"{name} cannot be read ({error.strerror})") from None


def _read_manifest(folder: Path) -> _Manifest:
    manifest = files.parse_versioned(_Manifest, _read_file(folder, _MANIFEST), folder)
    if manifest is None:
        raise DamagedError(folder, f"{_MANIFEST} is not valid")
    return manifest


class Shelf:
    """One run's checkpoints, in folders named by iteration."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def place_of(self, iteration: int) -> Path:
        """The folder for a checkpoint."""
        return self._folder / f"{iteration:08d}"

    def newest_first(self) -> list[Path]:
        """Every checkpoint."""
        found = (path for path in self._folder.glob("*") if re.fullmatch("[0-9]+", path.name))
        return sorted(found, key=lambda path: int(path.name), reverse=True)

    def best_first(self) -> list[Path]:
        """Every checkpoint: the latest task's first, then by score, then the newer first."""

        def score(folder: Path) -> tuple[int, float]:
            try:
                manifest = _read_manifest(folder)
            except DamagedError:
                return -1, 0
            return manifest.task, -math.inf if manifest.score is None else manifest.score

        return sorted(self.newest_first(), key=score, reverse=True)

    def read(self, parts: Iterable[str], best: bool = False) -> Checkpoint | None:
        """The latest or best whole checkpoint, or None if there has never been one."""
        while folders := self.best_first() if best else self.newest_first():
            for folder in folders:
                try:
                    return read(folder, parts)
                except DamagedError as error:
                    if folder.exists():  # If not, the run is live and has just replaced it.
                        log.warning("%s Passing over it.", error)
            if set(folders) == set(self.newest_first()):
                raise UsageError(
                    f"Every checkpoint in {self._folder} is damaged. Restore one from a backup."
                )
        return None

    def write(
        self, iteration: int, parts: Mapping[str, State], score: float | None, task: int = 0
    ) -> Path:
        """Add a checkpoint."""
        write(folder := self.place_of(iteration), parts, score, task)
        return folder

    def prune(self, keep: int) -> None:
        """Delete all but the latest `keep` and the best, and whatever a crash left half done."""
        best = self.best_first()[:1]
        with files.writing(self._folder):
            for folder in self.newest_first()[keep:]:
                if folder not in best:
                    # Windows refuses while it is being read. The next call will take it.
                    with contextlib.suppress(PermissionError):
                        folder.replace(files.partial(folder))
        for leftover in self._folder.glob(f"*{files.PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)

    def set_aside_after(self, iteration: int) -> None:
        """Rename the checkpoints after `iteration`, which were damaged, to free their names."""
        for folder in self.newest_first():
            if int(folder.name) > iteration:
                files.set_aside(folder, "damaged")
