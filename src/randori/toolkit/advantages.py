"""How a learner of one policy judges the decisions in a rollout."""

from dataclasses import replace

import numpy as np

from randori.base.types import Array
from randori.experience.rollout import Rollout
from randori.maths.returns import Trajectories, clipped_rewards, generalised_advantages
from randori.maths.statistics import explained_variance
from randori.toolkit.batch import Batch
from randori.toolkit.learning import AgentLearner, OwnSettings


class AdvantageLearner(AgentLearner[OwnSettings]):
    """Makes batches of rollouts, whether they were real or imagined."""

    _explained: float | None = None  # Of the latest batch's returns, by the values.

    def prepare(self, rollout: Rollout, gae_lambda: float) -> tuple[Batch, Array]:
        """A batch with generalised advantages, and each row's return. Both are in reward units.

        A trajectory that was cut short ends with the value of what came next.
        """
        batch = self._recorded(rollout)
        values = self.agent.values(batch.inputs)
        advantages = generalised_advantages(self._trajectories(rollout, values), gae_lambda)
        returns = values + advantages
        return self._aimed(batch, advantages, returns, values), returns

    def _recorded(self, rollout: Rollout) -> Batch:
        """A batch that has no advantages or targets yet."""
        inputs = self.agent.inputs(rollout.observations, rollout.memories, rollout.seats)
        blank = np.zeros(len(rollout), np.float32)
        return Batch(inputs, rollout.masks, rollout.samples, rollout.log_probs, blank, blank)

    def _trajectories(self, rollout: Rollout, values: Array) -> Trajectories:
        agent, seats = self.agent, rollout.seats[rollout.cut]
        cut = agent.inputs(rollout.cut_observations, rollout.cut_memories, seats)
        return Trajectories(
            rewards=clipped_rewards(rollout.rewards, self.settings.max_reward),
            values=values,
            terminated=rollout.terminated,
            cut=rollout.cut,
            cut_values=agent.values(cut),
            gamma=self.settings.gamma,
        )

    def _aimed(self, batch: Batch, advantages: Array, returns: Array, values: Array) -> Batch:
        """`batch` with `advantages`, and with `returns` as the targets for its present `values`."""
        targets = self._standardised(returns)
        self._explained = explained_variance(predictions=values, targets=returns)
        return replace(batch, advantages=advantages.astype(np.float32), targets=targets)
