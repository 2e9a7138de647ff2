"""Behavioural cloning (Pomerleau, 1988), and distillation (Rusu et al., 2016).

Given data, raise the weighted likelihood of the recorded actions. Given a teacher, let the student
play, and draw it towards what the teacher would do in each state that it meets. The student then
learns to mend its own mistakes, as in DAgger (Ross et al., 2011).

Departures from the papers:
- A value is learned too, so that reinforcement learning can begin with a critic.
- The student always drives, and learns from its latest states only. None are aggregated.
"""

from typing import Any

import torch

from randori.algorithms.imitation.cloner import Cloner
from randori.algorithms.imitation.distiller import Distiller
from randori.algorithms.imitation.settings import ImitationSettings
from randori.envs.shape import Layout
from randori.toolkit import Algorithm, Learner, policy_actor


def _learner(
    layout: Layout, settings: ImitationSettings, seed: int, device: torch.device
) -> Learner[Any]:
    learner = (Cloner if settings.teacher is None else Distiller)(layout, settings, seed, device)
    learner.agent.cloned = True
    return learner


BC: Algorithm[ImitationSettings, Any] = Algorithm(
    "Behavioural cloning of --data, or distillation of a `teacher`.",
    ImitationSettings,
    _learner,
    policy_actor,
)
