"""A team's global state, which a centralised critic or a mixer reads, and its members do not.

It is described by a space, as an observation is, so the same code handles its images, nesting and
statistics.
"""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiBinary, Tuple

from randori.agents.network_config import NetworkConfig
from randori.agents.preprocessing import FramePreprocessor
from randori.base.errors import BrokenEnvError, UsageError
from randori.base.types import Array, State
from randori.buffers.columns import as_columns, from_columns
from randori.envs.checks import check_states
from randori.envs.env import Env, EnvSpec, LazyGlobalState, Step
from randori.envs.space_spec import SpaceSpec
from randori.envs.teams import Slots


class GlobalStateSpec:
    """The space of a global state, which is the same for every team of `env_spec`.

    It holds the environment's own state, if there is one and `use_own` is true, or else the latest
    observation of each living member. It also says which team's it is, who is alive and who acts.
    """

    def __init__(self, env_spec: EnvSpec, use_own: bool, config: NetworkConfig) -> None:
        self.slots = slots = Slots(env_spec, env_spec.groups)
        if use_own and env_spec.state_error is not None:
            raise BrokenEnvError(f"{env_spec.state_error} Fix it, or set `global_state=joined`.")
        self.joined = not use_own or env_spec.state_space is None
        spans = zip(env_spec.groups, slots.spans, strict=True)
        member_spaces = [
            g.observation_space for g, span in spans for _ in range(span.start, span.stop)
        ]
        state_space: Any = Tuple(member_spaces) if self.joined else env_spec.state_space
        flags = MultiBinary(slots.count)
        parts: dict[str, Space[Any]] = {"state": state_space, "alive": flags, "acting": flags}
        if slots.teams > 1:
            parts["team"] = Discrete(slots.teams)
        try:
            self.source = SpaceSpec(Dict(parts), "observation")
        except BrokenEnvError as error:
            raise UsageError(
                f"A team's global state is too large. {error} Give the environment a small state()."
            ) from None
        self.preprocessor = FramePreprocessor(self.source, 1, config.image_size, config.greyscale)
        self.form = self.preprocessor.form


class GlobalStateTracker:
    """The global state of each team in every copy of `env`. Call `observe` with every step.

    `now` [copy, team, ...] is the state for the next decisions. `last` is valid where a member has
    just been truncated, and is the state in which that happened.
    """

    now: Array
    last: Array

    def __init__(self, env: Env, state_spec: GlobalStateSpec) -> None:
        self.state_spec, self._env_spec = state_spec, env.layout
        self._slots = state_spec.slots
        source = state_spec.source
        if not state_spec.joined and isinstance(env, LazyGlobalState):
            env.reveal()
        self._blank = source.zeros(env.copies, self._slots.teams)
        for leaf, part in zip(source.leaves, source.parts(self._blank), strict=True):
            part[...] = leaf.starts
        if self._slots.teams > 1:
            self._blank["team"] = range(self._slots.teams)
        self._rows = self._blank.copy()

    def observe(self, step: Step) -> None:
        """Move on to `step`."""
        cut = step.truncated & ~step.terminated
        ended = step.terminated | step.truncated
        if cut.any():
            rows = self._rows.copy()
            continuing = ~step.finished[:, None]
            self._clear_observations(rows, step.terminated)
            self._write_observations(rows, step.acting & continuing & ~ended, step.observations)
            self._write_observations(rows, cut, step.final_observations)
            alive = (step.alive & continuing) | cut
            self.last = self._complete(rows, step, alive, step.finished & step.cut)
        self._clear_observations(self._rows, ended)
        self._write_observations(self._rows, step.acting, step.observations)
        self.now = self._complete(self._rows, step, step.alive, None)
        self.mark_acting(self.now, step.acting)

    def mark_acting(self, states: Array, acting: Array) -> None:
        """Write in `states` [copy, team] that these seats [copy, seat] are the next to act."""
        states["acting"][:, self._slots.team_of, self._slots.slot_of] = acting

    def state(self) -> State:
        """The last observations of the seats that wait for their turn."""
        return as_columns(self._rows.ravel())

    def restore(self, state: State | None, step: Step) -> None:
        """Continue from `state`, or from nothing, at `step`."""
        rows = self._rows
        saved = self._blank if state is None else from_columns(rows.dtype, rows.size, state)
        rows[:] = saved.reshape(rows.shape)
        self.observe(step)

    def _clear_observations(self, rows: Array, seat_mask: Array) -> None:
        if not self.state_spec.joined:
            return
        for seat in np.flatnonzero(seat_mask.any(axis=0)).tolist():
            blank = self._observations_of(self._blank, seat)[0]
            self._observations_of(rows, seat)[seat_mask[:, seat]] = blank

    def _write_observations(
        self, rows: Array, seat_mask: Array, observations: tuple[Array, ...]
    ) -> None:
        if not self.state_spec.joined:
            return
        for seat in np.flatnonzero(seat_mask.any(axis=0)).tolist():
            group, member = self._env_spec.place_of(seat)
            copies = seat_mask[:, seat]
            self._observations_of(rows, seat)[copies] = observations[group][copies, member]

    def _observations_of(self, rows: Array, seat: int) -> Array:
        return rows["state"][str(self._slots.slot_of[seat])][:, self._slots.team_of[seat]]

    def _complete(self, rows: Array, step: Step, alive: Array, restarted: Array | None) -> Array:
        """The preprocessed states for `rows`. Copies that have `restarted` get their final one."""
        rows["alive"][:, self._slots.team_of, self._slots.slot_of] = alive
        if not self.state_spec.joined:
            assert step.states is not None
            assert step.final_states is not None
            check_states(self._env_spec, step.states)
            rows["state"] = step.states[:, None]
            if restarted is not None:
                check_states(self._env_spec, step.final_states[restarted])
                rows["state"][restarted] = step.final_states[restarted, None]
        no_memory = np.zeros((rows.size, 0), np.float32)
        states, _ = self.state_spec.preprocessor.preprocess(rows.ravel(), no_memory)
        return states.reshape(rows.shape)
