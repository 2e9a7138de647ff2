"""All of a run's trackers, and what each is sent."""

import atexit
import copy
import fnmatch
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from randori.base import arguments
from randori.base.plain import leaves
from randori.base.settings import Settings
from randori.base.types import State
from randori.storage.run import Run, RunRecord
from randori.tracking.async_tracker import AsyncTracker
from randori.tracking.tracker import FINISHED, TrackedRun

_OF_THE_RUN = {"algorithm", "league", "env", "env_args", "opponent", "seed"}
_PATIENT_SHARE = 0.6  # Of the time to finish in. The rest is for the last result and the ending.
_QUIET_SECONDS = 3.0

log = logging.getLogger(__name__)


class TrackerGroup:
    """`trackers` are by name. Only `close` ever waits for one, and nothing here raises.

    `settings` gives those in force. The owner keeps `outcome` up to date.
    """

    def __init__(
        self,
        trackers: Mapping[str, object],
        run: Run,
        record: RunRecord,
        settings: Callable[[], Settings],
    ) -> None:
        self.outcome, self._settings = FINISHED, settings
        record = record.masked()
        config = record.settings | record.model_dump(include=_OF_THE_RUN)
        config["env_args"] = arguments.shown(record.env_args)
        self._relays = [
            AsyncTracker(
                name, each, TrackedRun(record.id, run.name, run.folder, copy.deepcopy(config))
            )
            for name, each in trackers.items()
        ]
        self._patterns: Sequence[str] = ()
        self._verdicts: dict[str, bool] = {}
        self._unmatched: set[str] = set()
        if self._relays:
            atexit.register(self.close)  # For a trainer that is never closed.

    def add_result(self, result: State) -> None:
        """Send the numbers in `result` that `track_metrics` chooses."""
        if not self._relays:
            return
        if self._settings().track_metrics != self._patterns:
            self._patterns, self._verdicts = self._settings().track_metrics, {}
            self._unmatched = set(self._patterns)
        chosen = {
            name: float(value)
            for name, value in leaves(result)
            if self._is_chosen(name) and isinstance(value, int | float) and abs(value) < 1e308
        }
        for relay in self._relays if chosen else ():
            relay.log(dict(chosen), result["steps"])

    def add_checkpoint(self, folder: Path) -> None:
        """Send a checkpoint's agent, if `track_checkpoints` is set."""
        for relay in self._relays if self._settings().track_checkpoints else ():
            relay.store(folder)

    def close(self) -> None:
        """Give the trackers `track_seconds` between them to finish."""
        atexit.unregister(self.close)
        relays, self._relays = self._relays, []
        began, allowed = time.monotonic(), self._settings().track_seconds

        def done_within(seconds: float) -> bool:
            return all(relay.wait(began + seconds - time.monotonic()) for relay in relays)

        try:
            for relay in relays:
                relay.finish(self.outcome)
            if not done_within(min(_QUIET_SECONDS, _PATIENT_SHARE * allowed)):
                log.warning("Waiting up to %g s for the trackers to finish.", allowed)
            if not done_within(_PATIENT_SHARE * allowed):
                for relay in relays:
                    relay.hurry()
                done_within(allowed)
        finally:
            for relay in relays:
                relay.abandon()
        for pattern in sorted(self._unmatched) if relays else ():
            log.warning("No metric matched `%s` in `track_metrics`.", pattern)

    def _is_chosen(self, name: str) -> bool:
        """The last pattern that matches decides. With a `!` first, everything else is chosen."""
        if name not in self._verdicts:
            matched = [p for p in self._patterns if fnmatch.fnmatchcase(name, p.removeprefix("!"))]
            self._unmatched -= set(matched)
            otherwise = bool(self._patterns) and self._patterns[0].startswith("!")
            self._verdicts[name] = not matched[-1].startswith("!") if matched else otherwise
        return self._verdicts[name]
