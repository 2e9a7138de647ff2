"""Seats players in an environment and keeps play going."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from randori.base.types import Array, State
from randori.envs.checks import check_step
from randori.envs.shape import Env, Restorable, Step
from randori.maths.streams import Purpose, branch, derive, spawn
from randori.players.player import Choice, Player, Turn


class Table:
    """An environment with one of `players` in each seat. Call `reset` first.

    The table owns each seat's memory and random stream, so a seat's play depends on its copy's
    seeds alone, and not on which other copies share the batch.
    """

    step: Step  # The latest.

    def __init__(self, env: Env, players: Sequence[Player], greedy: bool = False) -> None:
        self.env = env
        self.env_seconds = 0.0
        self._greedy = greedy
        self._calls = 0
        self._was_alive = np.zeros((env.copies, env.layout.seats), bool)
        groups = env.layout.groups
        self.actions = [g.actions.zeros(env.copies, len(g.seats)) for g in groups]
        self._streams = np.zeros(env.copies * env.layout.seats, np.uint64)
        self._parties = [
            _Party(env, index, player, [seat for seat in group.seats if players[seat] is player])
            for index, group in enumerate(groups)
            for player in {id(players[seat]): players[seat] for seat in group.seats}.values()
        ]

    def reset(self, seed: int, first_copy: int = 0, env_seed: int | None = None) -> None:
        """Start new episodes. The copies take the streams of `seed` from `first_copy` on.

        With `env_seed`, the environment takes its streams from that instead.
        """
        copies, seats = self.env.copies, self.env.layout.seats
        self._streams[:] = spawn(derive(seed, Purpose.PLAYERS), copies * seats, first_copy * seats)
        self._calls = 0
        for party in self._parties:
            party.memory.fill(0)
        own = derive(seed if env_seed is None else env_seed, Purpose.ENVIRONMENT)
        self._accept(self.env.reset(spawn(own, copies, first_copy)))

    def choose(self) -> list[tuple[Turn, Choice]]:
        """Ask each player, in one batch, for the actions of its seats that must act."""
        decisions = []
        for party in self._parties:
            rows = self.step.acting.take(party.lanes).nonzero()[0]
            if len(rows) == 0:
                continue
            lanes, slots = party.lanes.take(rows), party.slots.take(rows)
            masks = self.step.masks[party.group_index]
            turn = Turn(
                group=party.group,
                copies=party.copies.take(rows),
                seats=party.seats.take(rows),
                observations=_by_slot(self.step.observations[party.group_index]).take(slots, 0),
                masks=None if masks is None else _by_slot(masks).take(slots, 0),
                memory=party.memory.take(rows, 0),
                streams=branch(self._streams, lanes),
                greedy=self._greedy,
            )
            choice = party.player.choose(turn)
            _by_slot(self.actions[party.group_index])[slots] = choice.actions
            if party.memory.size:
                party.memory[rows] = choice.memory
            decisions.append((turn, choice))
        return decisions

    def advance(self) -> Step:
        """Apply the chosen actions."""
        np.copyto(self._was_alive, self.step.alive)
        began = time.perf_counter()
        step = self.env.step(self.actions)
        self.env_seconds += time.perf_counter() - began
        self._calls += 1
        self._accept(step)
        for party in self._parties:
            if party.memory.size:
                party.memory[(step.terminated | step.truncated).take(party.lanes)] = 0
        return step

    def state(self) -> State | None:
        """Play as it stands, or None if the environment cannot be restored."""
        if not isinstance(self.env, Restorable):
            return None
        return {
            "env": self.env.snapshot(),
            "calls": self._calls,
            "streams": self._streams.copy(),
            "memory": [party.memory.copy() for party in self._parties],
        }

    def restore(self, state: State) -> bool:
        """Continue from `state` if this environment can, and say whether it could."""
        if not isinstance(self.env, Restorable) or len(state["streams"]) != len(self._streams):
            return False
        self._calls = state["calls"]
        self._streams[:] = state["streams"]
        for party, memory in zip(self._parties, state["memory"], strict=True):
            party.memory[:] = memory
        self._accept(self.env.restore(state["env"]))
        return True

    def _accept(self, step: Step) -> None:
        check_step(self.env.layout, step, self._was_alive, self._calls)
        self.step = step


class _Party:
    """The seats of one group that one player fills, in every copy. The arrays are [row]."""

    def __init__(self, env: Env, group_index: int, player: Player, seats: list[int]) -> None:
        self.group_index, self.player = group_index, player
        self.group = group = env.layout.groups[group_index]
        player.check_fit(replace(group, seats=tuple(seats)))
        members = np.tile([group.seats.index(seat) for seat in seats], env.copies)
        self.copies = np.repeat(np.arange(env.copies), len(seats))
        self.seats = np.tile(seats, env.copies)
        self.lanes = self.copies * env.layout.seats + self.seats  # Into flat [copy, seat].
        self.slots = self.copies * len(group.seats) + members  # Into flat [copy, member].
        self.memory = np.zeros((len(self.seats), player.memory_size), np.float32)


def _by_slot(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])
