"""What a callback is given between iterations."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from randori.agents.agent import Agent
from randori.base.errors import UsageError, brief
from randori.base.plain import plain
from randori.base.settings import overlaid
from randori.base.types import State
from randori.training.curriculum import Curriculum
from randori.training.metrics import RecordLog
from randori.training.setup import TrainingSetup


class CallbackOutcome(NamedTuple):
    """What a callback asked for."""

    course: Curriculum  # From here on.
    fields: State  # To add to the result.
    save: bool


class Control:
    """A run between two iterations. Changes take effect once the callback returns.

    `result` is the iteration's result, and any key added to it is kept. `notes` is a dict for the
    callback's own use, which is saved with the run.
    """

    def __init__(
        self, result: State, course: Curriculum, rig: TrainingSetup, records: RecordLog
    ) -> None:
        self.result, self.notes = copy.deepcopy(result), copy.deepcopy(course.notes)
        self._original, self._course, self._rig, self._records = result, course, rig, records
        self._stopped = self._saving = False
        self._first_course = course
        self._chosen: State = {}

    @property
    def agent(self) -> Agent:
        """A copy of the agent as it is now."""
        return self._rig.agent()

    @property
    def config(self) -> dict[str, Any]:
        """A copy of every setting for the next iteration."""
        return self._course.settings_over(self._rig.base).plain()

    @property
    def env_args(self) -> dict[str, Any]:
        """The environment's arguments for the next iteration."""
        return {**self._rig.env_args, **copy.deepcopy(self._course.env_changes(self._rig.base))}

    def set(self, **settings: Any) -> None:
        """Change settings."""
        if "stages" in settings:
            raise UsageError("A callback cannot change `stages`. Change their settings instead.")
        changes = self._rig.base.itemised(plain(settings, "A setting"))
        course = self._course.changed(changes, {})
        course.settings_over(self._rig.base)  # Any error belongs to this call.
        self._course, self._chosen = course, overlaid(self._chosen, changes)

    def set_env(self, **arguments: Any) -> None:
        """Change the environment's arguments."""
        self._course = self._course.changed({}, plain(arguments, "An environment argument"))

    def read_records(self) -> list[Any]:
        """The records that have been logged, oldest first. This clears the log."""
        return self._records.take()

    def save(self) -> None:
        """Write a checkpoint of this iteration."""
        self._saving = True

    def stop(self) -> None:
        """End `fit` after this iteration."""
        self._stopped = True

    def _outcome(self) -> CallbackOutcome:
        # Only now, since one call to `set` may be what makes another's setting act.
        if self._chosen:
            before = self._first_course.settings_over(self._rig.base)
            self._rig.require_effect(self._course, before.news_in(self._chosen))
        for name, value in self._original.items():
            if self.result.get(name, value) != value:
                raise UsageError(f"A callback may add to the result, but not change {brief(name)}.")
        added = {name: value for name, value in self.result.items() if name not in self._original}
        fields = plain(added, "What a callback adds to the result", exact=False)
        notes = plain(self.notes, "A callback's `notes`")
        course = replace(self._course, notes=notes)
        return CallbackOutcome(course, fields | {"stopped": self._stopped}, self._saving)


Callback: TypeAlias = Callable[[Control], object]


def run_callback(
    callback: Callback, result: State, course: Curriculum, rig: TrainingSetup, records: RecordLog
) -> CallbackOutcome:
    """Call `callback`."""
    control = Control(result, course, rig, records)
    if (answer := callback(control)) is not None:
        raise UsageError(
            f"A callback must return None, not {brief(answer)}. Add fields to `control.result`, "
            "and stop with `control.stop()`."
        )
    return control._outcome()
