"""The environment runner, through which both training and evaluation play."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from randori.agents.legality import require_legal
from randori.agents.player import ActInput, ActOutput, NamedPlayer, RemembersActions
from randori.base.errors import error_context
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.checks import check_step
from randori.envs.env import Env, NotRestoredError, Restorable, SeatGroup, Step, TakesOptions
from randori.envs.game_state import HasRules
from randori.maths.rng import Purpose, bits, branch, derive, spawn
from randori.players.opponent_sampler import SELF_PLAY, OpponentSampler


class Decision(NamedTuple):
    """A batch of one player's decisions: what it was asked, and what it answered."""

    turn: ActInput
    choice: ActOutput
    player_index: int  # Among the runner's `named_players`.


class EnvRunner:
    """A vector environment with a player in each seat.

    Call `reset`, and then `choose` and `advance` in turn. Every step is checked for unusable
    numbers, and every action against its mask.

    Each row of `lineups` [lineup, seat] gives the index of the player in each seat; by default the
    first player fills them all. A copy starts with the lineup of its own number, and moves to the
    next between episodes. If the last player is an `OpponentSampler`, it picks an opponent for each
    side of each episode, or leaves those seats to the other players for self-play.

    The runner owns each seat's memory (a recurrent network's hidden state, say) and RNG state. So
    one player can fill many seats, and an episode does not depend on which others share its batch.
    """

    cases: Sequence[Mapping[str, Any]] = ()  # If any, the options of each episode, by its number.
    step: Step  # The latest.
    env_seeds: Array  # [copy] those of the last reset
    seating: Array  # [copy, seat] each seat's player index. It is replaced, never mutated.

    def __init__(
        self, env: Env, named_players: Sequence[NamedPlayer], lineups: Array | None = None
    ) -> None:
        self.env, self.named_players = env, named_players
        self.lineups = np.zeros((1, env.layout.seats), int) if lineups is None else lineups
        last = named_players[-1].player
        self.opponent_sampler = last if isinstance(last, OpponentSampler) else None
        self.env_seconds = 0.0
        self._step_count = 0
        self._was_alive = np.zeros((env.copies, env.layout.seats), bool)
        groups = env.layout.groups
        self.actions = [g.actions.zeros(env.copies, len(g.seats)) for g in groups]
        self._flat_actions = list(map(_flatten_members, self.actions))
        self._rng_states = np.zeros(env.copies * env.layout.seats, np.uint64)
        self._game_state = env.position if isinstance(env, HasRules) and env.rules else None
        self._seated_players: list[_SeatedPlayer] = []
        for group_index, group in enumerate(groups):
            for index, named_player in enumerate(named_players):
                seats = [seat for seat in group.seats if index in self.lineups[:, seat]]
                if seats:
                    seated = _SeatedPlayer(env, group_index, index, named_player, seats)
                    self._seated_players.append(seated)
        self._episode_seeds: Array | None = None
        if any(seated.memory.size for seated in self._seated_players):
            self._episode_seeds = np.zeros((env.copies, env.layout.seats), np.uint64)
        self._assign_seats(np.arange(env.copies))

    def reset(
        self, seed: int, first_copy: int = 0, env_seed: int | None = None, paired: bool = False
    ) -> None:
        """Start new episodes. The copies are numbered, and so seeded, from `first_copy` on.

        `env_seed`, if given, seeds the environment in place of `seed`. If `paired`, each round of
        lineups gets the same environment seed, so that all lineups meet the same luck.
        """
        copies, seats = self.env.copies, self.env.layout.seats
        self._rng_states[:] = spawn(
            derive(seed, Purpose.PLAYERS), copies * seats, first_copy * seats
        )
        self._step_count = 0
        self._seed_episodes(np.ones(copies, bool))
        for seated in self._seated_players:
            seated.memory.fill(0)
        copy_numbers = first_copy + np.arange(copies)
        self._sample_opponents(np.arange(copies))
        self._assign_seats(copy_numbers)
        rounds = copy_numbers // (len(self.lineups) if paired else 1)
        base_seed = derive(seed if env_seed is None else env_seed, Purpose.ENVIRONMENT)
        self.env_seeds = spawn(base_seed, copies, rounds[0])[rounds - rounds[0]]
        if self.cases and isinstance(self.env, TakesOptions):
            self.env.set_options([self.cases[int(n) % len(self.cases)] for n in copy_numbers])
        self._set_step(self.env.reset(self.env_seeds.copy()))

    def choose(self) -> list[Decision]:
        """Ask each player, in one batch, for the actions of its seats that must act."""
        step = self.step
        decisions = []
        for seated in self._seated_players:
            index = seated.group_index
            copies, seats, slots, rows, rng_states = _acting_rows(
                step.acting, seated.indices, seated.is_seated, self._rng_states
            )
            if len(rows) == 0:
                continue
            masks = step.masks[index]
            turn = ActInput(
                seated.group,
                copies,
                seats,
                _flatten_members(step.observations[index]).take(slots, 0),
                None if masks is None else _flatten_members(masks).take(slots, 0),
                seated.memory.take(rows, 0),
                rng_states,
                seated.named_player.greedy,
                self._game_state,
                self.env,
                self._episode_seeds,
            )
            choice = seated.named_player.player.choose(turn)
            if masks is not None or choice.samples is None:  # Samples lie in the space.
                require_legal(seated.named_player.name, turn, choice.actions)
            self._flat_actions[index][slots] = choice.actions
            if seated.memory.size:
                seated.memory[rows] = choice.memory
            decisions.append(Decision(turn, choice, seated.index))
        return decisions

    @contextlib.contextmanager
    def keeping_rng_states(self, copies: Array) -> Iterator[None]:
        """Where `copies` [copy] is true, players will draw again what they draw meanwhile."""
        by_copy = self._rng_states.reshape(len(copies), -1)
        kept = by_copy[copies]
        yield
        by_copy[copies] = kept

    def overrule(self, turn: ActInput, actions: Array) -> None:
        """Put `actions` in place of those that were chosen for `turn`."""
        index = self.env.layout.place_of(turn.group.seats[0])[0]
        members = (turn.seats[:, None] == turn.group.seats).argmax(axis=1)
        self.actions[index][turn.copies, members] = actions
        lanes = turn.copies * self.env.layout.seats + turn.seats
        for seated in self._seated_players:
            player = seated.named_player.player
            if seated.memory.size and isinstance(player, RemembersActions):
                own = self.seating.take(lanes) == seated.index
                _, rows, given = np.intersect1d(seated.lanes, lanes[own], return_indices=True)
                if len(rows):
                    seated.memory[rows] = player.recall(seated.memory[rows], actions[own][given])

    def chosen(self, copy: int, seat: int) -> Any:
        """The action that is about to be applied in one seat."""
        index, member = self.env.layout.place_of(seat)
        return self.env.layout.groups[index].actions.read(self.actions[index][copy], member)

    def advance(self) -> Step:
        """Step the environment with the chosen actions."""
        self._was_alive[...] = self.step.alive
        began = time.perf_counter()
        step = self.env.step(self.actions)
        self.env_seconds += time.perf_counter() - began + self.env.lookahead_seconds
        self.env.lookahead_seconds = 0.0
        self._step_count += 1
        self._set_step(step)
        for seated in self._seated_players:
            if seated.memory.size:
                seated.memory[(step.terminated | step.truncated).take(seated.lanes)] = 0
        self._seed_episodes(step.finished)
        if len(self.lineups) > 1 and step.finished.any():
            self._sample_opponents(step.finished.nonzero()[0])
            self._assign_seats(self._lineup_indices + step.finished)
        return step

    def state(self) -> State | None:
        """A snapshot of the episodes in progress, or None if the environment cannot give one."""
        if not isinstance(self.env, Restorable):
            return None
        return {
            "env": self.env.snapshot(),
            "calls": self._step_count,
            "streams": self._rng_states.copy(),
            "episode_seeds": None if self._episode_seeds is None else self._episode_seeds.copy(),
            "rotation": self._lineup_indices.copy(),
            "facing": self.opponent_sampler and self.opponent_sampler.facing,
            "memory": [seated.memory.copy() for seated in self._seated_players],
        }

    def restore(self, state: State) -> bool:
        """Continue from `state` if this environment can, and say whether it could."""
        if not isinstance(self.env, Restorable) or len(state["streams"]) != len(self._rng_states):
            return False
        if [each.shape for each in state["memory"]] != [
            p.memory.shape for p in self._seated_players
        ]:
            return False
        if self.opponent_sampler is not None and not self.opponent_sampler.has_players(
            state["facing"]
        ):
            return False
        try:
            step = self.env.restore(state["env"])
        except NotRestoredError:
            return False
        if self.opponent_sampler is not None:
            self.opponent_sampler.restore(state["facing"])
        self._step_count = state["calls"]
        self._rng_states[:] = state["streams"]
        self._seed_episodes(np.ones(self.env.copies, bool))
        if state.get("episode_seeds") is not None:
            self._episode_seeds = state["episode_seeds"].copy()
        self._assign_seats(state["rotation"])
        for seated, memory in zip(self._seated_players, state["memory"], strict=True):
            seated.memory[:] = memory
        self._set_step(step)
        return True

    def _seed_episodes(self, restarted: Array) -> None:
        """Give new episode seeds to the copies that have `restarted` [copy]."""
        if (seeds := self._episode_seeds) is not None:
            # Inverting the RNG states gives unrelated numbers, and does not advance them.
            np.invert(self._rng_states.reshape(seeds.shape), out=seeds, where=restarted[:, None])

    def _sample_opponents(self, copies: Array) -> None:
        if self.opponent_sampler is not None:
            self.opponent_sampler.sample_opponents(
                copies, branch(self._rng_states, copies * self.env.layout.seats)
            )

    def _assign_seats(self, lineup_indices: Array) -> None:
        self._lineup_indices = lineup_indices % len(self.lineups)
        self.seating = self.lineups[self._lineup_indices]
        if (sampler := self.opponent_sampler) is not None:
            is_own = sampler.facing[:, sampler.side_of_seat] == SELF_PLAY
            self.seating = np.where(is_own, self.lineups.min(axis=0), self.seating)
        if len(self.lineups) > 1:
            for seated in self._seated_players:
                seated.is_seated = self.seating.take(seated.lanes) == seated.index

    def _set_step(self, step: Step) -> None:
        check_step(self.env.layout, step, self._was_alive, self._step_count)
        self.step = step


def require_fit(named_player: NamedPlayer, group: SeatGroup, seats: Sequence[int]) -> None:
    """Raise an error that names the player, unless it can play these seats of `group`."""
    with error_context(named_player.name):
        named_player.player.check_fit(replace(group, seats=tuple(seats)))


class _SeatedPlayer:
    """The seats of one group that one player may fill, in every copy. The arrays are [row]."""

    def __init__(
        self, env: Env, group_index: int, index: int, named_player: NamedPlayer, seats: list[int]
    ) -> None:
        self.named_player, self.index = named_player, index
        self.group_index = group_index
        self.group = group = env.layout.groups[group_index]
        require_fit(named_player, group, seats)
        members = np.tile([group.seats.index(seat) for seat in seats], env.copies)
        copies = np.repeat(np.arange(env.copies), len(seats))
        row_seats = np.tile(seats, env.copies)
        self.lanes = copies * env.layout.seats + row_seats  # Into flat [copy, seat].
        # [row, 3] the copy, the seat, and the slot in flat [copy, member].
        self.indices = np.stack([copies, row_seats, copies * len(group.seats) + members], axis=1)
        self.is_seated = np.ones(len(row_seats), bool)  # In the present lineups.
        self.memory = np.zeros((len(row_seats), named_player.player.memory_size), np.float32)


def _flatten_members(array: Array) -> Array:
    """[copy, member, ...] as [slot, ...], where a slot is one member in one copy."""
    return array[:, 0] if array.shape[1] == 1 else array.reshape(-1, *array.shape[2:])


@kernel
def _acting_rows(
    acting: Array, indices: Array, is_seated: Array, rng_states: Array
) -> tuple[Array, ...]:
    """The copies, seats, slots and rows in which a player must act, and an RNG state for each."""
    found = np.empty((4, len(indices)), np.int64)  # One allocation for the four results.
    copies, seats, slots, rows = found[0], found[1], found[2], found[3]
    row_rng_states = np.empty(len(indices), np.uint64)
    count = 0
    for row in range(len(indices)):
        copy, seat = indices[row, 0], indices[row, 1]
        if is_seated[row] and acting[copy, seat]:
            copies[count], seats[count] = copy, seat
            slots[count], rows[count] = indices[row, 2], row
            # One draw from the seat's own stream seeds all that the player draws in this turn.
            row_rng_states[count] = bits(rng_states, copy * acting.shape[1] + seat)
            count += 1
    return copies[:count], seats[:count], slots[:count], rows[:count], row_rng_states[:count]
