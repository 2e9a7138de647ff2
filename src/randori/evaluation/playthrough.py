"""One game in a live environment, followed a move at a time. Seats that act at once go in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.agent import Agent
from randori.agents.dispatch import act_input_at
from randori.agents.player import ActInput, NamedPlayer, RemembersActions
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.envs.action_names import action_name
from randori.envs.adapters.values import as_bytes
from randori.envs.env import Env, Pausable, Presentable
from randori.envs.game_state import OVER, rules_of
from randori.maths.rng import Purpose, derive, spawn


class LiveState:
    """A stand-in for `GameState` that steps copy 0 of `env` itself, from its reset with `seed`."""

    def __init__(self, env: Env, seed: int) -> None:
        self.env = env
        self.returns = np.zeros(env.layout.seats)
        self._over = False
        self._step = env.reset(np.full(env.copies, seed, np.uint64))
        if isinstance(env, Pausable):
            env.stop_restarting()  # So that the last position can be drawn.
        self._actions = [g.actions.zeros(env.copies, len(g.seats)) for g in env.layout.groups]
        self._waiting: list[int] = np.flatnonzero(self._step.acting[0]).tolist()

    def mover(self) -> int:
        return OVER if self._over or not self._waiting else self._waiting[0]

    @property
    def chosen_count(self) -> int:
        """How many seats have chosen actions that wait for the others'."""
        return 0 if self.mover() == OVER else int(self._step.acting[0].sum()) - len(self._waiting)

    def legal(self) -> Sequence[int]:
        index, member = self._group_and_member()
        action_spec = self.env.layout.groups[index].actions
        masks = self._step.masks[index]
        legal = (
            np.arange(action_spec.choices[0]) if masks is None else np.flatnonzero(masks[0, member])
        )
        return list((legal + action_spec.leaves[0].starts).tolist())

    def action_name(self, action: int) -> str | None:
        return action_name(self.env, 0, self.mover(), action)

    def observation(self) -> Any:
        index, member = self._group_and_member()
        return self.env.layout.groups[index].observations.read(
            self._step.observations[index][0], member
        )

    def after(self, action: int) -> Self:
        index, member = self._group_and_member()
        self._actions[index][:, member] = action
        del self._waiting[0]
        if not self._waiting:
            self._step = self.env.step(self._actions)
            self.returns += self._step.rewards[0]
            self._over = bool(self._step.finished[0])
            self._waiting = np.flatnonzero(self._step.acting[0]).tolist()
        return self

    def _group_and_member(self) -> tuple[int, int]:
        return self.env.layout.place_of(self.mover())


class Move(NamedTuple):
    """A move that has been made."""

    seat: int
    action: int
    name: str  # Its number, if it has no other.
    turn: ActInput  # What the seat was given, with no memory.
    is_public: bool  # Whether the `viewer` saw it.
    chance: list[str]  # What chance did next, if the game names that.


class Playthrough:
    """A game from `env_seed`, with its moves kept, and the memory of any player that is asked.

    `viewer` is the seat for which moves are told to be public or not. `seed` is the players'.
    """

    def __init__(self, env: Env, env_seed: int, seed: int, viewer: int | None = None) -> None:
        require_discrete_actions(env)
        self.env, self.env_seed = env, env_seed
        self.state = LiveState(env, env_seed)
        self.moves: list[Move] = []
        self._seed = derive(seed, Purpose.PLAYERS)
        self._viewer = viewer
        # By a player's name and seat: a number of moves, and its memory after those.
        self._memories: dict[tuple[str, int], tuple[int, Array]] = {}

    @property
    def is_over(self) -> bool:
        """Whether no one is to move."""
        return self.state.mover() == OVER

    def name_of(self, action: int) -> str:
        """What a legal action is called."""
        return self.state.action_name(action) or str(action)

    def play(self, action: int) -> None:
        """Make a legal move."""
        env, seat, viewer = self.env, self.state.mover(), self._viewer
        name, turn = self.name_of(action), self._turn()
        is_public = env.layout.shows_all(viewer) or seat == viewer
        if not is_public and viewer is not None and isinstance(env, Presentable):
            is_public = env.is_public(0, action, viewer)
        self.state.after(action)
        has_stepped = isinstance(env, Presentable) and not self.state.chosen_count
        chance = env.chance_events(0) if has_stepped else []  # type: ignore[attr-defined]
        self.moves.append(Move(seat, action, name, turn, is_public, chance))

    def play_for(self, named_player: NamedPlayer) -> None:
        """Make the move that a player chooses."""
        seat, turn = self.state.mover(), self.turn_for(named_player)
        output = named_player.player.choose(turn)
        self.play(int(output.actions[0]))
        self._memories[named_player.name, seat] = len(self.moves), output.memory

    def turn_for(self, named_player: NamedPlayer) -> ActInput:
        """The input for a player in the seat to move, as if it had sat there from the start."""
        name, player, greedy = named_player
        seat = self.state.mover()
        blank = np.zeros((1, player.memory_size), np.float32)
        count, memory = self._memories.get((name, seat), (0, blank))
        missed = [move for move in self.moves[count:] if move.seat == seat and player.memory_size]
        memory = memory_after(named_player, [(m.turn, m.action) for m in missed], memory)
        self._memories[name, seat] = len(self.moves), memory
        position = self.env.position if rules_of(self.env) else None  # type: ignore[attr-defined]
        return replace(self._turn(), memory=memory, greedy=greedy, position=position, env=self.env)

    def rewind(self, count: int) -> None:
        """Go back to the position after `count` moves, by replaying them."""
        moves, self.moves = self.moves, []
        self._memories.clear()
        self.state = LiveState(self.env, self.env_seed)
        for index, move in enumerate(moves[: count + 1]):
            seen = move.turn.group.observations.read(move.turn.observations, 0)
            is_same = self.state.mover() == move.seat and move.action in self.state.legal()
            if not is_same or as_bytes(self.state.observation()) != as_bytes(seen):
                raise UsageError(
                    "The same seed and moves gave another game, so no move can be taken back. "
                    "Make the game draw all its randomness from its seed."
                )
            if index < count:
                self.play(move.action)

    def _turn(self) -> ActInput:
        rng_states = spawn(self._seed, 1, len(self.moves))
        states: Any = [self.state]
        return replace(act_input_at(self.env.layout, states, None, rng_states), position=None)


def memory_after(
    named_player: NamedPlayer, decisions: Sequence[tuple[ActInput, Any]], memory: Array
) -> Array:
    """A player's `memory` [1, ...] once it has seen these turns, and taken these actions."""
    player = named_player.player
    player = player.with_simulations(0) if isinstance(player, Agent) else player
    for turn, action in decisions:
        memory = player.choose(replace(turn, memory=memory, streams=turn.streams.copy())).memory
        if isinstance(player, RemembersActions):
            memory = player.recall(memory, np.array([action]))
    return memory


def require_discrete_actions(env: Env) -> None:
    """Refuse an environment whose moves are not single numbers."""
    if not all(isinstance(group.action_space, Discrete) for group in env.layout.groups):
        raise UsageError("A position is a line of actions, so they must be Discrete.")
