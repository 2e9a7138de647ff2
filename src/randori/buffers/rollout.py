"""On-policy experience: a flat table with one row for each decision, however seats took turns.

Each seat's trajectories lie end to end, so returns are one backward scan, and joining rollouts is
concatenation. Each row keeps the hidden state with which it was read, so values are one flat pass,
and a sequence can start at any row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from randori.agents.player import ActInput, ActOutput
from randori.agents.policy import Policy
from randori.base.kernels import kernel
from randori.base.memory import Need, require_memory
from randori.base.types import Array, State
from randori.collect.runner import Decision
from randori.envs.env import Env, Step

_ROW_BYTES = 100  # Roughly what a decision takes besides its observation.


@dataclass(frozen=True)
class Rollout:
    """Trajectories laid end to end. Each is one seat's consecutive decisions within one episode.

    A trajectory's last row is either `terminated` or `cut`. It is cut when it was truncated or the
    rollout ended, and then what the seat saw next is in `cut_observations`. Observations are
    already preprocessed, and memories are the network's hidden states when it read them.
    """

    seats: Array  # [row]
    observations: Array  # [row, ...]
    memories: Array  # [row, memory_size]
    masks: Array | None  # [row, action]
    samples: Array  # [row, part] as the policy drew them
    log_probs: Array  # [row]
    rewards: Array  # [row] the sum of the seat's rewards from this decision until its next
    terminated: Array  # [row]
    cut: Array  # [row]
    carried: Array  # [row] it was decided in an earlier rollout, and so with earlier weights
    cut_observations: Array  # [cut row, ...]
    cut_memories: Array  # [cut row, memory_size]
    cut_masks: Array | None = None  # [cut row, action] all true where they are not known
    teacher_params: Array | None = None  # [row, ...] the parameters of the teacher's distribution
    is_logged_action: Array | None = None  # [row] a client chose it, so it has no log-probability
    order: Array | None = None  # [row] with one seat, how many of its steps were played earlier

    def __len__(self) -> int:
        return len(self.seats)

    @classmethod
    def join(cls, rollouts: Sequence[Self]) -> Self:
        """One rollout that holds all of `rollouts`."""
        if len(rollouts) == 1:
            return rollouts[0]
        columns: dict[str, Any] = {}
        for field in fields(cls):
            parts = [getattr(each, field.name) for each in rollouts]
            # A worker that is behind may have played before a teacher came, or after one left.
            is_missing = any(part is None for part in parts)
            columns[field.name] = None if is_missing else np.concatenate(parts)
        return cls(**columns)


def require_room(policy: Policy, steps: int) -> None:
    """Refuse a batch of `steps` that would not fit in memory, as observations and as features."""
    floats = policy.observations.features + policy.network_memory + policy.head.parts
    mask_bytes = policy.head.logits if policy.group.masked else 0
    row_bytes = policy.preprocessor.form.bytes + 4 * floats + mask_bytes + _ROW_BYTES
    size = steps * len(policy.group.seats) * row_bytes
    advice = "Lower `envs`, `rollout` or `batch`."
    require_memory(Need(f"A batch of {steps:,} steps", size, advice))


class RolloutWriter:
    """A `TrajectoryWriter` that gives a `Rollout`, or a tuple of one for each of `policies`."""

    def __init__(
        self,
        env: Env,
        length: int,
        policies: Sequence[Policy],
        has_teacher: bool,
        keeps_ends: bool = False,
    ) -> None:
        self._buffers = [
            RolloutBuffer(env, length, each, has_teacher, keeps_ends) for each in policies
        ]

    def decide(self, decisions: Sequence[Decision]) -> None:
        for turn, choice, policy_index in decisions:
            self._buffers[policy_index].decide(turn, choice)

    def observe(self, step: Step) -> None:
        for buffer in self._buffers:
            buffer.observe(step)

    def finish(self, step: Step) -> Rollout | tuple[Rollout, ...]:
        rollouts = tuple(buffer.finish(step) for buffer in self._buffers)
        return rollouts[0] if len(rollouts) == 1 else rollouts

    def state(self) -> State:
        return {"recorders": [buffer.state() for buffer in self._buffers]}

    def fits(self, state: State) -> bool:
        return all(r.fits(s) for r, s in zip(self._buffers, state["recorders"], strict=True))

    def restore(self, state: State | None, step: Step) -> None:
        for index, buffer in enumerate(self._buffers):
            buffer.restore(state and state["recorders"][index])


class RolloutBuffer:
    """Preallocated arrays in which one policy's rollouts of up to `length` steps are built.

    A decision's row stays open, gathering rewards, until its seat decides again or is done. If the
    seat is still waiting for its turn when a rollout ends, the row is carried into the next
    rollout, because its reward is incomplete and it has no observation to bootstrap from. The last
    row of a seat that dies stays open until the seat returns or the episode ends, since it may yet
    get a reward.

    With `keeps_ends`, a terminal row is also `cut`, so that its final observation is kept.
    """

    def __init__(
        self,
        env: Env,
        length: int,
        policy: Policy,
        has_teacher: bool = False,
        keeps_ends: bool = False,
    ) -> None:
        self._policy, self._keeps_ends = policy, keeps_ends
        group = env.layout.group_of(policy.group.seats[0])
        self._group_index = env.layout.place_of(group.seats[0])[0]
        self._seat_count = env.layout.seats
        self._member_of_seat = np.zeros(self._seat_count, np.int64)
        self._member_of_seat[list(group.seats)] = range(len(group.seats))
        rows = (length + 1) * env.copies * len(policy.group.seats)
        memory_size = policy.network_memory
        mask_size = policy.head.logits if group.masked else 0
        teacher_size = policy.head.params_size if has_teacher else 0
        # These names are stored in checkpoints.
        self._columns: dict[str, Array] = {
            "lanes": np.zeros(rows, np.int64),
            "observations": policy.preprocessor.form.zeros(rows),
            "memories": np.zeros((rows, memory_size), np.float32),
            "masks": np.zeros((rows, mask_size), bool),
            "samples": np.zeros((rows, policy.head.parts), np.float32),
            "log_probs": np.zeros(rows, np.float32),
            "teacher_odds": np.zeros((rows, teacher_size), np.float32),
            "rewards": np.zeros(rows),
            "terminated": np.zeros(rows, bool),
        }
        self._masked, self._has_teacher = group.masked, has_teacher
        self._terminated = self._columns["terminated"]
        self._cut = np.zeros(rows, bool)
        self._next_observations = policy.preprocessor.form.zeros(rows)
        self._next_memories = np.zeros((rows, memory_size), np.float32)
        self._next_masks = np.ones((rows, mask_size), bool)
        # [lane, ...] the whole memory after its last decision. A truncation wipes the runner's.
        self._latest_memories = np.zeros(
            (env.copies * self._seat_count, policy.memory_size), np.float32
        )
        self._open_row = np.full(env.copies * self._seat_count, -1)  # [lane] its open row, or -1
        self._truncated_rows = np.zeros(len(self._open_row), np.int64)
        self._size = self._carried_rows = 0

    def decide(self, turn: ActInput, choice: ActOutput) -> None:
        """Open a row for each of these decisions."""
        assert choice.preprocessed_obs is not None
        assert choice.samples is not None
        assert choice.log_probs is not None
        columns = self._columns
        rows = slice(self._size, self._size + len(turn.seats))
        _open_rows(
            self._open_row, columns["lanes"], self._size, turn.copies, turn.seats, self._seat_count
        )
        columns["observations"][rows] = choice.preprocessed_obs
        if self._latest_memories.size:
            columns["memories"][rows] = turn.memory[:, : self._next_memories.shape[1]]
            self._latest_memories[columns["lanes"][rows]] = choice.memory[
                :, : self._latest_memories.shape[1]
            ]
        columns["samples"][rows] = choice.samples
        columns["log_probs"][rows] = choice.log_probs
        if turn.masks is not None:
            columns["masks"][rows] = turn.masks
        if choice.teacher_params is not None:
            columns["teacher_odds"][rows] = choice.teacher_params
        self._size = rows.stop

    def observe(self, step: Step) -> None:
        """Add the rewards to the open rows, and close those whose seat is done."""
        if self._keeps_ends and step.terminated.any():
            ending = self._open_row[(self._open_row >= 0) & step.terminated.ravel()]
            self._cut_at(ending, step.final_observations, step.final_masks)
        count = _add_rewards(
            self._open_row,
            step.rewards.ravel(),
            step.terminated.ravel(),
            step.truncated.ravel(),
            step.alive.ravel(),
            step.finished,
            self._columns["rewards"],
            self._terminated,
            self._truncated_rows,
        )
        if count:
            self._cut_at(self._truncated_rows[:count], step.final_observations, step.final_masks)

    def finish(self, step: Step) -> Rollout:
        """The rollout so far, which ends at `step`. It shares no array with the buffer."""
        # A seat that is about to act has an observation to bootstrap from, so its row closes.
        acting = step.acting.ravel()
        self._cut_at(self._open_row[(self._open_row >= 0) & acting], step.observations, step.masks)
        self._open_row[acting] = -1

        # Sorting by lane lays each trajectory out in one piece.
        columns = self._columns
        lanes = columns["lanes"][: self._size]
        order = np.argsort(lanes, kind="stable")
        waiting = self._open_row[lanes[order]] == order
        # A waiting row leaves its trajectory, which is therefore cut one row earlier.
        before = np.flatnonzero(waiting[1:] & (lanes[order[1:]] == lanes[order[:-1]]))
        before = before[~(self._terminated | self._cut)[order[before]]]
        last_rows, waiting_rows = order[before], order[before + 1]
        self._cut[last_rows] = True
        self._next_observations[last_rows] = columns["observations"][waiting_rows]
        self._next_memories[last_rows] = columns["memories"][waiting_rows]
        self._next_masks[last_rows] = columns["masks"][waiting_rows]

        order = order[~waiting]
        cut = self._cut[order]
        rollout = Rollout(
            seats=lanes[order] % self._seat_count,
            observations=columns["observations"].take(order, 0),
            memories=columns["memories"].take(order, 0),
            masks=columns["masks"].take(order, 0) if self._masked else None,
            samples=columns["samples"].take(order, 0),
            log_probs=columns["log_probs"][order],
            rewards=columns["rewards"][order],
            terminated=self._terminated[order],
            cut=cut,
            carried=order < self._carried_rows,
            cut_observations=self._next_observations.take(order[cut], 0),
            cut_memories=self._next_memories.take(order[cut], 0),
            cut_masks=self._next_masks.take(order[cut], 0) if self._masked else None,
            teacher_params=columns["teacher_odds"].take(order, 0) if self._has_teacher else None,
            order=order if self._seat_count == 1 else None,
        )
        self.restore(self.state())  # Only the waiting rows remain.
        return rollout

    def state(self) -> State:
        """The open rows."""
        rows = self._open_row[self._open_row >= 0]
        state = {name: column[rows] for name, column in self._columns.items()}
        # As bytes, since a checkpoint cannot hold a structured array.
        state["observations"] = state["observations"].ravel().view(np.uint8)
        return state | {"latest": self._latest_memories[state["lanes"]]}

    def fits(self, state: State) -> bool:
        """Whether `state` can be restored. A teacher may have come or gone since."""
        return bool(state["teacher_odds"].shape[1]) == self._has_teacher

    def restore(self, state: State | None) -> None:
        """Begin a rollout with the open rows of `state`, or with none."""
        for array in (self._columns["rewards"], self._terminated, self._cut):
            array.fill(0)
        self._open_row.fill(-1)
        self._size = self._carried_rows = 0
        if state is not None:
            self._size = self._carried_rows = len(state["lanes"])
            for name, column in self._columns.items():
                part = column[: self._size]
                part[:] = state[name].view(part.dtype).reshape(part.shape)
            self._latest_memories[state["lanes"]] = state["latest"]
            self._open_row[state["lanes"]] = np.arange(self._size)

    def _cut_at(
        self, rows: Array, observations: tuple[Array, ...], masks: tuple[Array | None, ...]
    ) -> None:
        """Cut the trajectories that end in `rows`, to be bootstrapped from `observations`."""
        lanes = self._columns["lanes"][rows]
        copies, seats = np.divmod(lanes, self._seat_count)
        obs = observations[self._group_index][copies, self._member_of_seat[seats]]
        memory = self._latest_memories[lanes]
        self._cut[rows] = True
        self._next_observations[rows] = self._policy.preprocess(obs, memory)[0]
        self._next_memories[rows] = memory[:, : self._next_memories.shape[1]]
        if (own_masks := masks[self._group_index]) is not None:
            legal = own_masks[copies, self._member_of_seat[seats]]
            self._next_masks[rows] = legal | ~legal.any(axis=1, keepdims=True)


@kernel
def _open_rows(
    open_rows: Array, lanes: Array, first: int, copies: Array, seats: Array, seat_count: int
) -> None:
    """Make the rows from `first` on the open ones of these `copies` and `seats` [row]."""
    for i in range(len(copies)):
        lanes[first + i] = copies[i] * seat_count + seats[i]
        open_rows[lanes[first + i]] = first + i


@kernel
def _add_rewards(
    open_rows: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    alive: Array,
    finished: Array,
    row_rewards: Array,
    row_terminated: Array,
    truncated_rows: Array,
) -> int:
    """Add each lane's reward to its open row, and close the row if its trajectory is over.

    The first five arrays are [lane]. Returns how many `truncated_rows` it wrote.
    """
    seats = len(open_rows) // len(finished)
    count = 0
    for lane in range(len(open_rows)):
        row = open_rows[lane]
        if row < 0:
            continue
        row_rewards[row] += rewards[lane]
        if terminated[lane] or row_terminated[row]:
            row_terminated[row] = True
            # A dead seat may still get rewards, until it returns or the episode ends.
            if alive[lane] or finished[lane // seats]:
                open_rows[lane] = -1
        elif truncated[lane]:
            truncated_rows[count] = row
            count += 1
            open_rows[lane] = -1
    return count
