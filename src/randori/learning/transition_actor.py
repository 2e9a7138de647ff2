"""The actor of SAC and DQN, which writes pieces of trajectories for their replay buffer."""

from collections.abc import Sequence
from typing import Any

from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.base.types import State
from randori.buffers.hindsight import add_hindsight_goals
from randori.buffers.rollout import RolloutWriter
from randori.buffers.transitions import (
    TransitionLayout,
)
from randori.collect.actor import Context, PolicyActor
from randori.collect.runner import Decision
from randori.envs.env import Env, EnvSpec, Step
from randori.envs.goals import GoalFunctions
from randori.learning.factory import (
    make_policy_actor,
)
from randori.learning.transition_settings import TransitionSettings


class TransitionWriter(RolloutWriter):
    """A `TrajectoryWriter` that gives pieces of trajectories, or a tuple with each policy's."""

    def __init__(self, env: Env, length: int, policies: Sequence[Policy], hindsight: bool) -> None:
        super().__init__(env, length, policies, has_teacher=False, keeps_ends=hindsight)
        self._layouts = [TransitionLayout(policy, hindsight) for policy in policies]
        self._goal_functions = GoalFunctions(getattr(env, "parts", ())) if hindsight else None
        self._infos: list[dict[str, float]] = []  # Of each decision so far, for those functions.
        self._deciding: list[int] = []

    def decide(self, decisions: Sequence[Decision]) -> None:
        super().decide(decisions)
        if self._goal_functions is not None:
            self._deciding = [copy for turn, *_ in decisions for copy in turn.copies.tolist()]

    def observe(self, step: Step) -> None:
        super().observe(step)
        self._infos += [dict(step.infos[copy]) if step.infos else {} for copy in self._deciding]

    def finish(self, step: Step) -> Any:
        found = super().finish(step)
        rollouts = found if isinstance(found, tuple) else (found,)
        pieces = tuple(map(TransitionLayout.pieces_of, self._layouts, rollouts))
        infos, self._infos = self._infos, []
        if self._goal_functions is not None and rollouts[0].order is not None:
            in_order = [infos[row] for row in rollouts[0].order.tolist()]
            add_hindsight_goals(pieces[0].rows, in_order, self._goal_functions)
        return pieces[0] if len(pieces) == 1 else pieces

    def restore(self, state: State | None, step: Step) -> None:
        super().restore(state, step)
        self._infos = []


def transition_actor(
    cls: type[PolicyAgent], env: Env, settings: TransitionSettings, context: Context
) -> PolicyActor:
    """An actor of agents of the class `cls`, for a `TransitionLearner`."""

    def make_writer(env_spec: EnvSpec, policies: Sequence[Policy]) -> TransitionWriter:
        return TransitionWriter(env, settings.rollout, policies, settings.uses_hindsight(env_spec))

    return make_policy_actor(cls, env, settings, context, make_writer)
