"""Behavioural cloning (Pomerleau, 1988), and distillation (Rusu et al., 2016).

Given data, raise the weighted likelihood of the recorded actions. Given a teacher, let the student
play, and draw it towards what the teacher would do in each state that it meets. The student then
learns to mend its own mistakes, as in DAgger (Ross et al., 2011).

Departures from the papers:
- A value is learned too, so that reinforcement learning can begin with a critic.
- The student always drives, and learns from its latest states only. None are aggregated.

Distillation is an on-policy algorithm with a teacher, so it needs no actor of its own, and has
workers and opponents.
"""

from typing import Any

import torch

from randori.algorithms.bc.cloning import BCLearner
from randori.algorithms.bc.distillation import DistillationLearner
from randori.algorithms.bc.settings import ImitationSettings
from randori.envs.env import EnvSpec
from randori.toolkit import Algorithm, Learner, policy_actor


def _learner(
    env_spec: EnvSpec, settings: ImitationSettings, seed: int, device: torch.device
) -> Learner[Any]:
    cls = BCLearner if settings.teacher is None else DistillationLearner
    learner = cls(env_spec, settings, seed, device)
    learner.agent.cloned = True
    return learner


BC: Algorithm[ImitationSettings, Any] = Algorithm(
    "Behavioural cloning of --data, or distillation of a `teacher`.",
    ImitationSettings,
    _learner,
    policy_actor,
    learns_from_data=True,
    can_join_league=False,
    is_data_parallel=True,
)
