"""Where a server leaves what its clients play, and a learner waits for it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from randori.agents.agent import Agent
from randori.agents.loading import agent_from
from randori.agents.multi_policy import policies_of
from randori.agents.player import ActInput, ActOutput
from randori.base.types import Array, State
from randori.collect.actor import Fragment
from randori.collect.episode_stats import Report
from randori.collect.source import ActorTasks, Seeds, WorkerStats
from randori.serving.episode_buffer import EpisodeBuffer, RowLayout, Trajectory

_QUEUED_ITERATIONS = 8
_IDLE_SECONDS = 0.5


class SourceClosedError(Exception):
    """No more will come."""


class ExternalEnvSource:
    """A `Source` for an `agent` of this form. The server's thread fills it and never waits for more
    than a copy. On the learner's thread, `publish` is given each new agent, and `idle` is called
    now and then while it waits.
    """

    def __init__(self, agent: Agent, min_steps: int, seed: int) -> None:
        self.min_steps = min_steps  # In an iteration.
        self.max_steps: int | None = None  # That may wait.
        self.publish: Callable[[Agent], object] = lambda agent: None
        self.idle: Callable[[], object] = lambda: None
        self.seeds = Seeds(seed)
        policies = policies_of(agent)
        self._rows = [RowLayout(policy) for policy in policies]
        self._policy_of = {seat: n for n, each in enumerate(policies) for seat in each.group.seats}
        self.row_bytes = max(rows.type.itemsize for rows in self._rows)
        self._changed = threading.Condition()
        self._pieces: list[list[Trajectory]] = [[] for _ in policies]
        self._grown: dict[
            EpisodeBuffer, None
        ] = {}  # The open trails that have closed rows, in order.
        self._report, self._gauges = Report(), WorkerStats()
        self._latest, self._version = agent, 0
        self.queued = 0  # Closed rows.
        # An episode that takes the place of an ended one is like a copy's next. Any other is like
        # a copy's first, and until all of those have ended, the returns favour short episodes.
        self._first_episodes: set[EpisodeBuffer] = set()
        self._vacancies = 0
        self._is_closed = False

    @property
    def capacity(self) -> int:
        """How many steps may wait."""
        return max(self.max_steps or _QUEUED_ITERATIONS * self.min_steps, self.min_steps)

    @property
    def is_full(self) -> bool:
        """Whether the learner is so far behind that clients must wait."""
        return self.queued >= self.capacity and not self._is_closed

    def begin(self, seat: int) -> EpisodeBuffer | None:
        """For a new episode, unless learning is over."""
        if self._is_closed:
            return None
        trail = EpisodeBuffer(seat)
        with self._changed:
            if self._vacancies:
                self._vacancies -= 1
            else:
                self._first_episodes.add(trail)
        return trail

    def record(
        self,
        trails: Sequence[EpisodeBuffer | None],
        turn: ActInput,
        choice: ActOutput,
        shown: Array,
        player: object,
    ) -> None:
        """Add to each of `trails` its row of what `player` has decided."""
        if self._is_closed or not any(trails):
            return
        version = self._version - (player is not self._latest)
        rows = self._rows[self._policy_of[int(turn.seats[0])]].of(turn, choice, shown, version)
        with self._changed:
            for trail, row in zip(trails, rows, strict=True):
                if trail is not None:
                    if trail.rows:
                        self._grown[trail] = None
                        self.queued += 1
                    trail.extend(row)
                    trail.length += 1
                    self._report.steps += 1
            self._wake()

    def close(
        self,
        trail: EpisodeBuffer,
        terminated: bool,
        last: Array | None = None,
        memory: Array | None = None,
    ) -> None:
        """End an episode. One that is cut short with no `last` observation [1, ...] was abandoned.
        Its last decision stands in for that, and its return is not reported.
        """
        number = self._policy_of[trail.seat]
        closing = None if last is None else self._rows[number].closing(last, memory)
        with self._changed:
            self._first_episodes.discard(trail)
            self._vacancies += 1
            if self._is_closed or not trail.rows:
                return
            self._grown.pop(trail, None)
            if closing is not None:
                trail.extend(closing)
            if (piece := trail.terminate() if terminated else trail.cut()).decisions:
                self._pieces[number].append(piece)
            if terminated or closing is not None:
                self.queued += 1
                self._report.returns.append(trail.total)
                self._report.lengths.append(trail.length)
            else:
                self._report.undescribed += 1
            self._wake()

    def shut(self) -> None:
        """Take nothing more. What has come since the last iteration is counted, and saved."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def offer(self, weights: State) -> None:
        """Have clients play with these from now on."""
        agent = agent_from(weights, trust_code=True)
        self._latest, self._version = agent, self._version + 1
        self.publish(agent)

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        self.offer(weights)
        while not self._wait():
            self.idle()
        with self._changed:
            for trail in self._grown:
                self._pieces[self._policy_of[trail.seat]].append(trail.cut())
            report, self._report, self._grown = self._report, Report(), {}
            report.first_episodes = bool(self._first_episodes)
            taken: list[list[Trajectory]] = [[] for _ in self._rows]
            if not self._is_closed:
                taken, self._pieces, self.queued = self._pieces, taken, 0
            elif not (report.steps or report.episodes):
                raise SourceClosedError
        report.agent_steps = report.steps
        pairs = list(zip(self._rows, taken, strict=True))
        rollouts = tuple(rows.rollout(pieces, self._version) for rows, pieces in pairs)
        lags = np.concatenate([rows.lags(pieces, self._version) for rows, pieces in pairs])
        mean = float(lags.sum() / max(len(lags), 1))
        self._gauges = WorkerStats(policy_lag=mean, policy_lag_max=int(lags.max(initial=0)))
        return [Fragment(rollouts[0] if len(rollouts) == 1 else rollouts, report)]

    def worker_stats(self) -> WorkerStats:
        return self._gauges

    def state(self) -> State:
        """It fits the source of a run that steps its own environment, and the other way round."""
        with self._changed:
            counted = self._is_closed and not self._report.steps
            held = [[piece.state() for piece in each if counted] for each in self._pieces]
        own = {"held": held, "version": self._version, "row_bytes": self.row_bytes}
        return self.seeds.saved_with() | own

    def restore(self, state: State, same_task: bool = True) -> bool:
        self.seeds = Seeds(**state["seeds"])
        if same_task and state.get("row_bytes") == self.row_bytes:
            self._pieces = [list(map(Trajectory.from_state, each)) for each in state["held"]]
            self.queued = sum(piece.decisions for each in self._pieces for piece in each)
            self._version = state["version"]
        return True

    def _wait(self) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self._is_closed or self.queued >= self.min_steps, _IDLE_SECONDS
            )

    def _wake(self) -> None:
        if self.queued >= self.min_steps:
            self._changed.notify()
