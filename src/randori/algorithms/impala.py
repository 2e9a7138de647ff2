"""IMPALA (Espeholt et al., 2018): actors play on with whatever weights they last fetched.

So a fragment was played by an older policy than the one that learns from it. V-trace corrects for
that with truncated importance weights, in the values' targets and in the policy gradient. UPGO
(Vinyals et al., 2019) can be added.

Departures from the paper:
- The policy's loss has PPO's clip too, unless `clip` is none. Nothing in the paper's holds the
  learner near the actors, and with batches that suit a laptop it is unsteady even with one epoch.
- A batch gives several passes, each with fresh targets and in several gradient steps. A later step
  is weighted by how far the policy has moved since its targets were worked out.
- Adam replaces RMSProp, and advantages are whitened.
- Observations and returns are standardised, as in `ppo`.
"""

import math
from dataclasses import replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from randori.base.setting_types import (
    OR_NONE,
    Number,
    Positive,
    PositiveSchedule,
    QueueSize,
    Share,
    Whole,
)
from randori.base.types import Array
from randori.learning.ppo_epochs import ClippedLearner, ClippedSettings
from randori.maths.returns import upgo_returns, vtrace
from randori.toolkit import Algorithm, Batch, Rollout, policy_actor


class ImpalaSettings(ClippedSettings):
    """What IMPALA adds to the settings of any policy."""

    queue: QueueSize = ClippedSettings._with_default("queue", 2)
    epochs: Whole = Field(4, ge=1, le=1000, description="Passes, each with fresh targets.")
    minibatch: Whole = Field(128, ge=1, description="Decisions in one gradient step.")
    trace_lambda: Share = Field(0.95, description="Decay of V-trace's trace.")
    max_rho: Positive = Field(1.0, description="Truncate a step's importance weight to this.")
    max_c: Positive = Field(1.0, description="Truncate each weight in the trace to this.")
    upgo: Number = Field(0.0, ge=0, description="Weight of UPGO's advantage, beside V-trace's 1.")
    clip: Annotated[PositiveSchedule | None, OR_NONE] = Field(
        (0.2,),
        description="PPO's clip on the ratio to the actor's policy; none for the paper's loss.",
    )

    @model_validator(mode="after")
    def _truncations_agree(self) -> Self:
        if self.max_c > self.max_rho:
            raise ValueError("V-trace needs `max_c` to be at most `max_rho`. Change one of them.")
        return self

    def _infers_whole_batches(self) -> bool:
        return True


class ImpalaLearner(ClippedLearner[ImpalaSettings]):
    """Works out targets with the policy as it is now, and steps towards them."""

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings = self.settings
        clip = math.inf if settings.clip is None else self.now(settings.clip)
        goal = self.objective(clip)
        terms, truncated = [], []
        for _ in range(settings.epochs):
            batch, ratios = self._targets(rollout)
            truncated.append(np.mean(ratios > settings.max_rho * (1 + 1e-4)))
            terms.append(self.take_epochs(batch, goal, 1, settings.minibatch))
        means = self.mean_terms(np.concatenate(terms))
        return means | {"truncated_fraction": float(np.mean(truncated))}

    def _targets(self, rollout: Rollout) -> tuple[Batch, Array]:
        settings = self.settings
        batch = self._recorded(rollout)
        log_probs, values = self._reappraise(batch)
        ratios = np.exp(np.minimum(log_probs.astype(float) - rollout.log_probs, 50))
        if rollout.shown is not None:  # Such an action counts as a part of the environment.
            ratios[rollout.shown] = 1
        trajectories = self._trajectories(rollout, values)
        returns, advantages = vtrace(
            trajectories,
            ratios=ratios,
            max_rho=settings.max_rho,
            max_c=settings.max_c,
            trace_lambda=settings.trace_lambda,
        )
        if settings.upgo:
            advantages += settings.upgo * (upgo_returns(trajectories) - values)
        # The surrogate multiplies by a ratio of its own. With a clip that is to the actor's policy,
        # and only needs truncating. With none it is to the policy as it is now, so starts at 1.
        weights = np.minimum(1, settings.max_rho / np.maximum(ratios, 1e-30))
        if settings.clip is None:
            weights, batch = weights * ratios, replace(batch, log_probs=log_probs)
        advantages = batch.whitened(advantages) * weights
        return self._aimed(batch, advantages, returns, values), ratios


IMPALA = Algorithm(
    "Asynchronous actors, corrected by V-trace.", ImpalaSettings, ImpalaLearner, policy_actor
)
