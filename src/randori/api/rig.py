"""Builds a run's environment, actor and learner, and rebuilds them when its course changes."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from randori.api import environments
from randori.api.algorithms import find_algorithm
from randori.api.environments import EnvLike
from randori.api.examining import Evaluator, Examiner
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs import spaces
from randori.envs.shape import Adjustable, Env, Layout
from randori.experience.watching import Measure
from randori.players.agent import Agent
from randori.runtime.source import LocalSource
from randori.storage.run import RunRecord
from randori.training.course import Course


@dataclass(frozen=True)
class Task:
    """The environment and the functions that the user gave."""

    env: EnvLike
    env_args: Mapping[str, Any]
    measure: Measure | None
    evaluator: Evaluator | None


class LocalRig:
    """A `Rig` in this process. `given` names the settings that the user chose. Close it."""

    def __init__(
        self,
        record: RunRecord,
        task: Task,
        base: Settings,
        given: Mapping[str, Any],
        course: Course,
    ) -> None:
        self._algorithm, self._device = (
            find_algorithm(record.algorithm),
            _find_device(record.device),
        )
        self._task, self._seed = task, record.seed
        self.env_args, self.env_changes = task.env_args, course.env_changes(base)
        with contextlib.ExitStack() as held:
            self._env = self._open(course.settings_over(base).envs, self.env_changes, held)
            self.base = _for_copies(base, self._env.copies, course, given)
            self.settings = course.settings_over(self.base)
            self._examiner = Examiner(task.env, task.env_args, task.evaluator, record.seed)
            self._try_ahead(course)
            self.source = LocalSource(self._actor(self._env, self.settings), record.seed)
            self.learner = self._learner(self.settings)
            self._held = held.pop_all()

    def refit(self, settings: Settings, env_changes: State) -> None:
        learner, env, actor = self.learner, self._env, None
        if settings != self.settings:
            learner = self._learner(settings)
            learner.restore(self.learner.weights(), self.learner.state())
        with contextlib.ExitStack() as held:
            reopen = settings.envs != self.settings.envs
            if env_changes != self.env_changes and not reopen:
                reopen = not (isinstance(env, Adjustable) and env.adjust(env_changes))
            if reopen:
                env = self._open(settings.envs, env_changes, held)
                _require_same(env.layout, self._env.layout)
                if env.copies != settings.envs:
                    raise UsageError("`envs` cannot change: the environment fixes its own copies.")
            if reopen or any(
                getattr(settings, n) != getattr(self.settings, n) for n in settings.acting
            ):
                actor = self._actor(env, settings)
            spent = contextlib.ExitStack()
            if reopen:
                spent, self._held = self._held, held.pop_all()
        if actor is not None:
            self.source.replace(actor)
        self.learner, self._env = learner, env
        self.settings, self.env_changes = settings, env_changes
        spent.close()

    def agent(self) -> Agent:
        return Agent.from_state(self.learner.weights(), trust_code=True)

    def evaluate(self) -> State:
        return self._examiner.examine(self.agent(), self.settings, self.env_changes)

    def close(self) -> None:
        """Close the environment."""
        self._held.close()

    def _open(self, copies: int, changes: State, held: contextlib.ExitStack) -> Env:
        task = self._task
        return held.enter_context(environments.opened(task.env, copies, task.env_args, changes))

    def _actor(self, env: Env, settings: Settings) -> Any:
        return self._algorithm.actor(env, settings, self._task.measure)

    def _learner(self, settings: Settings) -> Any:
        return self._algorithm.learner(self._env.layout, settings, self._seed, self._device)

    def _try_ahead(self, course: Course) -> None:
        """Make each environment that the run will need later, so that a mistake shows now."""
        wanted = {}
        if self.settings.eval_steps is not None:
            self._examiner.require_own_environments()
            wanted["Evaluation"] = self.env_changes | self.settings.eval_env_args
        if not environments.is_built(self._task.env):
            for stage in range(course.stage + 1, len(self.base.stages)):
                wanted[f"Stage {stage + 1}"] = Course(stage).env_changes(self.base)
        for name, changes in wanted.items():
            if changes != self.env_changes:
                try:
                    with contextlib.ExitStack() as held:
                        _require_same(self._open(1, changes, held).layout, self._env.layout)
                except UsageError as error:
                    raise UsageError(f"{name}: {error}") from None


def _for_copies(base: Settings, copies: int, course: Course, given: Mapping[str, Any]) -> Settings:
    """`base`, for an environment that may have fixed its own number of copies."""
    wanted = course.settings_over(base).envs
    if copies == wanted:
        return base
    if "envs" in given or wanted != base.envs:
        raise UsageError(
            f"`envs` is {wanted}, but this environment comes with {copies} copies. Leave `envs` "
            "out, or give a factory that makes one copy."
        )
    # Keep the size of a fragment, which the other settings were chosen for.
    rollout = given.get("rollout", -(-base.envs * base.rollout // copies))
    return base.revised({"envs": copies, "rollout": rollout})


def _require_same(new: Layout, old: Layout) -> None:
    alike = len(new.groups) == len(old.groups) and all(
        (a.seats, a.masked) == (b.seats, b.masked)
        and spaces.same_form(a.observation_space, b.observation_space)
        and spaces.same_values(a.action_space, b.action_space)
        for a, b in zip(new.groups, old.groups, strict=True)
    )
    if not alike:
        raise UsageError(
            "These arguments change the environment's spaces, and one agent must fit them all. "
            "Keep the spaces at their largest, and pad or mask what is not in use."
        )


def _find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each backend fails in its own way.
        reason = str(error).partition("\n")[0][:120]
        raise UsageError(f"The device {name!r} cannot be used ({reason}). Try cpu.") from None
    return device
