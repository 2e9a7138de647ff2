"""Counts what happens at a table, for every algorithm's metrics."""

import logging
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from randori.base.errors import brief
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.collect.outcomes import PendingOutcomes, outcomes
from randori.collect.runner import Decision, EnvRunner
from randori.collect.user_metrics import MetricsFn, MetricsHook
from randori.envs.env import Step
from randori.players.opponent_sampler import ITSELF

MAX_FIELDS = 64  # Of `info`, and of the user's metrics. Each costs a chart and a histogram.

log = logging.getLogger(__name__)


@dataclass
class Report:
    """What happened during some play."""

    steps: int = 0  # Transitions of a copy.
    agent_steps: int = 0  # Decisions of a seat.
    env_seconds: float = 0.0
    _: KW_ONLY
    first_episodes: bool = False  # Whether a copy had still to end its first episode afterwards.
    returns: list[float] = field(default_factory=list)  # Of episodes, in the order of their ends.
    lengths: list[int] = field(default_factory=list)
    # In a game, each episode's return for each seat, or None where the opponent sat.
    seat_returns: list[list[float | None]] = field(default_factory=list)
    info: dict[str, list[float]] = field(default_factory=dict)
    custom: dict[str, list[float]] = field(default_factory=dict)
    records: list[Any] = field(default_factory=list)  # That the metrics function logged.
    undescribed: int = 0  # More episodes, which are only counted.
    # Against a roster: `OUTCOME`s in which the learner is ITSELF, and who is still in play.
    outcomes: list[Array] = field(default_factory=list)
    facing: set[int] = field(default_factory=set)
    outcomes_pending: bool = False  # Whether a game that counts was still in play afterwards.

    @property
    def episodes(self) -> int:
        """How many ended."""
        return len(self.returns) + self.undescribed

    def keep_only_counts(self) -> None:
        """Let it add to the run's totals and its records, and to no other metric."""
        self.undescribed = self.episodes
        self.returns, self.lengths, self.seat_returns, self.info, self.custom = [], [], [], {}, {}

    def absorb(self, other: "Report") -> None:
        """Add what happened in `other`, which came later."""
        self.first_episodes = other.first_episodes
        self.outcomes_pending = other.outcomes_pending
        self.steps += other.steps
        self.undescribed += other.undescribed
        self.agent_steps += other.agent_steps
        self.env_seconds += other.env_seconds
        self.returns += other.returns
        self.lengths += other.lengths
        self.seat_returns += other.seat_returns
        self.records += other.records
        self.outcomes += other.outcomes
        self.facing |= other.facing
        for own, theirs in ((self.info, other.info), (self.custom, other.custom)):
            for name, values in theirs.items():
                own.setdefault(name, []).extend(values)


class EpisodeTracker:
    """Advances `table` and keeps count. `measure` is the user's metrics function, if any.

    The first `own` entrants are the ones that count. Any other is an opponent.
    """

    def __init__(self, table: EnvRunner, measure: MetricsFn | None, own: int = 1) -> None:
        self._table, self._own = table, own
        self._by_seat: Array = np.zeros(table.seating.shape)
        self._watcher = None if measure is None else MetricsHook(measure, self._keep)
        self._returns: Array = np.zeros(table.env.copies)
        self._lengths: Array = np.zeros(table.env.copies, np.int64)
        self._in_first: Array = np.ones(table.env.copies, bool)
        self._pending = PendingOutcomes(table.env.copies)
        self._report = Report()
        self._names: dict[str, set[str]] = {"info": set(), "custom": set()}
        self._warned = False

    def decide(self, decisions: list[Decision]) -> None:
        """Note `decisions`, which the runner has chosen and is about to apply."""
        runner, report = self._table, self._report
        steps, agent_steps = _count_steps(runner.step.acting, self._lengths)
        report.steps += steps
        report.agent_steps += agent_steps
        # The step may begin new episodes, with other players in the seats.
        self._decisions, self._seating = decisions, runner.seating
        self._facing = None if runner.opponent_sampler is None else runner.opponent_sampler.facing

    def advance(self, decisions: list[Decision]) -> Step:
        """Apply `decisions`, which the table has just chosen."""
        self.decide(decisions)
        step = self._table.advance()
        self.observe(step)
        return step

    def observe(self, step: Step) -> None:
        """Note the `step` that followed those decisions."""
        report, own = self._report, self._own
        decisions, seating, facing = self._decisions, self._seating, self._facing
        self._pending.now += 1
        copies = _add_rewards(
            step.rewards, step.finished, seating, own, self._returns, self._by_seat
        )
        for info in filter(None, step.infos):
            self._note("info", report.info, info)
        if self._watcher is not None:
            watched = [each for each in decisions if each.named_player < own]
            for values in self._watcher.watch(watched, step, self._returns, self._lengths):
                self._note("custom", report.custom, values)
        if len(copies):
            report.returns += self._returns[copies].tolist()
            report.lengths += self._lengths[copies].tolist()
            if seating.shape[1] > 1:
                by_seat = self._by_seat[copies].astype(object)
                by_seat[seating[copies] >= own] = None
                report.seat_returns += by_seat.tolist()
            if facing is not None:
                self._note_outcomes(copies, facing, seating)
            _forget(copies, self._returns, self._by_seat, self._lengths, self._in_first)

    def report(self) -> Report:
        """What has happened since the last report."""
        report, self._report = self._report, Report()
        report.env_seconds, self._table.env_seconds = self._table.env_seconds, 0.0
        report.first_episodes = bool(self._in_first.any())
        if (opponent_sampler := self._table.opponent_sampler) is not None:
            report.facing = set(opponent_sampler.facing.tolist()) - {ITSELF}
            report.outcomes.append(self._pending.release())
            report.outcomes_pending = self._pending.waiting
        return report

    def state(self) -> State:
        """The episodes in progress."""
        state: State = {
            "returns": self._returns.copy(),
            "by_seat": self._by_seat.copy(),
            "lengths": self._lengths.copy(),
            "in_first": self._in_first.copy(),
        }
        if self._table.opponent_sampler is not None:
            state["pending"] = self._pending.state()
        return state

    def restore(self, state: State | None) -> None:
        """Continue the episodes of `state`, or begin new ones."""
        self._returns[:] = 0 if state is None else state["returns"]
        self._by_seat[:] = 0 if state is None else state["by_seat"]
        self._lengths[:] = 0 if state is None else state["lengths"]
        self._in_first[:] = True if state is None else state["in_first"]
        self._pending = PendingOutcomes(len(self._lengths))
        if (opponent_sampler := self._table.opponent_sampler) is not None:
            self._pending.begin(np.arange(len(self._lengths)), opponent_sampler.counts)
            if state is not None and "pending" in state:
                self._pending.restore(state["pending"])
        self.report()

    def _note_outcomes(self, finished: Array, facing: Array, seating: Array) -> None:
        opponent_sampler = self._table.opponent_sampler
        assert opponent_sampler is not None
        copies = finished[facing[finished] != ITSELF]
        own = seating[copies][:, opponent_sampler.sides.argmax(axis=1)] < self._own
        players = np.where(own, ITSELF, facing[copies, None])
        self._pending.end(copies, outcomes(players, self._by_seat[copies], opponent_sampler.sides))
        self._pending.begin(finished, opponent_sampler.counts)

    def _keep(self, record: Any) -> None:
        self._report.records.append(record)

    def _note(self, kind: str, into: dict[str, list[float]], values: dict[str, float]) -> None:
        names = self._names[kind]
        for name, value in values.items():
            if name in names or len(names) < MAX_FIELDS:
                names.add(name)
                into.setdefault(name, []).append(value)
            elif not self._warned:
                self._warned = True
                log.warning(
                    "Only the first %d %s metrics are kept; %s is one too many.",
                    *(MAX_FIELDS, kind, brief(name)),
                )


@kernel
def _count_steps(acting: Array, lengths: Array) -> tuple[int, int]:
    steps = agent_steps = 0
    for copy in range(acting.shape[0]):
        actors = 0
        for seat in range(acting.shape[1]):
            actors += acting[copy, seat]
        agent_steps += actors
        steps += actors > 0
        lengths[copy] += actors > 0
    return steps, agent_steps


@kernel
def _add_rewards(
    rewards: Array, finished: Array, seating: Array, own: int, returns: Array, by_seat: Array
) -> Array:
    """Returns the copies that have finished."""
    copies, count = np.empty(len(finished), np.int64), 0
    for copy in range(rewards.shape[0]):
        copies[count] = copy
        count += finished[copy]
        for seat in range(rewards.shape[1]):
            returns[copy] += rewards[copy, seat] * (seating[copy, seat] < own)
            by_seat[copy, seat] += rewards[copy, seat]
    return copies[:count]


@kernel
def _forget(copies: Array, returns: Array, by_seat: Array, lengths: Array, in_first: Array) -> None:
    for copy in copies:
        returns[copy], lengths[copy], in_first[copy] = 0, 0, False
        for seat in range(by_seat.shape[1]):
            by_seat[copy, seat] = 0
