"""The base class of compiled games in which every living seat acts at each step."""

import abc
from collections.abc import Sequence

from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.compiled import Compiled
from randori.envs.env import Pausing, Step


class CompiledTeams(Pausing, Compiled):
    """As `CompiledEnv`, for one group of seats and a global state.

    Every seat begins alive. The episode is over once none is.
    """

    _restarts = True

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
        self._step.alive[:] = self._restarts = True
        return super().reset(seeds)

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
        return super().snapshot() | {"alive": self._step.alive.copy()}

    def restore(self, snapshot: State) -> Step:
        self._step.alive[:], self._restarts = snapshot["alive"], True
        return super().restore(snapshot)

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
