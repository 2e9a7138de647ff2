"""The base learner that SAC and DQN share.

An iteration stores its steps, and the updates that they earn are made during the next one, while
the environment is stepped. So a slow simulator and the learner each have a core. The order of
events is the same with one core or with workers, and a seed fixes the run.
"""

import abc
import logging
from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import nn

from randori.agents import saving
from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import DivergedError, UsageError
from randori.base.types import Array, State
from randori.buffers.replay import OVERHEAD_BYTES, Episodes
from randori.buffers.rollout import Rollout
from randori.buffers.transitions import (
    Sampling,
    TransitionLayout,
    Transitions,
    sample_transitions,
)
from randori.envs.env import EnvSpec
from randori.envs.goals import DESIRED
from randori.learning.algorithm import Lesson
from randori.learning.factory import (
    allow_fusing,
    restore_policies,
    torch_threads_for,
)
from randori.learning.off_policy import OffPolicyLearner
from randori.learning.outliers import near_step
from randori.learning.transition_settings import TransitionSettings
from randori.maths.returns import clipped_rewards, discounted_sums
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.nets.encoders import share_image_scaling
from randori.nets.network import summarise
from randori.nets.optimisers import Adam
from randori.nets.precision import set_precision

_MAX_SAMPLED_FLOATS = 500_000  # Of the observations that are sampled for one call to a kernel.
_MAX_FINAL_REWARD = 10_000  # Times the others, beyond which it may be an outlier.


log = logging.getLogger(__name__)


OwnSettings = TypeVar("OwnSettings", bound=TransitionSettings)


class TransitionLearner(OffPolicyLearner[OwnSettings]):
    """A `Learner` of one policy from transitions, which lacks only `update`.

    `target` is a second copy of the agent's network. `optimiser` holds the weights that it follows.
    """

    optimiser: Adam
    metric_names: ClassVar[tuple[str, ...]]  # Of the columns that `update` gives.

    def __init__(
        self,
        env_spec: EnvSpec,
        settings: OwnSettings,
        seed: int,
        agent: PolicyAgent,
        target: nn.Module,
        optimiser: Adam,
    ) -> None:
        self.agent, self.target = agent, target.requires_grad_(False)
        share_image_scaling(target, agent.network)
        target.load_state_dict(agent.network.state_dict())
        self.layout = TransitionLayout(agent, settings.uses_hindsight(env_spec))
        self._results: list[Array] = []  # Of the updates that have yet to be reported.
        super().__init__(settings, seed, len(agent.group.seats), self.layout.dtype, optimiser)

    @abc.abstractmethod
    def update(self, batch: Transitions, count: int, lr: float) -> Array:
        """Take a gradient step on each of `count` equal parts of `batch`. Returns [step, metric].

        `count` is 1 unless `is_fused`.
        """

    @property
    def is_fused(self) -> bool:
        """Whether whole updates run in a kernel."""
        is_alone = self.replicas.count == 1  # A kernel cannot wait for the others' gradients.
        return self.agent.network.fused and not self.agent.network_memory and is_alone

    @property
    def max_updates_at_once(self) -> int:
        """How many minibatches are sampled together."""
        floats = self.settings.minibatch * max(self.agent.observations.features, 8)
        return max(_MAX_SAMPLED_FLOATS // floats, 1) if self.is_fused else 1

    def learn(self, experiences: Sequence[Episodes], steps: int) -> Lesson:
        self._make_due_updates()
        results, self._results = self._results, []
        pieces = Episodes.join(self.pooled(experiences))
        self.begin_iteration(steps, int(pieces.starts.sum()))
        self._store(pieces)

        count = sum(map(len, results))
        means = np.concatenate(results).mean(axis=0).tolist() if count else []
        metrics: dict[str, float | None] = dict.fromkeys(self.metric_names)
        metrics |= dict(zip(self.metric_names, means, strict=False))
        metrics |= {"lr": self.now(self.settings.lr), **self.own_metrics(), **self.replay_metrics()}
        return Lesson(count * self.replicas.share_of(self.settings.minibatch), count, metrics)

    def learn_ahead(self) -> None:
        """As in `LearnsAhead`."""
        if self.agent.network.device.type == "cpu":  # A device is driven from one thread.
            self._make_due_updates()

    def take_logged(self, rollouts: Iterator[Rollout]) -> None:
        """As in `TakesLoggedSteps`. They fill the buffer, but earn no updates."""
        for rollout in rollouts:
            self._store(self.layout.pieces_of(rollout))
        if self.replay.first > self.replay.task_start:
            log.warning(
                "The replay buffer holds only the last %s of the logged steps. Raise `replay_size` "
                "to keep them all.",
                f"{self.replay_steps:,}",
            )

    def own_metrics(self) -> dict[str, float | None]:
        """Any metrics that are no mean over updates."""
        return {}

    def now(self, schedule: Sequence[float]) -> float:
        """The present value of a setting that is a schedule."""
        return scheduled(schedule, self.steps, self.settings.schedule_steps)

    @property
    def value_unit(self) -> float:
        """The return that a network's output of 1 stands for."""
        return float(self.agent.returns.scale[0])

    def sampling(self) -> Sampling:
        """How transitions are made now."""
        settings = self.settings
        return Sampling(settings.gamma, settings.td_steps, self.value_unit, 0, settings.sequence)

    def update_target(self) -> None:
        with torch.no_grad():
            pairs = zip(self.target.parameters(), self.agent.network.parameters(), strict=True)
            for target, online in pairs:
                target.lerp_(online, 1 / self.settings.target_updates)

    def retune(self, settings: OwnSettings) -> None:
        rows = settings.replay_limits(self.row_dtype.itemsize)[1] * 2**20
        rows //= self.row_dtype.itemsize + OVERHEAD_BYTES
        needed = max(settings.replay_fill, settings.rollout + 1 + settings.frames)
        if rows < needed:
            raise UsageError(
                f"The replay buffer holds {rows:,.0f} steps, and needs room for {needed:,}. Raise "
                "`replay_size`, or lower `replay_fill` or `rollout`."
            )
        self.settings = settings
        for network in self.agent.network, self.target:
            allow_fusing(network, settings.fused)
            set_precision(network, settings.precision)
        self.threads = torch_threads_for(self.agent)

    @property
    def replay_steps(self) -> int:
        return self.replay.num_starts

    def weights(self) -> State:
        return self.agent.state()

    def state(self) -> State:
        # A new learner's target is left out, so that it is that of any agent that it starts from.
        return super().state() | {
            "target": saving.weights_of(self.target) if self.updates else None
        }

    def restore(self, weights: State, state: State) -> None:
        (own,) = restore_policies([self.agent], weights)
        saving.load_weights(self.target, state["target"] or own["weights"], None)
        self._results = []
        super().restore(weights, state)

    def summary(self) -> str:
        return summarise(self.agent.network, self.is_fused)

    def _make_due_updates(self) -> None:
        if self.settings.reward_weights != self._reward_weights:
            return  # The buffer is about to be emptied.
        lr = self.now(self.settings.lr)
        while count := min(self.updates_due, self.max_updates_at_once):
            size = count * self.replicas.share_of(self.settings.minibatch)
            generator = self.replicas.own_generator(self.generator)
            batch = sample_transitions(
                self.replay, self.layout, self.agent, size, self.sampling(), generator
            )
            self._results.append(self.update(batch, count, lr))
            self.count_updates(count)
        if self._results and not all(w.isfinite().all() for w in self.agent.network.parameters()):
            raise DivergedError("the network's output")

    def _store(self, pieces: Episodes) -> None:
        """Add `pieces` to the buffer, and update the statistics of observations and returns."""
        agent, rows, where = self.agent, pieces.rows, near_step(self.steps)
        decisions = np.flatnonzero(rows["decisions_left"])
        if not len(decisions):
            return
        given = clipped_rewards(rows["reward"][decisions], self.settings.max_reward)
        # A goal's reward is rare and large, and a clipped one would stay wrong in the buffer.
        is_final = rows["terminated"][decisions]
        usual = np.abs(given[~is_final]).max(initial=1)
        is_judged = ~is_final | (np.abs(given) > _MAX_FINAL_REWARD * usual)
        rewards = given.copy()
        rewards[is_judged] = self.outliers.clip_rewards(given[is_judged], where)
        rows["reward"][decisions] = rewards
        obs = self.layout.observations(rows, decisions)
        if self.layout.hindsight:
            rows["goal_rewards"] = clipped_rewards(rows["goal_rewards"], self.settings.max_reward)
            # An outlier would otherwise come back with each of its step's other goals.
            limits = np.where(rewards == given, np.inf, np.abs(rewards))[:, None]
            rows["goal_rewards"][decisions] = rows["goal_rewards"][decisions].clip(-limits, limits)
            obs[DESIRED][::2] = rows["goals"][decisions[::2], 0]  # The network sees those too.
        self.outliers.measure(agent.observations, obs, where)

        # The unit of values is the root mean square of the returns within pieces. No mean is taken
        # off, since the value after an episode's end must be 0 in any unit.
        decays = self.settings.gamma * (rows["decisions_left"][decisions] > 1)
        squares = np.square(discounted_sums(rewards, decays)).mean(keepdims=True)
        if self.layout.hindsight:  # For a long while, only the other goals may bring any reward.
            goal_squares = np.square(rows["goal_rewards"][decisions], dtype=float)
            squares = np.maximum(squares, goal_squares.mean())
        if squares[0] > 0 or agent.returns.count:  # Until there is a reward, any unit will do.
            moments = Moments(len(rewards), np.zeros(1), squares)
            agent.returns = moments if self.replay.awaits_new_task else agent.returns.merge(moments)
        self.replay.add(pieces, self.generator)
