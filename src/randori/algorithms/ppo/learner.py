"""PPO's learner."""

from dataclasses import replace
from typing import Any

import numpy as np

from randori.algorithms.ppo.settings import PPOSettings
from randori.toolkit import Batch, Rollout
from randori.toolkit.clipped import ClippedLearner


class PPOLearner(ClippedLearner[PPOSettings]):
    """Makes several passes over each rollout."""

    def improve(self, rollout: Rollout) -> dict[str, float]:
        batch, _ = self.prepare(rollout, self.settings.gae_lambda)
        return follow_ppo(self, batch)


def follow_ppo(learner: ClippedLearner[Any], batch: Batch) -> dict[str, float]:
    """Have `learner`, whose settings are PPO's, step through `batch`. Returns the metrics."""
    settings: PPOSettings = learner.settings
    advantages = batch.whitened(batch.advantages.astype(float))
    batch = replace(batch, advantages=advantages.astype(np.float32))
    goal = learner.objective(learner.now(settings.clip))
    terms = learner.take_epochs(batch, goal, settings.epochs, settings.minibatch, settings.max_kl)
    return {**learner.mean_terms(terms), "clip": goal.clip}
