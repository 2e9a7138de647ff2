"""Deals a league's tasks and books their results. To the loop, this is a learner and a source."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from randori.base.plain import plain
from randori.base.types import Array, State
from randori.collect.actor import Fragment
from randori.collect.outcomes import OUTCOME
from randori.collect.source import ActorTasks, WorkerStats
from randori.distributed.executors import LocalExecutor, RayExecutor
from randori.league.final_ratings import FinalRatings, rate
from randori.league.matchmaking import MAIN, blend, shortlist
from randori.league.payoffs import FEW_GAMES
from randori.league.population import Population
from randori.league.settings import LeagueSettings
from randori.league.worker import EvalTask, TaskResult, TrainTask
from randori.learning.algorithm import Lesson
from randori.maths.rng import Purpose, derive
from randori.players.opponent_sampler import ITSELF, OpponentDistribution

_MAX_PAIRS, _MAX_OPENING, _SHOWN = 16, 4, 10
_ALWAYS = 10**15


class LeagueScheduler:
    """A `Learner` whose experience is `TaskResult`s, and whose weights are the main agent's.

    A task is first an order, which is small and is kept until the task is done. So one that is
    lost with its coach or its process is dealt again.
    """

    threads: int | None = None

    def __init__(self, population: Population, settings: LeagueSettings, summary: str) -> None:
        self.population, self._settings = population, settings
        self.env_changes: State = {}
        self._summary = summary
        self._orders: dict[int, State] = {}
        self._outdated: set[Hashable] = set()  # Orders that were dealt before the game changed.
        self._counts = {"tasks": 0, "spare_steps": 0, "games": 0}
        self._metrics: dict[str, float | None] = {}  # The main agent's latest.

    def deal(self, in_hand: Collection[Hashable]) -> tuple[Hashable, TrainTask | EvalTask] | None:
        """A `Dealer`. No lineage is ever in two orders."""
        active = self.population.lineage_configs
        self._outdated &= set(in_hand)
        for key, order in list(self._orders.items()):
            if key not in in_hand:
                if "pairs" in order or order["lineage"] in active:
                    return key, self._task(key, order)
                del self._orders[key]
        if (new := self._spare_order() or self._turn_order()) is None:
            return None
        self._counts["tasks"] += 1
        self._orders[key := self._counts["tasks"]] = new
        return key, self._task(key, new)

    def is_main(self, key: int) -> bool:
        """Whether the task with this `key` is the main agent's turn."""
        return self._orders[key].get("lineage") == self.population.lead

    def learn(self, experiences: Sequence[TaskResult], steps: int) -> Lesson:
        ((debrief,), population) = experiences, self.population
        report, name = debrief.report, self._orders.pop(debrief.key).get("lineage")
        games, frozen = np.concatenate([np.zeros(0, OUTCOME), *report.outcomes]), None
        outdated = debrief.key in self._outdated
        if outdated:
            games = games[:0]
        population.steps += report.steps
        self._counts["games"] += report.episodes
        if name is None or debrief.progress is None:
            self._counts["spare_steps"] += report.steps
            population.note_bouts(games)
        else:
            games["players"][games["players"] == ITSELF] = population.lineages[name].number
            frozen = population.note_turn(name, debrief.progress, report.steps, games)
            if outdated:
                population.lineages[name].begin_task()
        fields = {"turn": name, "frozen": frozen, **self._fields(name, debrief.lesson)}
        if name == population.lead:
            self._metrics = fields["lineages"][name]["metrics"]
            return replace(debrief.lesson, fields=fields)
        return replace(debrief.lesson, metrics=self._metrics, policies={}, fields=fields)

    def begin_task(self) -> None:
        """The game has changed. Other learners may still be playing the old one."""
        self.population.begin_new_task()
        self._outdated = set(self._orders)

    def final_ratings(self, referee: Callable[[EvalTask], TaskResult]) -> FinalRatings:
        """Have `referee` play the games that the Nash mixture lacks. The league is unchanged."""
        population = self.population
        generator = np.random.default_rng(derive(population.seed, Purpose.ARENA, population.steps))

        def play(pairs: Array) -> Iterator[Array]:
            for first in range(0, len(pairs), _MAX_PAIRS):
                order = self._bouts_order(pairs[first : first + _MAX_PAIRS], _MAX_PAIRS, generator)
                yield from referee(self._bouts(0, order)).report.outcomes

        field = population.ladder.field().tolist()
        members = [number for number in field if population.player(number) is not None]
        agents = [number for number in members if not population.is_script(number)]
        return rate(population.ladder, members, agents, play)

    def retune(self, settings: LeagueSettings) -> None:
        self.population.settle(settings)
        self._settings = settings

    def weights(self) -> State:
        return self.population.lineages[self.population.lead].progress.weights

    def state(self) -> State:
        return {
            "population": self.population.state(),
            "orders": [[key, order] for key, order in self._orders.items()],
            "counts": dict(self._counts),
            "metrics": self._metrics,
        }

    def restore(self, weights: State, state: State) -> None:
        self.population.restore(state["population"])
        self._orders, self._counts = dict(state["orders"]), dict(state["counts"])
        self._metrics = state["metrics"]
        self.population.settle(self._settings)

    def summary(self) -> str:
        return self._summary

    def _spare_order(self) -> State | None:
        population, settings, counts = self.population, self._settings, self._counts
        waiting = any("pairs" in order for order in self._orders.values())
        if waiting or counts["spare_steps"] >= settings.spare_share * population.steps:
            return None
        field = population.ladder.field()
        most = min(max(self._games_in_a_turn() // (2 * FEW_GAMES), 1), _MAX_PAIRS)
        pairs = population.ladder.min_certain(most, field[population.present[field]])
        return self._bouts_order(pairs, len(pairs), population.generator) if len(pairs) else None

    def _bouts_order(self, pairs: Array, parts: int, generator: np.random.Generator) -> State:
        """Each of `pairs` plays one of so many `parts` of a turn."""
        each = max(self._games_in_a_turn() // parts // 2 * 2, FEW_GAMES)
        opening = min(int(self._game_length() - 1) // 2, _MAX_OPENING)
        seed = int(generator.integers(2**63))
        return {"pairs": pairs.tolist(), "each": each, "opening": opening, "seed": seed}

    def _game_length(self) -> float:
        return max(self.population.steps / max(self._counts["games"], 1), 1)

    def _games_in_a_turn(self) -> int:
        return int(self._settings.min_turn_steps / self._game_length())

    def _turn_order(self) -> State | None:
        population = self.population
        busy = {order.get("lineage") for order in self._orders.values()}
        free = [
            n
            for n, each in population.lineage_configs.items()
            if each.terms.share and n not in busy
        ]
        if not free:
            return None
        name = min(
            free, key=lambda each: (population.lineages[each].served, each != population.lead)
        )
        charter, view = population.lineage_configs[name], population.matchups(name)
        odds = blend(view, charter.terms.opponents)
        own, odds[view.me] = float(odds[view.me]), 0
        odds = shortlist(odds, charter.settings.turn_opponents, population.generator.random())
        others = [[number, float(odds[number])] for number in np.flatnonzero(odds).tolist()]
        return {"lineage": name, "odds": [[ITSELF, own], *others]}

    def _task(self, key: int, order: State) -> TrainTask | EvalTask:
        population = self.population
        if "pairs" in order:
            return self._bouts(key, order)
        lineage, charter = (
            population.lineages[name := order["lineage"]],
            population.lineage_configs[name],
        )
        odds, settings = dict(order["odds"]), lineage.settings(charter)
        players = self._players({*odds, *lineage.progress.facing} - {ITSELF})
        odds[ITSELF] += sum(odds.pop(number) for number in odds.keys() - {ITSELF, *players})
        warm_up = {"warmup_steps": _ALWAYS * bool(lineage.warmup_steps)}
        return TrainTask(
            key=key,
            stamp=(lineage.number, lineage.changes),
            progress=lineage.progress,
            settings=settings.of_algorithm(**warm_up if settings.can_warm_up else {}),
            env_changes=self.env_changes,
            cast=OpponentDistribution(lineage.number, players, odds),
            clock=population.steps if charter.terms.role == MAIN else lineage.unfrozen_steps,
            steps=min(settings.min_turn_steps, lineage.warmup_steps or _ALWAYS),
        )

    def _bouts(self, key: int, order: State) -> EvalTask:
        players = self._players({number for pair in order["pairs"] for number in pair})
        pairs = [pair for pair in order["pairs"] if players.keys() >= set(pair)]
        common = self._settings.of_algorithm(), self.env_changes, len(pairs) * order["each"]
        return EvalTask(key, pairs, players, *common, order["opening"], order["seed"])

    def _players(self, numbers: Collection[int]) -> dict[int, Any]:
        found = {number: self.population.player(number) for number in sorted(numbers)}
        return {number: player for number, player in found.items() if player is not None}

    def _fields(self, name: str | None, lesson: Lesson) -> State:
        population = self.population
        lead = population.lineages[population.lead].number
        standings = population.ladder.standings(lead, population.ratings)
        elos = {row["player"]: row["elo"] for row in standings}
        lineages: State = {
            each: {"steps": lineage.steps, "resets": lineage.resets, "elo": elos[each]}
            for each, lineage in population.lineages.items()
        }
        if name is not None:
            lineages[name]["metrics"] = plain(lesson.metrics, "A learner's metrics", exact=False)
        members = int(population.ladder.frozen.sum())
        return {"members": members, "lineages": lineages, "standings": standings[:_SHOWN]}


class TaskSource:
    """A `Source` that gives one finished task at a time."""

    def __init__(
        self,
        schedule: LeagueScheduler,
        staff: LocalExecutor | RayExecutor,
        gauge: Callable[[WorkerStats], WorkerStats],
    ):
        self._schedule, self._staff, self._gauge = schedule, staff, gauge
        self._latest: WorkerStats | None = None

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        debrief: TaskResult = self._staff.next_result(self._schedule.deal)
        self._latest = debrief.worker_stats
        if not self._schedule.is_main(debrief.key):  # The run's returns are its own agent's.
            debrief.report.keep_only_counts()
        return [Fragment(debrief, debrief.report)]

    def worker_stats(self) -> WorkerStats:
        return self._gauge(self._latest or WorkerStats())

    def state(self) -> State:
        return {}  # Each lineage has its own.

    def restore(self, state: State, same_task: bool = True) -> bool:
        lineages = self._schedule.population.lineages.values()
        sources = [lineage.progress.source for lineage in lineages]
        return all(same_task and all(each["actors"]) for each in sources if each["seeds"]["starts"])
