"""Hindsight relabelling (Andrychowicz et al., 2017), with goals from later in the trajectory.

Actors do it, since only they have the environment. So each decision is stored with a few other
goals and their rewards.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from randori.base.types import Array
from randori.buffers.transitions import HINDSIGHT_GOALS
from randori.envs.goals import ACHIEVED, DESIRED, GoalFunctions


def add_hindsight_goals(rows: Array, infos: Sequence[Any], functions: GoalFunctions) -> None:
    """Write other goals into the `rows` of some pieces. Each decision has one of `infos`."""
    decisions = np.flatnonzero(rows["decisions_left"])
    if not len(decisions):
        return
    # Seeded by the actions, so that a run repeats itself with no generator to save.
    generator = np.random.default_rng(zlib.crc32(rows["samples"].tobytes()))
    each = decisions.repeat(HINDSIGHT_GOALS)
    achieved, desired = rows["observation"][ACHIEVED], rows["observation"][DESIRED]
    goals = achieved[each + 1 + generator.integers(rows["decisions_left"][each])]
    real = achieved[decisions + 1], desired[decisions], np.array(infos, object)
    other = achieved[each + 1], goals, real[2].repeat(HINDSIGHT_GOALS)

    def by_decision(values: Array) -> Array:
        return values.reshape(len(decisions), HINDSIGHT_GOALS, *values.shape[1:])

    # Whatever the reward holds beside the goal's part, such as a cost of crashing, stays in it.
    rest = rows["reward"][decisions] - functions.rewards(*real)
    rows["goals"][decisions] = by_decision(goals)
    rows["goal_rewards"][decisions] = by_decision(functions.rewards(*other)) + rest[:, None]
    if (by_real_goal := functions.terminated(*real)) is not None:
        by_other_goal: Any = functions.terminated(*other)
        by_anything_else = rows["terminated"][decisions] & ~by_real_goal
        rows["goal_terminated"][decisions] = by_decision(by_other_goal) | by_anything_else[:, None]
