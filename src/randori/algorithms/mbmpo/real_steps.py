"""Real steps, as the actors write them down.

The user's functions for rewards and endings.

Each takes batches of observations, actions and next observations, and gives a number for each row.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.collect.runner import Decision
from randori.envs import spaces
from randori.envs.env import SeatGroup, Step
from randori.envs.space_spec import SpaceSpec

_SETTINGS = {"reward": "reward_function", "terminated": "ending_function"}  # By a step's field.
_SIGNATURE = "f(observations, actions, next_observations)"


class RewardAndDoneFns:
    """Those that `settings` name, if any. Steps are as in `real.step_type`."""

    def __init__(self, group: SeatGroup, settings: MBMPOSettings) -> None:
        self._group = group
        self._tolerances = {"reward": settings.reward_tolerance, "terminated": 0}
        references = {field: getattr(settings, name) for field, name in _SETTINGS.items()}
        self._functions = {f: _function(_SETTINGS[f], r) for f, r in references.items() if r}

    def __bool__(self) -> bool:
        return bool(self._functions)

    def apply(self, steps: Array, max_reward: float) -> None:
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
            tamed = given.clip(-max_reward, max_reward)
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
        def shown(form: SpaceSpec, name: str) -> str:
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


def _batch(form: SpaceSpec, values: Array) -> Any:
    """A copy, nested as the space is."""
    return spaces.assemble(form.space, (part.copy() for part in form.parts(values)))


def step_type(group: SeatGroup) -> np.dtype[Any]:
    """The structured type of one step. `first` marks the first of an episode."""
    seen = group.observations.type
    fields = [("observation", seen), ("action", group.actions.type), ("next", seen)]
    return np.dtype([*fields, ("reward", float), ("terminated", bool), ("first", bool)], align=True)


class Segments(NamedTuple):
    """Stretches of real play, to be compared with imagined ones. The arrays are [stretch, ...]."""

    starts: Array  # Observations.
    limits: Array  # How many steps it would have had, if its episode had not terminated.
    returns: Array


class RealSteps(NamedTuple):
    """A fragment's steps, copy by copy. The arrays are [row]."""

    steps: Array
    left: Array  # Steps from this one to the fragment's end, or to a truncation, both counted.

    @classmethod
    def join(cls, parts: Sequence["RealSteps"]) -> "RealSteps":
        """The steps of all of `parts`."""
        return cls._make(np.concatenate(a, dtype=a[0].dtype) for a in zip(*parts, strict=True))

    def stretches(self, horizon: int) -> Segments:
        """All of it, in stretches that last `horizon` steps unless play ends sooner."""
        steps, firsts, row = self.steps, [], 0
        while row < len(steps):
            firsts.append(row)
            ahead = steps["terminated"][row : row + min(horizon, self.left[row])]
            row += int(ahead.argmax()) + 1 if ahead.any() else len(ahead)
        returns = np.add.reduceat(steps["reward"], firsts)
        return Segments(steps["observation"][firsts], self.left[firsts].clip(max=horizon), returns)


class RealStepWriter:
    """A `TrajectoryWriter` of `RealSteps`."""

    def __init__(self, group: SeatGroup, copies: int, length: int, rules: RewardAndDoneFns) -> None:
        self._rules = rules
        self._steps = np.zeros((copies, length), step_type(group))
        self._decided, self._cut = np.zeros((2, copies, length), bool)
        self._first = np.ones(copies, bool)
        self._time = 0

    def decide(self, decisions: Sequence[Decision]) -> None:
        now = self._steps[:, self._time]
        self._decided[:, self._time] = False
        for turn, choice, _ in decisions:
            self._decided[turn.copies, self._time] = True
            now["observation"][turn.copies] = turn.observations
            now["action"][turn.copies] = choice.actions

    def observe(self, step: Step) -> None:
        now, ended = self._steps[:, self._time], step.finished
        now["reward"], now["terminated"] = step.rewards[:, 0], step.terminated[:, 0]
        now["next"], now["first"] = step.observations[0][:, 0], self._first
        now["next"][ended] = step.final_observations[0][ended, 0]
        decided = self._decided[:, self._time]
        self._cut[:, self._time], self._first = step.cut, ended | (self._first & ~decided)
        if self._time == 0:  # Most mistakes show at once. The learner checks the other steps.
            self._rules.check(now[decided])
        self._time += 1

    def finish(self, step: Step) -> RealSteps:
        self._time, times = 0, np.arange(self._steps.shape[1])
        ends = np.where(self._cut, times, times[-1])
        left = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - times + 1
        return RealSteps(self._steps[self._decided], left[self._decided])

    def state(self) -> State:
        return {"first": self._first.copy()}

    def fits(self, state: State) -> bool:
        return len(state["first"]) == len(self._first)

    def restore(self, state: State | None, step: Step) -> None:
        self._time = 0
        self._first = np.ones_like(self._first) if state is None else state["first"].copy()
