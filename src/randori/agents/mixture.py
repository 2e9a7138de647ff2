"""A mixed strategy: an agent that is one of several, sampled anew for each episode."""

import copy
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from randori.agents.agent import Agent
from randori.agents.dispatch import analyse_by, choose_by, recall_by
from randori.agents.player import ActInput, ActOutput, NamedPlayer, PolicyValue
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.rng import Purpose, derive
from randori.maths.sampling import sample_categorical


class Mixture(Agent):
    """An agent that samples one of `members` by their `shares`, at a seat's first step.

    `greedy` says which members never sample their actions. The mixture's memory is the member's,
    padded, and then one entry that is the member's index plus 1, or 0 until one has been sampled.
    """

    kind = "mixture"

    def __init__(
        self, members: Sequence[Agent], shares: Sequence[float], greedy: Sequence[bool]
    ) -> None:
        self.members = members
        self.shares = np.array(shares) / np.sum(shares)
        self.named_players = [
            NamedPlayer("agent", member, is_greedy)
            for member, is_greedy in zip(members, greedy, strict=True)
        ]
        self.design = members[0].design
        self.teams = members[0].teams
        self.memory_size = 1 + max(member.memory_size for member in members)
        self.seed(secrets.randbits(64))

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for index, member in enumerate(self.members):
            member.seed(derive(seed, Purpose.PLAYERS, index))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        next_memory = self._checked(np.zeros(self.memory_size) if memory is None else memory)
        (index,) = self._members_in_play(next_memory[None], self._stream)
        greedy = greedy or self.named_players[index].greedy
        action, member_memory = self.members[index].act(
            observation, self._member_memory(memory), mask, seat, greedy
        )
        if member_memory is not None:
            next_memory[: len(member_memory)] = member_memory
        next_memory[-1] = index + 1
        return action, next_memory

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        shares = self._member_probs(memory)
        memory = self._member_memory(memory)
        probs = [self.members[i].probabilities(observation, memory, mask, seat) for i in shares]
        if len(probs) == 1:
            return probs[0]
        if not isinstance(probs[0], np.ndarray):
            raise UsageError(
                "With multi-part actions, a mixture needs the memory that act() returned."
            )
        return np.average(probs, 0, list(shares.values()))

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        shares = self._member_probs(memory)
        memory = self._member_memory(memory)
        return sum(shares[i] * self.members[i].value(observation, memory, seat) for i in shares)

    def check_fit(self, group: SeatGroup) -> None:
        for member in self.members:
            member.check_fit(group)

    def choose(self, turn: ActInput) -> ActOutput:
        indices = self._members_in_play(turn.memory, turn.streams)
        for team in self.teams:  # A team is all one member, since only that was rated.
            rows = np.flatnonzero(np.isin(turn.seats, team) & (turn.memory[:, -1] == 0))
            copies = turn.copies[rows]
            if turn.episode_seeds is None:  # Seats that begin together follow the first of them.
                _, firsts, inverse = np.unique(copies, return_index=True, return_inverse=True)
                indices[rows] = indices[rows[firsts[inverse]]]
            elif len(rows):
                team_seeds = turn.episode_seeds[copies][:, team].sum(axis=1)
                indices[rows] = self._members_in_play(turn.memory[rows], team_seeds)
        output = choose_by(turn, indices, self.named_players)
        output.memory[:, -1] = indices + 1
        return output

    def analyse(self, turn: ActInput) -> PolicyValue:
        """The member's policy and value, or the mean over all where none is sampled yet."""
        indices = _member_indices(turn.memory)
        candidates = len(self.members) if (indices < 0).any() else 1
        results = [
            analyse_by(turn, np.where(indices >= 0, indices, candidate), self.named_players)
            for candidate in range(candidates)
        ]
        shares = self.shares[:candidates]
        probs = np.average([result.probabilities for result in results], 0, shares)
        values = np.average([result.values for result in results], 0, shares)
        return PolicyValue(probs, probs.argmax(axis=1), values)

    def recall(self, memory: Array, actions: Array) -> Array:
        """As in `RemembersActions`."""
        return recall_by(memory, actions, _member_indices(memory), self.named_players)

    def state(self, std: float | None = None, /) -> State:
        return {
            "kind": self.kind,
            "members": [member.state(std) for member in self.members],
            "shares": self.shares.tolist(),
            "greedy": [player.greedy for player in self.named_players],
        }

    @property
    def groups(self) -> Sequence[SeatGroup]:
        return self.members[0].groups

    @property
    def reports_probs(self) -> bool:
        return all(member.reports_probs for member in self.members)

    @property
    def simulations(self) -> int | None:
        sizes = [each.simulations for each in self.members if each.simulations is not None]
        return max(sizes, default=None)

    @property
    def searches_real_rules(self) -> bool:
        return any(member.searches_real_rules for member in self.members)

    def with_simulations(self, simulations: int) -> "Mixture":
        return self.with_members([each.with_simulations(simulations) for each in self.members])

    def with_members(self, members: Sequence[Agent]) -> "Mixture":
        """The same mixture of other versions of its members."""
        mixture = copy.copy(self)
        mixture.members = members
        pairs = zip(self.named_players, members, strict=True)
        mixture.named_players = [named._replace(player=member) for named, member in pairs]
        return mixture

    def _members_in_play(self, memory: Array, rng_states: Array) -> Array:
        """Each row's member: the one in its memory, or else a new sample."""
        sampled = sample_categorical(np.tile(self.shares, (len(memory), 1)), rng_states)
        indices = _member_indices(memory)
        return np.where(indices >= 0, indices, sampled)

    def _member_probs(self, memory: Array | None) -> dict[int, float]:
        """The probability of each member that may be playing, by its index."""
        index = -1 if memory is None else int(self._checked(memory)[-1]) - 1
        return {index: 1.0} if index >= 0 else dict(enumerate(self.shares.tolist()))

    def _member_memory(self, memory: Array | None) -> Array | None:
        """The part of `memory` that belongs to the member in play, if there is one."""
        candidates = self._member_probs(memory)
        if memory is None or len(candidates) > 1:
            return None
        size = self.members[min(candidates)].memory_size
        return self._checked(memory)[:size] if size else None

    def _checked(self, memory: Any) -> Array:
        """A float32 copy of a caller's `memory`."""
        array = np.array(memory, np.float32)
        if array.shape != (self.memory_size,) or array[-1] not in range(len(self.members) + 1):
            raise UsageError("`memory` must be None, or what this agent's act() last returned.")
        return array


def _member_indices(memory: Array) -> Array:
    """The member in each row of a mixture's `memory`, or -1 where none is sampled yet."""
    return memory[:, -1].astype(np.intp) - 1
