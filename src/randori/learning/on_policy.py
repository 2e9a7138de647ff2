"""All that on-policy algorithms share: the actor, and the learning of rollouts.

How a learner of one policy judges the decisions in a rollout.
"""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from randori.agents.policy import Policy
from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.buffers.rollout import Rollout, RolloutWriter, require_room
from randori.buffers.sequences import Sequences
from randori.collect.actor import Context, PolicyActor
from randori.envs.env import Env, EnvSpec
from randori.learning.algorithm import Lesson
from randori.learning.base import AgentLearner, OwnSettings
from randori.learning.batch import ActionEvaluation, Batch, score
from randori.learning.factory import actor_for
from randori.learning.outliers import Where, near_step
from randori.learning.settings import PolicySettings
from randori.maths.returns import Trajectories, clipped_rewards, generalised_advantages
from randori.maths.statistics import explained_variance
from randori.nets.network import Inputs, max_rows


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


def policy_actor(env: Env, settings: PolicySettings, context: Context) -> PolicyActor:
    """An actor that collects rollouts on the CPU, for a `PolicyLearner`."""

    def writer(layout: EnvSpec, policies: Sequence[Policy]) -> RolloutWriter:
        for policy in policies:
            _require_room(policy, settings, env.copies)
        return RolloutWriter(env, settings.rollout, policies, bool(context.teacher))

    return actor_for(PolicyAgent, env, settings, context, writer)


class PolicyLearner(AdvantageLearner[OwnSettings], abc.ABC):
    """A `Learner` of rollouts that lacks only `improve`.

    It learns one policy, for the one group in its layout. Where seats need several, each gets a
    learner of its own.

    Keep any state of your own in `notes`, as plain data or arrays, and it is saved with the run.
    """

    _has_learned = False  # Until then, no actor's weights can be older than ours.
    # Of the iteration in hand.
    _sequences: Sequences | None = None

    @abc.abstractmethod
    def improve(self, rollout: Rollout) -> dict[str, float]:
        """Take gradient steps on `rollout`, and return any metrics."""

    def minibatches(self, batch: Batch, size: int) -> Iterator[Batch]:
        """One pass over the prepared `batch`, in whole sequences if the agent has memory."""
        return batch.split(size, self._sequences, self._generator)

    def score(self, minibatch: Batch) -> ActionEvaluation:
        """Run the network over `minibatch`."""
        return score(self.agent.network, minibatch)

    def retune(self, settings: OwnSettings) -> None:
        _require_room(self.agent, settings, settings.envs)
        super().retune(settings)

    def learn(self, experiences: Sequence[Rollout], steps: int) -> Lesson:
        rollout, agent = Rollout.join(experiences), self.agent
        if len(rollout) == 0:  # Every decision so far is waiting for its outcome.
            return Lesson(0, 0, {})
        few = self._few(np.arange(len(rollout)))
        self._begin(steps, self._inputs(rollout, few[:1]))
        if agent.network.memory_size:
            self._sequences = Sequences.cut(
                rollout.terminated | rollout.cut, self.settings.sequence
            )
        if agent.design.code is not None and not (self.settings.may_lag and self._has_learned):
            self._require_agreement(rollout)
        self._has_learned = True
        where = self._where(experiences, steps)
        rollout = self._without_reward_outliers(rollout, where)
        # Observations must be read as they were when acting, so statistics move only after the
        # gradient steps.
        if first := self._awaiting_statistics:
            self._outliers.measure(agent.observations, rollout.observations, where)
        metrics = self.improve(rollout) | self._end(self._inputs(rollout, few))
        if not (first or self._holding_statistics):
            self._outliers.measure(agent.observations, rollout.observations, where)
        metrics["explained_variance"] = self._explained
        return Lesson(len(rollout), len(self._norms), metrics)

    def _where(self, rollouts: Sequence[Rollout], steps: int) -> Where:
        """Names the run's step for a row of the joined `rollouts`, which came after `steps`."""
        if self.settings.opening or any(each.order is None for each in rollouts):
            return near_step(steps)

        def where(row: int) -> str:
            before = 0
            for rollout in rollouts:
                if row < before + len(rollout):
                    break
                before += len(rollout)
            assert rollout.order is not None
            return f"at step {steps + before + int(rollout.order[row - before]) + 1:,}"

        return where

    def _without_reward_outliers(self, rollout: Rollout, where: Where) -> Rollout:
        rewards = clipped_rewards(rollout.rewards, self.settings.max_reward)
        clipped = self._outliers.clip_rewards(rewards, where)
        return rollout if clipped is rewards else replace(rollout, rewards=clipped)

    def _reappraise(self, batch: Batch) -> tuple[Array, Array]:
        """Each row's log-probability and value under the network as it is now.

        Memories are worked out afresh from the start of each sequence.
        """
        log_probs, values = np.empty((2, len(batch)), np.float32)
        parts = -(-len(batch) // max_rows(bool(batch.inputs.images)))
        if self._sequences is None:
            lots = [(rows, None) for rows in np.array_split(np.arange(len(batch)), parts)]
        else:
            lots = list(self._sequences.deal(parts, self._generator))  # type: ignore[arg-type]
        with torch.no_grad():
            for rows, counts in lots:
                scores = self.score(batch.take(rows, counts))
                log_probs[rows] = scores.log_probs.numpy(force=True)
                values[rows] = scores.values.numpy(force=True)
        return log_probs, self.agent.returns.unstandardised(values)

    def _inputs(self, rollout: Rollout, rows: Array) -> Inputs:
        return self.agent.inputs(
            rollout.observations[rows], rollout.memories[rows], rollout.seats[rows]
        )

    def _require_agreement(self, rollout: Rollout) -> None:
        """Refuse a user's module that does not give the policy which its copy acted with."""
        if len(rows := self._few(np.flatnonzero(~rollout.carried))) == 0:
            return
        inputs, collected = self._inputs(rollout, rows), rollout.log_probs[rows]
        legal, unused = None if rollout.masks is None else rollout.masks[rows], 0 * collected
        with torch.no_grad():
            scores = self.score(
                Batch(inputs, legal, rollout.samples[rows], collected, unused, unused)
            )
        gaps = np.abs(scores.log_probs.numpy(force=True) - collected)
        if gaps.mean() > 0.01 * (1 + np.abs(collected).mean()):  # Another device rounds otherwise.
            raise UsageError(
                f"Two copies of {self.agent.design.code} with the same weights gave different "
                "actions' probabilities. Its forward() must draw no noise, keep no state and treat "
                "rows apart, and anything random must be a parameter or a buffer."
            )


def _require_room(agent: Policy, settings: PolicySettings, copies: int) -> None:
    require_room(agent, max(settings.batch, copies * settings.rollout))
