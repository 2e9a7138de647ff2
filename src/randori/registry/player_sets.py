"""The expansion of folders, globs, tracked runs and job files into names of single players."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from randori.agents.options import split_options
from randori.base import arguments, user_code
from randori.base.errors import UsageError, brief, unknown
from randori.base.paths import user_path
from randori.registry.configs import read_toml
from randori.registry.players import GREEDY, is_script, locate
from randori.storage import checkpoints
from randori.storage.run import METRICS, checkpoints_of, is_run, peek_record
from randori.tracking import downloads

_MAX_PLAYERS = 10_000
_MAX_DEPTH = 6  # Of the folders in which runs are looked for.
_JOB_OPTIONS = [
    *("episodes", "seed", "greedy", "simulations", "opponent", "seats", "opening"),
    *("max_steps", "env_args"),
]
_RUN_FIELDS = "algorithm", "env", "seed", "opponent"  # What a job can filter by, besides settings.


@dataclass
class Selection:
    """Players' names, each once, and any options that came with them."""

    players: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # Runs that could not be looked at.
    options: dict[str, Any] = field(default_factory=dict)


def select(given: Sequence[str]) -> Selection:
    """The players that `given` stands for. What is not a folder, glob or job is left as it is."""
    found = Selection()
    for name in given:
        if name.lower().endswith(".toml") and not user_path(name).is_dir():
            _read_job(user_path(name), found)
        else:
            found.players += expand(name)
    # On Windows, one path has several spellings.
    found.players = list({os.path.normcase(each): each for each in found.players}.values())
    if len(found.players) > _MAX_PLAYERS:
        raise UsageError(f"That is {len(found.players):,} players; the limit is {_MAX_PLAYERS:,}.")
    return found


def expand(name: str, base: Path = Path()) -> list[str]:
    """Every run in a folder or glob, and with `#all`, every checkpoint of each.

    A relative path starts from `base`.
    """
    if name.startswith(GREEDY):
        return [GREEDY + each for each in expand(re.sub(f"^({GREEDY})+", "", name), base)]
    stem, options = split_options(name)
    if options and not (base / user_path(name)).exists():
        return [each + options for each in expand(stem, base)]
    if downloads.is_tracked(name):
        return downloads.pin(name)
    if is_script(name):
        return [user_code.beside(base / "job", name) if user_code.is_reference(name) else name]
    stem, mark, suffix = name.rpartition("#")
    if not mark or suffix not in ("all", "best") or (base / user_path(name)).exists():
        stem, suffix = name, ""
    path = base / user_path(stem)
    is_pattern = glob.has_magic(stem) and not path.exists()
    if not stem or _is_player(path) or not (path.is_dir() or is_pattern):
        runs = [path]
    else:
        pattern = str(user_path(stem))
        matches = [""] if path.is_dir() else glob.glob(pattern, root_dir=base, recursive=True)  # noqa: PTH207
        folders = [base / each if each else path for each in matches]
        runs = sorted({run for folder in folders for run in _runs_in(folder)}, key=_natural_order)
        # `**` reaches into runs too.
        runs = [run for run in runs if not set(run.parents) & set(runs)]
        if not runs:
            raise UsageError(f"There is no run in {brief(str(path))}. Check the path.")
    if suffix == "all":
        return [
            str(each) for run in runs for each in checkpoints_of(run).newest_first()[::-1] or [run]
        ]
    if runs == [path] and base == Path():
        return [name]
    return [f"{run}#best" if suffix else str(run) for run in runs]


def run_of(player: str) -> Path | None:
    """The folder of the run that a single player comes from, or of a lone checkpoint."""
    if is_script(name := player.removeprefix(GREEDY)):
        return None
    folder = locate(name)[0].resolve()
    return folder.parent.parent if not is_run(folder) and is_run(folder.parent.parent) else folder


def _is_player(path: Path) -> bool:
    """Whether `path` is a run or a checkpoint, even a broken one."""
    broken = (path / METRICS).is_file() and (path / "checkpoints").is_dir()
    return is_run(path) or broken or checkpoints.is_checkpoint(path)


def _runs_in(folder: Path, depth: int = 0) -> Iterator[Path]:
    if _is_player(folder):
        if not re.fullmatch(r"[0-9]+\.(partial|damaged.*)", folder.name):
            yield folder
    elif depth < _MAX_DEPTH:
        for inner in folder.glob("[!.]*/"):
            yield from _runs_in(inner, depth + 1)


def _natural_order(path: Path) -> list[Any]:
    return [int(p) if p.isdecimal() else p for p in re.split("([0-9]+)", str(path))]


def _read_job(path: Path, selection: Selection) -> None:
    job = read_toml(path, "job file", 'players = ["runs/*"]')
    for key in job.keys() - {"players", "where", *_JOB_OPTIONS}:
        advice = "Put the settings to filter by under [where]."
        raise unknown(f"key in {path}:", key, ["players", "where", *_JOB_OPTIONS], advice)
    listed = job.pop("players", [])
    where = job.pop("where", {})
    listed = [listed] if isinstance(listed, str) else listed
    if not (listed and isinstance(listed, list) and all(isinstance(p, str) for p in listed)):
        raise UsageError(f'{path} must list its players, as in: players = ["runs/*", "random"]')
    if not (isinstance(where, dict) and isinstance(job.get("env_args", {}), dict)):
        raise UsageError(f"In {path}, `where` and `env_args` must be tables, such as [where].")
    if not (
        isinstance(job.get("greedy", False), bool) and isinstance(job.get("opponent", ""), str)
    ):
        raise UsageError(f"In {path}, `greedy` must be true or false, and `opponent` a name.")
    if "" in (*listed, job.get("opponent")):  # As a path, it would be every run beside the file.
        raise UsageError(f"In {path}, a player's name is empty. Fill it in, or leave it out.")
    if "opponent" in job:
        job["opponent"], *others = expand(job["opponent"], path.parent)
        if others:
            raise UsageError(f"In {path}, `opponent` matches several players. Name just one.")
    if any(selection.options.get(key, value) != value for key, value in job.items()):
        raise UsageError(f"{path} disagrees with an earlier job file. Run them one at a time.")
    selection.options |= job
    players = [each for name in listed for each in expand(name, path.parent)]
    selection.players += _filtered(players, where, selection.failures, path) if where else players


def _filtered(
    players: list[str], where: Mapping[str, Any], failures: dict[str, str], job: Path
) -> list[str]:
    """The scripts, and the players whose runs have the values in `where`."""
    settings_by_player: dict[str, dict[str, Any]] = {}
    for player in (player for player in players if run_of(player)):
        try:
            if (record := peek_record(run_of(player) or Path())) is None:
                raise UsageError("Its run.json is missing or damaged, so its settings are unknown.")
            fields = record.model_dump(include=set(_RUN_FIELDS))
            fields["env_args"] = arguments.shown(record.env_args)
            settings_by_player[player] = record.settings | fields
        except UsageError as error:
            failures[player] = str(error)
    known = {key for each in settings_by_player.values() for key in each}
    for key in where.keys() - known if settings_by_player else ():
        raise unknown(f"setting in {job}:", key, sorted(known), "Options go above [where].")
    kept = {
        player for player, fields in settings_by_player.items() if _matches(fields, dict(where))
    }
    if settings_by_player and not kept:
        seen = {
            key: list({brief(fields.get(key)) for fields in settings_by_player.values()})
            for key in where
        }
        shown = "; ".join(
            f"{key} = {', '.join(sorted(values)[:8])}" for key, values in seen.items()
        )
        raise UsageError(f"No run passes the filter in {job}. The runs have: {shown}.")
    return [player for player in players if player in kept or not run_of(player)]


def _matches(value: Any, wanted: Any) -> bool:
    """Whether `value` passes a filter. A dict tests some keys; a list allows any of its entries."""
    if isinstance(wanted, dict):
        return isinstance(value, dict) and all(
            key in value and _matches(value[key], each) for key, each in wanted.items()
        )
    if value == wanted or (value is None and wanted == "none"):  # TOML has no null.
        return True
    return isinstance(wanted, list) and any(_matches(value, each) for each in wanted)
