"""Real steps, as the actors write them down."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.algorithms.mbmpo.rules import Rules
from randori.base.types import Array, State
from randori.envs.shape import Group, Step
from randori.players.table import Decision


def step_type(group: Group) -> np.dtype[Any]:
    """The structured type of one step. `first` marks the first of an episode."""
    seen = group.observations.type
    fields = [("observation", seen), ("action", group.actions.type), ("next", seen)]
    return np.dtype([*fields, ("reward", float), ("terminated", bool), ("first", bool)], align=True)


class Stretches(NamedTuple):
    """Stretches of real play, to be compared with imagined ones. The arrays are [stretch, ...]."""

    starts: Array  # Observations.
    limits: Array  # How many steps it would have had, if its episode had not terminated.
    returns: Array


class RealPlay(NamedTuple):
    """A fragment's steps, copy by copy. The arrays are [row]."""

    steps: Array
    left: Array  # Steps from this one to the fragment's end, or to a truncation, both counted.

    @classmethod
    def join(cls, parts: Sequence["RealPlay"]) -> "RealPlay":
        """The steps of all of `parts`."""
        return cls._make(np.concatenate(a, dtype=a[0].dtype) for a in zip(*parts, strict=True))

    def stretches(self, horizon: int) -> Stretches:
        """All of it, in stretches that last `horizon` steps unless play ends sooner."""
        steps, firsts, row = self.steps, [], 0
        while row < len(steps):
            firsts.append(row)
            ahead = steps["terminated"][row : row + min(horizon, self.left[row])]
            row += int(ahead.argmax()) + 1 if ahead.any() else len(ahead)
        returns = np.add.reduceat(steps["reward"], firsts)
        return Stretches(steps["observation"][firsts], self.left[firsts].clip(max=horizon), returns)


class RealScribe:
    """A `Scribe` of `RealPlay`, which tries the user's `rules` on the first step of each."""

    def __init__(self, group: Group, copies: int, length: int, rules: Rules) -> None:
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

    def finish(self, step: Step) -> RealPlay:
        self._time, times = 0, np.arange(self._steps.shape[1])
        ends = np.where(self._cut, times, times[-1])
        left = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - times + 1
        return RealPlay(self._steps[self._decided], left[self._decided])

    def state(self) -> State:
        return {"first": self._first.copy()}

    def fits(self, state: State) -> bool:
        return len(state["first"]) == len(self._first)

    def restore(self, state: State | None, step: Step) -> None:
        self._time = 0
        self._first = np.ones_like(self._first) if state is None else state["first"].copy()
