"""The user's functions for rewards and endings.

Each takes batches of observations, actions and next observations, and gives a number for each row.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.envs import spaces
from randori.envs.forms import Form
from randori.envs.shape import Group

_SETTINGS = {"reward": "reward_function", "terminated": "ending_function"}  # By a step's field.
_SIGNATURE = "f(observations, actions, next_observations)"


class Rules:
    """Those that `settings` name, if any. Steps are as in `real.step_type`."""

    def __init__(self, group: Group, settings: MBMPOSettings) -> None:
        self._group = group
        self._tolerances = {"reward": settings.reward_tolerance, "terminated": 0}
        references = {field: getattr(settings, name) for field, name in _SETTINGS.items()}
        self._functions = {f: _function(_SETTINGS[f], r) for f, r in references.items() if r}

    def __bool__(self) -> bool:
        return bool(self._functions)

    def apply(self, steps: Array, most_reward: float) -> None:
        """Overrule imagined `steps`, except where a function has no finite answer.

        A model may imagine what cannot be, such as a cosine above 1. So an answer may also be wild,
        and one such reward would swamp the statistics of the returns for good.
        """
        for field in self._functions:
            try:
                with np.errstate(all="ignore"):
                    given = self._ask(field, steps)
            except Exception as error:
                error.add_note(f"`{_SETTINGS[field]}` was asked about imagined steps.")
                raise
            tamed = given.clip(-most_reward, most_reward)
            steps[field] = np.where(np.isfinite(given), tamed, steps[field])

    def check(self, steps: Array) -> None:
        """Raise `UsageError` unless the functions agree with real `steps`."""
        for field in self._functions if len(steps) else ():
            given, real = self._ask(field, steps), steps[field].astype(float)
            agreed = np.abs(given - real) <= self._tolerances[field] * (1 + np.abs(real))
            for row in np.flatnonzero(~agreed):
                raise self._disagreement(field, steps[row : row + 1], given[row])

    def _ask(self, field: str, steps: Array) -> Array:
        observed, acted = self._group.observations, self._group.actions
        parts = (observed, "observation"), (acted, "action"), (observed, "next")
        answer = self._functions[field](*(_batch(form, steps[name]) for form, name in parts))
        given = np.asarray(answer)
        if given.shape != steps.shape or given.dtype.kind not in "biuf":
            raise UsageError(
                f"`{_SETTINGS[field]}` gave {brief(answer)} for a batch of {len(steps)}. Write it "
                f"as {_SIGNATURE} on arrays [row, ...], with one number for each row."
            )
        return given.astype(float)

    def _disagreement(self, field: str, step: Array, given: float) -> UsageError:
        def shown(form: Form, name: str) -> str:
            value = form.read(step[name], 0)
            return brief(value.tolist() if isinstance(value, np.ndarray) else value)

        observed, acted = self._group.observations, self._group.actions
        looser = ", raise `reward_tolerance`," if field == "reward" else ""
        return UsageError(
            f"`{_SETTINGS[field]}` gave {given:g} where the environment gave "
            f"{float(step[field][0]):g}, for the action {shown(acted, 'action')} from "
            f"{shown(observed, 'observation')} to {shown(observed, 'next')}. Mend it{looser} or "
            "leave it out, so that this is learned."
        )


def _function(setting: str, reference: str) -> Callable[..., Any]:
    function: Callable[..., Any] = user_code.find_nearby(reference)
    if not user_code.takes(function, 3):
        raise UsageError(f"`{setting}` must be a function {_SIGNATURE}, not {brief(function)}.")
    return function


def _batch(form: Form, values: Array) -> Any:
    """A copy, nested as the space is."""
    return spaces.assemble(form.space, (part.copy() for part in form.parts(values)))
