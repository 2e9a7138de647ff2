"""The rig of a run that plays its own environment, here or on workers."""

import contextlib
import functools
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from randori.agents.multi_policy import policies_of
from randori.base.arguments import resolve
from randori.base.errors import UsageError, error_context
from randori.base.memory import require_memory
from randori.base.settings import Settings
from randori.base.threads import cores
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.collect.source import LocalSource
from randori.distributed import cluster
from randori.distributed.placement import Placement
from randori.distributed.samplers import AsyncSampler, RemoteSource, SyncSampler
from randori.envs.env import Env, EnvSpec
from randori.envs.teams import teamed
from randori.players.opponent_sampler import OpponentDistribution
from randori.registry import env_ids, environments
from randori.training.curriculum import Curriculum
from randori.training.rollout_worker import RolloutWorker, WorkerSpec, WorkerUpdate, require_copies
from randori.training.setup import BaseSetup, RunSpec
from randori.training.teams import teams_for


class OnlineSetup(BaseSetup):
    """Made from the names of an algorithm and an environment.

    With workers it still has a stand of its own, which never plays. That shows the spaces, and any
    mistake in a setting before it reaches them.
    """

    source: LocalSource | RemoteSource
    _is_due = False  # Whether an evaluation is waiting.
    _last_evaluated = 0, 0  # The steps and episodes at that time.

    def __init__(self, commission: RunSpec) -> None:
        super().__init__(commission)
        record, task, base, given, course, placement = commission
        self._workers = placement.workers
        if placement.workers:
            environments.require_factory(task.env)
        blueprint = WorkerSpec(
            algorithm=record.algorithm,
            env=task.env,
            env_args=resolve(task.env_args),  # Other machines may lack the variables.
            measure=task.measure,
            opponent=task.opponent,
            teachers=task.teachers,
            contest=task.contest,
        )
        with contextlib.ExitStack() as held:
            self._stand = stand = RolloutWorker(
                blueprint, course.settings_over(base), self.env_changes
            )
            held.callback(stand.close)
            is_limited = environments.known_limit(task.env, task.env_args) is not None
            base = _for_copies(base, stand.env.copies, course, given, is_limited)
            sides = task.contest and task.contest.sides
            if teams := teams_for(stand.env, base, task.opponent is not None, sides):
                base = base.parse(base.plain() | {"teams": teams})
            layout = teamed(stand.env.layout, getattr(base, "teams", None))
            if task.untuned and task.opponent is None and _is_contest(layout):
                defaults = {k: v for k, v in base.in_self_play.items() if k not in given}
                base = base.parse(base.plain() | defaults)
            self._settle(layout, base, course)
            self.periodic_evaluator = replace(self.periodic_evaluator, make_room=stand.make_room)
            stand.change(self.settings, self.env_changes)
            self.learner = self._new_learner(layout, self.settings, record.seed)
            self._try_ahead(course)
            if placement.workers:
                stand.make_room()
                self.source = self._remote_source(blueprint, placement, record.seed)
                held.callback(self.source.close)
            else:
                # A cycle of references would keep a native simulator alive until Python exits.
                reopen = functools.partial(OnlineSetup._reopen, weakref.proxy(self))
                self.source = LocalSource(stand.actor, record.seed, reopen)
            self._held = held.pop_all()

    @property
    def threads(self) -> int | None:
        if self._workers and self.settings.may_lag and cluster.is_private():
            # Threads that share a core with a playing worker slow each other several times over.
            return self.learner.threads or max(cores() - self._workers, 1)
        return self.learner.threads

    @property
    def env(self) -> Env:
        """The environment of its own stand."""
        self._reopen()
        return self._stand.env

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        """An evaluation that needs training's copy ends the episode in it.

        So that long episodes are still seen to their end, it then waits until one has ended since
        the last evaluation, or the steps have doubled.
        """
        self._is_due |= super().evaluation_is_due(result, report)
        if not self._is_due:
            return False
        steps, episodes = self._last_evaluated
        is_early = result["episodes"] == episodes and result["steps"] < 2 * steps
        if is_early and not self._workers and self._stand.takes_turns:
            return False
        self._is_due, self._last_evaluated = False, (result["steps"], result["episodes"])
        return True

    def reconfigure(
        self, settings: Settings, env_changes: State, cast: OpponentDistribution | None = None
    ) -> bool:
        with contextlib.ExitStack() as undo:
            undo.callback(self.learner.retune, self.settings)
            self._retune(settings)
            restart = self._stand.change(settings, env_changes, cast)
            undo.pop_all()
        if self._workers:
            self._stand.make_room()
        if isinstance(self.source, RemoteSource):
            reweighted = settings.reward_weights != self.settings.reward_weights
            new_task = self._is_new_task(env_changes) or reweighted
            self.source.reconfigure(
                WorkerUpdate(settings.plain(), env_changes, cast), restart, new_task
            )
            if isinstance(self.source, SyncSampler):
                self.source.patience = settings.straggler_seconds
        elif restart:
            self.source.replace(self._stand.actor)
        self.settings, self.env_changes = settings, env_changes
        return restart

    def try_out(self, settings: Settings) -> None:
        """Raise `UsageError` unless the learner and an actor could take these `settings`."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.learner.retune, self.settings)
            self._retune(settings)
        if any(getattr(settings, n) != getattr(self.settings, n) for n in settings.acting):
            self._stand.try_actor(settings)

    def _reopen(self) -> None:
        """Open the copies again if they have made room, and go on with any game that can be."""
        if self._stand.is_open:
            return
        self._stand.change(self.settings, self.env_changes)
        if isinstance(self.source, LocalSource):
            state = self.source.state()
            self.source.replace(self._stand.actor)
            self.source.restore(state)

    def _remote_source(
        self, blueprint: WorkerSpec, placement: Placement, seed: int
    ) -> RemoteSource:
        settings = self.settings
        blueprint = replace(blueprint, env=env_ids.portable(blueprint.env))
        build = functools.partial(blueprint.build, settings.plain(), self.env_changes)
        agents = {name: each.agent for name, each in blueprint.teachers.items()}
        served = {name: each.state() for name, each in agents.items() if each and policies_of(each)}
        common = build, placement, seed, self.learner.weights(), served
        if settings.queue is not None:
            return AsyncSampler(settings.queue, *common)
        return SyncSampler(settings.straggler_seconds, *common)

    def _retune(self, settings: Settings) -> None:
        if self._workers and settings.queue != self.settings.queue:
            raise UsageError("`queue` cannot change while workers run. Resume the run with it.")
        gathered = settings
        if self._workers > 1 and settings.queue is None and settings.straggler_seconds != 0:
            steps = max(settings.batch, self._workers * settings.envs * settings.rollout)
            gathered = settings.revised({"batch": steps})
        require_memory(*gathered.memory_needs(self.periodic_evaluator.layout))
        self.learner.retune(settings)

    def _try_ahead(self, course: Curriculum) -> None:
        """Try all that the run will need later, so that a mistake shows now."""
        tried = [self.env_changes]

        def make(changes: State, copies: int = 1) -> Env:
            with contextlib.ExitStack() as held:
                env = self._stand.open_alike(self.settings.revised({"envs": copies}), changes, held)
            if not self._stand.is_open:
                self._stand.change(self.settings, self.env_changes)
            return env

        def make_once(changes: State) -> None:
            if changes not in tried:
                tried.append(changes)
                make(changes)

        later = [Curriculum(stage) for stage in range(course.stage + 1, len(self.base.stages))]
        for each in [course, *later]:
            settings, changes = each.settings_over(self.base), each.env_changes(self.base)
            with error_context(f"Stage {each.stage + 1}" if self.base.stages else None):
                self.try_out(settings)
                if settings.envs != self.settings.envs:
                    require_copies(make(self.env_changes, settings.envs), settings)
                # Trying them on the instance that is in use would change it.
                live = changes.keys() <= environments.adjustable(self._stand.env)
                if not (live and environments.is_built(self._task.env)):
                    make_once(changes)
                with error_context("`eval_opponent`"):
                    self.periodic_evaluator.rehearse(self._stand.env, self.agent, settings)
                if settings.eval_steps is not None:
                    self.periodic_evaluator.require_own_environments()
                    with error_context("Evaluation"):
                        if not environments.is_built(self._task.env):
                            make_once(changes | settings.eval_env_args)


def _is_contest(layout: EnvSpec) -> bool:
    """Whether it looks like a board or card game. Nothing says for sure that seats are rivals."""
    return not layout.is_one_team and all(g.masked for g in layout.groups)


def _for_copies(
    base: Settings, copies: int, course: Curriculum, given: Mapping[str, Any], is_limited: bool
) -> Settings:
    """`base`, for an environment that may have fixed its own number of copies."""
    wanted = course.settings_over(base).envs
    if copies == wanted:
        return base
    if ("envs" in given and not is_limited) or wanted != base.envs:
        raise UsageError(
            f"`envs` is {wanted}, but this environment comes with {copies} copies. Leave `envs` "
            "out, or give a factory that makes one copy."
        )
    # Keep the size of a fragment, which the other settings were chosen for.
    rollout = given.get("rollout", -(-base.envs * base.rollout // copies))
    return base.revised({"envs": copies, "rollout": rollout})
