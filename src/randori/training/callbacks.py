"""The user's callback, and the `Control` that it is given between iterations."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from randori.agents.agent import Agent
from randori.base.errors import UsageError, brief
from randori.base.plain import plain
from randori.base.settings import merge_changes
from randori.base.types import State
from randori.registry import references
from randori.training.curriculum import Curriculum
from randori.training.metrics import RecordLog
from randori.training.setup import TrainingSetup


class CallbackOutcome(NamedTuple):
    """What a callback asked for."""

    curriculum: Curriculum  # From here on.
    fields: State  # To add to the result.
    save: bool


class Control:
    """A run between two iterations. Changes take effect once the callback returns.

    `result` is the iteration's result, and any key added to it is kept. `notes` is a dict for the
    callback's own use, which is saved with the run.
    """

    def __init__(
        self, result: State, curriculum: Curriculum, setup: TrainingSetup, records: RecordLog
    ) -> None:
        self.result, self.notes = copy.deepcopy(result), copy.deepcopy(curriculum.notes)
        self._original = result
        self._setup, self._records = setup, records
        self._stopped = self._saving = False
        self._curriculum = self._initial_curriculum = curriculum
        self._chosen: State = {}

    @property
    def agent(self) -> Agent:
        """A copy of the agent as it is now."""
        return self._setup.agent()

    @property
    def config(self) -> dict[str, Any]:
        """A copy of every setting for the next iteration."""
        return self._curriculum.settings_over(self._setup.base).plain()

    @property
    def env_args(self) -> dict[str, Any]:
        """The environment's arguments for the next iteration."""
        return {
            **self._setup.env_args,
            **copy.deepcopy(self._curriculum.env_changes(self._setup.base)),
        }

    def set(self, **settings: Any) -> None:
        """Change settings."""
        if "stages" in settings:
            raise UsageError("A callback cannot change `stages`. Change their settings instead.")
        changes = self._setup.base.itemised(plain(settings, "A setting"))
        curriculum = self._curriculum.changed(changes, {})
        curriculum.settings_over(self._setup.base)  # Any error belongs to this call.
        self._curriculum, self._chosen = curriculum, merge_changes(self._chosen, changes)

    def set_env(self, **arguments: Any) -> None:
        """Change the environment's arguments."""
        self._curriculum = self._curriculum.changed({}, plain(arguments, "An environment argument"))

    def read_records(self) -> list[Any]:
        """The records that have been logged, oldest first. This clears the log."""
        return self._records.pop_all()

    def save(self) -> None:
        """Write a checkpoint of this iteration."""
        self._saving = True

    def stop(self) -> None:
        """End `fit` after this iteration."""
        self._stopped = True

    def _outcome(self) -> CallbackOutcome:
        # Only now, since one call to `set` may be what makes another's setting act.
        if self._chosen:
            before = self._initial_curriculum.settings_over(self._setup.base)
            self._setup.require_effect(self._curriculum, before.effective_changes(self._chosen))
        for name, value in self._original.items():
            if self.result.get(name, value) != value:
                raise UsageError(f"A callback may add to the result, but not change {brief(name)}.")
        added = {name: value for name, value in self.result.items() if name not in self._original}
        fields = plain(added, "What a callback adds to the result", exact=False)
        notes = plain(self.notes, "A callback's `notes`")
        curriculum = replace(self._curriculum, notes=notes)
        return CallbackOutcome(curriculum, fields | {"stopped": self._stopped}, self._saving)


Callback: TypeAlias = Callable[[Control], object]


def run_callback(
    callback: Callback,
    result: State,
    curriculum: Curriculum,
    setup: TrainingSetup,
    records: RecordLog,
) -> CallbackOutcome:
    """Call `callback`, and return what it asked for."""
    control = Control(result, curriculum, setup, records)
    if (answer := callback(control)) is not None:
        raise UsageError(
            f"A callback must return None, not {brief(answer)}. Add fields to `control.result`, "
            "and stop with `control.stop()`."
        )
    return control._outcome()


def names_of(given: Any) -> str | list[str] | None:
    """What a run records of one callback, or of a list of them."""
    if isinstance(given, list | tuple):
        return [str(references.required_name(each)) for each in given] or None
    return references.required_name(given)


def combined(given: Any) -> Callback | None:
    """One callback, from a function or its name, or from a list of those."""
    if not isinstance(given, list | tuple):
        single: Callback | None = references.find_function("callback", given)
        return single
    functions = [references.find_function("callback", each) for each in given]

    def call_each(control: Control) -> Any:
        answers = [function(control) for function in functions]
        return next((each for each in answers if each is not None), None)

    return call_each if functions else None
