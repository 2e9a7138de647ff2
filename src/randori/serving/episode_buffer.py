"""Rollouts from episodes that go at their own pace, and have no table to keep them in step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from randori.agents.player import ActInput, ActOutput
from randori.agents.policy import Policy
from randori.base.types import Array, State
from randori.buffers.rollout import Rollout


class Trajectory(NamedTuple):
    """A trajectory. Unless it is `terminated`, its last row only shows what came next."""

    rows: bytes
    rewards: list[float]
    terminated: bool

    @property
    def decisions(self) -> int:
        """How many can be learned from."""
        return len(self.rewards) - (not self.terminated)

    def state(self) -> State:
        """As a checkpoint can hold it."""
        rows = np.frombuffer(self.rows, np.uint8).copy()
        return {"rows": rows, "rewards": np.array(self.rewards), "terminated": self.terminated}

    @classmethod
    def from_state(cls, state: State) -> "Trajectory":
        """The piece that gave `state`."""
        return cls(state["rows"].tobytes(), state["rewards"].tolist(), state["terminated"])


@dataclass(slots=True, eq=False)
class EpisodeBuffer:
    """An episode's decisions that have yet to be learned from. The last is still being paid."""

    seat: int
    rows: list[bytes] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # Of all rows but the last.
    owed: float = 0.0  # To the last.
    total: float = 0.0
    length: int = 0

    def pay(self, reward: float) -> None:
        """Add to the reward of the last decision. One before the first adds only to the total."""
        self.owed += reward
        self.total += reward

    def extend(self, row: bytes) -> None:
        """Close the last row, and open another."""
        if self.rows:
            self.rewards.append(self.owed)
        self.rows.append(row)
        self.owed = 0.0

    def cut(self) -> Trajectory:
        """Take out all that is closed."""
        piece = Trajectory(b"".join(self.rows), [*self.rewards, 0.0], terminated=False)
        self.rows, self.rewards = self.rows[-1:], []
        return piece

    def terminate(self) -> Trajectory:
        """All of it."""
        return Trajectory(b"".join(self.rows), [*self.rewards, self.owed], terminated=True)


class RowLayout:
    """How one `policy`'s decisions are kept. As bytes, a row holds no batch in memory."""

    def __init__(self, policy: Policy) -> None:
        self._policy, head = policy, policy.head
        self.type = np.dtype(
            [
                ("view", policy.preprocessor.form.type),
                ("memory", "f4", (policy.network_memory,)),
                ("mask", "?", (head.logits * policy.group.masked,)),
                ("sample", "f4", (head.parts,)),
                ("log_prob", "f4"),
                ("seat", "i4"),
                ("version", "i8"),  # Of the weights that decided.
                ("shown", "?"),
            ],
            align=True,
        )

    def of(self, turn: ActInput, choice: ActOutput, shown: Array, version: int) -> list[bytes]:
        """A row for each decision. Where `shown` [row], the action is not the policy's own."""
        assert choice.samples is not None
        rows = np.zeros(len(shown), self.type)
        rows["view"], rows["seat"], rows["version"] = choice.views, turn.seats, version
        rows["memory"] = turn.memory[:, : self._policy.network_memory]
        rows["sample"], rows["log_prob"], rows["shown"] = choice.samples, choice.log_probs, shown
        if self._policy.group.masked:
            rows["mask"] = turn.masks
        if shown.any():
            rows["sample"][shown] = self._policy.actions.encode(choice.actions[shown])
            rows["log_prob"][shown] = 0
        whole, size = rows.tobytes(), self.type.itemsize
        return [whole[first : first + size] for first in range(0, len(whole), size)]

    def closing(self, observations: Array, memory: Array | None) -> bytes:
        """The row for the last of `observations` [1, ...] of an episode that was cut short."""
        policy, row = self._policy, np.zeros(1, self.type)
        memories = np.zeros((1, policy.memory_size), np.float32)
        memories[0] = 0 if memory is None else memory
        row["view"] = policy.look(observations, memories)[0]
        row["memory"] = memories[:, : policy.network_memory]
        return row.tobytes()

    def rollout(self, pieces: Sequence[Trajectory], version: int) -> Rollout:
        """`pieces` end to end, for a learner whose weights are of `version`."""
        rows = np.frombuffer(b"".join(each.rows for each in pieces), self.type)
        rewards = np.array([reward for each in pieces for reward in each.rewards], float)
        lasts = np.cumsum([len(each.rewards) for each in pieces], dtype=np.int64) - 1
        ends = np.array([each.terminated for each in pieces], bool)
        terminated, cut, closing = np.zeros((3, len(rows)), bool)
        terminated[lasts[ends]] = cut[lasts[~ends] - 1] = closing[lasts[~ends]] = True

        def column(name: str, which: Array = ~closing) -> Array:
            return np.ascontiguousarray(rows[name][which])

        shown = column("shown")
        return Rollout(
            seats=column("seat").astype(np.int64),
            observations=column("view"),
            memories=column("memory"),
            masks=column("mask") if self._policy.group.masked else None,
            samples=column("sample"),
            log_probs=column("log_prob"),
            rewards=rewards[~closing],
            terminated=terminated[~closing],
            cut=cut[~closing],
            carried=(column("version") != version) | shown,
            cut_observations=column("view", closing),
            cut_memories=column("memory", closing),
            shown=shown if shown.any() else None,
        )

    def lags(self, pieces: Sequence[Trajectory], version: int) -> Array:
        """By how many versions each row's weights were behind."""
        kept = (each.rows[: each.decisions * self.type.itemsize] for each in pieces)
        return np.asarray(version - np.frombuffer(b"".join(kept), self.type)["version"])
