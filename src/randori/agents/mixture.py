"""An agent that is one of several, drawn anew for each episode."""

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
from randori.maths.sampling import draw_from

KIND = "mixture"


class Mixture(Agent):
    """Draws from `members` by their `shares`, at a seat's first turn. Some may be `greedy`.

    Its memory is that member's, and last of all 1 more than the member's index.
    """

    def __init__(
        self, members: Sequence[Agent], shares: Sequence[float], greedy: Sequence[bool]
    ) -> None:
        self.members, self.shares = members, np.array(shares) / np.sum(shares)
        self.named_players = [
            NamedPlayer("agent", *each) for each in zip(members, greedy, strict=True)
        ]
        self.design, self.teams = members[0].design, members[0].teams
        self.memory_size = 1 + max(member.memory_size for member in members)
        self.seed(secrets.randbits(64))

    def seed(self, seed: int) -> None:
        self._stream = np.array([derive(seed, Purpose.PLAYERS)], np.uint64)
        for number, member in enumerate(self.members):
            member.seed(derive(seed, Purpose.PLAYERS, number))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        whole = np.zeros(self.memory_size, np.float32) if memory is None else self._checked(memory)
        (number,) = self._drawn(whole[None], self._stream)
        member, greedy = self.members[number], greedy or self.named_players[number].greedy
        action, own = member.act(observation, self._own(memory), mask, seat, greedy)
        if own is not None:
            whole[: len(own)] = own
        whole[-1] = number + 1
        return action, whole

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        shares, own = self._belief(memory), self._own(memory)
        found = [self.members[n].probabilities(observation, own, mask, seat) for n in shares]
        if len(found) > 1 and not isinstance(found[0], np.ndarray):
            raise UsageError("With several choices, a mixture needs the memory that act() gave.")
        return found[0] if len(found) == 1 else np.average(found, 0, list(shares.values()))

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        shares, own = self._belief(memory).items(), self._own(memory)
        return sum(share * self.members[n].value(observation, own, seat) for n, share in shares)

    def check_fit(self, group: SeatGroup) -> None:
        for member in self.members:
            member.check_fit(group)

    def choose(self, turn: ActInput) -> ActOutput:
        which = self._drawn(turn.memory, turn.streams)
        for team in self.teams:  # A team is all one member, since only that was rated.
            rows = np.flatnonzero(np.isin(turn.seats, team) & (turn.memory[:, -1] == 0))
            copies = turn.copies[rows]
            if turn.episode_seeds is None:  # Those who begin together follow the first one's draw.
                _, firsts, places = np.unique(copies, return_index=True, return_inverse=True)
                which[rows] = which[rows[firsts[places]]]
            elif len(rows):
                shared = turn.episode_seeds[copies][:, team].sum(axis=1)
                which[rows] = self._drawn(turn.memory[rows], shared)
        choice = choose_by(turn, which, self.named_players)
        choice.memory[:, -1] = which + 1
        return choice

    def analyse(self, turn: ActInput) -> PolicyValue:
        """Where no member has been drawn yet, this is the mean over them all."""
        marks = turn.memory[:, -1].astype(np.intp)
        each = [
            analyse_by(turn, np.where(marks > 0, marks - 1, number), self.named_players)
            for number in range(len(self.members) if (marks == 0).any() else 1)
        ]
        shares = self.shares[: len(each)]
        odds = np.average([found.probabilities for found in each], 0, shares)
        values = np.average([found.values for found in each], 0, shares)
        return PolicyValue(odds, odds.argmax(axis=1), values)

    def recall(self, memory: Array, actions: Array) -> Array:
        return recall_by(memory, actions, memory[:, -1].astype(np.intp) - 1, self.named_players)

    def state(self, spread: float | None = None) -> State:
        return {
            "kind": KIND,
            "members": [member.state(spread) for member in self.members],
            "shares": self.shares.tolist(),
            "greedy": [each.greedy for each in self.named_players],
        }

    def _drawn(self, memory: Array, streams: Array) -> Array:
        fresh = draw_from(np.tile(self.shares, (len(memory), 1)), streams)
        return np.where(memory[:, -1] > 0, memory[:, -1].astype(np.intp) - 1, fresh)

    def _belief(self, memory: Array | None) -> dict[int, float]:
        """The share of each member that may be playing."""
        mark = 0 if memory is None else int(self._checked(memory)[-1])
        return {mark - 1: 1.0} if mark else dict(enumerate(self.shares.tolist()))

    def _own(self, memory: Array | None) -> Array | None:
        if len(shares := self._belief(memory)) > 1 or memory is None:
            return None
        width = self.members[min(shares)].memory_size
        return self._checked(memory)[:width] if width else None

    def _checked(self, memory: Any) -> Array:
        whole = np.array(memory, np.float32)
        if whole.shape != (self.memory_size,) or whole[-1] not in range(len(self.members) + 1):
            raise UsageError("`memory` must be None, or what this agent's act() last returned.")
        return whole
