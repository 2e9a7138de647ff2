"""An opponent who is someone else in each game."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from randori.agents.dispatch import choose_by, recall_by
from randori.agents.player import ActInput, ActOutput, NamedPlayer
from randori.base.types import Array
from randori.envs.env import Env, SeatGroup
from randori.maths.sampling import uniforms
from randori.players.batched_policies import BatchedPolicies
from randori.players.user import UserPlayer

ITSELF = -1  # In place of a player's number: the learner fills both sides.
_BANK = -2


class Seatable(Protocol):
    """A player that has yet to meet an environment. It can be pickled."""

    def seat(self, env: Env) -> NamedPlayer:
        """The player for `env`."""


class MatchSpec(NamedTuple):
    """What a roster must know from the start."""

    sides: Array  # [2, seat] true where that side sits
    memory_size: int  # The largest of any player's.


class OpponentDistribution(NamedTuple):
    """Players by their numbers, and the odds with which each new game draws one."""

    owner: int  # Whom they play against.
    players: Mapping[int, Seatable]
    odds: Mapping[int, float]
    counts: bool = True  # Whether the new games' outcomes count.


class OpponentSampler:
    """A table asks it to `draw` for each new game, and it then plays as the one that was drawn.

    Where any player has a memory, its own is that player's, and last of all the player's number.
    """

    def __init__(self, env: Env, contest: MatchSpec) -> None:
        self._env, self.sides = env, contest.sides
        self.memory_size = contest.memory_size + bool(contest.memory_size)
        self.facing: Array = np.full(env.copies, ITSELF)  # [copy] A change makes a new array.
        self._entrants: dict[int, NamedPlayer] = {}
        self._scripts: dict[tuple[int, int], NamedPlayer] = {}
        self.enter(OpponentDistribution(0, {}, {ITSELF: 1.0}))

    def enter(self, cast: OpponentDistribution) -> None:
        """Draw from `cast` from now on. Whoever is in the middle of a game stays to finish it."""
        staying = set(self.facing.tolist())
        named_players = {
            number: each for number, each in self._entrants.items() if number in staying
        }
        for number, contender in cast.players.items():
            named_players[number] = self._scripts.get((cast.owner, number)) or contender.seat(
                self._env
            )
            if isinstance(
                named_players[number].player, UserPlayer
            ):  # It holds its memories itself.
                self._scripts[cast.owner, number] = named_players[number]
        bank = BatchedPolicies(named_players, lambda turn: self.facing[turn.copies])
        named_players[_BANK], self._banked = (
            NamedPlayer("of the league", bank),
            np.array(list(bank.held)),
        )
        self._entrants, self._numbers = named_players, np.array(list(cast.odds))
        self._edges, self.counts = np.cumsum(list(cast.odds.values())), cast.counts

    def draw(self, copies: Array, streams: Array) -> None:
        """Choose who plays the new game in each of `copies` [row]."""
        points = uniforms(streams, 1)[:, 0] * self._edges[-1]
        self.facing = self.facing.copy()
        self.facing[copies] = self._numbers[np.searchsorted(self._edges[:-1], points, "right")]

    def knows(self, facing: Array) -> bool:
        """Whether it could go on with games against these."""
        return set(facing.tolist()) <= {ITSELF, *self._entrants}

    def check_fit(self, group: SeatGroup) -> None:
        """A league checks each player as it joins."""

    def choose(self, turn: ActInput) -> ActOutput:
        which = self.facing[turn.copies]
        choice = choose_by(
            turn, np.where(np.isin(which, self._banked), _BANK, which), self._entrants
        )
        if self.memory_size:
            choice.memory[:, -1] = which
        return choice

    def recall(self, memory: Array, actions: Array) -> Array:
        return recall_by(memory, actions, memory[:, -1].astype(np.intp), self._entrants)
