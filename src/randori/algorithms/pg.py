"""Plain policy gradient (REINFORCE; Williams, 1992). Copy this file to start your own algorithm.

Raise the log-probability of each action in proportion to the return that followed it. Taking a
learned value away from that return leaves the gradient's mean alone, and cuts its noise.

Departures from the paper:
- Where a rollout or a time limit cuts an episode, a learned value stands in for the rest. So the
  value is learned even without `baseline`.
- A rollout gives several gradient steps unless `minibatch` holds it all, so the later ones are
  slightly off-policy. As is usual, late steps of an episode count as much as early ones.
- The weights are divided by their size, so that no setting depends on the rewards' scale.
"""

from dataclasses import replace

import numpy as np
from pydantic import Field

from randori.toolkit import Algorithm, PolicyLearner, PolicySettings, Rollout, policy_actor


class PGSettings(PolicySettings):
    """The settings. Each field becomes one, with its checks and its line in `randori list`."""

    baseline: bool = Field(
        True, description="Value baseline: subtract the learned value from each return."
    )
    minibatch: int = Field(256, ge=1, description="Minibatch size: samples per gradient step.")


class PGLearner(PolicyLearner[PGSettings]):
    """The learner, which makes one pass over each rollout."""

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings = self.settings
        batch, returns = self.prepare(rollout, gae_lambda=1)  # At 1, whole returns are used.
        weights = batch.advantages if settings.baseline else returns
        size = np.sqrt(np.mean(np.square(weights, dtype=float))) + 1e-12
        batch = replace(batch, advantages=(weights / size).astype(np.float32))

        terms = []
        for minibatch in self.minibatches(batch, settings.minibatch):
            scores = self.score(minibatch)
            policy_loss = -(scores.log_probs * scores.advantages).mean()
            value_loss = 0.5 * (scores.values - scores.targets).square().mean()
            entropy = scores.entropies.mean()
            bonus = self.now(settings.entropy_bonus) * entropy
            (policy_loss + settings.value_weight * value_loss - bonus).backward()
            self.step()
            terms.append([policy_loss.item(), value_loss.item(), entropy.item()])
        names = "policy_loss", "value_loss", "entropy"
        return dict(zip(names, np.mean(terms, axis=0).tolist(), strict=True))


PG = Algorithm(
    "Plain policy gradient, with an optional baseline.", PGSettings, PGLearner, policy_actor
)
