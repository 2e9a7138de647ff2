"""A league's opponent, who is a different player in each game, and on each side of it.

To the runner it is one player, so no actor or learner knows about the league.
"""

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

SELF_PLAY = -1  # In place of a player's id: the learner fills that side too.
_BATCHED = -2  # The id of the `BatchedPolicies`.


class PlayerFactory(Protocol):
    """A description of a player that can be pickled, and built once its environment exists."""

    def seat(self, env: Env) -> NamedPlayer:
        """The player for `env`."""


class MatchSpec(NamedTuple):
    """The facts of a league's games that an `OpponentSampler` needs before it has any player."""

    sides: Array  # [side, seat] true where that side sits
    memory_size: int  # The largest of any player's.


class OpponentDistribution(NamedTuple):
    """Players by their ids, and the probability with which each side of a new game samples each."""

    owner: int  # Whom they play against.
    players: Mapping[int, PlayerFactory]
    probs: Mapping[int, float]
    counts: bool = True  # Whether the new games' outcomes count.
    clock: int | None = None  # The league's steps, if a turn is beginning.


class OpponentSampler:
    """A player that acts, in each game, as the opponent that was sampled for that game.

    The runner calls `sample_opponents` as each game begins. If any opponent has a memory, the
    sampler's own is that of the game's opponent, followed by the opponent's id.
    """

    def __init__(self, env: Env, match: MatchSpec) -> None:
        self._env = env
        self.sides = match.sides
        self.memory_size = match.memory_size + 1 if match.memory_size else 0
        self.side_of_seat: Array = match.sides.argmax(axis=0)
        self.clock = 0  # The league's steps at the start of the turn, and its own since.
        # [copy, side] who sits there unless the lineup has the learner. It is never mutated.
        self.facing: Array = np.full((env.copies, len(self.sides)), SELF_PLAY)
        self._players: dict[int, NamedPlayer] = {}
        self._user_players: dict[tuple[int, int], NamedPlayer] = {}
        self.enter(OpponentDistribution(0, {}, {SELF_PLAY: 1.0}))

    def enter(self, distribution: OpponentDistribution) -> None:
        """Sample from `distribution` from now on. An opponent in mid-game stays to finish it."""
        in_play = set(np.unique(self.facing).tolist())
        players = {i: player for i, player in self._players.items() if i in in_play}
        for player_id, player_spec in distribution.players.items():
            key = distribution.owner, player_id
            players[player_id] = self._user_players.get(key) or player_spec.seat(self._env)
            if isinstance(players[player_id].player, UserPlayer):  # It holds its memories itself.
                self._user_players[key] = players[player_id]
        batched = BatchedPolicies(players, self._ids_in)
        players[_BATCHED] = NamedPlayer("of the league", batched)
        self._players = players
        self._batched_ids = np.array(list(batched.agents))
        self._ids = np.array(list(distribution.probs))
        self._cumulative_probs = np.cumsum(list(distribution.probs.values()))
        self.counts = distribution.counts
        self.clock = self.clock if distribution.clock is None else distribution.clock

    def sample_opponents(self, copies: Array, rng_states: Array) -> None:
        """Sample the opponents for the new game in each of `copies` [row]."""
        draws = 1 if len(self.sides) == 2 else len(self.sides)
        points = uniforms(rng_states, draws) * self._cumulative_probs[-1]
        self.facing = self.facing.copy()
        chosen = np.searchsorted(self._cumulative_probs[:-1], points, "right")
        self.facing[copies] = self._ids[chosen]

    def has_players(self, facing: Array) -> bool:
        """Whether it has all the players in `facing`, and so could continue their games."""
        return set(np.unique(facing).tolist()) <= {SELF_PLAY, *self._players}

    def restore(self, facing: Array) -> None:
        """Continue the games with these opponents. A game of two sides may give one for both."""
        self.facing = np.broadcast_to(facing.reshape(len(facing), -1), self.facing.shape).copy()

    def check_fit(self, group: SeatGroup) -> None:
        """A league checks each player as it joins."""

    def choose(self, turn: ActInput) -> ActOutput:
        player_ids = self._ids_in(turn)
        is_batched = np.isin(player_ids, self._batched_ids)
        choice = choose_by(turn, np.where(is_batched, _BATCHED, player_ids), self._players)
        if self.memory_size:
            choice.memory[:, -1] = player_ids
        return choice

    def recall(self, memory: Array, actions: Array) -> Array:
        return recall_by(memory, actions, memory[:, -1].astype(np.intp), self._players)

    def _ids_in(self, turn: ActInput) -> Array:
        return np.asarray(self.facing[turn.copies, self.side_of_seat[turn.seats]])
