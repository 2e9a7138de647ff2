"""The base class of single-agent environments whose rules are compiled kernels."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space

from randori.base.errors import BrokenEnvError, whole_number
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.env import Env, EnvSpec, Step


class Compiled(Env):
    """An environment whose whole state is a few arrays, which are therefore its snapshot."""

    def __init__(
        self, copies: int, layout: EnvSpec, state_size: int, max_episode_steps: int
    ) -> None:
        self._limit = whole_number("max_episode_steps", max_episode_steps)
        self.layout = replace(layout, time_limit=self._limit)
        self.copies = copies
        self.states: Array = np.zeros((copies, state_size))
        self.streams: Array = np.zeros(copies, np.uint64)
        self.elapsed: Array = np.zeros(copies, np.int64)
        self._all_copies = np.ones(copies, bool)
        self._step = Step.allocate(layout, copies)

    @abc.abstractmethod
    def start(self, chosen: Array) -> None:
        """Put each copy where `chosen` [copy] is true into an initial state."""

    @abc.abstractmethod
    def _refreshed_step(self) -> Step:
        """Write the current observations and masks into the step, and return it."""

    def reset(self, seeds: Array) -> Step:
        self.streams[:] = seeds
        self.elapsed[:] = 0
        self.start(self._all_copies)
        return self._before_any_action()

    def snapshot(self) -> State:
        return {
            "states": self.states.copy(),
            "streams": self.streams.copy(),
            "elapsed": self.elapsed.copy(),
        }

    def restore(self, snapshot: State) -> Step:
        self.states[:] = snapshot["states"]
        self.streams[:] = snapshot["streams"]
        self.elapsed[:] = snapshot["elapsed"]
        return self._before_any_action()

    def _before_any_action(self) -> Step:
        self._step.clear_outcome()
        return self._refreshed_step()


class CompiledEnv(Compiled):
    """The base class of a vectorised single-agent environment that is written with kernels.

    It supplies time limits, automatic resets and snapshots. A subclass defines `start`, `advance`
    and `observe`, each of which handles every copy in one call. Its whole state must be in `states`
    [copy, state_size], and its randomness must come from the generator states in `streams` [copy].
    `elapsed` [copy] counts each episode's steps. It may also define `legal`, `expert` and `render`.
    """

    frames_per_second: float = 30

    def __init__(
        self,
        copies: int,
        *,
        observation_space: Space[Any],
        action_space: Space[Any],
        state_size: int,
        max_episode_steps: int,
    ) -> None:
        masked = type(self).legal is not CompiledEnv.legal
        layout = EnvSpec.single(observation_space, action_space, masked)
        super().__init__(copies, layout, state_size, max_episode_steps)
        step = self._step
        self._observations = step.observations[0][:, 0]
        self._final_observations = step.final_observations[0][:, 0]
        self._rewards = step.rewards[:, 0]
        self._terminated, self._truncated = step.terminated[:, 0], step.truncated[:, 0]

    @abc.abstractmethod
    def advance(self, actions: Array, rewards: Array, terminated: Array) -> None:
        """Apply `actions` [copy, ...], and write `rewards` and `terminated` [copy]."""

    @abc.abstractmethod
    def observe(self, chosen: Array, observations: Array) -> None:
        """Write the `observations` [copy, ...] of the `chosen` copies."""

    def legal(self, masks: Array) -> None:
        """Write every copy's `masks` [copy, action], if only some actions are legal."""

    def step(self, actions: Sequence[Array]) -> Step:
        finished = self._step.finished
        self.advance(actions[0][:, 0], self._rewards, self._terminated)
        if _end_episodes(self.elapsed, self._limit, self._terminated, self._truncated, finished):
            # Keep the final observations, for bootstrapping, before those copies are reset.
            self.observe(finished, self._final_observations)
            if (masks := self._step.final_masks[0]) is not None and self._truncated.any():
                self.legal(masks[:, 0])
            self.start(finished)
        return self._refreshed_step()

    def _refreshed_step(self) -> Step:
        self.observe(self._all_copies, self._observations)
        if (masks := self._step.masks[0]) is not None:
            self.legal(masks[:, 0])
        return self._step


def require_one_seat(env: CompiledEnv) -> None:
    """Reject a subclass that sets `seats` as a `Game` does, since it would have no effect."""
    seats = getattr(env, "seats", 1)
    if isinstance(seats, int | np.integer) and seats != 1:
        raise BrokenEnvError(
            f"{type(env).__name__} has `seats = {seats}`, but a CompiledEnv has one seat. For "
            "several, write a randori.Game or a PettingZoo environment. If `seats` means "
            "something else, rename it."
        )


@kernel
def _end_episodes(
    elapsed: Array, max_steps: int, terminated: Array, truncated: Array, finished: Array
) -> bool:
    """Count a step, apply the time limit, and return whether any episode has ended."""
    any_finished = False
    for copy in range(len(elapsed)):
        elapsed[copy] += 1
        truncated[copy] = elapsed[copy] >= max_steps
        finished[copy] = terminated[copy] or truncated[copy]
        if finished[copy]:
            elapsed[copy] = 0
            any_finished = True
    return any_finished


@kernel
def observe_states(states: Array, chosen: Array, observations: Array) -> None:
    """The `observe` of an environment whose observation is its whole state."""
    for copy in range(len(states)):
        if chosen[copy]:
            for i in range(states.shape[1]):
                observations[copy, i] = states[copy, i]
