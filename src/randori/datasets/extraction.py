"""The extraction of recorded play, in any format, into a store of frames.

Even a Minari dataset is extracted: it is then checked once, before training, and a shard of many
episodes is far quicker to read. The unit of work is a chunk of episodes, whose seats share one pass
through the game. Chunks depend on the data alone, so the number of workers changes no frame.
"""

import contextlib
import functools
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.datasets import minari_reading, record_reading, step_files, step_reading, store, tables
from randori.datasets.cells import Converter
from randori.datasets.chunks import ExtractedChunk, Problem, ReadChunk
from randori.datasets.frames import Frame, first_fault, keep_frames, trajectory_bounds
from randori.datasets.settings import ExtractionSettings
from randori.datasets.step_files import Data
from randori.envs.env import Env, EnvSpec, SeatGroup, Teams
from randori.envs.teams import teamed
from randori.storage import files
from randori.storage.run import is_run

Chunk: TypeAlias = record_reading.RecordChunk | ReadChunk
Transform: TypeAlias = Callable[[Frame], Frame | None]

_SUFFIXES = *tables.SUFFIXES, *step_files.BINARY_SUFFIXES
_PROGRESS_SECONDS = 5  # Between lines of progress.
_MAX_LOGGED = 10  # Problems. The rest are only in the file.
_PLACE = ["episode", "seat", "step"]
_MIN_REPLAYS_TO_GIVE_UP = 1000  # If most of so many are bad, the whole file is being misread.

log = logging.getLogger(__name__)


class ChunkResult(NamedTuple):
    """The shards made from one chunk, and the episodes that were skipped."""

    episodes: int
    training: store.PackedShard | None
    validation: store.PackedShard | None
    problems: list[Problem]
    unit: str


def sources_in(path: Path) -> list[Path]:
    """The files of records and the Minari datasets at or beneath `path`."""
    if path.is_file():
        return [path]
    if (folder := minari_reading.data_folder(path)) is not None:
        return [folder]
    if store.is_store(path) or is_run(path):
        log.warning(
            "Skipping %s. Pass a folder of extracted frames by itself, as in RUN/frames.", path
        )
        return []
    inside = (each for each in sorted(path.iterdir()) if not each.name.startswith((".", "~$")))
    wanted = (
        each
        for each in inside
        if each.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
        or (each.is_dir() and not each.is_symlink() and each.suffix != files.PARTIAL)
    )
    return [found for each in wanted for found in sources_in(each)]


def chunks_of(
    sources: Sequence[Data], env_spec: EnvSpec, settings: ExtractionSettings, trust_code: bool
) -> Iterator[Chunk]:
    """The chunks of all `sources`, with their episodes numbered in order."""
    first = 0
    for source in sources:
        chunks: Iterator[Chunk]
        if isinstance(source, Path) and not source.is_file():
            chunks = minari_reading.chunks_of(source, first, env_spec, settings, trust_code)
        elif isinstance(source, Path) and not step_files.holds_steps(source, settings.columns):
            chunks = record_reading.chunks_of(source, first, env_spec, settings)
        else:
            chunks = step_reading.chunks_of(source, first, env_spec, settings)
        for chunk in chunks:
            first += chunk.episodes
            yield chunk


class Extractor:
    """A converter of chunks into shards, which replays games in `env`, here or on a worker."""

    def __init__(
        self,
        settings: ExtractionSettings,
        converters: Mapping[str, Converter],
        transform: Transform | None,
        teams: Teams,
        env: Env,
    ) -> None:
        env_spec = teamed(env.layout, teams or None)
        self._env_spec = env_spec
        self._frame_skip = settings.frame_skip
        self._transform = transform
        replayer = functools.partial(record_reading.Replayer, env, env_spec, settings, converters)
        self._replayer = functools.cache(replayer)

    def __call__(self, chunk: Chunk) -> ChunkResult:
        """The shards of `chunk`."""
        return self._pack(chunk, self._extract(chunk))

    def map(self, chunks: Iterable[Chunk]) -> Iterator[ChunkResult]:
        """The shards of each of `chunks`. A thread compresses one while the next is replayed."""
        with ThreadPoolExecutor(1) as packer:
            futures = (packer.submit(self._pack, x, self._extract(x)) for x in chunks)
            # Looking one ahead replays the next chunk before this one is waited for.
            for future, _ in itertools.pairwise(itertools.chain(futures, [None])):
                assert future is not None
                yield future.result()

    def _extract(self, chunk: Chunk) -> ExtractedChunk:
        found = (
            self._replayer()(chunk)
            if isinstance(chunk, record_reading.RecordChunk)
            else chunk.extracted
        )
        return found._replace(
            frames=list(map(self._skip_and_transform, found.frames, self._env_spec.groups))
        )

    def _pack(self, chunk: Chunk, extracted: ExtractedChunk) -> ChunkResult:
        def shard(for_validation: bool) -> store.PackedShard | None:
            frames = []
            for group_frames in extracted.frames:
                is_held_out = np.isin(group_frames["episode"], extracted.held_out)
                frames.append(group_frames.take(np.flatnonzero(is_held_out == for_validation)))
            has_weight = any(each["weight"].any() for each in frames)
            return store.pack(frames, self._env_spec) if has_weight else None

        unit = chunk.unit if isinstance(chunk, ReadChunk) else "replays"
        return ChunkResult(chunk.episodes, shard(False), shard(True), extracted.problems, unit)

    def _skip_and_transform(self, frames: Array, group: SeatGroup) -> Array:
        if self._frame_skip > 1:
            starts, ends = trajectory_bounds(frames["first"])
            age = np.arange(len(frames)) - np.repeat(starts, ends - starts)
            frames = keep_frames(frames, (age % self._frame_skip == 0) | (frames["span"] == 0))
        if self._transform is not None and len(frames):
            frames = _transformed(frames, group, self._transform, self._env_spec.seats)
        return frames


def _transformed(frames: Array, group: SeatGroup, transform: Transform, seats: int) -> Array:
    frames = frames.copy()
    kept = np.ones(len(frames), bool)
    observations, actions, masks = frames["observation"], frames["action"], frames["mask"]
    name = user_code.short_name(user_code.hold(transform))
    scalar_rows = frames[["reward", "weight", "seat", "step", "first"]].tolist()
    for row, scalars in enumerate(scalar_rows):
        values = group.observations.read(observations, row), group.actions.read(actions, row)
        try:
            new = transform(Frame(*values, masks[row].copy() if group.masked else None, *scalars))
        except Exception as error:
            episode, seat, step = frames[_PLACE][row].tolist()
            place = f"step {step} of replay {episode} (from 0)"
            if seats > 1:
                place += f", for seat {seat}"
            error.add_note(f"This came from calling {name}(frame), at {place}.")
            raise
        if new is None:
            kept[row] = False
            continue
        try:
            group.observations.write(observations[row, ...], new.observation)
            group.actions.write(actions[row, ...], new.action)
            masks[row] = np.asarray(new.mask if group.masked else []).reshape(masks.shape[1])
            frames["reward"][row], frames["weight"][row] = new.reward, new.weight
            if not 0 <= new.weight <= 1e9:
                raise ValueError("A weight must be from 0 to 1e9.")
        except (AttributeError, TypeError, ValueError) as error:
            reason = (
                str(error) if isinstance(new, Frame) else "Return the frame, or None to drop it."
            )
            raise UsageError(f"The transform {name} gave {brief(new)}. {reason}") from None
    frames["weight"][frames["span"] == 0] = 0
    frames = keep_frames(frames, kept)
    if len(frames) and (fault := first_fault(frames, group)) is not None:
        raise UsageError(f"After the transform {name}, {fault}. Keep frames within the spaces.")
    return frames


def write_store(
    results: Iterable[ChunkResult],
    folder: Path,
    source: str,
    settings: ExtractionSettings,
    env_spec: EnvSpec,
) -> None:
    """Write a store in the empty `folder`, unless too much of the data is bad."""
    manifest = store.Manifest(source=source, options=settings.model_dump(mode="json"))
    first_problems: list[Problem] = []
    share = settings.max_bad_share
    last_progress = time.monotonic()
    writing = functools.partial(files.writing, folder, files.TRY_AGAIN)
    with contextlib.ExitStack() as stack:
        with writing():
            skipped = stack.enter_context((folder / store.SKIPPED).open("wb", buffering=0))
        for result in results:
            for problem in result.problems:
                if share == 0:
                    raise UsageError(f"{problem} Fix it, or leave --strict out to skip it.")
                with writing():
                    skipped.write(json.dumps(problem._asdict()).encode() + b"\n")
                if len(first_problems) < _MAX_LOGGED:
                    first_problems.append(problem)
                    log.warning("Skipped %s", problem)
            manifest.replays += result.episodes
            manifest.unit = result.unit
            manifest.skipped += len(result.problems)
            if time.monotonic() > last_progress + _PROGRESS_SECONDS:
                last_progress = time.monotonic()
                log.warning("Extracted %s %s so far.", f"{manifest.replays:,}", manifest.unit)
            mostly_bad = manifest.skipped > max(share, 0.5) * manifest.replays
            if mostly_bad and manifest.replays >= _MIN_REPLAYS_TO_GIVE_UP:
                break
            for packed, entries in (
                (result.training, manifest.training),
                (result.validation, manifest.validation),
            ):
                if packed is not None:
                    with writing():
                        files.write_synced(folder / packed.entry.name, packed.content)
                    entries.append(packed.entry)
    if manifest.skipped > share * manifest.replays:
        raise _too_many_bad(manifest, first_problems, settings)
    if not manifest.training:
        causes = ["the weights", "the split"]
        if settings.keep_seats == "winner":
            causes.append("that some game has a winner")
        if settings.transform is not None:
            causes.append("that `transform` returns its frame")
        raise UsageError(
            f"Of {manifest.replays:,} {manifest.unit} in {source}, no frame is left to train on. "
            f"Check {', and '.join(causes)}."
        )
    with writing():
        store.write_manifest(folder, manifest, env_spec)


def _too_many_bad(
    manifest: store.Manifest, first_problems: Sequence[Problem], settings: ExtractionSettings
) -> UsageError:
    other = 1 - settings.moves_from
    hint = ""
    if any("which is illegal" in problem.why for problem in first_problems):
        hint = f" If its moves are numbered from {other}, give --set moves_from={other}."
    return UsageError(
        f"{manifest.skipped:,} of the {manifest.replays:,} {manifest.unit} read are bad, and "
        f"`max_bad_share` allows {settings.max_bad_share:g} of them. The first is "
        f"{first_problems[0]}{hint} To list them all, use `randori extract` with --set "
        "max_bad_share=1."
    )
