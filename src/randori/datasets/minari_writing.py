"""The writing of episodes as a Minari dataset, laid out as `minari_reading` describes."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, Tuple

from randori.base import secrets
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.datasets.chunks import winners_by
from randori.datasets.frames import RecordedEpisode, trajectory_bounds
from randori.datasets.minari_reading import (
    import_minari,
    local_dataset_path,
    not_installed,
    stored_key,
)
from randori.envs import masks, spaces
from randori.envs.adapters.calls import small_seeds
from randori.envs.adapters.gym import GymCopies
from randori.envs.env import Env
from randori.envs.space_spec import SpaceSpec

_FILE = "main_data.hdf5"
# More than HDF5 takes, beyond the data: for each array, and for the file's indices and metadata.
_ARRAY_BYTES, _MARGIN_BYTES = 8_192, 131_072
_ZEROS = bytes(2**20)


def holds_only_datasets(folder: Path) -> bool:
    """Whether `folder` holds what a `MinariWriter` writes, and nothing else."""
    pattern = rf"(seat-[0-9]+-v0/)?data/(metadata\.json|{_FILE})"
    found = (each.relative_to(folder) for each in folder.rglob("*") if not each.is_dir())
    return all(re.fullmatch(pattern, each.as_posix()) for each in found)


class Destination(NamedTuple):
    """The folder and id of a new dataset."""

    path: Path
    dataset_id: str
    is_listed: bool  # It is in Minari's own folder.


def destination(path: Path) -> Destination:
    """The destination for the user's `path`. In Minari's own folder, the path must be an id."""
    root, resolved = local_dataset_path("").resolve(), path.resolve()
    version = "" if re.search(r".-v[0-9]+$", resolved.name) else "-v0"
    if not resolved.is_relative_to(root):
        return Destination(path, re.sub(r"[^\w-]+", "-", resolved.name) + version, False)
    name = resolved.relative_to(root).as_posix() + version
    if not re.fullmatch(r"([\w-]{2,}/)*[\w-]+", name) or "data" in name.split("/"):
        raise UsageError(
            f"{path} is in Minari's folder, so it must be a dataset's id, such as pole/expert-v0. "
            "Use letters, digits, - and _, and no namespace of one letter or named data."
        )
    return Destination(path.with_name(path.name + version), name, True)


class MinariWriter:
    """A writer of the trajectories of some `seats` of `env` to a new dataset in `folder`.

    If the seats are in several groups, each has a dataset in a folder of its own. Close it.
    """

    def __init__(
        self, folder: Path, target: Destination, env: Env, seats: Array, player: str
    ) -> None:
        self._minari = import_minari()
        self._env = env
        env_spec = env.layout
        used = [i for i, group in enumerate(env_spec.groups) if seats[list(group.seats)].any()]
        storage_class = self._minari.dataset.minari_storage.MinariStorage
        namespace = target.dataset_id.rpartition("/")[0]
        if namespace and namespace not in self._minari.namespace.list_local_namespaces():
            self._minari.namespace.create_namespace(namespace)
        self._storages = {}
        self._totals = {index: [0, 0] for index in used}  # Episodes and steps written whole.
        for index in used:
            group = env_spec.groups[index]
            part = f"seat-{group.seats[0]}-v0"
            dataset_folder = folder / part if len(used) > 1 else folder
            dataset_folder.mkdir(exist_ok=True)
            try:
                self._storages[index] = storage = storage_class.new(
                    dataset_folder / "data",
                    *map(_storable, (group.observation_space, group.action_space)),
                    _spec_of(env),
                    jpeg_encoding=False,  # A clone must see the pixels that it will play from.
                )
            except ImportError:
                raise not_installed() from None
            dataset_id = f"{target.dataset_id}/{part}" if len(used) > 1 else target.dataset_id
            version = self._minari.__version__
            storage.update_metadata(
                {"dataset_id": dataset_id, "minari_version": version, "algorithm_name": player}
            )
            file = storage.data_path / _FILE
            _reserve(file, 0)
            os.truncate(file, 0)  # HDF5 begins only an empty file.
            storage.update_episodes([])

    def write(self, recorded: Sequence[RecordedEpisode]) -> None:
        """Add these episodes, or if the disk has no room for them all, none."""
        by_group = {
            i: [x for episode in recorded for x in self._minari_episodes(episode, i)]
            for i in self._storages
        }
        files = {index: storage.data_path / _FILE for index, storage in self._storages.items()}
        for index, trajectories in by_group.items():
            arrays = [array for buffer, _ in trajectories for array in _arrays(vars(buffer))]
            # Padding an array to whole chunks at most doubles it.
            _reserve(files[index], sum(2 * array.nbytes + _ARRAY_BYTES for array in arrays))
        for index, trajectories in by_group.items():
            storage = self._storages[index]
            episode_count, steps = self._totals[index]
            buffers = [buffer for buffer, _ in trajectories]
            storage.update_episodes(buffers)
            _reserve(files[index], _ARRAY_BYTES * len(trajectories))
            metadata = [each for _, each in trajectories]
            storage.update_episode_metadata(
                metadata, range(episode_count, episode_count + len(trajectories))
            )
            self._totals[index] = [
                episode_count + len(trajectories),
                steps + sum(map(len, buffers)),
            ]

    def close(self) -> None:
        """Count only the episodes that were written whole."""
        for index, (episodes, steps) in self._totals.items():
            if (storage := self._storages[index]).total_episodes != episodes:
                storage.update_metadata({"total_episodes": episodes, "total_steps": steps})

    def _minari_episodes(
        self, episode: RecordedEpisode, index: int
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        env_spec = self._env.layout
        frames = episode.frames[index]
        group = env_spec.groups[index]
        won = winners_by(episode.returns[None], env_spec)[0] & episode.over
        gym_seed = small_seeds(np.array([episode.seed], np.uint64))[0]
        for start, end in zip(*trajectory_bounds(frames["first"]), strict=True):
            seat = int(frames["seat"][start])
            if not episode.own[seat]:
                continue
            steps = np.count_nonzero(frames["span"][start:end])
            # With no final row, as in a game that is over, the last observation is repeated.
            decisions = frames[start : start + steps]
            observed = frames[[*range(start, start + steps), end - 1]]
            buffer = self._minari.data_collector.EpisodeBuffer(
                seed=gym_seed if isinstance(self._env, GymCopies) else None,
                observations=_nested(group.observations, observed["observation"]),
                actions=_nested(group.actions, decisions["action"]),
                rewards=decisions["reward"].copy(),
                terminations=decisions["terminated"].copy(),
                truncations=(np.arange(len(decisions)) == len(decisions) - 1)
                & ~decisions["terminated"],
                infos={masks.KEY: observed["mask"].astype(np.int8)} if group.masked else {},
            )
            metadata: dict[str, Any] = {
                "game": episode.number,
                "seat": seat,
                "won": bool(won[seat]),
            }
            if random_steps := np.flatnonzero(
                np.isin(decisions["step"], episode.random_steps)
            ).tolist():
                metadata["random_steps"] = random_steps
            yield buffer, metadata | {"rewards_sum": float(decisions["reward"].sum())}


def _reserve(file: Path, size: int) -> None:
    """Lengthen `file` by more than `size` bytes, for HDF5 to write over. It frees the rest.

    HDF5 must never meet a full disk itself: it would damage the file, and crash the process.
    """
    length = file.stat().st_size
    try:
        with file.open("ab") as opened:
            for left in range(size + _MARGIN_BYTES, 0, -len(_ZEROS)):
                opened.write(_ZEROS[:left])
    except OSError:
        os.truncate(file, length)
        raise


def _arrays(tree: Any) -> list[Array]:
    if isinstance(tree, dict | tuple):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [array for part in parts for array in _arrays(part)]
    return [tree] if isinstance(tree, np.ndarray) else []


def _nested(space_spec: SpaceSpec, values: Array) -> Any:
    return _storable(
        spaces.assemble(space_spec.space, map(np.ascontiguousarray, space_spec.parts(values)))
    )


def _storable(tree: Any) -> Any:
    """A space or its values, with keys that Minari can store."""
    if isinstance(tree, Dict | dict):
        parts = {stored_key(key): _storable(part) for key, part in tree.items()}
        return Dict(list(parts.items())) if isinstance(tree, Dict) else parts
    if isinstance(tree, Tuple | tuple):
        items = tuple(map(_storable, tree))
        return Tuple(items) if isinstance(tree, Tuple) else items
    return tree


def _spec_of(env: Env) -> Any:
    """The Gymnasium spec from which Minari could make `env` again, if it can be serialised."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        spec = env.envs[0].spec  # type: ignore[attr-defined]
        return type(spec).from_json(json.dumps(_without_secrets(json.loads(spec.to_json()))))
    return None


def _without_secrets(tree: Any, name: str = "") -> Any:
    """`tree` without the secrets known by their names or taken from environment variables."""
    if isinstance(tree := secrets.masked(tree, name), dict):
        return {key: _without_secrets(value, key) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_without_secrets(each, name) for each in tree]
    return secrets.scrubbed(tree) if isinstance(tree, str) else tree
