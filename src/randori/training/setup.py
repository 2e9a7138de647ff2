"""What every rig is made from, and what they all do alike.

What the loop trains with.
"""

import abc
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from randori.agents.agent import Agent
from randori.agents.loading import agent_from
from randori.base.conditions import RunFacts
from randori.base.memory import require_memory
from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.collect.source import Source
from randori.collect.user_metrics import MetricsFn
from randori.distributed.placement import Placement
from randori.envs import spaces
from randori.envs.env import EnvSpec
from randori.league.population import WarmStart
from randori.learning.algorithm import Learner
from randori.learning.multi_policy import build_learner
from randori.nets.network import find_device
from randori.players.opponent_sampler import MatchSpec
from randori.registry.algorithms import find_algorithm
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerSpec
from randori.storage.run import Run, RunRecord
from randori.training import setting_effects
from randori.training.curriculum import Curriculum
from randori.training.periodic_evaluation import EvaluatorFn, PeriodicEvaluator


class TrainingSetup(Protocol):
    """A learner and a source of experience, which can be refitted between iterations."""

    base: Settings  # The run's own.
    env_args: Mapping[str, Any]  # The run's own.
    settings: Settings  # In force.
    env_changes: State  # In force, over `env_args`.

    @property
    def learner(self) -> Learner[Any]:
        """What learns from it all."""

    @property
    def source(self) -> Source:
        """Where its experience comes from."""

    @property
    def threads(self) -> int | None:
        """How many PyTorch threads to learn with, or None for as many as PyTorch would use."""

    def reconfigure(self, settings: Settings, env_changes: State) -> object:
        """Go on with these, keeping all that has been learned. An error changes nothing."""

    def require_effect(self, course: Curriculum, chosen: Mapping[str, Any]) -> None:
        """Refuse any of the `chosen` settings that would do nothing from `course` on."""

    def agent(self) -> Agent:
        """A copy of the agent as it is now."""

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        """Whether to evaluate after the iteration that gave these."""

    def evaluate(self) -> State:
        """Metrics of the agent, from environments and seeds that training never uses."""

    def conclude(self) -> None:
        """Do what is left once `fit` has met its limit and saved. Training must not need it."""

    def evaluation_conditions(self) -> State | None:
        """All that evaluations must share to be compared, or None if the run has none."""

    @property
    def has_rivals(self) -> bool | None:
        """Whether the agent plays on opposed sides at once, or None if only rewards can tell."""

    def is_beaten_by(self, agent: State) -> bool:
        """Whether a saved `agent` wins more games against the present one than it loses."""


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """The environment and the functions that the user gave."""

    env: EnvLike
    env_args: Mapping[str, Any]
    measure: MetricsFn | None
    evaluator: EvaluatorFn | None
    opponent: PlayerSpec | None
    teachers: Mapping[str, PlayerSpec] = field(default_factory=dict)
    untuned: bool = False  # Whether this is a new run with no preset.
    contest: MatchSpec | None = None  # If it is for a league.
    tracked: bool = False


class RunSpec(NamedTuple):
    """All that a rig is made from."""

    record: RunRecord
    task: Task
    base: Settings  # The run's own, which a rig may complete.
    given: Mapping[str, Any]  # The settings that the user chose.
    course: Curriculum
    placement: Placement


class BaseSetup(abc.ABC):
    """A `TrainingSetup`, once a subclass has given it the attributes below. Close it."""

    base: Settings
    settings: Settings
    learner: Learner[Any]
    source: Source
    periodic_evaluator: PeriodicEvaluator

    def __init__(self, commission: RunSpec) -> None:
        self._record, self._task = record, task = commission.record, commission.task
        self._algorithm, self._device = find_algorithm(record.algorithm), find_device(record.device)
        self.env_args = task.env_args
        self.env_changes = commission.course.env_changes(commission.base)
        self._held = contextlib.ExitStack()

    @abc.abstractmethod
    def reconfigure(self, settings: Settings, env_changes: State) -> object:
        """As in `TrainingSetup`."""

    @property
    def threads(self) -> int | None:
        return self.learner.threads

    def warm_start(self, start: WarmStart) -> None:
        """Begin a new run with this agent's weights."""
        start.give_to(self.learner)

    def attach_to_run(self, run: Run, resumed: bool) -> None:  # noqa: B027
        """Take up whatever it keeps in the run's folder itself."""

    def agent(self) -> Agent:
        return agent_from(self.learner.weights(), trust_code=True)

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        return self.periodic_evaluator.is_due(self.settings, result, report)

    def evaluate(self) -> State:
        return self.periodic_evaluator.examine(self.agent(), self.settings, self.env_changes)

    def conclude(self) -> None:  # noqa: B027
        """As in `TrainingSetup`."""

    def evaluation_conditions(self) -> State | None:
        if not hasattr(self, "periodic_evaluator"):  # A server steps no environment.
            return None
        return self.periodic_evaluator.conditions(self.settings, self.env_changes)

    @property
    def has_rivals(self) -> bool | None:
        if self._record.league:
            return True
        if (
            self._record.data
            or self._task.opponent is not None
            or not hasattr(self, "periodic_evaluator")
        ):
            return False
        layout = self.periodic_evaluator.layout
        if layout.seats == 1 or layout.is_one_team:
            return False
        return None

    def is_beaten_by(self, agent: State) -> bool:
        rival = agent_from(agent, trust_code=True)
        return self.periodic_evaluator.loses_to(
            self.agent(), rival, self.settings, self.env_changes
        )

    def require_effect(self, course: Curriculum, chosen: Mapping[str, Any]) -> None:
        setting_effects.require_effect(self.base, course, chosen, self._setup)

    def close(self) -> None:
        """Close any environment, and end any other processes."""
        self._held.close()

    def _new_learner(self, layout: EnvSpec, settings: Settings, seed: int) -> Learner[Any]:
        return build_learner(self._algorithm, layout, settings, seed, self._device)

    def _settle(self, layout: EnvSpec, base: Settings, course: Curriculum) -> None:
        """Take `base` as the run's own settings, and make an examiner for `layout`."""
        task, record = self._task, self._record
        unread = {p for group in layout.groups for p in spaces.left_out(group.observation_space)}
        if unread:
            log.warning(
                "The agent does not see %s: only Box, Discrete, MultiDiscrete and MultiBinary can "
                "be read. If the task depends on it, encode it as one of those.",
                ", ".join(f"observation{place}" for place in sorted(unread)),
            )
        self.periodic_evaluator = PeriodicEvaluator(
            task.env, task.env_args, task.evaluator, layout, record.trust_code
        )
        self.base = self.periodic_evaluator.with_lasting_opponent(base, course.stage)
        self.settings = course.settings_over(self.base)
        require_memory(*self.settings.memory_needs(layout))  # Before any actor is built.

    def _setup(self, settings: Settings) -> RunFacts:
        setup, periodic_evaluator = (
            self._setup_for(self.periodic_evaluator.layout),
            self.periodic_evaluator,
        )
        if settings.eval_steps is None:
            return setup._replace(has_eval_opponent=periodic_evaluator.has_eval_opponent(settings))
        return setup._replace(has_eval_opponent=periodic_evaluator.opponent(settings) is not None)

    def _setup_for(self, layout: EnvSpec) -> RunFacts:
        return RunFacts(
            workers=self._record.workers,
            tracked=self._task.tracked,
            served=False,
            from_data=self._record.data is not None,
            has_metrics=self._task.measure is not None,
            has_images=setting_effects.has_images(layout),
            has_continuous_actions=setting_effects.has_continuous_actions(layout),
            has_eval_opponent=False,
            has_opponent=self._task.opponent is not None,
        )

    def _is_new_task(self, env_changes: State) -> bool:
        return {**self.env_args, **env_changes} != {**self.env_args, **self.env_changes}
