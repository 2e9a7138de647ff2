"""Distillation: learning from a teacher, in the states that the student reaches."""

import functools
from dataclasses import replace

import numpy as np
import torch

from randori.algorithms.bc.loss import ImitationMetrics, imitation_loss
from randori.algorithms.bc.settings import ImitationSettings
from randori.toolkit import (
    PolicyLearner,
    Rollout,
)

_GAE_LAMBDA = 0.95  # For the value's targets in distillation.


class DistillationLearner(PolicyLearner[ImitationSettings]):
    """The learner of what a teacher would do in the states that the student reaches.

    Every rollout is new, so each is first used for validation. The value is the student's.
    """

    def improve(self, rollout: Rollout) -> dict[str, float]:
        settings, network = self.settings, self.agent.network
        teacher_params = rollout.teacher_params
        assert teacher_params is not None
        batch = replace(
            self.prepare(rollout, _GAE_LAMBDA)[0],
            samples=network.head.mode(teacher_params, None),  # For the accuracy.
            advantages=np.ones(len(rollout), np.float32),
            teacher_params=teacher_params,
        )
        loss = functools.partial(
            imitation_loss,
            network,
            value_weight=settings.value_weight,
            entropy_bonus=self.now(settings.entropy_bonus),
        )
        validation, training = ImitationMetrics(), ImitationMetrics()
        with torch.no_grad():
            for minibatch in self.minibatches(batch, settings.minibatch):
                loss(minibatch, validation)
        for _ in range(settings.epochs):
            for minibatch in self.minibatches(batch, settings.minibatch):
                loss(minibatch, training).backward()
                self.step(settings.weight_decay)
        return training.means() | validation.validation_means()
