"""Episode statistics, from which every algorithm's metrics are made."""

import logging
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from randori.base.errors import brief
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.collect.matches import MatchTracker
from randori.collect.runner import Decision, EnvRunner
from randori.collect.user_metrics import MetricsFn, MetricsHook
from randori.envs.env import Step
from randori.players.opponent_sampler import SELF_PLAY

MAX_FIELDS = 64  # Of `info`, and of the user's metrics. Each costs a chart and a histogram.
SUCCESS = "is_success"  # In `info`, as Gymnasium's goal environments and SB3 have it.

log = logging.getLogger(__name__)


@dataclass
class Report:
    """The counts and episode statistics of some play."""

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
    final_info: dict[str, list[float]] = field(default_factory=dict)  # Of episodes' last steps.
    custom: dict[str, list[float]] = field(default_factory=dict)
    records: list[Any] = field(default_factory=list)  # That the metrics function logged.
    undescribed: int = 0  # More episodes, which are only counted.
    # The rest are a league's. The learner is `SELF_PLAY` in them.
    outcomes: list[Array] = field(default_factory=list)  # For the payoff table.
    matches: list[Array] = field(default_factory=list)  # For the ledger.
    unfinished: list[Array] = field(default_factory=list)  # Likewise, of the games in play.
    facing: set[int] = field(default_factory=set)  # The opponents in those.
    outcomes_pending: bool = False  # Whether a game that counts was still in play afterwards.

    @property
    def episodes(self) -> int:
        """The number of episodes that ended."""
        return len(self.returns) + self.undescribed

    def keep_only_counts(self) -> None:
        """Drop all statistics but the counts and the logged records."""
        self.undescribed = self.episodes
        self.returns, self.lengths, self.seat_returns, self.info, self.custom = [], [], [], {}, {}
        self.final_info = {}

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
        self.matches += other.matches
        self.unfinished += other.unfinished
        self.facing |= other.facing
        pairs = (
            (self.info, other.info),
            (self.final_info, other.final_info),
            (self.custom, other.custom),
        )
        for own, theirs in pairs:
            for name, values in theirs.items():
                own.setdefault(name, []).extend(values)


class EpisodeTracker:
    """The returns, lengths and other statistics of the episodes that `runner` plays.

    It only observes: call `decide` before each step of the runner, and `observe` after it.

    The runner's first `own_players` count towards an episode's return, and any other is an
    opponent. `metrics_fn` is the user's metrics function, if any.
    """

    def __init__(
        self, runner: EnvRunner, metrics_fn: MetricsFn | None, own_players: int = 1
    ) -> None:
        copies = runner.env.copies
        self._runner = runner
        self._own_players = own_players
        self._metrics_hook = None if metrics_fn is None else MetricsHook(metrics_fn, self._log)
        self._report = Report()
        self._field_names: dict[str, set[str]] = {"info": set(), "custom": set()}
        self._warned = False
        # Of the episodes in progress.
        self._returns: Array = np.zeros(copies)
        self._seat_returns: Array = np.zeros(runner.seating.shape)
        self._lengths: Array = np.zeros(copies, np.int64)
        self._in_first_episode: Array = np.ones(copies, bool)
        self._matches: MatchTracker | None = None  # In a league.
        # As they were before the latest step, which may have seated others for a new episode.
        self._decisions: list[Decision] = []
        self._seating = runner.seating
        self._facing: Array = np.zeros(0)

    def decide(self, decisions: list[Decision]) -> None:
        """Count the step in which the runner is about to apply `decisions`."""
        runner, report = self._runner, self._report
        steps, agent_steps = _count_steps(runner.step.acting, self._lengths)
        report.steps += steps
        report.agent_steps += agent_steps
        self._decisions = decisions
        self._seating = runner.seating
        if runner.opponent_sampler is not None and self._matches is not None:
            self._facing = runner.opponent_sampler.facing
            self._matches.count(steps)

    def observe(self, step: Step) -> None:
        """Add up the rewards and metrics of `step`, and report the episodes that it ended."""
        report, own = self._report, self._own_players
        finished = _add_rewards(
            step.rewards, step.finished, self._seating, own, self._returns, self._seat_returns
        )
        for info in filter(None, step.infos):
            self._add_fields("info", report.info, info)
        if self._metrics_hook is not None:
            decisions = [each for each in self._decisions if each.player_index < own]
            for values in self._metrics_hook.watch(decisions, step, self._returns, self._lengths):
                self._add_fields("custom", report.custom, values)
        for copy in finished if step.infos else ():
            self._add_fields("info", report.final_info, step.infos[copy])
        if len(finished):
            self._end_episodes(finished)

    def report(self) -> Report:
        """What has happened since the last report."""
        report, self._report = self._report, Report()
        report.env_seconds = self._runner.env_seconds
        self._runner.env_seconds = 0.0
        report.first_episodes = bool(self._in_first_episode.any())
        if (sampler := self._runner.opponent_sampler) is not None and self._matches is not None:
            report.facing = set(np.unique(sampler.facing).tolist()) - {SELF_PLAY}
            released, report.matches = self._matches.release()
            report.outcomes.append(released)
            report.outcomes_pending = self._matches.waiting
            players = self._players(self._runner.seating, sampler.facing)
            report.unfinished.append(self._matches.unfinished(players)[self._lengths > 0])
        return report

    def state(self) -> State:
        """The episodes in progress."""
        state: State = {
            "returns": self._returns.copy(),
            "by_seat": self._seat_returns.copy(),
            "lengths": self._lengths.copy(),
            "in_first": self._in_first_episode.copy(),
        }
        return state if self._matches is None else state | self._matches.state()

    def restore(self, state: State | None) -> None:
        """Continue the episodes of `state`, or begin new ones."""
        self._returns[:] = 0 if state is None else state["returns"]
        self._seat_returns[:] = 0 if state is None else state["by_seat"]
        self._lengths[:] = 0 if state is None else state["lengths"]
        self._in_first_episode[:] = True if state is None else state["in_first"]
        if (sampler := self._runner.opponent_sampler) is not None:
            self._matches = MatchTracker(sampler, len(self._lengths), state)
        self.report()  # Drops what was counted before.

    def _end_episodes(self, copies: Array) -> None:
        report = self._report
        report.returns += self._returns[copies].tolist()
        report.lengths += self._lengths[copies].tolist()
        if self._seating.shape[1] > 1:
            seat_returns = self._seat_returns[copies].astype(object)
            seat_returns[self._seating[copies] >= self._own_players] = None
            report.seat_returns += seat_returns.tolist()
        if self._matches is not None:
            players = self._players(self._seating[copies], self._facing[copies])
            self._matches.end(copies, players, self._seat_returns[copies])
        _clear(copies, self._returns, self._seat_returns, self._lengths, self._in_first_episode)

    def _players(self, seating: Array, facing: Array) -> Array:
        """[row, side] the player of a league on each side, given the runner's and sampler's."""
        assert self._runner.opponent_sampler is not None
        first_seats = self._runner.opponent_sampler.sides.argmax(axis=1)
        return np.where(seating[:, first_seats] < self._own_players, SELF_PLAY, facing)

    def _log(self, record: Any) -> None:
        self._report.records.append(record)

    def _add_fields(
        self, kind: str, into: dict[str, list[float]], values: dict[str, float]
    ) -> None:
        names = self._field_names[kind]
        for name, value in values.items():
            if name in names or len(names) < MAX_FIELDS:
                names.add(name)
                into.setdefault(name, []).append(value)
            elif not self._warned:
                self._warned = True
                message = "Only the first %d %s metrics are kept; %s is one too many."
                log.warning(message, MAX_FIELDS, kind, brief(name))


@kernel
def _count_steps(acting: Array, lengths: Array) -> tuple[int, int]:
    """Add a step to `lengths` [copy] where a seat acts. Returns the steps and the agent steps."""
    steps = agent_steps = 0
    for copy in range(acting.shape[0]):
        acting_seats = 0
        for seat in range(acting.shape[1]):
            acting_seats += acting[copy, seat]
        if acting_seats:  # A copy in which no seat acts takes no step.
            agent_steps += acting_seats
            steps += 1
            lengths[copy] += 1
    return steps, agent_steps


@kernel
def _add_rewards(
    rewards: Array,
    finished: Array,
    seating: Array,
    own_players: int,
    returns: Array,
    seat_returns: Array,
) -> Array:
    """Add `rewards` to `returns` and `seat_returns`. Returns the copies that have finished."""
    copies = np.empty(len(finished), np.int64)
    count = 0
    for copy in range(rewards.shape[0]):
        for seat in range(rewards.shape[1]):
            seat_returns[copy, seat] += rewards[copy, seat]
            if seating[copy, seat] < own_players:
                returns[copy] += rewards[copy, seat]
        if finished[copy]:
            copies[count] = copy
            count += 1
    return copies[:count]


@kernel
def _clear(
    copies: Array, returns: Array, seat_returns: Array, lengths: Array, in_first_episode: Array
) -> None:
    """Begin new episodes in `copies`. Four NumPy assignments would cost more than a cheap step."""
    for copy in copies:
        returns[copy] = 0
        lengths[copy] = 0
        in_first_episode[copy] = False
        for seat in range(seat_returns.shape[1]):
            seat_returns[copy, seat] = 0
