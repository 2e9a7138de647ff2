"""The specification of a run, and the base class of the setups that are built from one.

| Setup | Its experience comes from |
|---|---|
| `OnlineSetup` | The run's environment, in this process or on workers |
| `OfflineSetup` | Recorded play |
| `DataParallelSetup` | Learner processes, each with one of those two |
| `LeagueSetup` | League workers, each with an `OnlineSetup` of its own |
| `serving`'s `ExternalEnvSetup` | A server's clients |
"""

import abc
import contextlib
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

from randori.agents.agent import Agent
from randori.agents.loading import agent_from
from randori.base.conditions import RunFacts
from randori.base.memory import require_memory
from randori.base.settings import Settings
from randori.base.task import Defaults
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.collect.source import Source
from randori.datasets.step_files import Data
from randori.distributed.placement import Placement
from randori.envs import spaces
from randori.envs.env import EnvSpec
from randori.league.population import WarmStart
from randori.learning.algorithm import Learner
from randori.learning.multi_policy import build_learner
from randori.nets.network import CPU, any_accelerator, find_device
from randori.registry.algorithms import find_algorithm
from randori.registry.players import PlayerSpec
from randori.storage.checkpoints import Checkpoint
from randori.storage.run import Run, RunRecord
from randori.training import setting_effects
from randori.training.curriculum import AnySettings, Curriculum
from randori.training.defaults import with_defaults
from randori.training.periodic_evaluation import EvaluatorFn, PeriodicEvaluator
from randori.training.rollout_worker import WorkerSpec

if TYPE_CHECKING:
    from randori.training.callbacks import Callback

# The settings of a setup that only trains, for another that evaluates and follows the stages.
NO_EVALUATION: State = {"eval_opponent": None, "eval_steps": None, "stages": []}

log = logging.getLogger(__name__)


class StoredRun(NamedTuple):
    """A run that is being resumed, as it was found."""

    run: Run
    record: RunRecord
    checkpoint: Checkpoint | None  # None if it ended before its first one.


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """Everything that a run is built from, whether it is new or resumed."""

    record: RunRecord  # What run.json will hold. The builder completes it.
    worker: WorkerSpec  # The environment and its other players: the part that workers are sent.
    settings: Settings  # Before any stage's. A setup may complete them from the environment.
    placement: Placement
    curriculum: Curriculum = field(default_factory=Curriculum)

    given: Mapping[str, Any] = field(default_factory=dict)  # Settings that a setup must not fill.
    chosen: Mapping[str, Any] = field(default_factory=dict)  # Settings that must have an effect.
    # The other settings that a task's defaults must leave alone. None if it is to have no defaults.
    kept: Collection[str] | None = None
    warm_start: WarmStart | None = None
    outsiders: Mapping[str, PlayerSpec] = field(default_factory=dict)  # A league's, by name.

    evaluator: EvaluatorFn | None = None
    callback: "Callback | None" = None
    trackers: Mapping[str, object] = field(default_factory=dict)

    overwrite: bool = False  # Whether a run that is at `out` may be replaced.
    data: Data | None = None  # In place of what the record names.
    out: str | os.PathLike[str] | None = None  # A new run's folder. None gives a numbered one.
    stored: StoredRun | None = None  # None for a new run.

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint to continue from, if there is one."""
        return None if self.stored is None else self.stored.checkpoint


# Gives the run's folder to a setup whose settings are final. A new run's folder is created only
# then, so that a mistake in the command leaves nothing behind.
OpenRun: TypeAlias = Callable[["TrainingSetup"], Run]


class TrainingSetup(abc.ABC):
    """A learner, its source of experience and its evaluation, as the loop uses them. Close it.

    A subclass's constructor sets the attributes below.
    """

    base: Settings  # The run's own settings, before any stage's or callback's changes.
    settings: Settings  # The settings in force.
    learner: Learner[Any]
    source: Source
    periodic_evaluator: PeriodicEvaluator

    def __init__(self, spec: RunSpec) -> None:
        # The spec itself is not kept, since it holds a whole checkpoint.
        self._record, self._worker_spec = spec.record, spec.worker
        self._is_tracked = bool(spec.trackers)
        self._algorithm = find_algorithm(spec.record.algorithm)
        self._must_choose_device = spec.record.device == "auto"
        self.device = CPU if self._must_choose_device else find_device(spec.record.device)
        self._resources = contextlib.ExitStack()
        self._task_defaults: State = {}  # Whether or not they are in force.
        # Where the run is recorded as being placed. None leaves the record as it is.
        self.placement: Placement | None = spec.placement
        self.env_args = spec.worker.env_args  # The run's own.
        self.env_changes = spec.curriculum.env_changes(spec.settings)  # In force, over those.

    @property
    def threads(self) -> int | None:
        """The number of PyTorch threads to learn with, or None for PyTorch's default."""
        return self.learner.threads

    def agent(self) -> Agent:
        """A copy of the agent as it is now."""
        return agent_from(self.learner.weights(), trust_code=True)

    @abc.abstractmethod
    def reconfigure(self, settings: Settings, env_changes: State) -> object:
        """Put these in force, keeping all that has been learned. An error changes nothing."""

    def require_effect(self, curriculum: Curriculum, chosen: Mapping[str, Any]) -> None:
        """Refuse any of the `chosen` settings that would do nothing from `curriculum` on."""
        chosen = {name: v for name, v in chosen.items() if v != self._task_defaults.get(name, ...)}
        setting_effects.require_effect(self.base, curriculum, chosen, self._run_facts)

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        """Whether to evaluate after the iteration that gave `result` and `report`."""
        return self.periodic_evaluator.is_due(self.settings, result, report)

    def evaluate(self) -> State:
        """The agent's metrics, from environments and seeds that training never uses."""
        return self.periodic_evaluator.evaluate(self.agent(), self.settings, self.env_changes)

    def evaluation_conditions(self) -> State | None:
        """All that evaluations must share to be compared, or None if the run has none."""
        return self.periodic_evaluator.conditions(self.settings, self.env_changes)

    @property
    def is_self_play(self) -> bool | None:
        """Whether the agent plays on opposed sides at once, or None if only rewards can tell."""
        return False

    def is_beaten_by(self, weights: State) -> bool:
        """Whether the agent with these `weights` wins more games against this one than it loses."""
        other = agent_from(weights, trust_code=True)
        return self.periodic_evaluator.loses_to(
            self.agent(), other, self.settings, self.env_changes
        )

    def after_fit(self) -> None:  # noqa: B027
        """Do what is left once `fit` has met its limit and saved. Training must not need it."""

    def close(self) -> None:
        """Close any environment, and end any other processes."""
        self._resources.close()

    def _finalise_settings(self, spec: RunSpec, settings: Settings, env_spec: EnvSpec) -> None:
        """Take `settings` as the run's own, and make the evaluator."""
        _warn_of_unread_observations(env_spec)
        self.periodic_evaluator = PeriodicEvaluator(
            spec.worker.env, self.env_args, spec.evaluator, env_spec, spec.record.trust_code
        )
        self.base = self.periodic_evaluator.with_portable_opponent(settings, spec.curriculum.stage)
        self.settings = spec.curriculum.settings_over(self.base)
        require_memory(*self.settings.memory_needs(env_spec))  # Before any actor is built.

    def _with_defaults(
        self,
        spec: RunSpec,
        settings: AnySettings,
        defaults: Iterable[Defaults],
        kept: Collection[str],
    ) -> AnySettings:
        """`settings` with the `defaults` that suit the task, which are recorded."""
        found = list(defaults)
        settings, used = with_defaults(settings, found, spec.given, kept)
        spec.record.defaults += [each._asdict() for each in used]
        self._task_defaults |= json.loads(
            json.dumps({k: v for d in found for k, v in d.values.items()})
        )
        return settings

    def _new_learner(self, env_spec: EnvSpec, settings: Settings, seed: int) -> Learner[Any]:
        if self._must_choose_device:
            self._must_choose_device = False
            is_local = self.placement is not None and not self.placement.workers
            plays_tensors = env_spec.is_tensor_env and self._algorithm.has_dense_actor and is_local
            self.device = _choose_device(self._new_learner(env_spec, settings, seed), plays_tensors)
        return build_learner(self._algorithm, env_spec, settings, seed, self.device)

    def _run_facts(self, settings: Settings) -> RunFacts:
        """The facts about this run on which the effect of a setting can depend."""
        evaluator = self.periodic_evaluator
        if settings.eval_steps is None:
            has_eval_opponent = evaluator.has_eval_opponent(settings)
        else:
            has_eval_opponent = evaluator.opponent(settings) is not None
        return self._facts_of(evaluator.env_spec)._replace(has_eval_opponent=has_eval_opponent)

    def _facts_of(self, env_spec: EnvSpec) -> RunFacts:
        return RunFacts(
            workers=self._record.workers,
            tracked=self._is_tracked,
            served=False,
            from_data=self._record.data is not None,
            has_metrics=self._worker_spec.metrics_fn is not None,
            has_images=setting_effects.has_images(env_spec),
            has_continuous_actions=setting_effects.has_continuous_actions(env_spec),
            has_eval_opponent=False,
            has_opponent=self._worker_spec.opponent is not None,
        )

    def _is_new_task(self, env_changes: State) -> bool:
        return {**self.env_args, **env_changes} != {**self.env_args, **self.env_changes}


def _choose_device(on_cpu: Learner[Any], plays_tensors: bool) -> torch.device:
    """The device for `--device auto`, given a learner that was built on the CPU."""
    accelerator = any_accelerator()
    if accelerator is None:
        device, reason = CPU, "PyTorch finds no accelerator"
    elif plays_tensors:
        device, reason = accelerator, "the environment is made of tensors"
    elif on_cpu.threads == 1:  # As for every network that runs on the compiled kernels.
        device, reason = CPU, "a network of this size is faster there"
    else:
        device, reason = accelerator, "the network is large"
    log.warning("The device is %s, since %s.", device.type, reason)
    return device


def _warn_of_unread_observations(env_spec: EnvSpec) -> None:
    unread = {path for each in env_spec.groups for path in spaces.left_out(each.observation_space)}
    if unread:
        log.warning(
            "The agent does not see %s: only Box, Discrete, MultiDiscrete and MultiBinary can "
            "be read. If the task depends on it, encode it as one of those.",
            ", ".join(f"observation{path}" for path in sorted(unread)),
        )
