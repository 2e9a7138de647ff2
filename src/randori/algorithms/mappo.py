"""PPO for a team, with a central critic (MAPPO; Yu et al., 2022).

Each member acts on its own observation. A critic reads the global state and estimates the team's
return, and each decision takes the advantage of the team's step in which it was made.

Departures from the paper, besides PPO's own:
- The critic reads the state alone, and so is the same for every member, alive or dead. It has no
  memory, and its loss is a plain squared error.
- Each policy also learns the team's return from its own observation, for `agent.value`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.algorithms.ppo import PPOSettings, follow_ppo
from randori.base.conditions import Condition, condition
from randori.base.memory import Need
from randori.base.setting_types import Widths
from randori.base.types import Array, State
from randori.buffers.team_rollout import TeamRollout, TeamRolloutWriter
from randori.buffers.team_steps import closing_rows, lambda_returns, paid
from randori.collect.actor import Context, PolicyActor
from randori.envs.env import Env, EnvSpec
from randori.learning import memory_estimates
from randori.learning.central_critic import CentralNetwork, global_state_spec
from randori.learning.factory import actor_for, allow_fusing, saved_policies
from randori.learning.outliers import Where, near_step
from randori.learning.ppo_epochs import ClippedLearner
from randori.learning.settings import TeamSettings
from randori.maths.losses import half_squared_error
from randori.maths.rng import Purpose, derive
from randori.nets.network import Inputs, summarise
from randori.nets.optimisers import Adam
from randori.toolkit import Algorithm, Lesson, Rollout


class MAPPOSettings(PPOSettings, TeamSettings):
    """What a central critic adds to PPO's settings."""

    fixed: ClassVar[tuple[str, ...]] = (*PPOSettings.fixed, "global_state", "critic_hidden")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition("activation", "", lambda *_: True),  # The critic has it, even with a `network`.
    )

    critic_hidden: Widths = Field((64, 64), description="Widths of the central critic's layers.")

    def memory_needs(self, layout: EnvSpec) -> list[Need]:
        critic = self._state_network_size(layout, self.critic_hidden, 1)
        weights = critic.weights * len(self._trained_groups(layout))  # Each policy has its own.
        return [
            *super().memory_needs(layout),
            memory_estimates.weights_need("a critic", weights, "`critic_hidden`"),
            memory_estimates.minibatch_need(self.minibatch, critic.gradient_bytes),
        ]


class MAPPOLearner(ClippedLearner[MAPPOSettings]):
    """Its experience is `TeamRollout`s. The critic has an optimiser of its own."""

    _played: TeamRollout  # In the iteration in hand.

    def __init__(
        self, layout: EnvSpec, settings: MAPPOSettings, seed: int, device: torch.device
    ) -> None:
        super().__init__(layout, settings, seed, device)
        form = (*settings.critic_hidden, 1), settings.activation, settings.normalise_observations
        self._critic = CentralNetwork(global_state_spec(layout, settings), *form)
        self._critic.initialise(np.random.default_rng(derive(seed, Purpose.NETWORK, 1)), blind=True)
        self._critic_optimiser = Adam(self._critic.to(device).parameters())

    def learn(self, experiences: Sequence[Any], steps: int) -> Lesson:
        allow_fusing(self._critic, self.settings.fused)
        self._played = TeamRollout.join(experiences)
        return super().learn([self._played.decisions], steps)

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings, agent, (_, course, places) = self.settings, self.agent, self._played
        where = near_step(self._steps)
        # No ratio depends on how the critic reads, so its statistics can move first.
        self._outliers.measure(self._critic.codec, course.rows["state"], where, "global state")
        states = self._critic.inputs(course.rows["state"])
        values = agent.returns.unstandardised(self._critic.infer(states)[:, 0])
        rewards = self._outliers.clip_rewards(paid(course, settings.max_reward), where)
        returns = lambda_returns(course, rewards, values, settings.gamma, settings.gae_lambda)
        own = (returns - values)[places], returns[places], values[places]
        batch = self._aimed(self._recorded(rollout), *own)

        targets = self._standardised(returns, measure=False)
        real, parts = np.flatnonzero(~closing_rows(course)), -(-len(batch) // settings.minibatch)
        losses = [
            self._step_critic(states.take(rows), targets[rows])
            for _ in range(settings.epochs)
            for rows in np.array_split(self._generator.permutation(real), min(parts, len(real)))
        ]
        return follow_ppo(self, batch) | {"critic_loss": float(np.mean(losses))}

    def weights(self) -> State:
        return super().weights() | {"aid": self._critic.state()}

    def state(self) -> State:
        return super().state() | {"critic_optimiser": self._critic_optimiser.state()}

    def restore(self, weights: State, state: State) -> None:
        super().restore(weights, state)
        self._critic.restore(saved_policies(weights, [self.agent.group.seats])[0]["aid"])
        self._critic_optimiser.restore(state["critic_optimiser"])

    def summary(self) -> str:
        return f"{super().summary()}\n{summarise(self._critic, self._critic.mlp.fused)}"

    def _without_reward_outliers(self, rollout: Rollout, where: Where) -> Rollout:
        return rollout  # Its rewards are not read. `improve` clips the team's.

    def _step_critic(self, states: Inputs, targets: Array) -> float:
        aims = self.agent.network.tensor(targets)
        loss = half_squared_error(predictions=self._critic(states)[:, 0], targets=aims)
        self._critic_optimiser.zero_gradient()
        loss.backward()
        self._critic_optimiser.step(self._lr, self.settings.max_grad_norm)
        return loss.item()


def _actor(env: Env, settings: MAPPOSettings, context: Context) -> PolicyActor:
    def writer(layout: EnvSpec, policies: Sequence[Policy]) -> TeamRolloutWriter:
        state_spec, taught = global_state_spec(layout, settings), bool(context.teacher)
        return TeamRolloutWriter(env, layout, policies, state_spec, settings.rollout, taught)

    return actor_for(PolicyAgent, env, settings, context, writer)


MAPPO = Algorithm("PPO for a team, with a central critic.", MAPPOSettings, MAPPOLearner, _actor)
