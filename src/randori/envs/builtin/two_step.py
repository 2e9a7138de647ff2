"""The two-step game of Rashid et al. (2018), which QMIX solves and VDN does not."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.compiled_teams import CompiledTeams
from randori.envs.env import EnvSpec, SeatGroup, Step

_START, _SAFE, _RISKY = range(3)
# The team's reward [state, seat 0's action, seat 1's action].
_PAYOFFS = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]], float)
_STATE_TEXTS = "Seat 0 picks a branch.", "Any actions pay 7.", "The actions pay [[0, 1], [1, 8]]."


class TwoStep(CompiledTeams):
    """Seat 0 picks a branch, in which the team is then paid 7, or [[0, 1], [1, 8]].

    Action 0 leads to the first. In the second, seat 0's action is the row and seat 1's the column.
    Each seat gets half. Both observe the state: one-hot, for the start and the two branches.
    """

    def __init__(self, copies: int) -> None:
        space = Box(0, 1, (3,))
        env_spec = EnvSpec(
            (SeatGroup((0, 1), space, Discrete(2)),), cooperative=True, state_space=space
        )
        super().__init__(copies, env_spec, state_size=1, max_episode_steps=2)

    def start(self, chosen: Array) -> None:
        self.states[chosen] = _START

    def advance(self, actions: Array, step: Step) -> None:
        _advance(self.states, step.alive, actions, step.rewards, step.terminated)

    def observe(
        self, chosen: Array, observations: Array, masks: Array | None, states: Array | None
    ) -> None:
        assert states is not None
        states[:] = self.states == np.arange(3)
        observations[:] = states[:, None]

    def expert(self, copies: Array, seats: Array) -> Array:
        """The optimal policy, whose team return is 8."""
        return np.ones(len(copies), np.int64)

    def text(self, copy: int, seat: int | None) -> str:
        return _STATE_TEXTS[int(self.states[copy, 0])] if self._step.alive[copy, 0] else ""

    def action_name(self, copy: int, seat: int, action: int) -> None:
        return None


@kernel
def _advance(
    states: Array, alive: Array, actions: Array, rewards: Array, terminated: Array
) -> None:
    for copy in range(len(states)):
        if alive[copy, 0]:
            state = int(states[copy, 0])
            first, second = actions[copy, 0], actions[copy, 1]
            for seat in range(2):
                rewards[copy, seat] = _PAYOFFS[state, first, second] / 2
                terminated[copy, seat] = state != _START
            if state == _START:  # Seat 0 picks the branch.
                states[copy, 0] = _RISKY if first else _SAFE
