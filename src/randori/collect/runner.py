"""Seats players in an environment and keeps play going."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from randori.agents.legality import require_legal
from randori.agents.player import ActInput, ActOutput, NamedPlayer, RemembersActions
from randori.base.errors import error_context
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.checks import check_step
from randori.envs.env import Env, NotRestoredError, Restorable, SeatGroup, Step
from randori.envs.game_state import HasRules
from randori.maths.rng import Purpose, bits, branch, derive, spawn
from randori.players.opponent_sampler import ITSELF, OpponentSampler


class Decision(NamedTuple):
    """A turn, and what was made of it by the entrant with this index."""

    turn: ActInput
    choice: ActOutput
    named_player: int


class EnvRunner:
    """An environment with `entrants` in its seats. Call `reset` first.

    Each of `lineups` [lineup, seat] says which entrant fills each seat; by default the first fills
    them all. A copy starts with the lineup of its own number, and takes the next at each episode.
    If the last entrant is a roster, it draws for each episode, and may leave its seats to the rest.

    The table owns each seat's memory and random stream, so a seat's play depends on its copy's
    seeds alone, and not on which other copies share the batch.
    """

    step: Step  # The latest.
    env_seeds: Array  # [copy] those of the last reset
    seating: Array  # [copy, seat] the entrant in each seat. A change makes a new array.

    def __init__(
        self, env: Env, named_players: Sequence[NamedPlayer], lineups: Array | None = None
    ) -> None:
        self.env, self.named_players = env, named_players
        self.lineups = np.zeros((1, env.layout.seats), int) if lineups is None else lineups
        self.opponent_sampler = (
            last if isinstance(last := named_players[-1].player, OpponentSampler) else None
        )
        self.env_seconds = 0.0
        self._calls = 0
        self._was_alive = np.zeros((env.copies, env.layout.seats), bool)
        groups = env.layout.groups
        self.actions = [g.actions.zeros(env.copies, len(g.seats)) for g in groups]
        self._slotted_actions = list(map(_by_slot, self.actions))
        self._streams = np.zeros(env.copies * env.layout.seats, np.uint64)
        self._position = env.position if isinstance(env, HasRules) and env.rules else None
        self._parties = [
            _SeatedPlayer(env, index, number, named_player, seats)
            for index, group in enumerate(groups)
            for number, named_player in enumerate(named_players)
            if (seats := [seat for seat in group.seats if number in self.lineups[:, seat]])
        ]
        self._episode_seeds: Array | None = None
        if any(party.memory.size for party in self._parties):
            self._episode_seeds = np.zeros((env.copies, env.layout.seats), np.uint64)
        self._seat(np.arange(env.copies))

    def reset(
        self, seed: int, first_copy: int = 0, env_seed: int | None = None, paired: bool = False
    ) -> None:
        """Start new episodes. The copies take their numbers and streams from `first_copy` on.

        With `env_seed`, the environment takes its streams from that instead. If `paired`, it gives
        the same ones to each round of lineups, so that all meet the same luck.
        """
        copies, seats = self.env.copies, self.env.layout.seats
        self._streams[:] = spawn(derive(seed, Purpose.PLAYERS), copies * seats, first_copy * seats)
        self._calls = 0
        self._seed_episodes(np.ones(copies, bool))
        for party in self._parties:
            party.memory.fill(0)
        numbers = first_copy + np.arange(copies)
        self._draw(np.arange(copies))
        self._seat(numbers)
        rounds = numbers // (len(self.lineups) if paired else 1)
        own = derive(seed if env_seed is None else env_seed, Purpose.ENVIRONMENT)
        self.env_seeds = spawn(own, copies, rounds[0])[rounds - rounds[0]]
        self._accept(self.env.reset(self.env_seeds.copy()))

    def choose(self) -> list[Decision]:
        """Ask each player, in one batch, for the actions of its seats that must act."""
        decisions = []
        for party in self._parties:
            step, index = self.step, party.group_index
            copies, seats, slots, rows, streams = _to_act(
                step.acting, party.places, party.seated, self._streams
            )
            if len(rows) == 0:
                continue
            masks = step.masks[index]
            turn = ActInput(
                party.group,
                copies,
                seats,
                _by_slot(step.observations[index]).take(slots, 0),
                None if masks is None else _by_slot(masks).take(slots, 0),
                party.memory.take(rows, 0),
                streams,
                party.named_player.greedy,
                self._position,
                self.env,
                self._episode_seeds,
            )
            choice = party.named_player.player.choose(turn)
            if masks is not None or choice.samples is None:  # A policy's lie in the space.
                require_legal(party.named_player.name, turn, choice.actions)
            self._slotted_actions[index][slots] = choice.actions
            if party.memory.size:
                party.memory[rows] = choice.memory
            decisions.append(Decision(turn, choice, party.number))
        return decisions

    def overrule(self, turn: ActInput, actions: Array) -> None:
        """Put `actions` in place of those that were chosen for `turn`."""
        index = self.env.layout.place_of(turn.group.seats[0])[0]
        members = (turn.seats[:, None] == turn.group.seats).argmax(axis=1)
        self.actions[index][turn.copies, members] = actions
        lanes = turn.copies * self.env.layout.seats + turn.seats
        for party in self._parties:
            if party.memory.size and isinstance(
                player := party.named_player.player, RemembersActions
            ):
                own = self.seating.take(lanes) == party.number
                _, rows, given = np.intersect1d(party.lanes, lanes[own], return_indices=True)
                if len(rows):
                    party.memory[rows] = player.recall(party.memory[rows], actions[own][given])

    def chosen(self, copy: int, seat: int) -> Any:
        """The action that is about to be applied in one seat."""
        index, member = self.env.layout.place_of(seat)
        return self.env.layout.groups[index].actions.read(self.actions[index][copy], member)

    def advance(self) -> Step:
        """Apply the chosen actions."""
        self._was_alive[...] = self.step.alive
        began = time.perf_counter()
        step = self.env.step(self.actions)
        self.env_seconds += time.perf_counter() - began
        self._calls += 1
        self._accept(step)
        for party in self._parties:
            if party.memory.size:
                party.memory[(step.terminated | step.truncated).take(party.lanes)] = 0
        self._seed_episodes(step.finished)
        if len(self.lineups) > 1 and step.finished.any():
            self._draw(step.finished.nonzero()[0])
            self._seat(self._rotation + step.finished)
        return step

    def state(self) -> State | None:
        """Play as it stands, or None if the environment cannot be restored."""
        if not isinstance(self.env, Restorable):
            return None
        return {
            "env": self.env.snapshot(),
            "calls": self._calls,
            "streams": self._streams.copy(),
            "episode_seeds": None if self._episode_seeds is None else self._episode_seeds.copy(),
            "rotation": self._rotation.copy(),
            "facing": self.opponent_sampler and self.opponent_sampler.facing,
            "memory": [party.memory.copy() for party in self._parties],
        }

    def restore(self, state: State) -> bool:
        """Continue from `state` if this environment can, and say whether it could."""
        if not isinstance(self.env, Restorable) or len(state["streams"]) != len(self._streams):
            return False
        if [each.shape for each in state["memory"]] != [p.memory.shape for p in self._parties]:
            return False
        if self.opponent_sampler is not None and not self.opponent_sampler.knows(state["facing"]):
            return False
        try:
            step = self.env.restore(state["env"])
        except NotRestoredError:
            return False
        if self.opponent_sampler is not None:
            self.opponent_sampler.facing = state["facing"]
        self._calls = state["calls"]
        self._streams[:] = state["streams"]
        self._seed_episodes(np.ones(self.env.copies, bool))
        if state.get("episode_seeds") is not None:
            self._episode_seeds = state["episode_seeds"].copy()
        self._seat(state["rotation"])
        for party, memory in zip(self._parties, state["memory"], strict=True):
            party.memory[:] = memory
        self._accept(step)
        return True

    def _seed_episodes(self, begun: Array) -> None:
        if (seeds := self._episode_seeds) is not None:
            # Inverted, they are unrelated to what the seats go on to draw, and use none of it up.
            np.invert(self._streams.reshape(seeds.shape), out=seeds, where=begun[:, None])

    def _draw(self, copies: Array) -> None:
        if self.opponent_sampler is not None:
            self.opponent_sampler.draw(
                copies, branch(self._streams, copies * self.env.layout.seats)
            )

    def _seat(self, rotation: Array) -> None:
        self._rotation = rotation % len(self.lineups)
        self.seating = self.lineups[self._rotation]
        if self.opponent_sampler is not None:
            self.seating[self.opponent_sampler.facing == ITSELF] = self.lineups.min(axis=0)
        if len(self.lineups) > 1:
            for party in self._parties:
                party.seated = self.seating.take(party.lanes) == party.number

    def _accept(self, step: Step) -> None:
        check_step(self.env.layout, step, self._was_alive, self._calls)
        self.step = step


def require_fit(named_player: NamedPlayer, group: SeatGroup, seats: Sequence[int]) -> None:
    """Raise an error that names `entrant`, unless it can play these seats of `group`."""
    with error_context(named_player.name):
        named_player.player.check_fit(replace(group, seats=tuple(seats)))


class _SeatedPlayer:
    """The seats of one group that one entrant may fill, in every copy. The arrays are [row]."""

    def __init__(
        self, env: Env, group_index: int, number: int, named_player: NamedPlayer, seats: list[int]
    ) -> None:
        self.group_index, self.number, self.named_player = group_index, number, named_player
        self.group = group = env.layout.groups[group_index]
        require_fit(named_player, group, seats)
        members = np.tile([group.seats.index(seat) for seat in seats], env.copies)
        copies, each = np.repeat(np.arange(env.copies), len(seats)), np.tile(seats, env.copies)
        self.lanes = copies * env.layout.seats + each  # Into flat [copy, seat].
        # [row, 3] the copy, the seat, and the slot in flat [copy, member].
        self.places = np.stack([copies, each, copies * len(group.seats) + members], axis=1)
        self.seated = np.ones(len(each), bool)  # Which it fills now.
        self.memory = np.zeros((len(each), named_player.player.memory_size), np.float32)


def _by_slot(array: Array) -> Array:
    return array[:, 0] if array.shape[1] == 1 else array.reshape(-1, *array.shape[2:])


@kernel
def _to_act(acting: Array, places: Array, seated: Array, streams: Array) -> tuple[Array, ...]:
    """The copies, seats, slots and rows in which a party must act, and a new stream for each."""
    found, branches = np.empty((4, len(places)), np.int64), np.empty(len(places), np.uint64)
    count = 0
    for row in range(len(places)):
        copy, seat = places[row, 0], places[row, 1]
        if seated[row] and acting[copy, seat]:
            found[0, count], found[1, count] = copy, seat
            found[2, count], found[3, count] = places[row, 2], row
            branches[count] = bits(streams, copy * acting.shape[1] + seat)
            count += 1
    copies, seats, slots, rows = found[0], found[1], found[2], found[3]
    return copies[:count], seats[:count], slots[:count], rows[:count], branches[:count]
