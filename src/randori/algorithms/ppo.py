"""Proximal policy optimisation (Schulman et al., 2017).

Collect a rollout, estimate each decision's advantage, and take a few epochs of gradient steps on
an objective that stops rewarding a change in an action's probability beyond a clipped ratio.

Departures from the paper:
- Observations are standardised by running moments.
- The value network learns standardised returns, so no setting depends on the rewards' scale.
- Advantages are whitened over the whole batch, and the gradient's norm is clipped.
- Output layers start at zero.
- The epochs can stop early on a KL limit.

PPO's settings.

PPO's learner.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from randori.base.setting_types import PositiveOrNone, PositiveSchedule, Share, Whole
from randori.learning.ppo_epochs import ClippedLearner, ClippedSettings
from randori.toolkit import Algorithm, Batch, Rollout, policy_actor


class PPOSettings(ClippedSettings):
    """What PPO adds to the settings of any policy."""

    epochs: Whole = Field(8, ge=1, le=1000, description="Passes over each batch.")
    minibatch: Whole = Field(256, ge=1, description="Decisions in one gradient step.")
    gae_lambda: Share = Field(0.95, description="Decay of the advantage estimate's trace.")
    clip: PositiveSchedule = Field(
        (0.2,), description="How far a probability ratio may gain from leaving 1; a schedule."
    )
    max_kl: PositiveOrNone = Field(
        None, description="End an iteration's epochs once a minibatch's KL is above this."
    )

    @classmethod
    def after_a_clone(cls, preset: Mapping[str, Any]) -> dict[str, Any]:
        """A preset's small batches and large steps would undo a skill that is already there."""
        most = cls.model_fields["lr"].default[0]
        rates = cls.parse({k: v for k, v in preset.items() if k == "lr"}).lr
        gentle = {"batch": 2048, "entropy_bonus": 0}
        return gentle | super().after_a_clone(preset) | {"lr": [min(r, most) for r in rates]}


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


PPO = Algorithm(
    "Proximal policy optimisation.",
    PPOSettings,
    PPOLearner,
    policy_actor,
)
