"""AlphaZero's search of a game that runs in Python, with its roots shared among processes.

A child brings its own copies of the game to where the real ones stand, and searches some of the
roots with its own copy of the agent. Trees are independent, so the results are those of a single
process. If a child fails in any way, its roots are searched here instead, where an error of the
game's has its proper traceback.
"""

import gc
import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from randori.agents.player import ActInput
from randori.base.errors import RandoriError
from randori.base.types import Array, State
from randori.envs.adapters.env_process import EnvProcess
from randori.envs.adapters.python_games import ReplayableGameVector
from randori.envs.state_batch import observations_of
from randori.search.guided import SearchConfig, SearchOutput

if TYPE_CHECKING:
    from randori.agents.search_agent import SearchAgent

_KEPT_AGENTS = 2  # By each child: enough for a match.

# The versions of the agents that each child holds, oldest first; and in a child, those agents.
_sent: weakref.WeakKeyDictionary[EnvProcess, list[int]] = weakref.WeakKeyDictionary()
_agents: dict[int, "SearchAgent"] = {}


class Roots(NamedTuple):
    """The arguments of a search, other than the positions."""

    model_input: Array
    legal: Array
    rng_states: Array  # The search advances them.
    config: SearchConfig
    temperature: float | None

    def take(self, rows: slice) -> "Roots":
        """A view of some rows."""
        return Roots(self.model_input[rows], self.legal[rows], self.rng_states[rows], *self[3:])


def search_shared(
    agent: "SearchAgent", env: ReplayableGameVector, turn: ActInput, roots: Roots
) -> SearchOutput:
    """Search from where the copies of `turn` stand in `env`, which has `search_processes`."""
    processes, simulations = env.search_processes, roots.config.simulations
    assert processes is not None
    copies = turn.copies.tolist()

    def search_here(rows: slice) -> SearchOutput:
        began = time.perf_counter()
        positions = list(map(env.position, copies[rows]))
        output = agent.search_positions(positions, roots.take(rows), env)
        processes.record(time.perf_counter() - began, len(output.actions) * simulations)
        return output

    children = processes.ready_for(len(copies) * simulations, ("call", (_prepare,)))
    children = children[: len(copies) - 1]
    edges = np.linspace(0, len(copies), len(children) + 2).round().astype(int).tolist()
    own, *shares = itertools.starmap(slice, itertools.pairwise(edges))
    try:
        for child, rows in zip(children, shares, strict=True):
            episodes = [(copy, env.matches[copy].episode()) for copy in copies[rows]]
            task = *_agent_for(child, agent), episodes, turn.observations[rows], roots.take(rows)
            child.send_call(("call", (_search_in_child, *task)))
        parts = [search_here(own)]
    except BaseException as error:  # An answer would be left unread.
        if children:
            processes.give_up(error)
        raise
    try:
        for child, rows in zip(children, shares, strict=True):
            output, roots.rng_states[rows] = child.result()
            parts.append(output)
    except BaseException as error:
        processes.give_up(error)
        if not isinstance(error, Exception):
            raise
        parts.append(search_here(slice(edges[len(parts)], None)))
    return SearchOutput.join(parts) if children else parts[0]


def _agent_for(child: EnvProcess, agent: "SearchAgent") -> tuple[list[int], State | None]:
    """The versions that `child` is to keep, with that of `agent` last, and its state if new."""
    held, version = _sent.setdefault(child, []), agent.model.version
    state = None if version in held else agent.state()
    held[:] = [*(each for each in held if each != version), version][-_KEPT_AGENTS:]
    return held, state


def _prepare(env: ReplayableGameVector) -> None:
    """Do in a child all that is slow and can come before its first search."""
    gc.set_threshold(100_000)  # As the command does. Searching PyTorch for cycles is slow.
    _agent_loader()
    env.reset(np.zeros(env.copies, np.uint64))
    env.position(0)


def _search_in_child(
    env: ReplayableGameVector,
    versions: list[int],
    state: State | None,
    episodes: list[tuple[int, Any]],
    observations: Array,
    roots: Roots,
) -> tuple[SearchOutput, Array]:
    dropped = [_agents.pop(version) for version in _agents.keys() - versions]
    if state is not None:
        # In training the same network comes again and again, with new weights.
        if dropped and asdict(dropped[0].design) == state["design"]:
            dropped[0].restore(state)
        else:
            dropped = [_agent_loader()(state)]
        _agents[versions[-1]] = dropped[0]
    positions = [env.matches[copy].position_after(episode) for copy, episode in episodes]
    spec = env.layout.groups[0].observations
    pairs = zip(spec.parts(observations_of(positions, spec)), spec.parts(observations), strict=True)
    if not all(itertools.starmap(np.array_equal, pairs)):
        raise RandoriError("The same seed and moves gave another position in a subprocess.")
    return _agents[versions[-1]].search_positions(positions, roots, env), roots.rng_states


def _agent_loader() -> Callable[[State], "SearchAgent"]:
    from randori.agents.search_agent import SearchAgent  # That module imports this one.

    return SearchAgent.from_state
