"""On-policy experience: one row for each decision, however the seats took turns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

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
    """Trajectories laid end to end. Each is one seat's consecutive decisions within one life.

    A trajectory's last row is either `terminated` or `cut`. It is cut when it was truncated or
    the rollout ended, and then what the seat saw next is in `cut_observations`. Observations
    are as the agent's lens showed them, and memories are its network's when it read them.
    """

    seats: Array  # [row]
    observations: Array  # [row, ...]
    memories: Array  # [row, memory_size]
    masks: Array | None  # [row, action]
    samples: Array  # [row, part] as the policy drew them
    log_probs: Array  # [row]
    rewards: Array  # [row] all that the seat was paid from this decision until its next
    terminated: Array  # [row]
    cut: Array  # [row]
    carried: Array  # [row] it was decided in an earlier rollout, and so with earlier weights
    cut_observations: Array  # [cut row, ...]
    cut_memories: Array  # [cut row, memory_size]
    teacher_odds: Array | None = None  # [row, ...] as in `randori.maths.sampling`
    shown: Array | None = None  # [row] someone else chose the action, so it has no `log_probs`
    order: Array | None = None  # [row] with one seat, how many of its steps were played earlier

    def __len__(self) -> int:
        return len(self.seats)

    @classmethod
    def join(cls, rollouts: Sequence[Self]) -> Self:
        """One rollout that holds all of `rollouts`."""
        if len(rollouts) == 1:
            return rollouts[0]
        columns = [[getattr(each, field.name) for each in rollouts] for field in fields(cls)]
        # A worker that is behind may have played before a teacher came, or after one left.
        whole = (all(part is not None for part in parts) for parts in columns)
        pairs = zip(columns, whole, strict=True)
        return cls(*(np.concatenate(parts) if kept else None for parts, kept in pairs))  # type: ignore[arg-type]


def require_room(agent: Policy, steps: int) -> None:
    """Refuse a batch of `steps` that could not be held, both as it was seen and as features."""
    numbers = agent.observations.features + agent.network_memory + agent.head.parts
    masks = agent.head.logits * agent.group.masked
    size = (
        steps
        * len(agent.group.seats)
        * (agent.preprocessor.form.bytes + 4 * numbers + masks + _ROW_BYTES)
    )
    advice = "Lower `envs`, `rollout` or `batch`."
    require_memory(Need(f"A batch of {steps:,} steps", size, advice))


class RolloutWriter:
    """A `TrajectoryWriter` whose experience is a rollout, or a tuple of one for each of `policies`."""

    def __init__(self, env: Env, length: int, policies: Sequence[Policy], taught: bool) -> None:
        self._recorders = [RolloutBuffer(env, length, policy, taught) for policy in policies]

    def decide(self, decisions: Sequence[Decision]) -> None:
        for turn, choice, named_player in decisions:
            self._recorders[named_player].decide(turn, choice)

    def observe(self, step: Step) -> None:
        for recorder in self._recorders:
            recorder.observe(step)

    def finish(self, step: Step) -> Rollout | tuple[Rollout, ...]:
        rollouts = tuple(recorder.finish(step) for recorder in self._recorders)
        return rollouts[0] if len(rollouts) == 1 else rollouts

    def state(self) -> State:
        return {"recorders": [recorder.state() for recorder in self._recorders]}

    def fits(self, state: State) -> bool:
        return all(r.fits(s) for r, s in zip(self._recorders, state["recorders"], strict=True))

    def restore(self, state: State | None, step: Step) -> None:
        for number, recorder in enumerate(self._recorders):
            recorder.restore(state and state["recorders"][number])


class RolloutBuffer:
    """Builds rollouts of up to `length` steps for `agent`, in preallocated arrays.

    A decision stays open, gathering rewards, until its seat decides again or its life ends. One
    whose seat is still waiting for its turn when a rollout ends moves on to the next rollout,
    because its reward is incomplete and it has no observation to bootstrap from. The last decision
    of a seat that dies stays open until it returns or the episode ends, since it may yet be paid.
    """

    def __init__(self, env: Env, length: int, agent: Policy, taught: bool = False) -> None:
        self._agent, group = agent, env.layout.group_of(agent.group.seats[0])
        self._group_index = env.layout.place_of(group.seats[0])[0]
        self._seats = env.layout.seats
        self._members = np.zeros(self._seats, np.int64)
        self._members[list(group.seats)] = range(len(group.seats))
        rows = (length + 1) * env.copies * len(agent.group.seats)
        head, memory_size = agent.head, agent.network_memory
        self._columns: dict[str, Array] = {
            "lanes": np.zeros(rows, np.int64),
            "observations": agent.preprocessor.form.zeros(rows),
            "memories": np.zeros((rows, memory_size), np.float32),
            "masks": np.zeros((rows, head.logits * group.masked), bool),
            "samples": np.zeros((rows, head.parts), np.float32),
            "log_probs": np.zeros(rows, np.float32),
            "teacher_odds": np.zeros((rows, head.params_size * taught), np.float32),
            "rewards": np.zeros(rows),
            "terminated": np.zeros(rows, bool),
        }
        self._masked, self._taught = group.masked, taught
        self._terminated, self._cut = self._columns["terminated"], np.zeros(rows, bool)
        self._next_observations = agent.preprocessor.form.zeros(rows)
        self._next_memories = np.zeros((rows, memory_size), np.float32)
        # [lane, ...] the whole memory after its last decision. A truncation wipes the table's.
        self._latest = np.zeros((env.copies * self._seats, agent.memory_size), np.float32)
        self._open = np.full(env.copies * self._seats, -1)  # [lane] its open row, or -1
        self._truncated_rows = np.zeros(len(self._open), np.int64)
        self._rows = self._carried = 0

    def decide(self, turn: ActInput, choice: ActOutput) -> None:
        """Open a row for each of these decisions."""
        assert choice.views is not None
        assert choice.samples is not None
        assert choice.log_probs is not None
        columns = self._columns
        rows = slice(self._rows, self._rows + len(turn.seats))
        _open_rows(self._open, columns["lanes"], self._rows, turn.copies, turn.seats, self._seats)
        columns["observations"][rows] = choice.views
        if self._latest.size:
            columns["memories"][rows] = turn.memory[:, : self._next_memories.shape[1]]
            self._latest[columns["lanes"][rows]] = choice.memory[:, : self._latest.shape[1]]
        columns["samples"][rows] = choice.samples
        columns["log_probs"][rows] = choice.log_probs
        if turn.masks is not None:
            columns["masks"][rows] = turn.masks
        if choice.teacher_odds is not None:
            columns["teacher_odds"][rows] = choice.teacher_odds
        self._rows = rows.stop

    def observe(self, step: Step) -> None:
        """Credit the open rows with what happened, and close those whose life ended."""
        count = _credit(
            self._open,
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
            self._cut_at(self._truncated_rows[:count], step.final_observations)

    def finish(self, step: Step) -> Rollout:
        """The rollout so far, which ends at `step`. It shares no array with the recorder."""
        acting = step.acting.ravel()
        self._cut_at(self._open[(self._open >= 0) & acting], step.observations)
        self._open[acting] = -1

        columns = self._columns
        lanes = columns["lanes"][: self._rows]
        order = np.argsort(lanes, kind="stable")
        waiting = self._open[lanes[order]] == order
        # A waiting row leaves its trajectory, which is therefore cut one row earlier.
        places = np.flatnonzero(waiting[1:] & (lanes[order[1:]] == lanes[order[:-1]]))
        places = places[~(self._terminated | self._cut)[order[places]]]
        self._cut[order[places]] = True
        self._next_observations[order[places]] = columns["observations"][order[places + 1]]
        self._next_memories[order[places]] = columns["memories"][order[places + 1]]

        order = order[~waiting]
        cut = self._cut[order]
        rollout = Rollout(
            seats=lanes[order] % self._seats,
            observations=columns["observations"].take(order, 0),
            memories=columns["memories"].take(order, 0),
            masks=columns["masks"].take(order, 0) if self._masked else None,
            samples=columns["samples"].take(order, 0),
            log_probs=columns["log_probs"][order],
            rewards=columns["rewards"][order],
            terminated=self._terminated[order],
            cut=cut,
            carried=order < self._carried,
            cut_observations=self._next_observations.take(order[cut], 0),
            cut_memories=self._next_memories.take(order[cut], 0),
            teacher_odds=columns["teacher_odds"].take(order, 0) if self._taught else None,
            order=order if self._seats == 1 else None,
        )
        self.restore(self.state())
        return rollout

    def state(self) -> State:
        """The open rows."""
        rows = self._open[self._open >= 0]
        state = {name: column[rows] for name, column in self._columns.items()}
        # As bytes, since a checkpoint cannot hold a structured array.
        state["observations"] = state["observations"].ravel().view(np.uint8)
        return state | {"latest": self._latest[state["lanes"]]}

    def fits(self, state: State) -> bool:
        """Whether `state` can be restored. A teacher may have come or gone since."""
        return bool(state["teacher_odds"].shape[1]) == self._taught

    def restore(self, state: State | None) -> None:
        """Begin a rollout with the open rows of `state`, or with none."""
        for array in (self._columns["rewards"], self._terminated, self._cut):
            array.fill(0)
        self._open.fill(-1)
        self._rows = self._carried = 0
        if state is not None:
            self._rows = self._carried = len(state["lanes"])
            for name, column in self._columns.items():
                part = column[: self._rows]
                part[:] = state[name].view(part.dtype).reshape(part.shape)
            self._latest[state["lanes"]] = state["latest"]
            self._open[state["lanes"]] = np.arange(self._rows)

    def _cut_at(self, rows: Array, observations: tuple[Array, ...]) -> None:
        lanes = self._columns["lanes"][rows]
        copies, seats = np.divmod(lanes, self._seats)
        seen = observations[self._group_index][copies, self._members[seats]]
        memory = self._latest[lanes]
        self._cut[rows] = True
        self._next_observations[rows] = self._agent.look(seen, memory)[0]
        self._next_memories[rows] = memory[:, : self._next_memories.shape[1]]


@kernel
def _open_rows(
    open_rows: Array, lanes: Array, first: int, copies: Array, seats: Array, all_seats: int
) -> None:
    for i in range(len(copies)):
        lanes[first + i] = copies[i] * all_seats + seats[i]
        open_rows[lanes[first + i]] = first + i


@kernel
def _credit(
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
    """The first five arrays are [lane]. Returns how many `truncated_rows` it wrote."""
    count, seats = 0, len(open_rows) // len(finished)
    for lane in range(len(open_rows)):
        row = open_rows[lane]
        if row < 0:
            continue
        row_rewards[row] += rewards[lane]
        if terminated[lane] or row_terminated[row]:
            row_terminated[row] = True
            if alive[lane] or finished[lane // seats]:
                open_rows[lane] = -1
        elif truncated[lane]:
            truncated_rows[count] = row
            count += 1
            open_rows[lane] = -1
    return count
