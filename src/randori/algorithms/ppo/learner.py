"""PPO's learner."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from randori.algorithms.ppo.fused_objective import FusedGradient
from randori.algorithms.ppo.objective import Objective, Terms, add_gradient
from randori.algorithms.ppo.settings import PPOSettings
from randori.maths.statistics import whiten
from randori.nets.actor_critic import ActorCritic
from randori.toolkit import Batch, PolicyLearner, Rollout


class PPOLearner(PolicyLearner[PPOSettings]):
    """Makes several passes over each rollout."""

    def retune(self, settings: PPOSettings) -> None:
        super().retune(settings)
        network = self.agent.network
        self._add_gradient: Callable[[Batch, Objective], Terms] = (
            FusedGradient(network)
            if isinstance(network, ActorCritic) and network.fused
            else functools.partial(add_gradient, network)
        )

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings = self.settings
        batch, _ = self.prepare(rollout, settings.gae_lambda)
        batch = replace(batch, advantages=whiten(batch.advantages.astype(float)).astype(np.float32))
        goal = Objective(
            self.now(settings.clip), self.now(settings.entropy_bonus), settings.value_weight
        )
        epochs = (self.minibatches(batch, settings.minibatch) for _ in range(settings.epochs))
        terms: list[Terms] = []
        for minibatch in (each for epoch in epochs for each in epoch):
            terms.append(self._add_gradient(minibatch, goal))
            if len(terms) > 1 and settings.max_kl is not None and terms[-1].kl > settings.max_kl:
                break
            self.step()
        return {**Terms(*np.mean(terms, axis=0).tolist())._asdict(), "clip": goal.clip}
