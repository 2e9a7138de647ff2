"""A policy whose every turn is also put to a teacher."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.dispatch import analyse
from randori.agents.legality import require_legal
from randori.agents.player import ActInput, ActOutput, NamedPlayer, RemembersActions
from randori.agents.policy import Policy
from randori.base.errors import UsageError
from randori.base.types import Array
from randori.collect.runner import require_fit
from randori.envs.env import SeatGroup
from randori.players.user import UserPlayer

_SPREAD = 0.05  # Given to a continuous action, in halves of its range. A point has no divergence.


class WithTeacher:
    """Plays as `policy` does, and adds the teacher's odds to each choice.

    `teachers` are the teacher's parts, of which the first that fits a seat speaks for it. A part's
    memory follows the policy's own, and follows what the policy does.
    """

    def __init__(self, policy: Policy, teachers: Sequence[NamedPlayer]) -> None:
        self._policy, self._teachers = policy, teachers
        self.memory_size = policy.memory_size + max(each.player.memory_size for each in teachers)
        self._parts = np.zeros(max(policy.group.seats) + 1, np.intp)  # [seat]

    def check_fit(self, group: SeatGroup) -> None:
        self._policy.check_fit(group)
        for seat in group.seats:
            self._parts[seat] = self._part_for(group, seat)

    def choose(self, turn: ActInput) -> ActOutput:
        own = self._policy.memory_size
        choice = self._policy.choose(replace(turn, memory=turn.memory[:, :own]))
        memory = np.concatenate([choice.memory, turn.memory[:, own:]], axis=1)
        odds = np.empty((len(memory), self._policy.head.params_size), np.float32)
        for number, teacher in enumerate(self._teachers):
            if len(rows := np.flatnonzero(self._parts[turn.seats] == number)):
                columns = slice(own, own + teacher.player.memory_size)
                asked = replace(
                    turn.take(rows), memory=memory[rows, columns], greedy=teacher.greedy
                )
                odds[rows], memory[rows, columns] = self._advice(teacher, asked)
        memory = self.recall(memory, choice.actions)
        return replace(choice, memory=memory, teacher_odds=odds)

    def recall(self, memory: Array, actions: Array) -> Array:
        teacher, own = self._teachers[0].player, self._policy.memory_size
        if teacher.memory_size and isinstance(teacher, RemembersActions):
            return np.concatenate([memory[:, :own], teacher.recall(memory[:, own:], actions)], 1)
        return memory

    def _part_for(self, group: SeatGroup, seat: int) -> int:
        errors = []
        for number, teacher in enumerate(self._teachers):
            try:
                require_fit(teacher, group, [seat])
            except UsageError as error:
                errors.append(error)
                continue
            return number
        raise UsageError(f"The teacher {errors[0]}")

    def _advice(self, teacher: NamedPlayer, turn: ActInput) -> tuple[Array, Array]:
        player, head, form = teacher.player, self._policy.head, turn.group.actions
        if isinstance(player, Policy):
            odds, memory = player.advise(turn)
            best = head.params_at(head.likeliest(odds, None), _SPREAD) if teacher.greedy else odds
            return best, memory
        if not isinstance(form.space, Discrete):  # It is taken at its move.
            choice = player.choose(turn)
            require_legal(teacher.name, turn, choice.actions)
            return head.params_at(
                self._policy.actions.encode(choice.actions), _SPREAD
            ), choice.memory
        odds = analyse(teacher, turn).probabilities
        if isinstance(player, UserPlayer) or not player.memory_size:  # It must not be asked twice.
            return odds, np.ones_like(turn.memory)
        return odds, player.choose(turn).memory
