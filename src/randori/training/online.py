"""The setup of a run that plays its own environment, in this process or on workers."""

import contextlib
import functools
import math
import weakref
from dataclasses import replace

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
from randori.learning.algorithm import OptionalSettings
from randori.nets.network import CPU
from randori.players.opponent_sampler import OpponentDistribution
from randori.registry import env_ids, environments
from randori.registry.algorithms import find_algorithm
from randori.training.curriculum import Curriculum
from randori.training.defaults import task_of
from randori.training.initial_data import give_initial_data
from randori.training.rollout_worker import RolloutWorker, WorkerSpec, WorkerUpdate, require_copies
from randori.training.setup import RunSpec, TrainingSetup
from randori.training.teams import teams_for


class OnlineSetup(TrainingSetup):
    """A learner, and actors that play the run's environment.

    With remote workers it still has a local `RolloutWorker`, which never plays. That one shows the
    spaces, and any mistake in a setting before it reaches the others.
    """

    source: LocalSource | RemoteSource

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        seed, self._remote_workers = spec.record.seed, spec.placement.workers
        self._evaluation_is_waiting = False
        self._last_evaluated_at = 0, 0  # Steps and episodes.
        if self._remote_workers:
            environments.require_factory(spec.worker.env)
        # Other machines may lack the environment variables that the arguments name.
        worker_spec = replace(spec.worker, env_args=resolve(self.env_args))

        with contextlib.ExitStack() as resources:
            env_stack = resources.enter_context(contextlib.ExitStack())
            asked = spec.curriculum.settings_over(spec.settings)
            env = worker_spec.open_env(asked, self.env_changes, env_stack)
            settings, env_spec = _fit_to_env(spec, env)
            if spec.kept is not None:
                in_league = spec.worker.match_spec is not None
                task = task_of(env, env_spec, spec.worker.opponent is not None, in_league)
                # An environment may fix its own number of copies.
                is_fixed = settings.envs != spec.settings.envs or environments.is_built(
                    spec.worker.env
                )
                kept = {*spec.kept, *(["envs", "rollout"] if is_fixed else [])}
                settings = self._with_defaults(spec, settings, settings.defaults_for(task), kept)
            self._finalise_settings(spec, settings, env_spec)
            if self.settings.envs != env.copies:  # The task has a default of its own.
                env_stack.close()
                env = worker_spec.open_env(self.settings, self.env_changes, env_stack)

            self.learner = self._new_learner(env_spec, self.settings, seed)
            if (match := worker_spec.match_spec) is not None:  # Its past selves are opponents too.
                largest = max(match.memory_size, self.agent().memory_size)
                worker_spec = replace(worker_spec, match_spec=match._replace(memory_size=largest))
            device = CPU if self._remote_workers else self.device
            worker = RolloutWorker(
                worker_spec, env, env_stack, self.settings, self.env_changes, device=device
            )
            resources.callback(worker.close)
            self._worker = worker
            self.periodic_evaluator = replace(self.periodic_evaluator, make_room=worker.make_room)
            self._check_stages(spec.curriculum)
            if spec.warm_start is not None:
                spec.warm_start.load_into(self.learner)
            if spec.record.initial_data is not None and spec.checkpoint is None:
                worker.make_room()
                give_initial_data(spec, self.settings, env_spec, self.learner)

            if self._remote_workers:
                worker.make_room()
                self.source = self._remote_source(worker_spec, spec.placement, seed)
                resources.callback(self.source.close)
            else:
                # A cycle of references would keep a native simulator alive until Python exits.
                reopen = functools.partial(OnlineSetup._reopen, weakref.proxy(self))
                self.source = LocalSource(worker.actor, seed, reopen)
            self._resources = resources.pop_all()

    @property
    def threads(self) -> int | None:
        if self._remote_workers and self.settings.may_lag and cluster.is_private():
            # Threads that share a core with a playing worker slow each other several times over.
            return self.learner.threads or max(cores() - self._remote_workers, 1)
        return self.learner.threads

    @property
    def env(self) -> Env:
        """The local worker's environment."""
        self._reopen()
        return self._worker.env

    @property
    def is_self_play(self) -> bool | None:
        env_spec = self.periodic_evaluator.env_spec
        if self._worker_spec.opponent is not None or env_spec.seats == 1 or env_spec.is_one_team:
            return False
        return None

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        """Whether to evaluate now. An evaluation that needs training's copy ends the episode in it.

        So that long episodes are still seen to their end, it then waits until one has ended since
        the last evaluation, or the steps have doubled.
        """
        self._evaluation_is_waiting |= super().evaluation_is_due(result, report)
        if not self._evaluation_is_waiting:
            return False
        steps, episodes = self._last_evaluated_at
        is_early = result["episodes"] == episodes and result["steps"] < 2 * steps
        if is_early and not self._remote_workers and self._worker.is_exclusive:
            return False
        self._evaluation_is_waiting = False
        self._last_evaluated_at = result["steps"], result["episodes"]
        return True

    def reconfigure(
        self, settings: Settings, env_changes: State, opponents: OpponentDistribution | None = None
    ) -> bool:
        """Put these in force, and say whether that ended the episodes in progress."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.learner.retune, self.settings)
            self._reconfigure_learner(settings)
            restart = self._worker.change(settings, env_changes, opponents)
            undo.pop_all()
        if isinstance(self.source, RemoteSource):
            self._worker.make_room()
            reweighted = settings.reward_weights != self.settings.reward_weights
            new_task = self._is_new_task(env_changes) or reweighted
            update = WorkerUpdate(settings.plain(), env_changes, opponents)
            self.source.reconfigure(update, restart, new_task)
            if isinstance(self.source, SyncSampler):
                self.source.patience = settings.straggler_seconds
        elif restart:
            self.source.replace(self._worker.actor)
        self.settings, self.env_changes = settings, env_changes
        return restart

    def check_settings(self, settings: Settings) -> None:
        """Raise `UsageError` unless the learner and an actor could take these `settings`."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.learner.retune, self.settings)
            self._reconfigure_learner(settings)
        if self._worker.acts_differently(settings):
            self._worker.check_actor(settings)

    def _reopen(self) -> None:
        """Open the copies again if they were closed to make room, and restore any episodes."""
        if self._worker.is_open:
            return
        self._worker.change(self.settings, self.env_changes)
        if isinstance(self.source, LocalSource):
            state = self.source.state()
            self.source.replace(self._worker.actor)
            self.source.restore(state)

    def _remote_source(self, spec: WorkerSpec, placement: Placement, seed: int) -> RemoteSource:
        settings = self.settings
        spec = replace(spec, env=env_ids.portable(spec.env))
        build = functools.partial(spec.build, settings.plain(), self.env_changes)
        agents = {name: teacher.agent for name, teacher in spec.teachers.items()}
        served = {name: each.state() for name, each in agents.items() if each and policies_of(each)}
        common = build, placement, seed, self.learner.weights(), served
        if settings.queue is not None:
            return AsyncSampler(settings.queue, *common)
        return SyncSampler(settings.straggler_seconds, *common)

    def _reconfigure_learner(self, settings: Settings) -> None:
        workers = self._remote_workers
        if workers and settings.queue != self.settings.queue:
            raise UsageError("`queue` cannot change while workers run. Resume the run with it.")
        largest = settings
        if workers > 1 and settings.queue is None and settings.straggler_seconds != 0:
            # A synchronous batch has a fragment from every worker.
            steps = max(settings.batch, workers * settings.envs * settings.rollout)
            largest = settings.revised({"batch": steps})
        require_memory(*largest.memory_needs(self.periodic_evaluator.env_spec))
        self.learner.retune(settings)

    def _check_stages(self, curriculum: Curriculum) -> None:
        """Try all that this stage and the later ones will need, so that a mistake shows now."""
        is_instance = environments.is_built(self._worker_spec.env)
        tried = [self.env_changes]

        def try_once(env_changes: State) -> None:
            if env_changes not in tried:
                tried.append(env_changes)
                self._try_opening(env_changes, copies=1)

        later = [Curriculum(stage) for stage in range(curriculum.stage + 1, len(self.base.stages))]
        for each in [curriculum, *later]:
            settings, env_changes = each.settings_over(self.base), each.env_changes(self.base)
            with error_context(f"Stage {each.stage + 1}" if self.base.stages else None):
                self.check_settings(settings)
                if settings.envs != self.settings.envs:
                    require_copies(self._try_opening(self.env_changes, settings.envs), settings)
                # Trying them on the instance that is in use would change it.
                adjustable = env_changes.keys() <= environments.adjustable(self._worker.env)
                if not (adjustable and is_instance):
                    try_once(env_changes)
                with error_context("`eval_opponent`"):
                    self.periodic_evaluator.check_players(self._worker.env, self.agent, settings)
                if settings.eval_video:  # One step shows whether it can be drawn.
                    brief = settings.revised({"eval_max_steps": 1})
                    self.periodic_evaluator.record_video(self.agent(), brief, env_changes)
                if settings.eval_steps is not None:
                    self.periodic_evaluator.require_own_environments()
                    if not is_instance:
                        with error_context("Evaluation"):
                            try_once(env_changes | settings.eval_env_args)

    def _try_opening(self, env_changes: State, copies: int) -> Env:
        """An environment with these arguments, which has been closed again."""
        settings = self.settings.revised({"envs": copies})
        with contextlib.ExitStack() as env_stack:
            env = self._worker.open_another(settings, env_changes, env_stack)
        if not self._worker.is_open:
            self._worker.change(self.settings, self.env_changes)
        return env


def _fit_to_env(spec: RunSpec, env: Env) -> tuple[Settings, EnvSpec]:
    """The run's settings with those that follow from `env`, and its spec with the run's teams."""
    settings, match_spec = _fit_to_copies(spec, env.copies), spec.worker.match_spec
    has_opponent = spec.worker.opponent is not None
    league_sides = None if match_spec is None else match_spec.sides
    is_for_teams = find_algorithm(spec.record.algorithm).is_for_teams
    if teams := teams_for(env, settings, is_for_teams, has_opponent, league_sides):
        settings = settings.parse(settings.plain() | {"teams": teams})
    return settings, teamed(env.layout, OptionalSettings.of(settings).teams)


def _fit_to_copies(spec: RunSpec, copies: int) -> Settings:
    """The run's settings, for an environment that may have fixed its own number of copies."""
    settings = spec.settings
    wanted = spec.curriculum.settings_over(settings).envs
    if copies == wanted:
        return settings
    is_limited = environments.known_limit(spec.worker.env, spec.worker.env_args) is not None
    if ("envs" in spec.given and not is_limited) or wanted != settings.envs:
        raise UsageError(
            f"`envs` is {wanted}, but this environment comes with {copies} copies. Leave `envs` "
            "out, or give a factory that makes one copy."
        )
    # Keep the size of a fragment, which the other settings were chosen for.
    rollout = spec.given.get("rollout", math.ceil(settings.envs * settings.rollout / copies))
    return settings.revised({"envs": copies, "rollout": rollout})
