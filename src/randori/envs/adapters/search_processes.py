"""Child processes that step a share of a search's positions, in a game that runs in Python.

A child opens its own copies of the game, brings them to where the real ones stand, and steps the
trees of some roots while this process steps the rest. The children start in the background once
searches have taken long enough, and are used when they are ready. Trees are independent, so the
results are those of a single process. If a child fails in any way, its work is done here instead,
where an error of the game's has its proper traceback.
"""

import gc
import itertools
import logging
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from randori.base.code_bundle import CodeBundle
from randori.base.errors import RandoriError
from randori.base.threads import cores
from randori.base.types import Array
from randori.envs.adapters.env_process import Call, EnvProcess, spec_signature
from randori.envs.adapters.values import as_bytes
from randori.envs.env import EnvSpec
from randori.envs.game_state import GameState
from randori.envs.state_batch import Leaves, StateBatch, StepsStates

_MAX_PROCESSES = 8
_MIN_SHARE_SECONDS = 1e-4  # Least work per process and step, or messages would dominate.
_START_AFTER_SECONDS = 0.5  # Time spent on steps that could be shared, before any child starts.

log = logging.getLogger(__name__)


class _Games(Protocol):
    """The copies of a game, as `ReplayableGameVector` has them."""

    layout: EnvSpec
    copies: int

    def episode(self, copy: int) -> Any:
        """The seed and the moves of one copy's episode so far."""


class SearchProcesses:
    """The children of the copies `env`. `get_bundle` is as for `SubprocessEnv`. Close it.

    `limit` is the most processes to use, with this one.
    """

    def __init__(
        self, env: _Games, get_bundle: Callable[[], CodeBundle], changes: Mapping[str, Any]
    ) -> None:
        self.limit = 1 if sys.platform == "win32" else min(cores(), _MAX_PROCESSES)
        self._env, self._get_bundle, self._changes = env, get_bundle, dict(changes)
        self._starting: dict[EnvProcess, list[Call]] = {}  # With each one's unsent calls.
        self._ready: list[EnvProcess] = []
        self._seconds = 0.0
        self._root_seconds = 0.0  # What one root's step takes, as a moving average.

    def batch(
        self, copies: Sequence[int], roots: Sequence[GameState], weights: Mapping[str, float]
    ) -> StepsStates:
        """The trees whose `roots` are the positions of these `copies`."""
        wanted = int(len(roots) * self._root_seconds / _MIN_SHARE_SECONDS)
        try:
            self._advance_start(min(wanted, self.limit) - 1)
        except Exception as error:
            self.give_up(error)
        children = self._ready[: max(min(wanted, self.limit, len(roots)) - 1, 0)]
        return _SharedBatch(self, self._env, children, copies, roots, weights)

    def record(self, seconds: float, roots: int) -> None:
        """Note how long this process took over a step of so many `roots`."""
        self._root_seconds += 0.1 * (seconds / roots - self._root_seconds)
        self._seconds += seconds * (seconds > 2 * _MIN_SHARE_SECONDS)

    def give_up(self, error: BaseException) -> None:
        """Go on in this process alone. Nobody asked for others, and none is needed."""
        log.debug("Searches stay in this process: %s", error)
        self.limit = 1
        self.close()

    def close(self) -> None:
        """End the children."""
        children, self._starting, self._ready = [*self._starting, *self._ready], {}, []
        for child in children:
            child.request_exit(is_idle=False)
        for child in children:
            child.wait()

    def _advance_start(self, wanted: int) -> None:
        if self._seconds > _START_AFTER_SECONDS:
            for _ in range(wanted - len(self._starting) - len(self._ready)):
                env = self._env
                opening = self._get_bundle(), env.copies, self._changes, spec_signature(env.layout)
                self._starting[EnvProcess()] = [("open", opening), ("prepare_search", ())]
        for child, calls in list(self._starting.items()):
            if child.has_result():
                child.result()
                if calls:
                    child.send_call(calls.pop(0))
                else:
                    del self._starting[child]
                    self._ready.append(child)


class _SharedBatch:
    """`StepsStates` whose last roots are dealt out to `children`."""

    def __init__(
        self,
        processes: SearchProcesses,
        env: _Games,
        children: list[EnvProcess],
        copies: Sequence[int],
        roots: Sequence[GameState],
        weights: Mapping[str, float],
    ) -> None:
        self._processes, self._roots = processes, roots
        self._arguments = env.layout.groups[0], weights
        # Shares go by the copy's number, so that a child finds its subtrees from the last search.
        edges = np.linspace(0, len(roots), len(children) + 2).round().astype(int).tolist()
        self._own, *others = itertools.starmap(slice, itertools.pairwise(edges))
        self._shares = dict(zip(children, others, strict=True))
        self._local = StateBatch(roots[self._own], *self._arguments)
        self._steps: list[tuple[Array, Array, Array]] = []
        self._first_calls = {
            child: [(copy, env.episode(copy)) for copy in copies[rows]]
            for child, rows in self._shares.items()
        }

    def step(self, parents: Array, actions: Array, draws: Array) -> Leaves:
        if not self._shares:
            return self._step_own(parents, actions, draws)
        self._steps.append((parents.copy(), actions.copy(), draws.copy()))
        try:
            for child, rows in self._shares.items():
                begin = None
                if (episodes := self._first_calls.pop(child, None)) is not None:
                    begin = episodes, checksum(self._roots[rows]), self._arguments[1]
                moves = np.stack([parents[rows], actions[rows], draws[rows]]).tobytes()
                child.send_call(("step_search", (moves, begin)))
            parts = [self._step_own(parents, actions, draws)]
            parts += [_unpacked(child.result(), parts[0]) for child in self._shares]
        except BaseException as error:  # An answer may be unread, so the children are of no use.
            self._processes.give_up(error)
            if not isinstance(error, Exception):
                raise
            return self._redo_here()
        return Leaves._make(map(np.concatenate, zip(*parts, strict=True)))

    def _step_own(self, parents: Array, actions: Array, draws: Array) -> Leaves:
        own, began = self._own, time.perf_counter()
        leaves = self._local.step(parents[own], actions[own], draws[own])
        self._processes.record(time.perf_counter() - began, len(leaves.movers))
        return leaves

    def _redo_here(self) -> Leaves:
        self._shares, self._own = {}, slice(None)
        self._local = StateBatch(self._roots, *self._arguments)
        return [self._local.step(*each) for each in self._steps][-1]


def checksum(positions: Sequence[GameState]) -> int:
    """A CRC-32 of what is seen in `positions`, which two processes can compare."""
    return zlib.crc32(b"".join(as_bytes(each.observation()) for each in positions))


class SearchServer:
    """A child's side of a `_SharedBatch`. `position_after` follows one copy's episode."""

    def __init__(self, env: _Games, position_after: Callable[[int, Any], GameState]) -> None:
        self._group, self._position_after = env.layout.groups[0], position_after
        self._batch: StateBatch | None = None

    def step(self, moves: bytes, begin: Any) -> list[bytes]:
        """The `Leaves` as bytes. With `begin`, the step is the first of a new search."""
        if begin is not None:
            self._batch = None
            gc.enable()  # It is paused during searches, as in the parent.
            episodes, expected, weights = begin
            roots = list(itertools.starmap(self._position_after, episodes))
            if checksum(roots) != expected:
                raise RandoriError("The same seed and moves gave another position in a subprocess.")
            self._batch = StateBatch(roots, self._group, weights)
            gc.disable()
        assert self._batch is not None
        parents, actions, draws = np.frombuffer(moves).reshape(3, -1)
        leaves = self._batch.step(parents.astype(np.intp), actions.astype(np.intp), draws)
        return [each.tobytes() for each in leaves]


def _unpacked(parts: list[bytes], like: Leaves) -> Leaves:
    pairs = zip(parts, like, strict=True)
    return Leaves._make(np.frombuffer(raw, a.dtype).reshape(-1, *a.shape[1:]) for raw, a in pairs)
