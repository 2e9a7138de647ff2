"""Trackers from the user's `track` argument, and their names in the run's record for a resume."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from randori.base import user_code
from randori.base.errors import UsageError, brief, unknown
from randori.base.paths import starting_folder
from randori.registry.references import portable_name
from randori.storage.run import Run, RunRecord, new_id, peek_record
from randori.tracking.services import SERVICES, require_installed
from randori.tracking.subprocess_tracker import SubprocessTracker

# A name, a class or an object, or a list of them.
TrackLike: TypeAlias = str | Sequence[Any] | object

_MAX_TRACKERS = 16
_DEFAULT_PROJECT = "randori"  # Or experiment.


def choose(given: TrackLike, record: RunRecord) -> dict[str, object]:
    """The trackers, by names to show. With None they are the record's, and "none" is no tracker."""
    if given is None:
        try:
            return _build_all(list(record.trackers), record)
        except UsageError as error:
            raise UsageError(f"{error} Or go on without it: --track none") from None
    record.tracked_from = None
    return _build_all(list(given) if isinstance(given, list | tuple) else [given], record)


def note_folder(record: RunRecord, run: Run, is_tracked: bool) -> None:
    """Give a copy of a tracked run an `id` of its own, so that it leaves the original's alone."""
    tracked_folder = Path(record.tracked_at or run.folder)
    with contextlib.suppress(UsageError, OSError):
        if (
            (other := peek_record(tracked_folder))
            and other.id == record.id
            and not tracked_folder.samefile(run.folder)
        ):
            record.id, record.tracked_at = new_id(), None
    if is_tracked:
        record.tracked_at = str(run.folder)


def _build_all(listed: list[Any], record: RunRecord) -> dict[str, object]:
    if listed and not (record.tracked_from and Path(record.tracked_from).is_dir()):
        record.tracked_from = str(starting_folder())
    working_folder = Path(record.tracked_from or "")
    if len(listed) > _MAX_TRACKERS:
        raise UsageError(f"A run may have {_MAX_TRACKERS} trackers, not {len(listed)}.")
    found: dict[str, object] = {}
    record.trackers = []
    for each in (each for each in listed if not (isinstance(each, str) and each == "none")):
        name: str | None
        if isinstance(each, str):
            name, tracker = _from_name(each, working_folder)
        else:
            name, tracker = portable_name(each), _from_object(each)
        if name is None:
            found[f"{type(tracker).__name__} ({len(found) + 1})"] = tracker
        elif name not in found:
            found[name] = tracker
            record.trackers.append(name)
    return found


def _from_name(name: str, working_folder: Path) -> tuple[str, object]:
    """A tracker's full name, and the tracker.

    One that another process can find runs in its own. Its client can then crash, hold the
    interpreter's lock or hang at exit, and be killed.
    """
    if user_code.is_reference(name):
        found = user_code.find(name)
        name = user_code.absolute(name)
        # Only a file or a module can be found again by another process.
        in_a_file = not (name.startswith("__main__:") or user_code.is_held(name))
        _require_log(found)
        return name, SubprocessTracker(name, working_folder) if in_a_file else _from_object(found)
    service, _, project = name.partition(":")
    if service not in SERVICES:
        advice = "Give wandb:PROJECT, mlflow:EXPERIMENT or file.py:name."
        raise unknown("tracker", service, SERVICES, advice)
    if "?" in project or "://" in project or (service == "wandb" and project.count("/") > 1):
        raise UsageError(
            f"{brief(project)} is not a name for a project or an experiment. A server's address "
            "goes in MLFLOW_TRACKING_URI or WANDB_BASE_URL."
        )
    require_installed(service)
    name = f"{service}:{project or _DEFAULT_PROJECT}"
    return name, SubprocessTracker(name, working_folder)


def _from_object(tracker: Any) -> object:
    _require_log(tracker)
    return tracker() if isinstance(tracker, type) else tracker


def _require_log(tracker: Any) -> None:
    is_class = isinstance(tracker, type)
    if not callable(getattr(tracker, "log", None)):
        raise UsageError(
            f"{brief(tracker)} is not a tracker: it needs a method log(metrics, steps)."
        )
    if is_class and not user_code.takes(tracker, 0):
        raise UsageError(f"The tracker {tracker.__name__} must be built with no arguments.")
