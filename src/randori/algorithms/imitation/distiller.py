"""Learns what a teacher would do in the states that the student reaches."""

from dataclasses import replace

import numpy as np
import torch

from randori.algorithms.imitation.loss import Scorecard
from randori.algorithms.imitation.settings import ImitationSettings
from randori.toolkit import PolicyLearner, Rollout

_GAE_LAMBDA = 0.95  # For the value's targets.


class Distiller(PolicyLearner[ImitationSettings]):
    """Every rollout is new, so each is first used for validation. The value is the student's."""

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings, network, odds = self.settings, self.agent.network, rollout.teacher_odds
        assert odds is not None
        batch = replace(
            self.prepare(rollout, _GAE_LAMBDA)[0],
            samples=network.head.likeliest(odds, None),
            advantages=np.ones(len(rollout), np.float32),
            teacher_odds=odds,
        )
        unseen, seen = Scorecard(network), Scorecard(network)
        weights = settings.value_weight, self.now(settings.entropy_bonus)
        with torch.no_grad():
            for minibatch in self.minibatches(batch, settings.minibatch):
                unseen.loss(minibatch, *weights)
        for _ in range(settings.epochs):
            for minibatch in self.minibatches(batch, settings.minibatch):
                seen.loss(minibatch, *weights).backward()
                self.step(settings.weight_decay)
        return seen.means() | unseen.as_validation()
