"""Experience from external environments: the steps that a server's clients play, as rollouts.

Clients' episodes each go at their own pace, with no runner to keep them in step. So each gathers
its rows in an `EpisodeBuffer`, and `ExternalEnvSource` joins the complete rows into ordinary
`Rollout`s. Returns run through actions that a client only logged: cutting there would lose every
reward that follows an override.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from randori.agents.agent import Agent
from randori.agents.loading import agent_from
from randori.agents.multi_policy import policies_of
from randori.agents.player import ActInput, ActOutput
from randori.agents.policy import Policy
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout
from randori.collect.actor import Fragment
from randori.collect.episode_stats import Report
from randori.collect.source import ActorTasks, Seeds, WorkerStats

_QUEUED_ITERATIONS = 8
_IDLE_SECONDS = 0.5


class Trajectory(NamedTuple):
    """Consecutive rows of one episode. Unless `terminated`, the last is only to bootstrap from."""

    rows: bytes
    rewards: list[float]
    terminated: bool

    @property
    def decisions(self) -> int:
        """The number of rows that can be learned from."""
        return len(self.rewards) if self.terminated else len(self.rewards) - 1

    def state(self) -> State:
        """The trajectory as arrays, for a checkpoint."""
        rows = np.frombuffer(self.rows, np.uint8).copy()
        return {"rows": rows, "rewards": np.array(self.rewards), "terminated": self.terminated}

    @classmethod
    def from_state(cls, state: State) -> "Trajectory":
        """The trajectory that gave `state`."""
        return cls(state["rows"].tobytes(), state["rewards"].tolist(), state["terminated"])


@dataclass(slots=True, eq=False)
class EpisodeBuffer:
    """An episode's rows that the learner has yet to take. The last still gathers reward."""

    seat: int
    rows: list[bytes] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # Of all rows but the last.
    pending_reward: float = 0.0  # Of the last row, so far.
    episode_return: float = 0.0
    length: int = 0

    def add_reward(self, reward: float) -> None:
        """Add to the last row's reward. Before the first row, it adds only to the return."""
        self.pending_reward += reward
        self.episode_return += reward

    def append(self, row: bytes) -> None:
        """Complete the last row, and begin another."""
        if self.rows:
            self.rewards.append(self.pending_reward)
        self.rows.append(row)
        self.pending_reward = 0.0

    def cut(self) -> Trajectory:
        """The complete rows, which leave the buffer."""
        trajectory = Trajectory(b"".join(self.rows), [*self.rewards, 0.0], terminated=False)
        self.rows, self.rewards = self.rows[-1:], []
        return trajectory

    def terminate(self) -> Trajectory:
        """All the rows, as the end of a terminated episode."""
        return Trajectory(
            b"".join(self.rows), [*self.rewards, self.pending_reward], terminated=True
        )


class RowLayout:
    """The binary layout of one `policy`'s rows, which checkpoints store too.

    A row is kept as bytes, since a NumPy view would keep its whole batch in memory.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        head = policy.head
        mask_size = head.logits if policy.group.masked else 0
        self.type = np.dtype(
            [
                ("view", policy.preprocessor.form.type),
                ("memory", "f4", (policy.network_memory,)),
                ("mask", "?", (mask_size,)),
                ("sample", "f4", (head.parts,)),
                ("log_prob", "f4"),
                ("seat", "i4"),
                ("version", "i8"),  # Of the weights that decided.
                ("shown", "?"),  # Whether the client chose the action, and only logged it.
            ],
            align=True,
        )

    def pack(
        self, act_input: ActInput, act_output: ActOutput, is_logged_action: Array, version: int
    ) -> list[bytes]:
        """A row for each decision. Where `is_logged_action` [row], the client chose the action."""
        assert act_output.samples is not None
        rows = np.zeros(len(is_logged_action), self.type)
        rows["view"] = act_output.preprocessed_obs
        rows["seat"] = act_input.seats
        rows["version"] = version
        rows["memory"] = act_input.memory[:, : self._policy.network_memory]
        rows["sample"] = act_output.samples
        rows["log_prob"] = act_output.log_probs
        rows["shown"] = is_logged_action
        if self._policy.group.masked:
            rows["mask"] = act_input.masks
        if is_logged_action.any():
            rows["sample"][is_logged_action] = self._policy.actions.encode(
                act_output.actions[is_logged_action]
            )
            rows["log_prob"][is_logged_action] = 0
        packed = rows.tobytes()
        size = self.type.itemsize
        return [packed[first : first + size] for first in range(0, len(packed), size)]

    def pack_final(self, observations: Array, memory: Array | None) -> bytes:
        """The row for the final `observations` [1, ...] of a truncated episode."""
        policy = self._policy
        row = np.zeros(1, self.type)
        memories = np.zeros((1, policy.memory_size), np.float32)
        memories[0] = 0 if memory is None else memory
        row["view"] = policy.preprocess(observations, memories)[0]
        row["memory"] = memories[:, : policy.network_memory]
        return row.tobytes()

    def rollout(self, trajectories: Sequence[Trajectory], version: int) -> Rollout:
        """The rollout of `trajectories`, for a learner whose weights are of `version`."""
        rows = np.frombuffer(b"".join(each.rows for each in trajectories), self.type)
        rewards = np.array([reward for each in trajectories for reward in each.rewards], float)
        last_rows = np.cumsum([len(each.rewards) for each in trajectories], dtype=np.int64) - 1
        did_terminate = np.array([each.terminated for each in trajectories], bool)
        terminated, cut, is_final = np.zeros((3, len(rows)), bool)
        terminated[last_rows[did_terminate]] = True
        # A trajectory that was cut ends in a row that holds only the observation to bootstrap from.
        is_final[last_rows[~did_terminate]] = True
        cut[last_rows[~did_terminate] - 1] = True

        def column(name: str, selected: Array = ~is_final) -> Array:
            return np.ascontiguousarray(rows[name][selected])

        is_logged_action = column("shown")
        return Rollout(
            seats=column("seat").astype(np.int64),
            observations=column("view"),
            memories=column("memory"),
            masks=column("mask") if self._policy.group.masked else None,
            samples=column("sample"),
            log_probs=column("log_prob"),
            rewards=rewards[~is_final],
            terminated=terminated[~is_final],
            cut=cut[~is_final],
            carried=(column("version") != version) | is_logged_action,
            cut_observations=column("view", is_final),
            cut_memories=column("memory", is_final),
            is_logged_action=is_logged_action if is_logged_action.any() else None,
        )

    def lags(self, trajectories: Sequence[Trajectory], version: int) -> Array:
        """The policy lag of each row, in versions of the weights."""
        kept = (each.rows[: each.decisions * self.type.itemsize] for each in trajectories)
        return np.asarray(version - np.frombuffer(b"".join(kept), self.type)["version"])


class SourceClosedError(Exception):
    """The source has been shut, and has no more experience to give."""


class ExternalEnvSource:
    """A `Source` of the steps that clients play with `agent` and its later versions.

    The server's thread fills it, and never waits for longer than a copy takes. The learner's thread
    calls `collect`, which hands each new agent to `publish` and calls `on_idle` while it waits.
    That agent is a fresh copy, so no reply reads weights that are changing.
    """

    def __init__(self, agent: Agent, min_steps: int, seed: int) -> None:
        self.min_steps = min_steps  # In an iteration.
        self.max_steps: int | None = None  # That may wait.
        self.publish: Callable[[Agent], object] = lambda agent: None
        self.on_idle: Callable[[], object] = lambda: None
        self.seeds = Seeds(seed)
        policies = policies_of(agent)
        self._row_layouts = [RowLayout(policy) for policy in policies]
        self._policy_of = {seat: n for n, each in enumerate(policies) for seat in each.group.seats}
        self.row_bytes = max(rows.type.itemsize for rows in self._row_layouts)
        self._changed = threading.Condition()
        self._trajectories: list[list[Trajectory]] = [[] for _ in policies]
        # The buffers of open episodes that have complete rows, as an ordered set.
        self._unfinished: dict[EpisodeBuffer, None] = {}
        self._report = Report()
        self._worker_stats = WorkerStats()
        self._latest_agent = agent
        self._version = 0  # Of its weights.
        self.queued = 0  # Complete rows that wait for the learner.
        # An episode that takes the place of an ended one is like a copy's next. Any other is like
        # a copy's first, and until all of those have ended, the returns favour short episodes.
        self._first_episodes: set[EpisodeBuffer] = set()
        self._unreplaced_episodes = 0
        self._is_closed = False

    @property
    def capacity(self) -> int:
        """The most steps that may wait for the learner."""
        return max(self.max_steps or _QUEUED_ITERATIONS * self.min_steps, self.min_steps)

    @property
    def is_full(self) -> bool:
        """Whether the learner is so far behind that clients must wait."""
        return self.queued >= self.capacity and not self._is_closed

    def begin(self, seat: int) -> EpisodeBuffer | None:
        """The buffer for a new episode, or None if learning is over."""
        if self._is_closed:
            return None
        buffer = EpisodeBuffer(seat)
        with self._changed:
            if self._unreplaced_episodes:
                self._unreplaced_episodes -= 1
            else:
                self._first_episodes.add(buffer)
        return buffer

    def record(
        self,
        buffers: Sequence[EpisodeBuffer | None],
        act_input: ActInput,
        act_output: ActOutput,
        is_logged_action: Array,
        player: object,
    ) -> None:
        """Append to each of `buffers` its row of what `player` has decided."""
        if self._is_closed or not any(buffers):
            return
        version = self._version if player is self._latest_agent else self._version - 1
        rows = self._row_layouts[self._policy_of[int(act_input.seats[0])]].pack(
            act_input, act_output, is_logged_action, version
        )
        with self._changed:
            for buffer, row in zip(buffers, rows, strict=True):
                if buffer is not None:
                    if buffer.rows:
                        self._unfinished[buffer] = None
                        self.queued += 1
                    buffer.append(row)
                    buffer.length += 1
                    self._report.steps += 1
            self._wake()

    def close(
        self,
        buffer: EpisodeBuffer,
        terminated: bool,
        final_obs: Array | None = None,
        memory: Array | None = None,
    ) -> None:
        """End an episode.

        One that is neither terminated nor has a `final_obs` [1, ...] was abandoned. It bootstraps
        from its last decision, and its return is not reported.
        """
        policy_index = self._policy_of[buffer.seat]
        final_row = (
            None
            if final_obs is None
            else self._row_layouts[policy_index].pack_final(final_obs, memory)
        )
        with self._changed:
            self._first_episodes.discard(buffer)
            self._unreplaced_episodes += 1
            if self._is_closed or not buffer.rows:
                return
            self._unfinished.pop(buffer, None)
            if final_row is not None:
                buffer.append(final_row)
            trajectory = buffer.terminate() if terminated else buffer.cut()
            if trajectory.decisions:
                self._trajectories[policy_index].append(trajectory)
            if terminated or final_row is not None:
                self.queued += 1
                self._report.returns.append(buffer.episode_return)
                self._report.lengths.append(buffer.length)
            else:
                self._report.undescribed += 1
            self._wake()

    def shut(self) -> None:
        """Take nothing more. What has come since the last iteration is counted, and saved."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def set_weights(self, weights: State) -> None:
        """Have clients play with `weights` from now on."""
        agent = agent_from(weights, trust_code=True)
        self._latest_agent = agent
        self._version += 1
        self.publish(agent)

    def collect(
        self, weights: State, min_steps: int, actor_tasks: ActorTasks = None
    ) -> list[Fragment[Any]]:
        self.set_weights(weights)
        while not self._wait():
            self.on_idle()
        with self._changed:
            for buffer in self._unfinished:
                self._trajectories[self._policy_of[buffer.seat]].append(buffer.cut())
            self._unfinished = {}
            report, self._report = self._report, Report()
            report.first_episodes = bool(self._first_episodes)
            taken: list[list[Trajectory]] = [[] for _ in self._row_layouts]
            if not self._is_closed:
                taken, self._trajectories = self._trajectories, taken
                self.queued = 0
            elif not (report.steps or report.episodes):
                raise SourceClosedError
        report.agent_steps = report.steps
        pairs = list(zip(self._row_layouts, taken, strict=True))
        rollouts = tuple(
            layout.rollout(trajectories, self._version) for layout, trajectories in pairs
        )
        lags = np.concatenate(
            [layout.lags(trajectories, self._version) for layout, trajectories in pairs]
        )
        mean = float(lags.sum() / max(len(lags), 1))
        self._worker_stats = WorkerStats(policy_lag=mean, policy_lag_max=int(lags.max(initial=0)))
        return [Fragment(rollouts[0] if len(rollouts) == 1 else rollouts, report)]

    def worker_stats(self) -> WorkerStats:
        return self._worker_stats

    def state(self) -> State:
        """The state to checkpoint, which a run that steps its own environment can also resume."""
        with self._changed:
            counted = self._is_closed and not self._report.steps
            held = [
                [trajectory.state() for trajectory in each if counted]
                for each in self._trajectories
            ]
        own = {"held": held, "version": self._version, "row_bytes": self.row_bytes}
        return self.seeds.source_state() | own

    def restore(self, state: State, same_task: bool = True) -> bool:
        self.seeds = Seeds(**state["seeds"])
        if same_task and state.get("row_bytes") == self.row_bytes:
            self._trajectories = [list(map(Trajectory.from_state, each)) for each in state["held"]]
            self.queued = sum(
                trajectory.decisions for each in self._trajectories for trajectory in each
            )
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
