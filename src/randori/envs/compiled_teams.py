"""The frame around a game whose rules are compiled kernels, and whose living seats all act."""

import abc
from collections.abc import Sequence

import numpy as np

from randori.base.errors import whole_number
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.shape import Env, Layout, Step


class CompiledTeams(Env):
    """As `CompiledEnv`, for one group of seats and a global state.

    Every seat begins alive. The episode is over once none is.
    """

    def __init__(
        self, copies: int, layout: Layout, state_size: int, max_episode_steps: int
    ) -> None:
        self.layout, self.copies = layout, copies
        self.states: Array = np.zeros((copies, state_size))
        self.streams: Array = np.zeros(copies, np.uint64)
        self.elapsed: Array = np.zeros(copies, np.int64)
        self._limit = whole_number("max_episode_steps", max_episode_steps)
        self._everywhere = np.ones(copies, bool)
        self._step = Step.allocate(layout, copies)
        self._restarts = True

    @abc.abstractmethod
    def start(self, chosen: Array) -> None:
        """Put each copy where `chosen` [copy] is true into a first state."""

    @abc.abstractmethod
    def advance(self, actions: Array, step: Step) -> None:
        """Apply the `actions` [copy, seat] of the seats that are alive in `step`.

        Write its rewards, components and `terminated`, which are all zero before.
        """

    @abc.abstractmethod
    def observe(
        self, chosen: Array, observations: Array, masks: Array | None, states: Array | None
    ) -> None:
        """Write what the seats of the `chosen` copies see and may do, and the global states."""

    def reset(self, seeds: Array) -> Step:
        self.streams[:], self.elapsed[:] = seeds, 0
        self.start(self._everywhere)
        return self._before_any_action(True)

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        step.clear_outcome()
        self.advance(actions[0], step)
        endings = step.terminated, step.truncated, step.finished
        if _tick(self.elapsed, self._limit, step.alive, *endings):
            finals = step.final_observations[0], step.final_masks[0], step.final_states
            self.observe(step.finished, *finals)
            if self._restarts:
                self.start(step.finished)
                step.alive[step.finished] = True
        return self._shown()

    def snapshot(self) -> State:
        return {
            "states": self.states.copy(),
            "streams": self.streams.copy(),
            "elapsed": self.elapsed.copy(),
            "alive": self._step.alive.copy(),
        }

    def restore(self, snapshot: State) -> Step:
        self.states[:] = snapshot["states"]
        self.streams[:] = snapshot["streams"]
        self.elapsed[:] = snapshot["elapsed"]
        return self._before_any_action(snapshot["alive"])

    def pause(self, copies: Array) -> None:
        self._step.alive[copies] = self._step.acting[copies] = False

    def stop_restarting(self) -> None:
        self._restarts = False

    def _before_any_action(self, alive: Array | bool) -> Step:
        self._step.clear_outcome()
        self._step.alive[:], self._restarts = alive, True
        return self._shown()

    def _shown(self) -> Step:
        step = self._step
        step.acting[:] = step.alive
        self.observe(self._everywhere, step.observations[0], step.masks[0], step.states)
        return step


@kernel
def _tick(
    elapsed: Array, limit: int, alive: Array, terminated: Array, truncated: Array, finished: Array
) -> bool:
    any_finished = False
    for copy in range(len(alive)):
        before = after = 0
        elapsed[copy] += 1
        for seat in range(alive.shape[1]):
            before += alive[copy, seat]
            goes_on = alive[copy, seat] and not terminated[copy, seat]
            truncated[copy, seat] = goes_on and elapsed[copy] >= limit
            alive[copy, seat] = goes_on and elapsed[copy] < limit
            after += alive[copy, seat]
        finished[copy] = before > 0 and after == 0
        any_finished |= finished[copy]
        if after == 0:
            elapsed[copy] = 0
    return any_finished
