"""PPO's learner."""

from dataclasses import replace

import numpy as np

from randori.algorithms.ppo.settings import PPOSettings
from randori.maths.statistics import whiten
from randori.toolkit import Rollout
from randori.toolkit.clipped import ClippedLearner
from randori.toolkit.surrogate import Terms


class PPOLearner(ClippedLearner[PPOSettings]):
    """Makes several passes over each rollout."""

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings = self.settings
        batch, _ = self.prepare(rollout, settings.gae_lambda)
        batch = replace(batch, advantages=whiten(batch.advantages.astype(float)).astype(np.float32))
        goal = self.objective(self.now(settings.clip))
        epochs = (self.minibatches(batch, settings.minibatch) for _ in range(settings.epochs))
        terms: list[Terms] = []
        for minibatch in (each for epoch in epochs for each in epoch):
            terms.append(self.add_gradient(minibatch, goal))
            if len(terms) > 1 and settings.max_kl is not None and terms[-1].kl > settings.max_kl:
                break
            self.step()
        return {**self.mean_terms(terms), "clip": goal.clip}
