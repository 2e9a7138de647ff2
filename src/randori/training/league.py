"""Builds a league from a run's names: its schedule, and its coaches here or on Ray."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

from randori.agents.loading import agent_from
from randori.base.errors import UsageError, error_context
from randori.base.settings import Settings
from randori.base.types import State
from randori.collect.runner import EnvRunner
from randori.collect.source import WorkerStats
from randori.distributed.executors import LocalExecutor, RayExecutor
from randori.distributed.placement import Placement
from randori.distributed.ray_actor import Heartbeat
from randori.envs.env import Env
from randori.league import final_ratings
from randori.league.lineage_config import LineageConfig, lineage_configs
from randori.league.pool import Pool
from randori.league.population import ExternalPlayer, LeagueFactories, Population, WarmStart
from randori.league.scheduler import LeagueScheduler, TaskSource
from randori.league.settings import LeagueSettings, for_algorithm
from randori.league.worker import EvalTask, LeagueWorker, TaskResult, TrainTask
from randori.players.opponent_sampler import MatchSpec
from randori.registry import env_ids, environments
from randori.registry.algorithms import find_algorithm
from randori.registry.players import PlayerSpec, of_agent
from randori.storage.run import MEMBERS, Run, RunRecord
from randori.training.curriculum import Curriculum
from randori.training.online import OnlineSetup
from randori.training.setup import BaseSetup, RunSpec, Task
from randori.training.teams import opposed_sides

_UNEXAMINED: State = {"eval_opponent": None, "eval_steps": None, "stages": []}


class LeagueSetup(BaseSetup):
    """Its learner is a league. `guests` are its outsiders, by their names in the league."""

    learner: LeagueScheduler
    source: TaskSource
    _start: WarmStart | None = None

    def __init__(self, commission: RunSpec, guests: Mapping[str, PlayerSpec]) -> None:
        super().__init__(commission)
        record, task, base, given, course, placement = commission
        self._guests = guests
        league = cast(LeagueSettings, base)
        count = _learners(
            placement, lineage_configs(cast(LeagueSettings, course.settings_over(base)))
        )
        with environments.opened(task.env, 1, task.env_args, self.env_changes) as env:
            self._layout, sides = env.layout, opposed_sides(env, league.sides, league)
            self._contest = MatchSpec(sides, self._largest_memory(env, league))
        task = replace(task, contest=self._contest)
        own = league.of_algorithm(), for_algorithm(given)
        own_course = replace(course, settings=for_algorithm(course.settings))
        with contextlib.ExitStack() as held:
            here = placement if count == 1 else Placement()
            self._bench = bench = OnlineSetup(RunSpec(record, task, *own, own_course, here))
            held.callback(bench.close)
            whole = base.parse(base.plain() | bench.base.plain() | {"stages": base.stages})
            self.base = bench.periodic_evaluator.with_lasting_opponent(whole, course.stage)
            self.settings = course.settings_over(self.base)
            self.periodic_evaluator = bench.periodic_evaluator
            self._roles: dict[str, str] = {}
            self._try_out(self.settings)
            for stage in range(course.stage + 1, len(base.stages)):
                with error_context(f"Stage {stage + 1}"):
                    self._try_out(Curriculum(stage).settings_over(self.base))
            self._coach = LeagueWorker(bench, sides)
            self._staff: LocalExecutor | RayExecutor = LocalExecutor(self._coach.do)
            if count > 1:
                self._staff = self._hire(task, placement, count)
                held.callback(self._staff.close)
            self._held = held.pop_all()

    @property
    def threads(self) -> int | None:
        return self._bench.threads

    def warm_start(self, start: WarmStart) -> None:
        """Begin every lineage of a new run with this agent's weights."""
        self._bench.warm_start(start)  # It must fit.
        self._start = start

    def attach_to_run(self, run: Run, resumed: bool) -> None:
        """Keep the pool in `run`, and found the league there unless it is to be `resumed`."""
        settings = cast(LeagueSettings, self.settings)
        means = LeagueFactories(self._newborn, _revive, self._outsider, self._script)
        pool = Pool(run.folder / MEMBERS, _revive)
        pool.lost |= settings.outsiders.keys() - self._guests.keys()
        population = Population(settings, self._record.seed, means, pool)
        population.start, self._folder = self._start, run.folder
        self.learner = LeagueScheduler(population, settings, self._bench.learner.summary())
        self.learner.env_changes = self.env_changes
        self.source = TaskSource(self.learner, self._staff, self._gauges)
        if not resumed:
            population.settle(settings)

    def reconfigure(self, settings: Settings, env_changes: State) -> None:
        league = cast(LeagueSettings, settings)
        self._try_out(league)
        self._coach.forget()
        self._bench.reconfigure(league.of_algorithm(), env_changes)
        self.learner.retune(league)
        self.settings = settings
        self.env_changes = self.learner.env_changes = env_changes

    def conclude(self) -> None:
        """Bring the Nash mixture up to date."""
        ladder = self.learner.population.ladder
        if final_ratings.read(self._folder, ladder) is None:
            final_ratings.write(self._folder, ladder, self.learner.final_ratings(self._coach.do))

    def _try_out(self, settings: Settings) -> None:
        league = cast(LeagueSettings, settings)
        if league.outsiders != cast(LeagueSettings, self.base).outsiders:
            raise UsageError("`outsiders` join at the start or on a resume. Set them at the top.")
        for name, charter in lineage_configs(league).items():
            with error_context(f"The lineage {name}"):
                if self._roles.setdefault(name, charter.terms.role) != charter.terms.role:
                    raise UsageError("Its `role` cannot change. Add another lineage.")
                self._bench.try_out(charter.settings.of_algorithm())

    def _largest_memory(self, env: Env, settings: LeagueSettings) -> int:
        """Of any player. This also checks that each guest fits every seat."""
        weights = self._new_learner(self._layout, settings.of_algorithm(), 0).weights()
        named_players = [guest.seat(env) for guest in self._guests.values()]
        for named_player in named_players:
            EnvRunner(env, [named_player])
        own = agent_from(weights, trust_code=True).memory_size
        return max([own, *(named_player.player.memory_size for named_player in named_players)])

    def _newborn(self, seed: int, start: WarmStart | None) -> tuple[State, State]:
        settings = cast(LeagueSettings, self.settings).of_algorithm()
        learner = self._new_learner(self._layout, settings, seed)
        if start is not None:
            start.give_to(learner)
        return learner.weights(), learner.state()

    def _outsider(self, name: str) -> ExternalPlayer:
        if (guest := self._guests.get(name)) is None:
            raise UsageError(f"The outsider {name} is missing. Give it again, or begin a new run.")
        agent = None if guest.agent is None else guest.agent.state()
        return ExternalPlayer(guest.portable_name, agent, guest.greedy)

    def _script(self, name: str) -> PlayerSpec | None:
        guest = self._guests.get(name)
        return guest if guest is not None and guest.agent is None else None

    def _hire(self, task: Task, placement: Placement, count: int) -> RayExecutor:
        env = env_ids.portable(environments.require_factory(task.env))
        whole, each = placement.shared_out(count, self._record.device.startswith("cuda"))
        self._workers_each = max(each.workers, 1)
        values = for_algorithm(self.settings.plain()) | _UNEXAMINED
        task = replace(task, env=env, evaluator=None, untuned=False)
        scripts = [guest for guest in self._guests.values() if guest.agent is None]
        # The scripts go along so that their files do.
        return RayExecutor(
            functools.partial(_Remote, self._record, task, values, each, scripts), whole
        )

    def _gauges(self, latest: WorkerStats) -> WorkerStats:
        if isinstance(self._staff, LocalExecutor):
            return self._bench.source.worker_stats()
        actor_pool = self._staff.actor_pool
        healthy = len(actor_pool.ready) * self._workers_each
        return latest._replace(healthy_workers=healthy, worker_restarts=actor_pool.restarts)


class _Remote:
    """A coach in a process of its own."""

    def __init__(
        self,
        record: RunRecord,
        task: Task,
        values: State,
        placement: Placement,
        scripts: list[PlayerSpec],
        heartbeat: Heartbeat,
    ) -> None:
        assert task.contest is not None
        settings = find_algorithm(record.algorithm).settings.parse(values)
        self._bench = OnlineSetup(RunSpec(record, task, settings, {}, Curriculum(), placement))
        self._heartbeat, self._plays = heartbeat, not placement.workers
        self._coach = LeagueWorker(self._bench, task.contest.sides, self._watching)

    def do(self, task: TrainTask | EvalTask) -> TaskResult:
        return self._coach.do(task)

    def close(self) -> None:
        self._bench.close()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self._heartbeat.watch(self._bench.env)
        with self._heartbeat.working(self._plays):  # Workers have pulses of their own.
            yield


def _revive(name: str, state: State, greedy: bool) -> PlayerSpec:
    return replace(of_agent(name, agent_from(state, trust_code=True), name), greedy=greedy)


def _learners(placement: Placement, found: Mapping[str, LineageConfig]) -> int:
    """By default, as many as the lineages' shares keep busy and the workers divide among."""
    shares = [each.terms.share for each in found.values() if each.terms.share]
    workers, count = placement.workers, placement.options.learners
    if count is None:
        useful = int(sum(shares) / max(shares) + 1e-9)
        count = max(n for n in range(1, useful + 1) if n == 1 or (workers and workers % n == 0))
    if count > len(shares):
        raise UsageError(
            f"No lineage is trained twice at once, so `learners` may be {len(shares)} at most."
        )
    if workers % count:
        raise UsageError(f"{count} learners cannot share {workers} workers evenly. Change either.")
    if count > 1 and placement.options.metrics_workers is not None:
        raise UsageError("`metrics_workers` needs a single learner. Set `learners` to 1.")
    return count
