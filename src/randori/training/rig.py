"""What the loop trains with."""

from collections.abc import Mapping
from typing import Any, Protocol

from randori.base.settings import Settings
from randori.base.types import State
from randori.experience.tally import Report
from randori.players.agent import Agent
from randori.runtime.source import Source
from randori.toolkit.algorithm import Learner
from randori.training.course import Course


class Rig(Protocol):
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

    def refit(self, settings: Settings, env_changes: State) -> object:
        """Go on with these, keeping all that has been learned. An error changes nothing."""

    def require_effect(self, course: Course, chosen: Mapping[str, Any]) -> None:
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
