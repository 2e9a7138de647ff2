"""Builds a league from a run's names: its schedule, and its coaches here or on Ray."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

from randori.api import environments, registries
from randori.api.algorithms import find_algorithm
from randori.api.named_rig import NamedRig
from randori.api.players import Candidate, of_agent
from randori.api.rig import BaseRig, Commission, Task
from randori.api.sides import opposed_sides
from randori.base.errors import UsageError, blaming
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs.shape import Env
from randori.league import final_ratings
from randori.league.charters import Charter, charters
from randori.league.coach import Bouts, Coach, Debrief, Stint
from randori.league.pool import Pool
from randori.league.population import Means, Outsider, Population, Start
from randori.league.schedule import Schedule, Turns
from randori.league.settings import LeagueSettings, for_algorithm
from randori.players.loading import agent_from
from randori.players.roster import Contest
from randori.players.table import Table
from randori.runtime.host import Pulse
from randori.runtime.placement import Placement
from randori.runtime.source import Gauges
from randori.runtime.staff import Alone, Staff
from randori.storage.run import MEMBERS, Run, RunRecord
from randori.training.course import Course

_UNEXAMINED: State = {"eval_opponent": None, "eval_steps": None, "stages": []}


class LeagueRig(BaseRig):
    """Its learner is a league. `guests` are its outsiders, by their names in the league."""

    learner: Schedule
    source: Turns
    _start: Start | None = None

    def __init__(self, commission: Commission, guests: Mapping[str, Candidate]) -> None:
        super().__init__(commission)
        record, task, base, given, course, placement = commission
        self._guests = guests
        league = cast(LeagueSettings, base)
        count = _learners(placement, charters(cast(LeagueSettings, course.settings_over(base))))
        with environments.opened(task.env, 1, task.env_args, self.env_changes) as env:
            self._layout, sides = env.layout, opposed_sides(env, league.sides, league)
            self._contest = Contest(sides, self._largest_memory(env, league))
        task = replace(task, contest=self._contest)
        own = league.of_algorithm(), for_algorithm(given)
        own_course = replace(course, settings=for_algorithm(course.settings))
        with contextlib.ExitStack() as held:
            here = placement if count == 1 else Placement()
            self._bench = bench = NamedRig(Commission(record, task, *own, own_course, here))
            held.callback(bench.close)
            whole = base.parse(base.plain() | bench.base.plain() | {"stages": base.stages})
            self.base = bench.examiner.with_lasting_opponent(whole, course.stage)
            self.settings = course.settings_over(self.base)
            self.examiner = bench.examiner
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

    def start_as(self, start: Start) -> None:
        """Begin every lineage of a new run with this agent's weights."""
        self._bench.start_as(start)  # It must fit.
        self._start = start

    def move_into(self, run: Run, resumed: bool) -> None:
        """Keep the pool in `run`, and found the league there unless it is to be `resumed`."""
        settings = cast(LeagueSettings, self.settings)
        means = Means(self._newborn, _revive, self._outsider, self._script)
        pool = Pool(run.folder / MEMBERS, _revive)
        pool.lost |= settings.outsiders.keys() - self._guests.keys()
        population = Population(settings, self._record.seed, means, pool)
        population.start, self._folder = self._start, run.folder
        self.learner = Schedule(population, settings, self._bench.learner.summary())
        self.learner.env_changes = self.env_changes
        self.source = Turns(self.learner, self._staff, self._gauges)
        if not resumed:
            population.settle(settings)

    def refit(self, settings: Settings, env_changes: State) -> None:
        league = cast(LeagueSettings, settings)
        self._try_out(league)
        self._coach.forget()
        self._bench.refit(league.of_algorithm(), env_changes)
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
        for name, charter in charters(league).items():
            with blaming(f"The lineage {name}"):
                if self._roles.setdefault(name, charter.terms.role) != charter.terms.role:
                    raise UsageError("Its `role` cannot change. Add another lineage.")
                self._bench.try_out(charter.settings.of_algorithm())

    def _largest_memory(self, env: Env, settings: LeagueSettings) -> int:
        """Of any player. This also checks that each guest fits every seat."""
        weights = self._new_learner(self._layout, settings.of_algorithm(), 0).weights()
        entrants = [guest.seat(env) for guest in self._guests.values()]
        for entrant in entrants:
            Table(env, [entrant])
        own = agent_from(weights, trust_code=True).memory_size
        return max([own, *(entrant.player.memory_size for entrant in entrants)])

    def _newborn(self, seed: int, start: Start | None) -> tuple[State, State]:
        settings = cast(LeagueSettings, self.settings).of_algorithm()
        learner = self._new_learner(self._layout, settings, seed)
        if start is not None:
            start.give_to(learner)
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
        self._bench = NamedRig(Commission(record, task, settings, {}, Course(), placement))
        self._pulse, self._plays = pulse, not placement.workers
        self._coach = Coach(self._bench, task.contest.sides, self._watching)

    def do(self, task: Stint | Bouts) -> Debrief:
        return self._coach.do(task)

    def close(self) -> None:
        self._bench.close()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self._pulse.watch(self._bench.env)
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
