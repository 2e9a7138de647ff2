"""What every rig is made from, and what they all do alike."""

import abc
import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from randori.api import effects
from randori.api.algorithms import find_algorithm
from randori.api.environments import EnvLike
from randori.api.examining import Evaluator, Examiner
from randori.api.players import Candidate
from randori.base.conditions import Setup
from randori.base.memory import require_memory
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs import spaces
from randori.envs.shape import Layout
from randori.experience.tally import Report
from randori.experience.watching import Measure
from randori.league.population import Start
from randori.nets.network import find_device
from randori.players.agent import Agent
from randori.players.loading import agent_from
from randori.players.roster import Contest
from randori.runtime.placement import Placement
from randori.runtime.source import Source
from randori.storage.run import Run, RunRecord
from randori.toolkit.algorithm import Learner
from randori.toolkit.squad import build_learner
from randori.training.course import Course

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """The environment and the functions that the user gave."""

    env: EnvLike
    env_args: Mapping[str, Any]
    measure: Measure | None
    evaluator: Evaluator | None
    opponent: Candidate | None
    teachers: Mapping[str, Candidate] = field(default_factory=dict)
    untuned: bool = False  # Whether this is a new run with no preset.
    contest: Contest | None = None  # If it is for a league.
    tracked: bool = False


class Commission(NamedTuple):
    """All that a rig is made from."""

    record: RunRecord
    task: Task
    base: Settings  # The run's own, which a rig may complete.
    given: Mapping[str, Any]  # The settings that the user chose.
    course: Course
    placement: Placement


class BaseRig(abc.ABC):
    """A `Rig`, once a subclass has given it the attributes below. Close it."""

    base: Settings
    settings: Settings
    learner: Learner[Any]
    source: Source
    examiner: Examiner

    def __init__(self, commission: Commission) -> None:
        self._record, self._task = record, task = commission.record, commission.task
        self._algorithm, self._device = find_algorithm(record.algorithm), find_device(record.device)
        self.env_args = task.env_args
        self.env_changes = commission.course.env_changes(commission.base)
        self._held = contextlib.ExitStack()

    @abc.abstractmethod
    def refit(self, settings: Settings, env_changes: State) -> object:
        """As in `Rig`."""

    @property
    def threads(self) -> int | None:
        return self.learner.threads

    def start_as(self, start: Start) -> None:
        """Begin a new run with this agent's weights."""
        start.give_to(self.learner)

    def move_into(self, run: Run, resumed: bool) -> None:  # noqa: B027
        """Take up whatever it keeps in the run's folder itself."""

    def agent(self) -> Agent:
        return agent_from(self.learner.weights(), trust_code=True)

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        return self.examiner.is_due(self.settings, result, report)

    def evaluate(self) -> State:
        return self.examiner.examine(self.agent(), self.settings, self.env_changes)

    def conclude(self) -> None:  # noqa: B027
        """As in `Rig`."""

    def evaluation_conditions(self) -> State | None:
        if not hasattr(self, "examiner"):  # A server steps no environment.
            return None
        return self.examiner.conditions(self.settings, self.env_changes)

    @property
    def has_rivals(self) -> bool | None:
        if self._record.league:
            return True
        if self._record.data or self._task.opponent is not None or not hasattr(self, "examiner"):
            return False
        layout = self.examiner.layout
        if layout.seats == 1 or layout.is_one_team:
            return False
        return None

    def is_beaten_by(self, agent: State) -> bool:
        rival = agent_from(agent, trust_code=True)
        return self.examiner.loses_to(self.agent(), rival, self.settings, self.env_changes)

    def require_effect(self, course: Course, chosen: Mapping[str, Any]) -> None:
        effects.require_effect(self.base, course, chosen, self._setup)

    def close(self) -> None:
        """Close any environment, and end any other processes."""
        self._held.close()

    def _new_learner(self, layout: Layout, settings: Settings, seed: int) -> Learner[Any]:
        return build_learner(self._algorithm, layout, settings, seed, self._device)

    def _settle(self, layout: Layout, base: Settings, course: Course) -> None:
        """Take `base` as the run's own settings, and make an examiner for `layout`."""
        task, record = self._task, self._record
        unread = {p for group in layout.groups for p in spaces.left_out(group.observation_space)}
        if unread:
            log.warning(
                "The agent does not see %s: only Box, Discrete, MultiDiscrete and MultiBinary can "
                "be read. If the task depends on it, encode it as one of those.",
                ", ".join(f"observation{place}" for place in sorted(unread)),
            )
        self.examiner = Examiner(task.env, task.env_args, task.evaluator, layout, record.trust_code)
        self.base = self.examiner.with_lasting_opponent(base, course.stage)
        self.settings = course.settings_over(self.base)
        require_memory(*self.settings.memory_needs(layout))  # Before any actor is built.

    def _setup(self, settings: Settings) -> Setup:
        setup, examiner = self._setup_for(self.examiner.layout), self.examiner
        if settings.eval_steps is None:
            return setup._replace(has_eval_opponent=examiner.has_yardstick(settings))
        return setup._replace(has_eval_opponent=examiner.opponent(settings) is not None)

    def _setup_for(self, layout: Layout) -> Setup:
        return Setup(
            workers=self._record.workers,
            tracked=self._task.tracked,
            served=False,
            from_data=self._record.data is not None,
            has_metrics=self._task.measure is not None,
            has_images=effects.has_images(layout),
            has_continuous_actions=effects.has_continuous_actions(layout),
            has_eval_opponent=False,
            has_opponent=self._task.opponent is not None,
        )

    def _is_new_task(self, env_changes: State) -> bool:
        return {**self.env_args, **env_changes} != {**self.env_args, **self.env_changes}
