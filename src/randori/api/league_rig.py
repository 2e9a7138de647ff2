"""Builds a league from a run's names: its schedule, and its coaches here or on Ray."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from randori.api import environments, registries
from randori.api.algorithms import find_algorithm
from randori.api.players import Candidate, of_agent
from randori.api.rig import NamedRig, Task
from randori.api.sides import opposed_sides
from randori.base.errors import UsageError, blaming
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs.shape import Env
from randori.experience.tally import Report
from randori.league.charters import Charter, charters
from randori.league.coach import Bouts, Coach, Debrief, Stint
from randori.league.pool import Pool
from randori.league.population import Means, Outsider, Population, Start
from randori.league.schedule import Schedule, Turns
from randori.league.settings import LeagueSettings, for_algorithm
from randori.nets.network import find_device
from randori.players.agent import Agent
from randori.players.roster import Contest
from randori.players.squad import agent_from
from randori.players.table import Table
from randori.runtime.host import Pulse
from randori.runtime.placement import Placement
from randori.runtime.source import Gauges
from randori.runtime.staff import Alone, Staff
from randori.storage.run import MEMBERS, Run, RunRecord
from randori.toolkit.algorithm import Learner, with_optimisers
from randori.toolkit.squad import build_learner
from randori.training.course import Course

_UNEXAMINED: State = {"eval_opponent": None, "eval_steps": None, "stages": []}


class LeagueRig:
    """A `Rig` whose learner is a league. The arguments are `NamedRig`'s. Close it.

    `guests` are its outsiders, by their names in the league.
    """

    learner: Schedule
    source: Turns
    _start: Start | None = None

    def __init__(
        self,
        record: RunRecord,
        task: Task,
        base: Settings,
        given: Mapping[str, Any],
        course: Course,
        placement: Placement,
        guests: Mapping[str, Candidate],
    ) -> None:
        self._algorithm, self._record = find_algorithm(record.algorithm), record
        self._guests = guests
        self._kind: type[Settings] = self._algorithm.settings
        league = cast(LeagueSettings, base)
        count = _learners(placement, charters(cast(LeagueSettings, course.settings_over(base))))
        with environments.opened(task.env, 1, task.env_args, course.env_changes(base)) as env:
            self._layout, sides = env.layout, opposed_sides(env, league.sides, league)
            self._contest = Contest(sides, self._largest_memory(env, league))
        task = replace(task, contest=self._contest)
        own = self._own(base), for_algorithm(given)
        own_course = replace(course, settings=for_algorithm(course.settings))
        with contextlib.ExitStack() as held:
            here = placement if count == 1 else Placement()
            self._bench = bench = NamedRig(record, task, *own, own_course, here)
            held.callback(bench.close)
            self.base = base.parse(base.plain() | bench.base.plain() | {"stages": base.stages})
            self.settings = course.settings_over(self.base)
            self.env_args, self.env_changes = bench.env_args, bench.env_changes
            self._roles: dict[str, str] = {}
            self._try_out(self.settings)
            for stage in range(course.stage + 1, len(base.stages)):
                with blaming(f"Stage {stage + 1}"):
                    self._try_out(Course(stage).settings_over(self.base))
            self._coach = Coach(bench, sides)
            self._staff: Alone | Staff = Alone(self._coach.do)
            if count > 1:
                self._staff = self._hire(task, placement, count)
                held.callback(self._staff.close)
            self._held = held.pop_all()

    @property
    def threads(self) -> int | None:
        return self._bench.threads

    def start_as(self, start: Start | None) -> None:
        """Begin every lineage of a new run with this agent's weights, if there is one."""
        self._bench.start_as(start)  # It must fit.
        self._start = start

    def move_into(self, run: Run, resumed: bool) -> None:
        """Keep the pool in `run`, and found the league there unless it is to be `resumed`."""
        settings = cast(LeagueSettings, self.settings)
        means = Means(self._newborn, _revive, self._outsider, self._script)
        pool = Pool(run.folder / MEMBERS, _revive)
        pool.lost |= settings.outsiders.keys() - self._guests.keys()
        population = Population(settings, self._record.seed, means, pool)
        population.start = self._start
        self.learner = Schedule(population, settings, self._kind, self._bench.learner.summary())
        self.learner.env_changes = self.env_changes
        self.source = Turns(self.learner, self._staff, self._gauges)
        if not resumed:
            population.settle(settings)

    def refit(self, settings: Settings, env_changes: State) -> None:
        self._try_out(settings)
        self._coach.forget()
        self._bench.refit(self._own(settings), env_changes)
        self.learner.retune(cast(LeagueSettings, settings))
        if {**self.env_args, **env_changes} != {**self.env_args, **self.env_changes}:
            self.learner.population.begin_new_task()
        self.settings, self.env_changes, self.learner.env_changes = (
            settings,
            env_changes,
            env_changes,
        )

    def agent(self) -> Agent:
        return agent_from(self.learner.weights(), trust_code=True)

    def evaluation_is_due(self, result: State, report: Report) -> bool:
        return self._bench.examiner.is_due(self.settings, result, report)

    def evaluate(self) -> State:
        return self._bench.examiner.examine(self.agent(), self.settings, self.env_changes)

    def close(self) -> None:
        """Close the environment, and end any learners and workers."""
        self._held.close()

    def _own(self, settings: Settings) -> Settings:
        return self._kind.parse(for_algorithm(settings.plain()))

    def _try_out(self, settings: Settings) -> None:
        league = cast(LeagueSettings, settings)
        if league.outsiders != cast(LeagueSettings, self.base).outsiders:
            raise UsageError("`outsiders` join at the start or on a resume. Set them at the top.")
        for name, charter in charters(league).items():
            with blaming(f"The lineage {name}"):
                if self._roles.setdefault(name, charter.terms.role) != charter.terms.role:
                    raise UsageError("Its `role` cannot change. Add another lineage.")
                self._bench.try_out(self._own(charter.settings))

    def _largest_memory(self, env: Env, settings: LeagueSettings) -> int:
        """Of any player. This also checks that each guest fits every seat."""
        weights = self._learner(0, settings).weights()
        entrants = [guest.seat(env) for guest in self._guests.values()]
        for entrant in entrants:
            Table(env, [entrant])
        own = agent_from(weights, trust_code=True).memory_size
        return max([own, *(entrant.player.memory_size for entrant in entrants)])

    def _learner(self, seed: int, settings: Settings) -> Learner[Any]:
        device = find_device(self._record.device)
        return build_learner(self._algorithm, self._layout, self._own(settings), seed, device)

    def _newborn(self, seed: int, start: Start | None) -> tuple[State, State]:
        learner = self._learner(seed, self.settings)
        if start is not None:
            learner.restore(start.weights, with_optimisers(learner.state(), start.optimiser))
        return learner.weights(), learner.state()

    def _outsider(self, name: str) -> Outsider:
        if (guest := self._guests.get(name)) is None:
            raise UsageError(f"The outsider {name} is missing. Give it again, or begin a new run.")
        agent = None if guest.agent is None else guest.agent.state()
        return Outsider(guest.lasting_name, agent, guest.greedy)

    def _script(self, name: str) -> Candidate | None:
        guest = self._guests.get(name)
        return guest if guest is not None and guest.agent is None else None

    def _hire(self, task: Task, placement: Placement, count: int) -> Staff:
        env = registries.portable(environments.require_factory(task.env))
        whole, each = placement.shared_out(count, self._record.device.startswith("cuda"))
        self._workers_each = max(each.workers, 1)
        values = for_algorithm(self.settings.plain()) | _UNEXAMINED
        task = replace(task, env=env, evaluator=None, untuned=False)
        scripts = [guest for guest in self._guests.values() if guest.agent is None]
        # The scripts go along so that their files do.
        return Staff(functools.partial(_Remote, self._record, task, values, each, scripts), whole)

    def _gauges(self, latest: Gauges) -> Gauges:
        if isinstance(self._staff, Alone):
            return self._bench.source.gauges()
        crew = self._staff.crew
        healthy = len(crew.ready) * self._workers_each
        return latest._replace(healthy_workers=healthy, worker_restarts=crew.restarts)


class _Remote:
    """A coach in a process of its own."""

    def __init__(
        self,
        record: RunRecord,
        task: Task,
        values: State,
        placement: Placement,
        scripts: list[Candidate],
        pulse: Pulse,
    ) -> None:
        assert task.contest is not None
        settings = find_algorithm(record.algorithm).settings.parse(values)
        self._bench = NamedRig(record, task, settings, {}, Course(), placement)
        self._pulse, self._plays = pulse, not placement.workers
        self._watched: Env | None = None
        self._coach = Coach(self._bench, task.contest.sides, self._watching)

    def do(self, task: Stint | Bouts) -> Debrief:
        return self._coach.do(task)

    def close(self) -> None:
        self._bench.close()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        if self._bench.env is not self._watched:
            self._watched = self._bench.env
            self._pulse.watch(self._watched)
        with self._pulse.working(self._plays):  # Workers have pulses of their own.
            yield


def _revive(name: str, state: State, greedy: bool) -> Candidate:
    return replace(of_agent(name, agent_from(state, trust_code=True), name), greedy=greedy)


def _learners(placement: Placement, found: Mapping[str, Charter]) -> int:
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
