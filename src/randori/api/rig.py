"""Builds a run's environment, actor and learner, and rebuilds them when its course changes."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from randori.api import environments
from randori.api.algorithms import find_algorithm
from randori.api.environments import EnvLike
from randori.api.examining import Evaluator, Examiner
from randori.api.players import Candidate
from randori.base.errors import UsageError
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs import spaces
from randori.envs.shape import Env, Layout
from randori.experience.actor import Context
from randori.experience.tally import Report
from randori.experience.watching import Measure
from randori.players.agent import Agent
from randori.players.squad import agent_from
from randori.runtime.source import LocalSource
from randori.storage.run import RunRecord
from randori.toolkit.squad import build_learner
from randori.training.course import Course


@dataclass(frozen=True)
class Task:
    """The environment and the functions that the user gave."""

    env: EnvLike
    env_args: Mapping[str, Any]
    measure: Measure | None
    evaluator: Evaluator | None
    opponent: Candidate | None
    untuned: bool = False  # Whether this is a new run with no preset.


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
        self._algorithm, device = find_algorithm(record.algorithm), _find_device(record.device)
        self._task = task
        self.env_args, self.env_changes = task.env_args, course.env_changes(base)
        with contextlib.ExitStack() as held:
            self._env = self._open(course.settings_over(base).envs, self.env_changes, held)
            self.base = _for_copies(base, self._env.copies, course, given)
            layout = self._env.layout
            if task.untuned and task.opponent is None and _is_contest(layout):
                defaults = {k: v for k, v in base.in_self_play.items() if k not in given}
                self.base = self.base.revised(defaults)
            self._examiner = Examiner(
                task.env, task.env_args, task.evaluator, record.seed, layout, record.trust_code
            )
            with _blaming("`eval_opponent`"):
                if (yardstick := self._examiner.opponent(self.base)) is not None:
                    self.base = self.base.revised({"eval_opponent": yardstick.lasting_name})
            self.settings = course.settings_over(self.base)
            self.source = LocalSource(self._actor(self._env, self.settings), record.seed)
            self.learner = build_learner(
                self._algorithm, layout, self.settings, record.seed, device
            )
            self._try_ahead(course)
            self._held = held.pop_all()

    def refit(self, settings: Settings, env_changes: State) -> None:
        old, env, actor = self.settings, self._env, None
        changed = {
            name for name in env_changes if self.env_changes.get(name, ...) != env_changes[name]
        }
        reopen = settings.envs != old.envs or not changed <= environments.adjustable(env)
        with contextlib.ExitStack() as held, contextlib.ExitStack() as undo:
            self.learner.retune(settings)
            undo.callback(self.learner.retune, old)
            if reopen:
                env = self._open_alike(settings.envs, env_changes, held)
                _require_copies(env, settings)
            if reopen or any(getattr(settings, n) != getattr(old, n) for n in settings.acting):
                actor = self._actor(env, settings)
            if changed and not reopen:
                environments.adjust(env, env_changes)
            undo.pop_all()
            if reopen:  # The old environment takes the new one's place, and is closed below.
                spent, self._held = self._held, held.pop_all()
                held.enter_context(spent)
            if actor is not None:
                self.source.replace(actor)
            self._env, self.settings, self.env_changes = env, settings, env_changes

    def agent(self) -> Agent:
        return agent_from(self.learner.weights(), trust_code=True)

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        return self._examiner.is_due(self.settings, result, report)

    def evaluate(self) -> State:
        return self._examiner.examine(self.agent(), self.settings, self.env_changes)

    def close(self) -> None:
        """Close the environment."""
        self._held.close()

    def _open(self, copies: int, changes: State, held: contextlib.ExitStack) -> Env:
        task = self._task
        return held.enter_context(environments.opened(task.env, copies, task.env_args, changes))

    def _actor(self, env: Env, settings: Settings) -> Any:
        opponent = self._task.opponent
        context = Context(self._task.measure, None if opponent is None else opponent.seat(env))
        return self._algorithm.actor(env, settings, context)

    def _open_alike(self, copies: int, changes: State, held: contextlib.ExitStack) -> Env:
        env = self._open(copies, changes, held)
        _require_same(env.layout, self._env.layout)
        return env

    def _try_ahead(self, course: Course) -> None:
        """Try all that the run will need later, so that a mistake shows now."""
        tried = [self.env_changes]

        def make(changes: State) -> None:
            if changes not in tried:
                tried.append(changes)
                with contextlib.ExitStack() as held:
                    self._open_alike(1, changes, held)

        later = [Course(stage) for stage in range(course.stage + 1, len(self.base.stages))]
        for each in [course, *later]:
            settings, changes = each.settings_over(self.base), each.env_changes(self.base)
            with _blaming(f"Stage {each.stage + 1}" if self.base.stages else None):
                self.learner.retune(settings)
                if settings.envs != self.settings.envs:
                    with contextlib.ExitStack() as held:
                        _require_copies(self._open(settings.envs, self.env_changes, held), settings)
                # Trying them on the instance that is in use would change it.
                live = changes.keys() <= environments.adjustable(self._env)
                if not (live and environments.is_built(self._task.env)):
                    make(changes)
                with _blaming("`eval_opponent`"):
                    self._examiner.rehearse(self._env, self.agent, settings)
                if settings.eval_steps is not None:
                    self._examiner.require_own_environments()
                    with _blaming("Evaluation"):
                        if not environments.is_built(self._task.env):
                            make(changes | settings.eval_env_args)
        self.learner.retune(self.settings)


@contextlib.contextmanager
def _blaming(name: str | None) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise (error if name is None else UsageError(f"{name}: {error}")) from None


def _is_contest(layout: Layout) -> bool:
    """Whether it looks like a board or card game. Nothing says for sure that seats are rivals."""
    return layout.seats > 1 and not layout.cooperative and all(g.masked for g in layout.groups)


def _require_copies(env: Env, settings: Settings) -> None:
    if env.copies != settings.envs:
        raise UsageError("`envs` cannot change: this environment fixes its own number of copies.")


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
