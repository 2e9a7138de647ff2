"""The `extract` function: recorded play into compressed shards, in this process or on Ray.

Even a Minari dataset is extracted. It is then checked once, before training, and a shard of many
episodes is far quicker to read.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from randori.base.errors import UsageError, brief
from randori.base.paths import user_path
from randori.base.settings import gather_dotted, validated
from randori.datasets import extraction, minari_reading, store
from randori.datasets.extraction import Chunk, ChunkResult, Extractor
from randori.datasets.settings import ExtractionSettings
from randori.datasets.step_files import Data, DataLike, MemoryTable
from randori.distributed.jobs import JobPool
from randori.distributed.placement import Placement
from randori.envs.env import EnvSpec, Teams
from randori.envs.teams import teamed
from randori.registry import env_ids, environments
from randori.registry.configs import ConfigLike, read_config
from randori.registry.environments import EnvLike
from randori.registry.references import find_function
from randori.registry.space_files import SpacesOnly, without_simulator
from randori.storage import files
from randori.storage.outputs import Output

STRICT_SETTINGS = {"max_bad_share": 0}
_CHUNKS_PER_WORKER = 4  # That are read ahead.


@dataclass(frozen=True)
class Extracted:
    """What a store of frames holds."""

    path: str
    replays: int
    skipped: int
    training_frames: int
    validation_frames: int
    unit: str = "replays"  # Of `replays` and `skipped`, which for a table of steps are rows.

    def __str__(self) -> str:
        text = (
            f"{self.training_frames:,} frames for training and {self.validation_frames:,} for "
            f"validation, from {self.replays - self.skipped:,} {self.unit}."
        )
        if self.skipped:
            text += f" {self.skipped:,} more were skipped; see {Path(self.path, store.SKIPPED)}."
        return text


def extract(
    env: EnvLike,
    data: DataLike,
    config: ConfigLike = None,
    *,
    out: str | os.PathLike[str],
    strict: bool = False,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
    workers: int = 0,
    address: str | None = None,
    cluster: Mapping[str, Any] | None = None,
) -> Extracted:
    """Turn `data` into frames in the new folder `out`, which any number of runs can then read.

    `config` holds the settings of extraction. With `strict`, one bad replay is an error. With
    `overwrite`, frames that are already there are replaced. The rest is as in `Trainer`.
    """
    values = gather_dotted(read_config(config)) | (STRICT_SETTINGS if strict else {})
    options = validated(ExtractionSettings, values, "setting of extraction")
    placement = Placement.parse(workers, address, cluster)
    folder = user_path(out)
    source = find_data(data)
    stored = extract_into(
        folder,
        without_simulator(env),
        env_args or {},
        source,
        options,
        placement,
        trust_code,
        overwrite=overwrite,
    )
    return store_counts(stored, str(folder))


def store_counts(stored: store.FrameStore, name: str) -> Extracted:
    """The counts of replays and frames in a store, which goes by this `name`."""
    manifest = stored.manifest
    sides = manifest.training, manifest.validation
    training, validation = (sum(sum(entry.frames) for entry in side) for side in sides)
    return Extracted(name, manifest.replays, manifest.skipped, training, validation, manifest.unit)


def find_data(data: DataLike) -> Data:
    """The path of `data`, which may be the id of a dataset that Minari keeps on this machine."""
    if not isinstance(data, str | os.PathLike):
        if not (isinstance(data, Mapping) or hasattr(data, "iloc")):
            raise UsageError(
                f"`data` must be a path, a DataFrame or a dict of arrays, not {brief(data)}."
            )
        return MemoryTable(data)
    path = user_path(data)
    if not path.exists():
        path = minari_reading.local_dataset_path(str(path))
    if not path.exists():
        raise UsageError(
            f"There is no {data}. Give a Minari dataset's folder or id, a CSV, TSV, JSON Lines, "
            "Parquet or NPZ file, or a folder of those."
        )
    return path


def extract_into(
    folder: Path,
    env: EnvLike,
    env_args: Mapping[str, Any],
    data: Data,
    options: ExtractionSettings,
    placement: Placement,
    trust_code: bool,
    teams: Teams = (),
    overwrite: bool = False,
) -> store.FrameStore:
    """Make the store in `folder`. If that fails, nothing is left of it."""
    output = Output(folder, overwrite, store.holds_only_frames, is_folder=True, is_data=True)
    folder = folder.absolute()  # The environment may change the working folder.
    with environments.opened(env, 1, env_args) as instance:
        spec = teamed(instance.layout, teams or None)
    with output.drafted() as draft:
        data = user_path(data) if isinstance(data, Path) else data
        if isinstance(data, Path) and store.is_store(data):
            _copy_store(store.FrameStore(data, spec), draft, options)
        else:
            chunks = _chunks(data, spec, options, trust_code)
            extracted = _extract_chunks(chunks, env, env_args, options, teams, placement)
            with contextlib.closing(extracted) as results:
                extraction.write_store(results, draft, str(data), options, spec)
    return store.FrameStore(folder, spec)


def _copy_store(stored: store.FrameStore, folder: Path, options: ExtractionSettings) -> None:
    given = options.model_dump(mode="json", exclude_unset=True)
    manifest = stored.manifest
    if manifest.skipped > given.pop("max_bad_share", 1) * manifest.replays:
        raise UsageError(
            f"{manifest.skipped:,} replays were bad, which is more than is allowed now. See "
            f"{stored.folder / store.SKIPPED}."
        )
    for name, value in given.items():
        if value != manifest.options.get(name):
            raise UsageError(
                f"{stored.folder} was extracted with another `{name}`. Leave the setting out, or "
                "give the data that it was made from."
            )
    with files.writing(folder, files.TRY_AGAIN):
        stored.copy_into(folder)


def _chunks(
    data: Data, spec: EnvSpec, options: ExtractionSettings, trust_code: bool
) -> Iterator[Chunk]:
    try:
        sources: Sequence[Data] = extraction.sources_in(data) if isinstance(data, Path) else [data]
    except OSError as error:
        raise UsageError(f"Could not read {error.filename}: {error.strerror}.") from None
    if not sources:
        raise UsageError(f"{data} holds no Minari dataset, and no file of steps or of games.")
    if options.keep_seats == "winner" and spec.is_one_team:
        raise UsageError("This environment has no winners or losers. Leave `keep_seats` out.")
    return extraction.chunks_of(sources, spec, options, trust_code)


def _extract_chunks(
    chunks: Iterator[Chunk],
    env: EnvLike,
    env_args: Mapping[str, Any],
    options: ExtractionSettings,
    teams: Teams,
    placement: Placement,
) -> Generator[ChunkResult, None, None]:
    converters = {key: find_function("converters", f) for key, f in options.converters.items()}
    transform = find_function("transform", options.transform)
    method = functools.partial(Extractor, options, converters, transform, teams)
    first = list(itertools.islice(chunks, 1))  # A mistake in the file shows before workers start.
    chunks = itertools.chain(first, chunks)
    if isinstance(env, SpacesOnly):
        placement = Placement()  # There is nothing to replay.
    if placement.workers:
        env = env_ids.portable(environments.require_factory(env))
    copies = environments.max_copies(env)
    opener = functools.partial(environments.opened, env, copies, env_args, cautious=True)
    if not placement.workers:
        with opener() as batched:
            yield from method(batched).map(chunks)
        return
    with JobPool(opener, placement) as jobs:
        while pending := list(itertools.islice(chunks, _CHUNKS_PER_WORKER * placement.workers)):
            yield from jobs.map(method, pending)
