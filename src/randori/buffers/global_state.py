"""A team's global state: what its learner may read, and its members may not."""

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
    """The form of a state, which is the same for every team of `layout`.

    It holds the environment's own, if there is one and `own` is true, or else the latest
    observation of each living member. It also says whose it is, who is alive, and who acts.
    """

    def __init__(self, layout: EnvSpec, own: bool, design: NetworkConfig) -> None:
        self.slots = slots = Slots(layout, layout.groups)
        if own and layout.state_fault is not None:
            raise BrokenEnvError(f"{layout.state_fault} Mend it, or set `global_state=joined`.")
        self.joined = not own or layout.state_space is None
        spans = zip(layout.groups, slots.spans, strict=True)
        seen = [g.observation_space for g, span in spans for _ in range(span.start, span.stop)]
        whole: Any = Tuple(seen) if self.joined else layout.state_space
        flags = MultiBinary(slots.count)
        parts: dict[str, Space[Any]] = {"state": whole, "alive": flags, "acting": flags}
        if slots.teams > 1:
            parts["team"] = Discrete(slots.teams)
        try:
            self.source = SpaceSpec(Dict(parts), "observation")
        except BrokenEnvError as error:
            raise UsageError(
                f"A team's global state is too large. {error} Give the environment a small state()."
            ) from None
        self.preprocessor = FramePreprocessor(self.source, 1, design.image_size, design.greyscale)
        self.form = self.preprocessor.form


class GlobalStateTracker:
    """Follows each team's state in every copy of `env`. Show it every step.

    `now` [copy, team, ...] is for the next decisions. `last` is valid where a member has just been
    cut short, and is the state in which that happened.
    """

    now: Array
    last: Array

    def __init__(self, env: Env, state_spec: GlobalStateSpec) -> None:
        self.state_spec, self._layout = state_spec, env.layout
        self._slots, source = state_spec.slots, state_spec.source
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
        cut, ended = step.truncated & ~step.terminated, step.terminated | step.truncated
        if cut.any():
            rows, going = self._rows.copy(), ~step.finished[:, None]
            self._forget(rows, step.terminated)
            self._write(rows, step.acting & going & ~ended, step.observations)
            self._write(rows, cut, step.final_observations)
            self.last = self._shown(rows, step, step.alive & going | cut, step.finished & step.cut)
        self._forget(self._rows, ended)
        self._write(self._rows, step.acting, step.observations)
        self.now = self._shown(self._rows, step, step.alive, None)
        self.mark_acting(self.now, step.acting)

    def mark_acting(self, states: Array, acting: Array) -> None:
        """Write in `states` [copy, team] that these seats [copy, seat] are the next to act."""
        states["acting"][:, self._slots.team_of, self._slots.slot_of] = acting

    def state(self) -> State:
        """What seats that wait for their turn last saw."""
        return as_columns(self._rows.ravel())

    def restore(self, state: State | None, step: Step) -> None:
        """Continue from `state`, or from nothing, at `step`."""
        rows = self._rows
        saved = self._blank if state is None else from_columns(rows.dtype, rows.size, state)
        rows[:] = saved.reshape(rows.shape)
        self.observe(step)

    def _forget(self, rows: Array, chosen: Array) -> None:
        for seat in np.flatnonzero(chosen.any(axis=0)).tolist() if self.state_spec.joined else ():
            self._cell(rows, seat)[chosen[:, seat]] = self._cell(self._blank, seat)[0]

    def _write(self, rows: Array, chosen: Array, observations: tuple[Array, ...]) -> None:
        for seat in np.flatnonzero(chosen.any(axis=0)).tolist() if self.state_spec.joined else ():
            (group, member), copies = self._layout.place_of(seat), chosen[:, seat]
            self._cell(rows, seat)[copies] = observations[group][copies, member]

    def _cell(self, rows: Array, seat: int) -> Array:
        return rows["state"][str(self._slots.slot_of[seat])][:, self._slots.team_of[seat]]

    def _shown(self, rows: Array, step: Step, alive: Array, over: Array | None) -> Array:
        """`rows`, completed, as the lens shows them. The copies that are `over` have restarted."""
        rows["alive"][:, self._slots.team_of, self._slots.slot_of] = alive
        if not self.state_spec.joined:
            assert step.states is not None
            assert step.final_states is not None
            check_states(self._layout, step.states)
            rows["state"] = step.states[:, None]
            if over is not None:
                check_states(self._layout, step.final_states[over])
                rows["state"][over] = step.final_states[over, None]
        views, _ = self.state_spec.preprocessor.look(
            rows.ravel(), np.zeros((rows.size, 0), np.float32)
        )
        return views.reshape(rows.shape)
