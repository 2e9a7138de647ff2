"""The base class of compiled games in which every living seat acts at each step."""

import abc
from collections.abc import Sequence

from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.compiled import Compiled
from randori.envs.env import Pausing, Step


class CompiledTeams(Pausing, Compiled):
    """The multi-agent counterpart of `CompiledEnv`, with one group of seats and a global state.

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
        """Write the observations, action masks and global states of the `chosen` copies."""

    def reset(self, seeds: Array) -> Step:
        self._step.alive[:] = True
        self._restarts = True
        return super().reset(seeds)

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        step.clear_outcome()
        self.advance(actions[0], step)
        endings = step.terminated, step.truncated, step.finished
        if _end_episodes(self.elapsed, self._limit, step.alive, *endings):
            finals = step.final_observations[0], step.final_masks[0], step.final_states
            self.observe(step.finished, *finals)
            if self._restarts:
                self.start(step.finished)
                step.alive[step.finished] = True
        return self._refreshed_step()

    def snapshot(self) -> State:
        return super().snapshot() | {"alive": self._step.alive.copy()}

    def restore(self, snapshot: State) -> Step:
        self._step.alive[:] = snapshot["alive"]
        self._restarts = True
        return super().restore(snapshot)

    def _refreshed_step(self) -> Step:
        step = self._step
        step.acting[:] = step.alive
        self.observe(self._all_copies, step.observations[0], step.masks[0], step.states)
        return step


@kernel
def _end_episodes(
    elapsed: Array,
    max_steps: int,
    alive: Array,
    terminated: Array,
    truncated: Array,
    finished: Array,
) -> bool:
    """Count a step, apply the time limit, and return whether any episode has ended."""
    any_finished = False
    for copy in range(len(alive)):
        alive_before = alive_after = 0
        elapsed[copy] += 1
        for seat in range(alive.shape[1]):
            alive_before += alive[copy, seat]
            continues = alive[copy, seat] and not terminated[copy, seat]
            truncated[copy, seat] = continues and elapsed[copy] >= max_steps
            alive[copy, seat] = continues and elapsed[copy] < max_steps
            alive_after += alive[copy, seat]
        # A paused copy had no seat alive, so it does not finish again.
        finished[copy] = alive_before > 0 and alive_after == 0
        any_finished |= finished[copy]
        if alive_after == 0:
            elapsed[copy] = 0
    return any_finished
