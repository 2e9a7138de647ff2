"""Rock-paper-scissors: the smallest game in which every deterministic policy can be beaten."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.kernels import jitable, kernel
from randori.base.types import Array, State
from randori.envs.chance import CERTAIN, Span
from randori.envs.env import Env, EnvSpec, Pausing, SeatGroup, Step, Symmetry
from randori.envs.game_state import OVER, Rules, generator

_HANDS = "rock", "paper", "scissors"


class Hands(NamedTuple):
    """A `GameState`: the hands that have been chosen so far."""

    chosen: tuple[int, ...] = ()

    def mover(self) -> int:
        return OVER if len(self.chosen) == 2 else len(self.chosen)

    def legal(self) -> range:
        return range(3)

    def chances(self) -> list[float]:
        return []

    def after(self, action: int) -> "Hands":
        return Hands((*self.chosen, action))

    def sample(self, action: int, draw: float) -> "Hands":
        return self.after(action)

    def span(self) -> Span:
        return CERTAIN

    def payoff(self, seat: int) -> float:
        return _payoff(self.chosen[seat], self.chosen[1 - seat]) if self.mover() == OVER else 0.0

    def playout(self, rng_states: Array, row: int) -> "Hands":
        return Hands((*self.chosen, *generator(rng_states, row).choices(range(3), k=2))[:2])

    def observation(self) -> Array:
        return np.zeros(1, np.float32)

    def action_name(self, action: int) -> str:
        return _HANDS[action]

    def knowledge(self) -> Hashable:
        return None


class RockPaperScissors(Pausing, Env):
    """One round: both seats show rock (0), paper (1) or scissors (2) at once.

    The reward is 1 for a win and -1 for a loss. The observation is always [0].
    """

    expert_name = "random"  # The Nash equilibrium.
    rules = Rules(Hands, simultaneous=True, least=-1.0, most=1.0)

    def __init__(self, copies: int) -> None:
        self.layout = EnvSpec((SeatGroup((0, 1), Box(0, 1, (1,)), Discrete(3)),))
        self.copies = copies
        self._step = Step.allocate(self.layout, copies)
        self._restarts = True

    def reset(self, seeds: Array) -> Step:
        return self.restore({})

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        _write_rewards(actions[0], step.acting, step.rewards)
        step.terminated[:] = step.acting
        step.finished[:] = step.acting[:, 0]
        if not self._restarts:
            self.pause(step.finished)
        return step

    def snapshot(self) -> State:
        return {}

    def restore(self, snapshot: State) -> Step:
        self._step.clear_outcome()
        self._step.alive[:] = self._step.acting[:] = True
        self._restarts = True
        return self._step

    def position(self, copy: int) -> Hands:
        return Hands()

    def symmetries(self) -> list[Symmetry]:
        return [Symmetry(np.arange(1), np.roll(np.arange(3), shift)) for shift in range(3)]

    def text(self, copy: int, seat: int | None) -> str:
        return ""

    def action_name(self, copy: int, seat: int, action: int) -> str:
        return _HANDS[action]


@jitable
def _payoff(own: int, other: int) -> float:
    """1 for a win, 0 for a tie and -1 for a loss. Each hand beats the one before it, mod 3."""
    return float((own - other + 1) % 3 - 1)


@kernel
def _write_rewards(actions: Array, acting: Array, rewards: Array) -> None:
    for copy in range(len(actions)):
        for seat in range(2):
            reward = _payoff(actions[copy, seat], actions[copy, 1 - seat])
            rewards[copy, seat] = reward if acting[copy, seat] else 0.0
