"""Turns what the user gave as `track` into trackers, and notes them for a resume."""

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

_MOST = 16
_PLACE = "randori"  # The project or experiment, unless one is named.


def choose(given: TrackLike, record: RunRecord) -> dict[str, object]:
    """The trackers, by names to show. With None they are the record's, and "none" is no tracker."""
    if given is None:
        try:
            return _chosen(list(record.trackers), record)
        except UsageError as error:
            raise UsageError(f"{error} Or go on without it: --track none") from None
    record.tracked_from = None
    return _chosen(list(given) if isinstance(given, list | tuple) else [given], record)


def note_folder(record: RunRecord, run: Run, is_tracked: bool) -> None:
    """Give a copy of a tracked run an `id` of its own, so that it leaves the original's alone."""
    home = Path(record.tracked_at or run.folder)
    with contextlib.suppress(UsageError, OSError):
        if (other := peek_record(home)) and other.id == record.id and not home.samefile(run.folder):
            record.id, record.tracked_at = new_id(), None
    if is_tracked:
        record.tracked_at = str(run.folder)


def _chosen(listed: list[Any], record: RunRecord) -> dict[str, object]:
    if listed and not (record.tracked_from and Path(record.tracked_from).is_dir()):
        record.tracked_from = str(starting_folder())
    here = Path(record.tracked_from or "")
    if len(listed) > _MOST:
        raise UsageError(f"A run may have {_MOST} trackers, not {len(listed)}.")
    found: dict[str, object] = {}
    record.trackers = []
    for each in (each for each in listed if not (isinstance(each, str) and each == "none")):
        name, tracker = (
            _named(each, here) if isinstance(each, str) else (portable_name(each), _built(each))
        )
        if name is None:
            found[f"{type(tracker).__name__} ({len(found) + 1})"] = tracker
        elif name not in found:
            found[name] = tracker
            record.trackers.append(name)
    return found


def _named(name: str, here: Path) -> tuple[str, object]:
    if user_code.is_reference(name):
        found, name = user_code.find(name), user_code.absolute(name)
        # Only a file or a module can be found again by another process.
        in_a_file = not (name.startswith("__main__:") or user_code.is_held(name))
        _require_log(found)
        return name, SubprocessTracker(name, here) if in_a_file else _built(found)
    kind, _, place = name.partition(":")
    if kind not in SERVICES:
        advice = "Give wandb:PROJECT, mlflow:EXPERIMENT or file.py:name."
        raise unknown("tracker", kind, SERVICES, advice)
    if "?" in place or "://" in place or (kind == "wandb" and place.count("/") > 1):
        raise UsageError(
            f"{brief(place)} is no name for a project or an experiment. A server's address goes "
            "in MLFLOW_TRACKING_URI or WANDB_BASE_URL."
        )
    require_installed(kind)
    name = f"{kind}:{place or _PLACE}"
    return name, SubprocessTracker(name, here)


def _built(tracker: Any) -> object:
    _require_log(tracker)
    return tracker() if isinstance(tracker, type) else tracker


def _require_log(tracker: Any) -> None:
    is_class = isinstance(tracker, type)
    if not callable(getattr(tracker, "log", None)):
        raise UsageError(f"{brief(tracker)} is no tracker: it needs a method log(metrics, steps).")
    if is_class and not user_code.takes(tracker, 0):
        raise UsageError(f"The tracker {tracker.__name__} must be built with no arguments.")
