"""What the trainer needs from an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

import torch

from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.actor import Actor, Context
from randori.envs.env import Env, EnvSpec

Experience = TypeVar("Experience")
Experience_contra = TypeVar("Experience_contra", contravariant=True)
OwnSettings = TypeVar("OwnSettings", bound=Settings)


@dataclass(frozen=True)
class Lesson:
    """What one call to a learner did."""

    trained_steps: int  # Decisions learned from, each counted once however many epochs saw it.
    updates: int  # Optimiser steps.
    metrics: dict[str, float | None]
    _: KW_ONLY
    # The metrics of each policy by its seats, if there are several.
    policies: dict[tuple[int, ...], dict[str, float | None]] = field(default_factory=dict)
    fields: State = field(default_factory=dict)  # More plain data for the result.
    early_seconds: float = 0.0  # Of learning that was done while the experience was collected.
    # A failure that left the learner whole. It is raised once the iteration can be saved.
    trouble: Exception | None = None


class Learner(Protocol[Experience_contra]):
    """Turns experience into weights. It writes no file and prints nothing."""

    @property
    def threads(self) -> int | None:
        """How many PyTorch threads suit it, or None for as many as PyTorch would use."""

    def learn(self, experiences: Sequence[Experience_contra], steps: int) -> Lesson:
        """Learn from new experience. Schedules follow `steps`, the run's count before it."""

    def retune(self, settings: Any) -> None:
        """Go on with these settings, none of whose `fixed` ones differ, or raise `UsageError`."""

    def weights(self) -> State:
        """The agent as it stands: what actors load, and what a checkpoint's agent is made from."""

    def state(self) -> State:
        """All the rest that it needs in order to go on."""

    def restore(self, weights: State, state: State) -> None:
        """Continue from `weights` and `state`."""

    def summary(self) -> str:
        """A few lines that describe its networks."""


@runtime_checkable
class HasActorTasks(Protocol):
    """A learner with work that its actors can do for it. They must be `RunsTasks`s."""

    def actor_tasks(self, count: int) -> Sequence[Any]:
        """Up to `count` errands, as plain data. Any of them may be late, or never come back."""


def finished(learner: object) -> str | None:
    """Why there is nothing left to learn, if `learner` has a `finished` that says so."""
    return getattr(learner, "finished", None)


def announce_new_task(learner: object) -> None:
    """Call `learner`'s `begin_task`, if it has one: its experience so far is of another task."""
    getattr(learner, "begin_task", lambda: None)()


@dataclass(frozen=True)
class Algorithm(Generic[OwnSettings, Experience]):
    """Settings, and the makers of a learner and of actors that agree on a kind of experience."""

    description: str
    settings: type[OwnSettings]
    learner: Callable[[EnvSpec, OwnSettings, int, torch.device], Learner[Experience]]  # int: seed
    actor: Callable[[Env, OwnSettings, Context], Actor[Experience]]
