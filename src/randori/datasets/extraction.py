"""Turns recorded play of any format into a store of frames, one lot at a time.

A job is a lot of (replay, seat) pairs, in which the seats of one replay share a pass through the
game. A lot depends on the data alone, so workers change no frame.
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
from randori.datasets import minari_reading, record_reading, store, tables
from randori.datasets.cells import Converter
from randori.datasets.chunks import ExtractedChunk, Problem
from randori.datasets.frames import Frame, first_fault, lives_of, thinned
from randori.datasets.settings import ExtractionSettings
from randori.envs.env import Env, EnvSpec, SeatGroup, Teams
from randori.envs.teams import teamed
from randori.storage import files
from randori.storage.run import is_run

Chunk: TypeAlias = record_reading.RecordChunk | minari_reading.MinariChunk
Transform: TypeAlias = Callable[[Frame], Frame | None]

_QUIET_SECONDS = 5  # Between lines of progress.
_SHOWN = 10  # Problems. The rest are only in the file.
_PLACE = ["episode", "seat", "step"]
_ENOUGH = 1000  # Replays, of which most being bad shows that the whole file is misread.

log = logging.getLogger(__name__)


class ChunkResult(NamedTuple):
    """What comes back for a lot."""

    episodes: int
    training: store.Packed | None
    validation: store.Packed | None
    problems: list[Problem]


def sources_in(path: Path) -> list[Path]:
    """`path` if it is a file or a Minari dataset, and otherwise all of those beneath it."""
    if path.is_file():
        return [path]
    if (folder := minari_reading.data_folder(path)) is not None:
        return [folder]
    if store.is_store(path) or is_run(path):
        log.warning("%s is passed over. Give a folder of frames alone, as in RUN/frames.", path)
        return []
    inside = (each for each in sorted(path.iterdir()) if not each.name.startswith((".", "~$")))
    wanted = (
        each
        for each in inside
        if each.name.lower().removesuffix(".gz").endswith(tables.SUFFIXES)
        or (each.is_dir() and not each.is_symlink() and each.suffix != files.PARTIAL)
    )
    return [found for each in wanted for found in sources_in(each)]


def chunks_of(
    sources: Sequence[Path], layout: EnvSpec, options: ExtractionSettings, trust_code: bool
) -> Iterator[Chunk]:
    """Every episode of `sources`, numbered in order."""
    first = 0
    for source in sources:
        lots: Iterator[Chunk] = (
            record_reading.chunks_of(source, first, layout, options)
            if source.is_file()
            else minari_reading.chunks_of(source, first, layout, options, trust_code)
        )
        for lot in lots:
            first += lot.episodes
            yield lot


class Extractor:
    """Does lots in `env`, here or on a worker."""

    def __init__(
        self,
        options: ExtractionSettings,
        converters: Mapping[str, Converter],
        transform: Transform | None,
        teams: Teams,
        env: Env,
    ) -> None:
        self._layout = layout = teamed(env.layout, teams or None)
        self._skip, self._transform = options.frame_skip, transform
        replayer = functools.partial(record_reading.Replayer, env, layout, options, converters)
        self._replayer = functools.cache(replayer)

    def __call__(self, lot: Chunk) -> ChunkResult:
        """Its shards."""
        return self._packed(lot.episodes, self._harvest(lot))

    def map(self, lots: Iterable[Chunk]) -> Iterator[ChunkResult]:
        """The shards of each. A thread compresses one lot while the next is replayed."""
        with ThreadPoolExecutor(1) as packer:
            begun = (packer.submit(self._packed, x.episodes, self._harvest(x)) for x in lots)
            for packing, _ in itertools.pairwise(itertools.chain(begun, [None])):
                assert packing is not None
                yield packing.result()

    def _harvest(self, lot: Chunk) -> ExtractedChunk:
        found = (
            self._replayer()(lot) if isinstance(lot, record_reading.RecordChunk) else lot.harvest
        )
        return found._replace(frames=list(map(self._refined, found.frames, self._layout.groups)))

    def _packed(self, episodes: int, harvest: ExtractedChunk) -> ChunkResult:
        frames = harvest.frames
        held = [np.isin(each["episode"], harvest.held_out) for each in frames]
        sides = (
            [each.take(np.flatnonzero(out == side)) for each, out in zip(frames, held, strict=True)]
            for side in (False, True)
        )
        training, validation = (
            store.pack(side, self._layout) if any(each["weight"].any() for each in side) else None
            for side in sides
        )
        return ChunkResult(episodes, training, validation, harvest.problems)

    def _refined(self, frames: Array, group: SeatGroup) -> Array:
        if self._skip > 1:
            starts, ends = lives_of(frames["first"])
            age = np.arange(len(frames)) - np.repeat(starts, ends - starts)
            frames = thinned(frames, (age % self._skip == 0) | (frames["span"] == 0))
        if self._transform is not None and len(frames):
            frames = _transformed(frames, group, self._transform)
        return frames


def _transformed(frames: Array, group: SeatGroup, transform: Transform) -> Array:
    frames, kept = frames.copy(), np.ones(len(frames), bool)
    seen, done, masks = frames["observation"], frames["action"], frames["mask"]
    name = user_code.short_name(user_code.hold(transform))
    plain = frames[["reward", "weight", "seat", "step", "first"]].tolist()
    for row, numbers in enumerate(plain):
        values = group.observations.read(seen, row), group.actions.read(done, row)
        try:
            new = transform(Frame(*values, masks[row].copy() if group.masked else None, *numbers))
        except Exception as error:
            place = "replay {} (from 0), seat {} and step {}".format(*frames[_PLACE][row].tolist())
            error.add_note(f"This came from calling {name}(frame), at {place}.")
            raise
        if new is None:
            kept[row] = False
            continue
        try:
            group.observations.write(seen[row, ...], new.observation)
            group.actions.write(done[row, ...], new.action)
            masks[row] = np.asarray(new.mask if group.masked else []).reshape(masks.shape[1])
            frames["reward"][row], frames["weight"][row] = new.reward, new.weight
            if not 0 <= new.weight <= 1e9:
                raise ValueError("A weight must be from 0 to 1e9.")
        except (AttributeError, TypeError, ValueError) as error:
            why = "Return the frame, or None to drop it."
            why = str(error) if isinstance(new, Frame) else why
            raise UsageError(f"The transform {name} gave {brief(new)}. {why}") from None
    frames["weight"][frames["span"] == 0] = 0
    frames = thinned(frames, kept)
    if len(frames) and (fault := first_fault(frames, group)) is not None:
        raise UsageError(f"After the transform {name}, {fault}. Keep frames within the spaces.")
    return frames


def gather(
    yields: Iterable[ChunkResult],
    folder: Path,
    source: str,
    options: ExtractionSettings,
    layout: EnvSpec,
) -> None:
    """Write a store in the empty `folder`, unless too much of the data is bad."""
    manifest = store.Manifest(source=source, options=options.model_dump(mode="json"))
    first: list[Problem] = []
    share, said = options.max_bad_share, time.monotonic()
    writing = functools.partial(files.writing, folder, files.TRY_AGAIN)
    with contextlib.ExitStack() as held:
        with writing():
            skipped = held.enter_context((folder / store.SKIPPED).open("wb", buffering=0))
        for each in yields:
            for problem in each.problems:
                if share == 0:
                    raise UsageError(f"{problem} Mend it, or skip it by leaving --strict out.")
                with writing():
                    skipped.write(json.dumps(problem._asdict()).encode() + b"\n")
                if len(first) < _SHOWN:
                    first.append(problem)
                    log.warning("Skipped %s", problem)
            manifest.replays += each.episodes
            manifest.skipped += len(each.problems)
            if time.monotonic() > said + _QUIET_SECONDS:
                said = time.monotonic()
                log.warning("Extracted %s replays so far.", f"{manifest.replays:,}")
            mostly_bad = manifest.skipped > max(share, 0.5) * manifest.replays
            if mostly_bad and manifest.replays >= _ENOUGH:
                break
            for packed, entries in (
                (each.training, manifest.training),
                (each.validation, manifest.validation),
            ):
                if packed is not None:
                    with writing():
                        files.write_synced(folder / packed.entry.name, packed.content)
                    entries.append(packed.entry)
    if manifest.skipped > share * manifest.replays:
        raise _too_bad(manifest, first, options)
    if not manifest.training:
        causes = ["the weights", "the split"]
        causes += ["that some game has a winner"] * (options.keep_seats == "winner")
        causes += ["that `transform` returns its frame"] * (options.transform is not None)
        raise UsageError(
            f"Of {manifest.replays:,} replays in {source}, no frame is left to train on. Check "
            f"{', and '.join(causes)}."
        )
    with writing():
        store.write_manifest(folder, manifest, layout)


def _too_bad(
    manifest: store.Manifest, first: Sequence[Problem], options: ExtractionSettings
) -> UsageError:
    other = 1 - options.moves_from
    misread = any("which is illegal" in problem.why for problem in first)
    hint = f" If its moves are numbered from {other}, give --set moves_from={other}." * misread
    return UsageError(
        f"{manifest.skipped:,} of the {manifest.replays:,} replays read are bad, and "
        f"`max_bad_share` allows {options.max_bad_share:g} of them. The first is {first[0]}{hint} "
        "To list them all, use `randori extract` with --set max_bad_share=1."
    )
