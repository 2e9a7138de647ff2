"""On-policy experience of a team: each policy's decisions, beside the steps that they were in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from randori.agents.policy import Policy
from randori.base.types import Array
from randori.buffers.global_state import GlobalStateSpec
from randori.buffers.replay import Episodes
from randori.buffers.rollout import Rollout
from randori.buffers.team_steps import TeamStepWriter, closing_rows, lives
from randori.envs.env import Env, EnvSpec, Step

_OF_THE_TEAM = "state", "reward", "terminated"


class TeamRollout(NamedTuple):
    """Returns are the team's, so they run on through a member's death. They come from `course`.

    The trajectories of `decisions` serve only to carry memories, and all count as terminated.
    """

    decisions: Rollout
    course: Episodes  # As in `randori.buffers.team_steps`, without the members.
    places: Array  # [row] of each decision in the course

    @classmethod
    def join(cls, parts: Sequence["TeamRollout"]) -> "TeamRollout":
        """One that holds all of `parts`."""
        decisions, courses, places = zip(*parts, strict=True)
        firsts = np.cumsum([0, *(len(each.rows) for each in courses)])
        return cls(
            Rollout.join(decisions),
            Episodes.join(courses),
            np.concatenate([each + first for each, first in zip(places, firsts, strict=False)]),
        )


class TeamRolloutWriter(TeamStepWriter):
    """Its experience is a `TeamRollout`, or a tuple of one for each policy.

    Only the open row of a team that is waiting for its turn is kept for the next fragment.
    """

    _limited_by = "`envs` or `rollout`"

    def __init__(
        self,
        env: Env,
        layout: EnvSpec,
        policies: Sequence[Policy],
        state_spec: GlobalStateSpec,
        length: int,
        taught: bool,
    ) -> None:
        super().__init__(env, layout, policies, state_spec, length + 1, taught)

    def finish(self, step: Step) -> TeamRollout | tuple[TeamRollout, ...]:
        due = np.flatnonzero((step.acting @ self._slots.members).ravel() & (self._lengths > 0))
        self._open_rows(due, self._lookout.now)
        self._hand_over(due)
        self._hand_over_all_but_the_latest(np.flatnonzero(self._lengths > 1))
        self._rows["carried"][:, 0] = self._lengths > 0

        items: Episodes = super().finish(step).items
        kind = np.dtype([(name, items.rows.dtype[name]) for name in _OF_THE_TEAM], align=True)
        course = items._replace(rows=items.rows[list(_OF_THE_TEAM)].astype(kind))
        found = tuple(self._rollout(items, number, course) for number in range(len(self._policies)))
        return found[0] if len(found) == 1 else found

    def _rollout(self, items: Episodes, number: int, course: Episodes) -> TeamRollout:
        rows, slots, begins = lives(items, number, ~closing_rows(items))
        members = items.rows[str(number)]
        views, memories = members["view"][rows, slots], members["memory"][rows, slots]
        decisions = Rollout(
            seats=members["seat"][rows, slots].astype(np.int64),
            observations=views,
            memories=memories,
            masks=members["mask"][rows, slots] if self._policies[number].group.masked else None,
            samples=members["samples"][rows, slots],
            log_probs=members["log_prob"][rows, slots],
            rewards=items.rows["reward"][rows],
            terminated=np.roll(begins, -1),
            cut=np.zeros(len(rows), bool),
            carried=items.rows["carried"][rows],
            cut_observations=views[:0],
            cut_memories=memories[:0],
            teacher_odds=members["teacher_odds"][rows, slots] if self._taught else None,
        )
        return TeamRollout(decisions, course, rows)
