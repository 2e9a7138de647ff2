"""Extracted frames on disk: compressed shards, and a manifest that lists them.

A shard is a gzipped safetensors file, with an array for each field of each group's frames. It holds
nothing preprocessed, no returns and no augmentation, so it suits any network and `gamma`, and each
epoch can be augmented afresh.
"""

import gzip
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from randori.agents import saving
from randori.base.errors import RandoriError, UsageError
from randori.base.types import Array, Shard, State
from randori.buffers.columns import columns
from randori.datasets.frames import frame_type
from randori.envs import spaces
from randori.envs.env import EnvSpec, SeatGroup
from randori.storage import files, trees

MANIFEST, SKIPPED, _SPACES = "frames.json", "skipped.jsonl", "spaces.safetensors"
_REMEDY = "Delete its folder. Then extract the data again, or for a run's own frames, resume it."


class ShardEntry(BaseModel):
    """The manifest's entry for one shard."""

    name: str  # It has the file's SHA-256.
    rows: int
    frames: list[int]  # Each seat's rows that have a weight.
    weight: float  # Their sum.


class Manifest(BaseModel):
    """The content of `frames.json`."""

    format: int = files.FORMAT
    source: str
    options: State
    groups: State = {}  # Their seats and spaces. Any arrays are in a file of their own.
    replays: int = 0
    skipped: int = 0
    unit: str = "replays"  # Of those two. A table of steps is counted in rows.
    training: list[ShardEntry] = []
    validation: list[ShardEntry] = []


class PackedShard(NamedTuple):
    """A compressed shard that has yet to be written."""

    entry: ShardEntry
    content: bytes


def pack(frames: Sequence[Array], env_spec: EnvSpec) -> PackedShard:
    """The shard of each group's `frames`."""
    arrays = {
        name: np.ascontiguousarray(column)
        for index, each in enumerate(frames)
        for name, column in columns(each, str(index))
    }
    content = gzip.compress(safetensors.numpy.save(arrays), compresslevel=1, mtime=0)
    seats, weights = (
        np.concatenate([each[name] for each in frames]) for name in ("seat", "weight")
    )
    counts = np.bincount(seats[weights > 0], minlength=env_spec.seats).tolist()
    total = float(weights.sum(dtype=float))
    return PackedShard(
        ShardEntry(name=_shard_name(content), rows=len(seats), frames=counts, weight=total), content
    )


def write_manifest(folder: Path, manifest: Manifest, env_spec: EnvSpec) -> None:
    """Finish the store in `folder`."""
    described = {str(i): saving.describe(group) for i, group in enumerate(env_spec.groups)}
    text, tensors = trees.encode(described, str)
    files.write_synced(folder / _SPACES, tensors)
    whole = manifest.model_copy(update={"groups": json.loads(text)})
    files.write_synced(folder / MANIFEST, whole.model_dump_json().encode())


def is_store(folder: Path) -> bool:
    """Whether `folder` holds extracted frames."""
    return (folder / MANIFEST).is_file()


def spaces_of(folder: Path) -> EnvSpec:
    """The seats and spaces of the frames in `folder`."""
    return EnvSpec(tuple(_read_manifest(folder)[1]))


def holds_only_frames(folder: Path) -> bool:
    """Whether `folder` holds extracted frames, and nothing else."""
    others = {each.name for each in folder.iterdir()} - {MANIFEST, SKIPPED, _SPACES}
    return is_store(folder) and all(Path(name).match("shard-*.safetensors.gz") for name in others)


class FrameStore:
    """The frames in `folder`, for an environment with `env_spec`. They must fit it."""

    def __init__(self, folder: Path, env_spec: EnvSpec) -> None:
        self.folder = folder
        self._env_spec = env_spec
        self.manifest, groups = _read_manifest(folder)
        if not env_spec.is_compatible_with(EnvSpec(tuple(groups))):
            obs_space = spaces.show(groups[0].observation_space)
            action_space = spaces.show(groups[0].action_space)
            agents = f"seats {groups[0].seats} with " if len(groups[0].seats) > 1 else ""
            with_masks = ", with masks" if groups[0].masked else ""
            raise UsageError(
                f"The frames in {folder} do not fit this environment: they are for "
                f"{agents}observations {obs_space} and actions {action_space}{with_masks}. Use "
                "the environment that they were extracted for."
            )

    @property
    def digest(self) -> str:
        """A hash that changes with any frame."""
        names = [each.name for each in (*self.manifest.training, *self.manifest.validation)]
        return hashlib.sha256(" ".join(names).encode()).hexdigest()

    def read(self, entry: ShardEntry) -> list[Array]:
        """Each group's frames in one shard."""
        path = self.folder / Path(entry.name).name
        try:
            content = path.read_bytes()
            if _shard_name(content) != entry.name:
                raise ValueError
            arrays = safetensors.numpy.load(gzip.decompress(content))
        except (OSError, ValueError, EOFError, zlib.error):
            raise RandoriError(f"{path} is damaged or missing. {_REMEDY}") from None
        found = []
        for index, group in enumerate(self._env_spec.groups):
            frames = np.zeros(len(arrays[f"{index}/seat"]), frame_type(group))
            found.append(frames)
            for name, column in columns(frames, str(index)):
                column[...] = arrays[name]
        return found

    def copy_into(self, folder: Path) -> None:
        """Give the empty `folder` the same files, as hard links where that is possible."""
        shards = [
            Path(each.name).name for each in self.manifest.training + self.manifest.validation
        ]
        for name in dict.fromkeys([*shards, SKIPPED, _SPACES, MANIFEST]):
            if not (self.folder / name).is_file():
                raise UsageError(f"{self.folder / name} is missing. {_REMEDY}")
            try:
                os.link(self.folder / name, folder / name)
            except OSError:
                shutil.copyfile(self.folder / name, folder / name)


def _read_manifest(folder: Path) -> tuple[Manifest, list[SeatGroup]]:
    path = folder / MANIFEST
    try:
        manifest = files.parse_versioned(Manifest, path.read_bytes(), path)
        if manifest is not None:
            text = json.dumps(manifest.groups).encode()
            tensors = (folder / _SPACES).read_bytes()
            described = trees.decode(text, tensors, _no_shard).values()
            return manifest, list(map(saving.group_of, described))
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
        pass
    raise UsageError(f"{path} is damaged. {_REMEDY}")


def _shard_name(content: bytes) -> str:
    return f"shard-{hashlib.sha256(content).hexdigest()}.safetensors.gz"


def _no_shard(name: str) -> Shard:
    raise ValueError(name)
