"""A team's on-policy experience: each policy's decisions, beside the team's steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from randori.agents.policy import Policy
from randori.base.types import Array
from randori.buffers.global_state import GlobalStateSpec
from randori.buffers.replay import Episodes
from randori.buffers.rollout import Rollout
from randori.buffers.team_steps import TeamStepWriter, closing_rows, member_trajectories
from randori.envs.env import Env, EnvSpec, Step

_TEAM_FIELDS = "state", "reward", "terminated"


class TeamRollout(NamedTuple):
    """One policy's decisions, and the team's steps from which their returns are computed.

    Returns are the team's, so they run on through a member's death. The trajectories of `decisions`
    serve only to carry hidden states, and all count as terminated.
    """

    decisions: Rollout
    team_steps: Episodes  # As in `randori.buffers.team_steps`, without the members.
    step_indices: Array  # [row] each decision's row in `team_steps`

    @classmethod
    def join(cls, parts: Sequence["TeamRollout"]) -> "TeamRollout":
        """One team rollout that holds all of `parts`."""
        decisions, team_steps, step_indices = zip(*parts, strict=True)
        offsets = np.cumsum([0, *(len(each.rows) for each in team_steps)])
        return cls(
            Rollout.join(decisions),
            Episodes.join(team_steps),
            np.concatenate(
                [each + offset for each, offset in zip(step_indices, offsets, strict=False)]
            ),
        )


class TeamRolloutWriter(TeamStepWriter):
    """A `TrajectoryWriter` that gives a `TeamRollout`, or a tuple of one for each policy.

    Only the open row of a team that is waiting for its turn is carried into the next fragment.
    """

    _limited_by = "`envs` or `rollout`"

    def __init__(
        self,
        env: Env,
        env_spec: EnvSpec,
        policies: Sequence[Policy],
        state_spec: GlobalStateSpec,
        length: int,
        has_teacher: bool,
    ) -> None:
        super().__init__(env, env_spec, policies, state_spec, length + 1, has_teacher)

    def finish(self, step: Step) -> TeamRollout | tuple[TeamRollout, ...]:
        # A team that is about to act has a state to bootstrap from. One that waits keeps its row.
        about_to_act = np.flatnonzero(
            (step.acting @ self._slots.members).ravel() & (self._lengths > 0)
        )
        self._open_rows(about_to_act, self._global_state.now)
        self._flush(about_to_act)
        self._flush_all_but_latest(np.flatnonzero(self._lengths > 1))
        self._rows["carried"][:, 0] = self._lengths > 0

        episodes: Episodes = super().finish(step).items
        dtype = np.dtype([(name, episodes.rows.dtype[name]) for name in _TEAM_FIELDS], align=True)
        team_steps = episodes._replace(rows=episodes.rows[list(_TEAM_FIELDS)].astype(dtype))
        rollouts = tuple(
            self._rollout(episodes, policy_index, team_steps)
            for policy_index in range(len(self._policies))
        )
        return rollouts[0] if len(rollouts) == 1 else rollouts

    def _rollout(self, episodes: Episodes, policy_index: int, team_steps: Episodes) -> TeamRollout:
        rows, slots, begins = member_trajectories(episodes, policy_index, ~closing_rows(episodes))
        members = episodes.rows[str(policy_index)]
        obs, memories = members["view"][rows, slots], members["memory"][rows, slots]
        decisions = Rollout(
            seats=members["seat"][rows, slots].astype(np.int64),
            observations=obs,
            memories=memories,
            masks=members["mask"][rows, slots]
            if self._policies[policy_index].group.masked
            else None,
            samples=members["samples"][rows, slots],
            log_probs=members["log_prob"][rows, slots],
            rewards=episodes.rows["reward"][rows],
            terminated=np.roll(begins, -1),
            cut=np.zeros(len(rows), bool),
            carried=episodes.rows["carried"][rows],
            cut_observations=obs[:0],
            cut_memories=memories[:0],
            teacher_params=members["teacher_odds"][rows, slots] if self._has_teacher else None,
        )
        return TeamRollout(decisions, team_steps, rows)
