"""The public parts for writing an algorithm or a compiled environment. See docs/extending.md."""

from randori.base.kernels import kernel
from randori.base.settings import Settings
from randori.envs.compiled import CompiledEnv
from randori.experience.actor import Actor, Context, Fragment
from randori.experience.rollout import Rollout
from randori.experience.tally import Report
from randori.maths.streams import normal, uniform
from randori.toolkit.algorithm import Algorithm, Learner, Lesson
from randori.toolkit.batch import Batch
from randori.toolkit.policy import PolicyLearner, policy_actor
from randori.toolkit.policy_settings import PolicySettings

__all__ = [
    "Actor",
    "Algorithm",
    "Batch",
    "CompiledEnv",
    "Context",
    "Fragment",
    "Learner",
    "Lesson",
    "PolicyLearner",
    "PolicySettings",
    "Report",
    "Rollout",
    "Settings",
    "kernel",
    "normal",
    "policy_actor",
    "uniform",
]
