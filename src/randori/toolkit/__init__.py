"""The public parts for writing an algorithm or a compiled environment. See docs/extending.md."""

from randori.base.kernels import kernel
from randori.base.settings import Settings
from randori.buffers.rollout import Rollout
from randori.collect.actor import Actor, Context, Fragment
from randori.collect.episode_stats import Report
from randori.envs.compiled import CompiledEnv
from randori.learning.algorithm import Algorithm, Learner, Lesson
from randori.learning.batch import Batch
from randori.learning.on_policy import PolicyLearner, policy_actor
from randori.learning.settings import PolicySettings
from randori.maths.rng import normal, uniform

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
