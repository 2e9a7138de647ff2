"""Real transitions as the actors record them, and the user's functions for rewards and endings."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.agents.policy import Policy
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base import user_code
from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout
from randori.collect.runner import Decision
from randori.envs import spaces
from randori.envs.env import SeatGroup, Step
from randori.envs.space_spec import SpaceSpec

_SETTINGS = {"reward": "reward_function", "terminated": "ending_function"}  # By a step's field.
_SIGNATURE = "f(observations, actions, next_observations)"


def step_type(group: SeatGroup) -> np.dtype[Any]:
    """The dtype of one transition. `first` marks the first of an episode. The names are stored."""
    obs_dtype = group.observations.type
    fields = [("observation", obs_dtype), ("action", group.actions.type), ("next", obs_dtype)]
    return np.dtype([*fields, ("reward", float), ("terminated", bool), ("first", bool)], align=True)


class Segments(NamedTuple):
    """Short segments of real play, to compare with imagined ones. The arrays are [segment, ...]."""

    starts: Array  # Observations.
    limits: Array  # How many steps it would have had, if its episode had not terminated.
    returns: Array


class RealSteps(NamedTuple):
    """A fragment's steps, copy by copy. The arrays are [row]."""

    steps: Array
    steps_remaining: Array  # To the fragment's end or a truncation, with this step.

    @classmethod
    def join(cls, parts: Sequence["RealSteps"]) -> "RealSteps":
        """The steps of all of `parts`."""
        return cls._make(np.concatenate(a, dtype=a[0].dtype) for a in zip(*parts, strict=True))

    @classmethod
    def logged(cls, rollout: Rollout, policy: Policy) -> "RealSteps":
        """The steps of a logged `rollout`. A terminal one is taken to have changed nothing."""
        steps = np.zeros(len(rollout), step_type(policy.group))
        steps["observation"] = rollout.observations
        steps["action"] = policy.actions.decode(rollout.samples)
        steps["reward"], steps["terminated"] = rollout.rewards, rollout.terminated
        steps["next"] = np.roll(rollout.observations, -1, axis=0)
        steps["next"][rollout.terminated] = rollout.observations[rollout.terminated]
        steps["next"][rollout.cut] = rollout.cut_observations
        steps["first"] = np.roll(rollout.terminated | rollout.cut, 1)
        return cls(steps, np.ones(len(steps), np.int64))

    def segments(self, horizon: int) -> Segments:
        """All the steps, in segments that last `horizon` steps unless play ends sooner."""
        steps = self.steps
        first_rows = []
        row = 0
        while row < len(steps):
            first_rows.append(row)
            ahead = steps["terminated"][row : row + min(horizon, self.steps_remaining[row])]
            row += int(ahead.argmax()) + 1 if ahead.any() else len(ahead)
        returns = np.add.reduceat(steps["reward"], first_rows)
        limits = self.steps_remaining[first_rows].clip(max=horizon)
        return Segments(steps["observation"][first_rows], limits, returns)


class RealStepWriter:
    """A `TrajectoryWriter` of `RealSteps`. It tries `user_fns` on each fragment's first step."""

    def __init__(
        self, group: SeatGroup, copies: int, length: int, user_fns: "RewardAndDoneFns"
    ) -> None:
        self._user_fns = user_fns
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
        now = self._steps[:, self._time]
        ended = step.finished
        now["reward"], now["terminated"] = step.rewards[:, 0], step.terminated[:, 0]
        now["first"] = self._first
        now["next"] = step.observations[0][:, 0]
        now["next"][ended] = step.final_observations[0][ended, 0]
        decided = self._decided[:, self._time]
        self._cut[:, self._time] = step.cut
        self._first = ended | (self._first & ~decided)
        if self._time == 0:  # Most mistakes show at once. The learner checks the other steps.
            self._user_fns.check(now[decided])
        self._time += 1

    def finish(self, step: Step) -> RealSteps:
        self._time = 0
        times = np.arange(self._steps.shape[1])
        ends = np.where(self._cut, times, times[-1])
        steps_remaining = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - times + 1
        return RealSteps(self._steps[self._decided], steps_remaining[self._decided])

    def state(self) -> State:
        return {"first": self._first.copy()}

    def fits(self, state: State) -> bool:
        return len(state["first"]) == len(self._first)

    def restore(self, state: State | None, step: Step) -> None:
        self._time = 0
        self._first = np.ones_like(self._first) if state is None else state["first"].copy()


class RewardAndDoneFns:
    """The user's `reward_function` and `ending_function`, which replace the learned ones.

    Each takes batches of observations, actions and next observations, and gives a number for each
    row. Steps have the dtype `step_type`.
    """

    def __init__(self, group: SeatGroup, settings: MBMPOSettings) -> None:
        self._group = group
        self._tolerances = {"reward": settings.reward_tolerance, "terminated": 0}
        self._functions = {
            field: _load_function(setting, reference)
            for field, setting in _SETTINGS.items()
            if (reference := getattr(settings, setting))
        }

    def __bool__(self) -> bool:
        return bool(self._functions)

    def apply(self, steps: Array, max_reward: float) -> None:
        """Overwrite the rewards and endings of imagined `steps`, where the answer is finite.

        A model may imagine what cannot be, such as a cosine above 1. So an answer may be huge, and
        is clipped, since one such reward would swamp the statistics of the returns for good.
        """
        for field in self._functions:
            try:
                with np.errstate(all="ignore"):
                    predicted = self._call(field, steps)
            except Exception as error:
                error.add_note(f"`{_SETTINGS[field]}` was called on imagined steps.")
                raise
            clipped = predicted.clip(-max_reward, max_reward)
            steps[field] = np.where(np.isfinite(predicted), clipped, steps[field])

    def check(self, steps: Array) -> None:
        """Raise `UsageError` unless the functions agree with real `steps`."""
        if len(steps) == 0:
            return
        for field in self._functions:
            predicted, real = self._call(field, steps), steps[field].astype(float)
            agreed = np.abs(predicted - real) <= self._tolerances[field] * (1 + np.abs(real))
            if not agreed.all():
                row = int(agreed.argmin())
                raise self._mismatch_error(field, steps[row : row + 1], predicted[row])

    def _call(self, field: str, steps: Array) -> Array:
        obs_spec, action_spec = self._group.observations, self._group.actions
        parts = (obs_spec, "observation"), (action_spec, "action"), (obs_spec, "next")
        answer = self._functions[field](*(_nested_copy(spec, steps[name]) for spec, name in parts))
        predicted = np.asarray(answer)
        if predicted.shape != steps.shape or predicted.dtype.kind not in "biuf":
            raise UsageError(
                f"`{_SETTINGS[field]}` gave {brief(answer)} for a batch of {len(steps)}. Write it "
                f"as {_SIGNATURE} on arrays [row, ...], with one number for each row."
            )
        return predicted.astype(float)

    def _mismatch_error(self, field: str, step: Array, predicted: float) -> UsageError:
        def describe(spec: SpaceSpec, name: str) -> str:
            value = spec.read(step[name], 0)
            return brief(value.tolist() if isinstance(value, np.ndarray) else value)

        obs_spec, action_spec = self._group.observations, self._group.actions
        looser = ", raise `reward_tolerance`," if field == "reward" else ""
        return UsageError(
            f"`{_SETTINGS[field]}` gave {predicted:g} where the environment gave "
            f"{float(step[field][0]):g}, for the action {describe(action_spec, 'action')} from "
            f"{describe(obs_spec, 'observation')} to {describe(obs_spec, 'next')}. "
            f"Fix it{looser} or leave it out, so that this is learned."
        )


def _load_function(setting: str, reference: str) -> Callable[..., Any]:
    function: Callable[..., Any] = user_code.find_nearby(reference)
    if not user_code.takes(function, 3):
        raise UsageError(f"`{setting}` must be a function {_SIGNATURE}, not {brief(function)}.")
    return function


def _nested_copy(spec: SpaceSpec, values: Array) -> Any:
    """A copy of a batch of `values`, nested as the space is."""
    return spaces.assemble(spec.space, (part.copy() for part in spec.parts(values)))
