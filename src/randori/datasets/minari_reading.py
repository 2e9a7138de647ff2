"""The reading of Minari datasets into frames, through Minari's own storage.

Minari knows one seat. So each seat's trajectory is a Minari episode, whose metadata has its `seat`,
its `game` and whether it `won`. Seats with other spaces need a dataset of their own.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from randori.base.errors import UsageError, brief, missing_extra
from randori.base.types import Array
from randori.datasets.chunks import (
    CHUNK_BYTES,
    BadReplayError,
    ExtractedChunk,
    Problem,
    ReadChunk,
    is_held_out,
    weight_for,
)
from randori.datasets.frames import first_fault, frame_type
from randori.datasets.settings import ExtractionSettings
from randori.envs import masks, spaces
from randori.envs.env import EnvSpec, SeatGroup
from randori.envs.space_spec import SpaceSpec, pick

METADATA = "metadata.json"
_MAX_EPISODES = 1000  # In a chunk.

log = logging.getLogger(__name__)


def import_minari() -> Any:
    """The `minari` package, or a `UsageError` that says how to install it."""
    try:
        import minari
        import minari.data_collector
        import minari.dataset.minari_storage
        import minari.namespace
        import minari.serialization
    except ImportError:
        raise not_installed() from None
    return minari


def data_folder(path: Path) -> Path | None:
    """The `data` folder of the dataset at `path`, which may be that folder itself."""
    places = [path / "data", path] if path.resolve().name == "data" else [path / "data"]
    return next((each for each in places if (each / METADATA).is_file()), None)


def local_dataset_path(name: str) -> Path:
    """The folder in which Minari keeps the local dataset with this id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets", name)


def stored_key(key: object) -> str:
    """A Dict's key as Minari can store it: as text, with no slash, which HDF5 takes for a path."""
    return str(key).replace("/", "%2F")


def _with_keys_of(space: Any, stored: Any) -> Any:
    """A `stored` space or value, with the keys of its dicts as they are in `space`."""
    is_space = isinstance(stored, Dict | Tuple)
    if isinstance(space, Dict) and isinstance(stored, Mapping):
        keys: Any = {name: key for key in space.spaces for name in (str(key), stored_key(key))}
        parts = {
            keys.get(name, name): _with_keys_of(space.spaces.get(keys.get(name, name)), part)
            for name, part in stored.items()
        }
        return Dict(parts) if is_space else parts
    if isinstance(space, Tuple) and isinstance(stored, Tuple | tuple) and len(space) == len(stored):
        items = tuple(map(_with_keys_of, space, stored))
        return Tuple(items) if is_space else items
    return stored


def spaces_of(folder: Path) -> EnvSpec:
    """The spaces that the dataset in a `data` folder states."""
    minari = import_minari()
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
        read = minari.serialization.deserialize_space
        return EnvSpec.single(
            *(read(metadata[f"{role}_space"]) for role in ("observation", "action"))
        )
    except Exception:  # Minari checks with assertions.
        raise UsageError(f"{folder} does not state its spaces. Give ENV or --spaces.") from None


def chunks_of(
    folder: Path, first: int, env_spec: EnvSpec, settings: ExtractionSettings, trust_code: bool
) -> Iterator[ReadChunk]:
    """The episodes of the dataset in `folder`, numbered from `first`."""
    reader = _EpisodeReader(folder, env_spec, settings, trust_code)
    if settings.moves_from or settings.converters or settings.rating_weights:
        log.warning(
            "%s has no lists of moves, versions or ratings, so the settings for those are ignored.",
            folder,
        )
    number = 0
    while number < reader.count:
        parts = [[np.zeros(0, frame_type(group))] for group in env_spec.groups]
        start = number
        size = 0
        held_out = []
        problems = []
        while number < min(reader.count, start + _MAX_EPISODES) and size < CHUNK_BYTES:
            try:
                frames, seat, game = reader.read(number)
            except BadReplayError as error:
                problems.append(Problem(str(folder), f"episode {number}", str(error)))
            else:
                frames["episode"] = first + number
                size += frames.nbytes
                parts[env_spec.place_of(seat)[0]].append(frames)
                if is_held_out(game, settings.validation_share):
                    held_out.append(first + number)
            number += 1
        extracted = ExtractedChunk(
            list(map(np.concatenate, parts)), np.array(held_out, int), problems
        )
        yield ReadChunk(extracted, number - start)


class _EpisodeReader:
    """A reader of one dataset's episodes, which checks that they fit the environment."""

    def __init__(
        self, folder: Path, env_spec: EnvSpec, settings: ExtractionSettings, trust_code: bool
    ) -> None:
        self._folder = folder
        self._env_spec = env_spec
        self._settings = settings
        self._has_warned = False
        storage_class = import_minari().dataset.minari_storage.MinariStorage
        try:
            metadata = json.loads((folder / METADATA).read_bytes())
            if not ({"observation_space", "action_space"} <= metadata.keys() or trust_code):
                raise UsageError(
                    f"{folder} does not state its spaces, so Minari would run the environment "
                    "that it names. If you trust it, pass --trust-code."
                )
            self._storage = storage_class.read(folder)
            self.count = int(metadata["total_episodes"])
        except UsageError:
            raise
        except ImportError:
            raise not_installed() from None
        except Exception as error:  # Minari checks with assertions.
            raise UsageError(f"Minari cannot open {folder}: {brief(error)}.") from None
        mismatches = list(map(self._mismatch, env_spec.groups))
        if all(mismatches):
            raise UsageError(
                f"{folder} does not fit this environment: {mismatches[0]}. Use the environment "
                "that it was recorded in, with the same arguments."
            )
        pairs = zip(env_spec.groups, mismatches, strict=True)
        self._seats = [seat for group, mismatch in pairs if not mismatch for seat in group.seats]

    def read(self, number: int) -> tuple[Array, int, Array]:
        """The frames to keep from one episode, its seat, and the number of its game."""
        try:
            (metadata,) = self._storage.get_episode_metadata([number])
            (episode,) = self._storage.get_episodes([number])
            game = np.array(int(metadata.get("game", number)))
            random_steps = list(map(int, metadata.get("random_steps", ())))
        except Exception as error:  # Each format fails in its own way.
            raise BadReplayError(f"Minari cannot read it: {brief(error)}") from None
        if (steps := np.size(episode["rewards"])) < metadata.get("total_steps", 0):
            raise BadReplayError(
                f"Minari reads only {steps:,} of its {metadata['total_steps']:,} steps. Store "
                'such long episodes with data_format="hdf5"'
            )
        needed = {"seat": self._env_spec.seats > 1, "won": self._settings.keep_seats == "winner"}
        for name in (name for name in needed if needed[name] and name not in metadata):
            raise UsageError(
                f"In {self._folder}, episode {number} has no `{name}` in its metadata, and here "
                "each episode needs one."
            )
        seat = metadata.get("seat", 0) if self._env_spec.seats > 1 else 0
        if seat not in self._seats:
            raise BadReplayError(f"its seat is {seat}, and its spaces are those of {self._seats}")
        try:
            frames = self._frames(episode, self._env_spec.group_of(int(seat)))
        except UsageError as error:
            raise BadReplayError(f"it does not fit its own spaces. {error}".rstrip(".")) from None
        kept = self._settings.keep_seats == "all" or metadata.get("won")
        frames["seat"] = seat
        frames["weight"] = frames["span"] * weight_for(None, self._settings)
        frames["weight"][np.isin(frames["step"], random_steps)] = 0
        return frames if kept else frames[:0], int(seat), game

    def _mismatch(self, group: SeatGroup) -> str | None:
        obs_count, action_space = self._storage.observation_space, self._storage.action_space
        for role, stored_space, needed, matches in (
            ("observation", obs_count, group.observation_space, spaces.same_structure),
            ("action", action_space, group.action_space, spaces.same_values),
        ):
            with contextlib.suppress(UsageError):  # A kind of space that no environment here has.
                if matches(_with_keys_of(needed, stored_space), needed):
                    continue
            return f"its {role} space is {spaces.show(stored_space)}, and not {spaces.show(needed)}"
        return None

    def _frames(self, episode: Mapping[str, Any], group: SeatGroup) -> Array:
        observations = _with_keys_of(group.observation_space, episode["observations"])
        actions = _with_keys_of(group.action_space, episode["actions"])
        steps = _length(group.actions, actions)
        obs_count = _length(group.observations, observations)
        if obs_count != steps + 1 or not steps:
            raise BadReplayError(
                f"it has {steps} actions and {obs_count} observations. It needs an observation "
                "before each action, and one at the end"
            )
        for name in ("rewards", "terminations"):
            values = np.asarray(episode[name])
            if values.size != steps or values.dtype.kind not in "biuf":
                raise BadReplayError(f"it has {steps} actions, and so needs that many {name}")
        with_final_row = np.zeros(obs_count, frame_type(group))
        frames = with_final_row[:-1]
        with np.errstate(over="ignore"):
            group.observations.write(with_final_row["observation"], observations)
            group.actions.write(frames["action"], actions)
        frames["reward"] = np.ravel(episode["rewards"])
        frames["span"] = 1
        frames["terminated"] = np.ravel(episode["terminations"])
        with_final_row["step"] = range(obs_count)
        with_final_row["action"][-1] = frames["action"][-1]
        with_final_row["first"] = np.append(True, frames["terminated"])
        if group.masked:
            frames["mask"] = self._masks(episode, group, frames["observation"])
        frames = frames if frames["terminated"][-1] else with_final_row
        if (fault := first_fault(frames, group)) is not None:
            if "mask" in fault:
                fault += ". To ignore the dataset's masks, give --set columns.mask=none"
            raise BadReplayError(fault)
        return frames

    def _masks(self, episode: Mapping[str, Any], group: SeatGroup, observations: Array) -> Any:
        steps = len(observations)
        given = (episode["infos"] or {}).get(masks.KEY)
        if self._settings.columns.get("mask", "") is None:
            return True
        if masks.in_observation(group.observations):
            given = [group.observations.read(observations, t)[masks.KEY] for t in range(steps)]
        elif given is None:
            if not self._has_warned:
                log.warning("%s has no masks, so every action counts as legal.", self._folder)
            self._has_warned = True
            return True
        elif isinstance(given, Mapping) or len(np.atleast_1d(given)) != steps + 1:
            raise BadReplayError(f"it needs a flat `{masks.KEY}` for each of its observations")
        given = given[:steps]
        if np.shape(given[0]) == (sum(group.actions.choices),) and np.isin(given, (0, 1)).all():
            return given
        return [masks.flatten(group.actions, each) for each in given]


def _length(space_spec: SpaceSpec, values: Any) -> int:
    return int(np.shape(np.atleast_1d(pick(values, space_spec.leaves[0], "episode")))[0])


def not_installed() -> UsageError:
    """The error for when Minari, or a package that it needs, is missing."""
    return missing_extra("minari", "This needs Minari")
