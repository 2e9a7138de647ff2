"""The setup of a league: its scheduler, and its workers in this process or on Ray."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from randori.agents.loading import agent_from
from randori.agents.mixture import Mixture
from randori.agents.multi_policy import policies_in
from randori.agents.player import NamedPlayer
from randori.base.errors import UsageError, error_context
from randori.base.settings import Settings
from randori.base.types import Array, State
from randori.collect.runner import EnvRunner
from randori.collect.source import WorkerStats
from randori.distributed.executors import LocalExecutor, RayExecutor
from randori.distributed.placement import Placement, device_under_ray
from randori.distributed.ray_actor import Heartbeat
from randori.envs.env import Env
from randori.envs.game_state import rules_of
from randori.evaluation.exploitability import NotExactError, exact_gains
from randori.league import final_ratings
from randori.league.defaults import league_defaults
from randori.league.lineage_config import LineageConfig, lineage_configs
from randori.league.pool import Pool
from randori.league.population import ExternalPlayer, LeagueFactories, Population, WarmStart
from randori.league.scheduler import LeagueScheduler, TaskSource
from randori.league.settings import LeagueSettings, for_algorithm
from randori.league.worker import EvalTask, LeagueWorker, TaskResult, TrainTask
from randori.learning.settings import PolicySettings
from randori.players.opponent_sampler import MatchSpec
from randori.registry import env_ids, environments
from randori.registry.algorithms import find_algorithm
from randori.registry.players import PlayerSpec, spec_of_agent
from randori.storage.run import MEMBERS, RunRecord
from randori.training.curriculum import Curriculum
from randori.training.online import OnlineSetup
from randori.training.rollout_worker import WorkerSpec
from randori.training.setup import NO_EVALUATION, OpenRun, RunSpec, TrainingSetup
from randori.training.teams import opposed_sides, side_names


class LeagueSetup(TrainingSetup):
    """A league, which the loop trains as one learner with one source.

    Lineages train in an ordinary `OnlineSetup`, so a learner on Ray can have workers of its own.
    The local one also checks settings, and plays the games for the final ratings.
    """

    base: LeagueSettings
    settings: LeagueSettings
    learner: LeagueScheduler
    source: TaskSource

    def __init__(self, spec: RunSpec, open_run: OpenRun) -> None:
        super().__init__(spec)
        self._outsiders = spec.outsiders
        self._roles: dict[str, str] = {}  # Of every lineage that has been checked.
        asked, curriculum = cast(LeagueSettings, spec.settings), spec.curriculum
        lineage_configs(curriculum.settings_over(asked))  # A mistake shows before anything opens.
        with environments.opened(spec.worker.env, 1, self.env_args, self.env_changes) as env:
            self._env_spec = env.layout
            self._sides = sides = opposed_sides(env, asked.sides, asked)
            match_spec = MatchSpec(sides, self._outsiders_memory_size(env))
        if spec.kept is not None:
            names = side_names(self._env_spec, sides) if isinstance(asked, PolicySettings) else []
            found = league_defaults(asked, spec.given, names)
            asked = self._with_defaults(spec, asked, found, spec.kept)
        learners = _learner_count(spec.placement, lineage_configs(curriculum.settings_over(asked)))
        local_spec = replace(
            spec,
            worker=replace(spec.worker, match_spec=match_spec),
            settings=asked.of_algorithm(),
            given=for_algorithm(spec.given),
            curriculum=replace(curriculum, settings=for_algorithm(curriculum.settings)),
            placement=spec.placement if learners == 1 else Placement(),
        )

        with contextlib.ExitStack() as resources:
            self._local = local = OnlineSetup(local_spec)
            resources.callback(local.close)
            self.periodic_evaluator = local.periodic_evaluator
            self.device, self._must_choose_device = local.device, False
            completed = asked.parse(asked.plain() | local.base.plain() | {"stages": asked.stages})
            self._task_defaults |= local._task_defaults
            self.base = self.periodic_evaluator.with_portable_opponent(completed, curriculum.stage)
            self.settings = curriculum.settings_over(self.base)
            self._check_settings(self.settings)
            for stage in range(curriculum.stage + 1, len(asked.stages)):
                with error_context(f"Stage {stage + 1}"):
                    self._check_settings(Curriculum(stage).settings_over(self.base))

            self._worker = LeagueWorker(local, sides)
            self._executor: LocalExecutor | RayExecutor = LocalExecutor(self._worker.do)
            if learners > 1:
                self._executor = self._ray_executor(local_spec.worker, spec.placement, learners)
                resources.callback(self._executor.close)

            self._folder = open_run(self).folder
            population = self._new_population(spec.warm_start)
            self.learner = LeagueScheduler(
                population, self.settings, self.env_changes, local.learner.summary()
            )
            self.source = TaskSource(self.learner, self._executor, self._worker_stats)
            if spec.checkpoint is None:  # Otherwise the loop restores it.
                population.configure(self.settings)
            self._resources = resources.pop_all()

    @property
    def threads(self) -> int | None:
        return self._local.threads

    @property
    def is_self_play(self) -> bool:
        return True

    def reconfigure(self, settings: Settings, env_changes: State) -> None:
        settings = cast(LeagueSettings, settings)
        self._check_settings(settings)
        self._worker.forget_loaded()
        self._local.reconfigure(settings.of_algorithm(), env_changes)
        self.learner.retune(settings)
        self.settings = settings
        self.env_changes = self.learner.env_changes = env_changes

    def after_fit(self) -> None:
        """Bring the ratings up to date, and choose the player that the run loads as."""
        standings = self.learner.population.standings
        if final_ratings.read(self._folder, standings) is None:
            rules = rules_of(self._local.env)
            has_pure_optimum = self._env_spec.hidden is False and rules and not rules.simultaneous
            measure = None if has_pure_optimum else self._exploitability
            ratings = self.learner.final_ratings(self._worker.do, measure)
            final_ratings.write(self._folder, standings, ratings)

    def _exploitability(self, shares: Array) -> float | None:
        """That of the mixture of players with these `shares`, if it is quick to find exactly."""
        population = self.learner.population
        specs = [cast(PlayerSpec, population.player(n)) for n in np.flatnonzero(shares).tolist()]
        agents = [each.agent for each in specs if each.agent and not each.agent.simulations]
        if len(agents) < len(specs):
            return None
        mixture = Mixture(agents, shares[shares > 0].tolist(), [each.greedy for each in specs])
        try:
            gains = exact_gains(self._local.env, NamedPlayer("agent", mixture), 0, is_quick=True)
        except NotExactError:
            return None
        return float(np.mean(gains))

    def _check_settings(self, settings: LeagueSettings) -> None:
        if settings.outsiders != self.base.outsiders:
            raise UsageError(
                "`outsiders` join at the start or on a resume, not in a stage. Set them at the "
                "top level."
            )
        for name, config in lineage_configs(settings).items():
            with error_context(f"The lineage {name}"):
                if self._roles.setdefault(name, config.options.role) != config.options.role:
                    raise UsageError("Its `role` cannot change. Add another lineage.")
                config.require_mutable()
                if config.options.side is not None:
                    self._require_own_policies(config.options.side)
                self._local.check_settings(config.settings.of_algorithm())

    def _require_own_policies(self, side: int) -> None:
        if side >= len(self._sides):
            raise UsageError(f"Its `side` must be from 0 to {len(self._sides) - 1}.")
        has_own = isinstance(self.settings, PolicySettings) and all(
            self._sides[:, policy["seats"]].any(axis=1).sum() == 1
            for policy in policies_in(self._local.learner.weights())
        )
        if not has_own:
            raise UsageError(
                "A `side` needs a policy of its own. Use `ppo`, `impala` or `mappo`, and where "
                "the sides have equal spaces, set `policies` = separate."
            )

    def _outsiders_memory_size(self, env: Env) -> int:
        """The largest hidden state of any outsider. Each is also checked in every seat."""
        outsiders = [outsider.seat(env) for outsider in self._outsiders.values()]
        for outsider in outsiders:
            EnvRunner(env, [outsider])
        return max((outsider.player.memory_size for outsider in outsiders), default=0)

    def _new_population(self, warm_start: WarmStart | None) -> Population:
        factories = LeagueFactories(self._init_agent, _load_player, self._outsider, self._script)
        pool = Pool(self._folder / MEMBERS, _load_player)
        pool.lost |= self.settings.outsiders.keys() - self._outsiders.keys()
        seed = self._record.seed
        return Population(self.settings, seed, factories, pool, warm_start, self._sides)

    def _init_agent(self, seed: int, warm_start: WarmStart | None) -> tuple[State, State]:
        learner = self._new_learner(self._env_spec, self.settings.of_algorithm(), seed)
        if warm_start is not None:
            warm_start.load_into(learner)
        return learner.weights(), learner.state()

    def _outsider(self, name: str) -> ExternalPlayer:
        if name not in self._outsiders:
            raise UsageError(f"The outsider {name} is missing. Give it again, or begin a new run.")
        outsider = self._outsiders[name]
        weights = None if outsider.agent is None else outsider.agent.state()
        return ExternalPlayer(outsider.portable_name, weights, outsider.greedy)

    def _script(self, name: str) -> PlayerSpec | None:
        outsider = self._outsiders.get(name)
        return outsider if outsider is not None and outsider.agent is None else None

    def _ray_executor(self, spec: WorkerSpec, placement: Placement, learners: int) -> RayExecutor:
        spec = replace(spec, env=env_ids.portable(environments.require_factory(spec.env)))
        whole, per_learner = placement.split_among_learners(
            learners, int(self.device.type == "cuda")
        )
        self._workers_per_learner = max(per_learner.workers, 1)
        values = for_algorithm(self.settings.plain()) | NO_EVALUATION
        scripts = [each for each in self._outsiders.values() if each.agent is None]
        device = device_under_ray(str(self.device), whole.learners[0].gpus)
        record = self._record.model_copy(update={"device": device})
        build = functools.partial(_RemoteWorker, record, spec, values, per_learner, scripts)
        return RayExecutor(build, whole)

    def _worker_stats(self, latest: WorkerStats) -> WorkerStats:
        if isinstance(self._executor, LocalExecutor):
            return self._local.source.worker_stats()
        actor_pool = self._executor.actor_pool
        healthy = len(actor_pool.ready) * self._workers_per_learner
        return latest._replace(healthy_workers=healthy, worker_restarts=actor_pool.restarts)


class _RemoteWorker:
    """A `LeagueWorker` in a process of its own. `scripts` are sent only so that their files are."""

    def __init__(
        self,
        record: RunRecord,
        worker_spec: WorkerSpec,
        values: State,
        placement: Placement,
        scripts: list[PlayerSpec],
        heartbeat: Heartbeat,
    ) -> None:
        assert worker_spec.match_spec is not None
        settings = find_algorithm(record.algorithm).settings.parse(values)
        spec = RunSpec(record=record, worker=worker_spec, settings=settings, placement=placement)
        self._setup = OnlineSetup(spec)
        self._heartbeat = heartbeat
        self._plays_here = not placement.workers  # Rollout workers have their own heartbeats.
        self._worker = LeagueWorker(self._setup, worker_spec.match_spec.sides, self._monitored)

    def do(self, task: TrainTask | EvalTask) -> TaskResult:
        return self._worker.do(task)

    def close(self) -> None:
        self._setup.close()

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[None]:
        self._heartbeat.watch(self._setup.env)
        with self._heartbeat.working(self._plays_here):
            yield


def _load_player(name: str, weights: State, greedy: bool) -> PlayerSpec:
    return replace(spec_of_agent(name, agent_from(weights, trust_code=True), name), greedy=greedy)


def _learner_count(placement: Placement, configs: Mapping[str, LineageConfig]) -> int:
    """The number of learners: by default, the most that the shares keep busy and workers suit."""
    shares = [each.options.share for each in configs.values() if each.options.share]
    workers, count = placement.workers, placement.options.learners
    if count is None:
        useful = int(sum(shares) / max(shares) + 1e-9)
        count = max(n for n in range(1, useful + 1) if n == 1 or (workers and workers % n == 0))
    if count > len(shares):
        raise UsageError(
            f"Each learner needs a lineage of its own, so `learners` may be {len(shares)} at most."
        )
    return count
