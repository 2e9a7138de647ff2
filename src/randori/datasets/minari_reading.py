"""Minari's datasets, read with Minari's own storage.

Minari knows one seat. So each life of a seat is an episode, whose metadata has its `seat`, its
`game` and whether it `won`. Seats with other spaces need a dataset of their own.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, Tuple

from randori.base.errors import UsageError, brief, missing_extra
from randori.base.types import Array
from randori.datasets.chunks import (
    LOT_BYTES,
    BadReplayError,
    ExtractedChunk,
    Problem,
    is_held_out,
    weight_for,
)
from randori.datasets.frames import first_fault, frame_type
from randori.datasets.settings import ExtractionSettings
from randori.envs import masks, spaces
from randori.envs.env import EnvSpec, SeatGroup
from randori.envs.space_spec import SpaceSpec, pick

_METADATA = "metadata.json"
_MAX_EPISODES = 1000  # In a lot.

log = logging.getLogger(__name__)


def library() -> Any:
    """Minari, if it is installed."""
    try:
        import minari
        import minari.data_collector
        import minari.dataset.minari_storage
        import minari.namespace
    except ImportError:
        raise not_installed() from None
    return minari


def data_folder(path: Path) -> Path | None:
    """The `data` folder of the dataset at `path`, which may be that folder itself."""
    places = [path / "data", path] if path.resolve().name == "data" else [path / "data"]
    return next((each for each in places if (each / _METADATA).is_file()), None)


def named(name: str) -> Path:
    """Where Minari keeps the local dataset with this id."""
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


class MinariChunk(NamedTuple):
    """Episodes that have been read and checked, since a worker may not see the file."""

    harvest: ExtractedChunk
    episodes: int


def chunks_of(
    folder: Path, first: int, layout: EnvSpec, options: ExtractionSettings, trust_code: bool
) -> Iterator[MinariChunk]:
    """The episodes of the dataset in `folder`, numbered from `first`."""
    reader = _Reader(folder, layout, options, trust_code)
    if options.moves_from or options.converters or options.rating_weights:
        log.warning("%s has no lists of moves, versions or ratings for settings to act on.", folder)
    number = 0
    while number < reader.count:
        parts = [[np.zeros(0, frame_type(group))] for group in layout.groups]
        start, size, held_out, problems = number, 0, [], []
        while number < min(reader.count, start + _MAX_EPISODES) and size < LOT_BYTES:
            try:
                frames, seat, game = reader.read(number)
            except BadReplayError as error:
                problems.append(Problem(str(folder), f"episode {number}", str(error)))
            else:
                frames["episode"], size = first + number, size + frames.nbytes
                parts[layout.place_of(seat)[0]].append(frames)
                if is_held_out(game, options.validation_share):
                    held_out.append(first + number)
            number += 1
        harvest = ExtractedChunk(
            list(map(np.concatenate, parts)), np.array(held_out, int), problems
        )
        yield MinariChunk(harvest, number - start)


class _Reader:
    def __init__(
        self, folder: Path, layout: EnvSpec, options: ExtractionSettings, trust_code: bool
    ) -> None:
        self._folder, self._layout, self._options = folder, layout, options
        kind, self._has_warned = library().dataset.minari_storage.MinariStorage, False
        try:
            about = json.loads((folder / _METADATA).read_bytes())
            if not ({"observation_space", "action_space"} <= about.keys() or trust_code):
                raise UsageError(
                    f"{folder} does not state its spaces, so Minari would run the environment "
                    "that it names. If you trust it, pass --trust-code (trust_code=True)."
                )
            self._storage = kind.read(folder)
            self.count = int(about["total_episodes"])
        except UsageError:
            raise
        except ImportError:
            raise not_installed() from None
        except Exception as error:  # Minari checks with assertions.
            raise UsageError(f"Minari cannot open {folder}: {brief(error)}.") from None
        misfits = list(map(self._misfit, layout.groups))
        if all(misfits):
            raise UsageError(
                f"{folder} does not fit this environment: {misfits[0]}. Use the environment that "
                "it was recorded in, with the same arguments."
            )
        pairs = zip(layout.groups, misfits, strict=True)
        self._seats = [seat for group, why in pairs if not why for seat in group.seats]

    def read(self, number: int) -> tuple[Array, int, Array]:
        """The frames to keep from one episode, its seat, and the number of its game."""
        try:
            (about,), (episode,) = (
                get([number])
                for get in (self._storage.get_episode_metadata, self._storage.get_episodes)
            )
            game = np.array(int(about.get("game", number)))
            random_steps = list(map(int, about.get("random_steps", ())))
        except Exception as error:  # Each format fails in its own way.
            raise BadReplayError(f"Minari cannot read it: {brief(error)}") from None
        if (steps := np.size(episode["rewards"])) < about.get("total_steps", 0):
            raise BadReplayError(
                f"Minari reads only {steps:,} of its {about['total_steps']:,} steps. Store such "
                'long episodes with data_format="hdf5"'
            )
        needed = {"seat": self._layout.seats > 1, "won": self._options.keep_seats == "winner"}
        for name in (name for name in needed if needed[name] and name not in about):
            raise UsageError(
                f"In {self._folder}, episode {number} has no `{name}` in its metadata, and here "
                "each episode needs one."
            )
        if (seat := about.get("seat", 0) if self._layout.seats > 1 else 0) not in self._seats:
            raise BadReplayError(f"its seat is {seat}, and its spaces are those of {self._seats}")
        try:
            frames = self._frames(episode, self._layout.group_of(int(seat)))
        except UsageError as error:
            raise BadReplayError(f"it does not fit its own spaces. {error}".rstrip(".")) from None
        kept = self._options.keep_seats == "all" or about.get("won")
        frames["seat"], frames["weight"] = seat, frames["span"] * weight_for(None, self._options)
        frames["weight"][np.isin(frames["step"], random_steps)] = 0
        return frames if kept else frames[:0], int(seat), game

    def _misfit(self, group: SeatGroup) -> str | None:
        seen, done = self._storage.observation_space, self._storage.action_space
        for role, own, needed, alike in (
            ("observation", seen, group.observation_space, spaces.same_form),
            ("action", done, group.action_space, spaces.same_values),
        ):
            with contextlib.suppress(UsageError):  # A kind of space that no environment here has.
                if alike(_with_keys_of(needed, own), needed):
                    continue
            return f"its {role} space is {spaces.show(own)}, and not {spaces.show(needed)}"
        return None

    def _frames(self, episode: Mapping[str, Any], group: SeatGroup) -> Array:
        observations = _with_keys_of(group.observation_space, episode["observations"])
        actions = _with_keys_of(group.action_space, episode["actions"])
        steps = _length(group.actions, actions)
        if (seen := _length(group.observations, observations)) != steps + 1 or not steps:
            raise BadReplayError(
                f"it has {steps} actions and {seen} observations. It needs an observation before "
                "each action, and one at the end"
            )
        for name in ("rewards", "terminations"):
            values = np.asarray(episode[name])
            if values.size != steps or values.dtype.kind not in "biuf":
                raise BadReplayError(f"it has {steps} actions, and so needs that many {name}")
        whole = np.zeros(seen, frame_type(group))
        frames = whole[:-1]
        with np.errstate(over="ignore"):
            group.observations.write(whole["observation"], observations)
            group.actions.write(frames["action"], actions)
        frames["reward"], frames["span"] = np.ravel(episode["rewards"]), 1
        frames["terminated"] = np.ravel(episode["terminations"])
        whole["step"], whole["action"][-1] = range(seen), frames["action"][-1]
        whole["first"] = np.append(True, frames["terminated"])
        if group.masked:
            frames["mask"] = self._masks(episode, group, frames["observation"])
        frames = frames if frames["terminated"][-1] else whole
        if (fault := first_fault(frames, group)) is not None:
            remedy = ". If masks are only advice here, give --set columns.mask=none"
            raise BadReplayError(fault + remedy * ("mask" in fault))
        return frames

    def _masks(self, episode: Mapping[str, Any], group: SeatGroup, observations: Array) -> Any:
        steps, given = len(observations), (episode["infos"] or {}).get(masks.KEY)
        if "mask" in self._options.columns:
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


def _length(form: SpaceSpec, values: Any) -> int:
    return int(np.shape(np.atleast_1d(pick(values, form.leaves[0], "episode")))[0])


def not_installed() -> UsageError:
    return missing_extra("minari", "This needs Minari")
