"""A policy with a teacher, for distillation and for a KL penalty towards the teacher.

The actor asks the teacher, and not the learner, since a teacher may need its own memory or the live
game.
"""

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

# The KL from a point is infinite, so a teacher's one continuous action is given this standard
# deviation, in halves of the action's range.
_STD = 0.05


class WithTeacher:
    """A player that acts as `policy` does, and adds the teacher's distribution to each choice.

    `teachers` are the teacher's policies, of which the first that fits a seat is asked for it. A
    seat's memory is the policy's and then the teacher's, which follows the actions that the policy
    takes.
    """

    def __init__(self, policy: Policy, teachers: Sequence[NamedPlayer]) -> None:
        self._policy, self._teachers = policy, teachers
        self.memory_size = policy.memory_size + max(each.player.memory_size for each in teachers)
        self._teacher_of_seat = np.zeros(max(policy.group.seats) + 1, np.intp)  # [seat]

    def check_fit(self, group: SeatGroup) -> None:
        self._policy.check_fit(group)
        for seat in group.seats:
            self._teacher_of_seat[seat] = self._teacher_for(group, seat)

    def choose(self, turn: ActInput) -> ActOutput:
        own_size = self._policy.memory_size
        choice = self._policy.choose(replace(turn, memory=turn.memory[:, :own_size]))
        memory = np.concatenate([choice.memory, turn.memory[:, own_size:]], axis=1)
        params = np.empty((len(memory), self._policy.head.params_size), np.float32)
        for index, teacher in enumerate(self._teachers):
            if len(rows := np.flatnonzero(self._teacher_of_seat[turn.seats] == index)):
                columns = slice(own_size, own_size + teacher.player.memory_size)
                asked = replace(
                    turn.take(rows), memory=memory[rows, columns], greedy=teacher.greedy
                )
                params[rows], memory[rows, columns] = self._ask(teacher, asked)
        memory = self.recall(memory, choice.actions)
        return replace(choice, memory=memory, teacher_params=params)

    def recall(self, memory: Array, actions: Array) -> Array:
        teacher, own_size = self._teachers[0].player, self._policy.memory_size
        if teacher.memory_size and isinstance(teacher, RemembersActions):
            return np.concatenate(
                [memory[:, :own_size], teacher.recall(memory[:, own_size:], actions)], 1
            )
        return memory

    def _teacher_for(self, group: SeatGroup, seat: int) -> int:
        errors = []
        for index, teacher in enumerate(self._teachers):
            try:
                require_fit(teacher, group, [seat])
            except UsageError as error:
                errors.append(error)
                continue
            return index
        raise UsageError(f"The teacher {errors[0]}")

    def _ask(self, teacher: NamedPlayer, turn: ActInput) -> tuple[Array, Array]:
        """The parameters [row, ...] of the teacher's distribution, and its next memory."""
        player, distribution = teacher.player, self._policy.head
        if isinstance(player, Policy):
            params, memory = player.teacher_outputs(turn)
            if teacher.greedy:
                params = distribution.params_at(distribution.mode(params, None), _STD)
            return params, memory
        if not isinstance(turn.group.actions.space, Discrete):  # Only its action can be known.
            choice = player.choose(turn)
            require_legal(teacher.name, turn, choice.actions)
            samples = self._policy.actions.encode(choice.actions)
            return distribution.params_at(samples, _STD), choice.memory
        params = analyse(teacher, turn).probabilities
        if isinstance(player, UserPlayer) or not player.memory_size:  # It must not be asked twice.
            return params, np.ones_like(turn.memory)
        return params, player.choose(turn).memory
