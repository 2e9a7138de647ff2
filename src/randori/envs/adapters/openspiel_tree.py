"""An OpenSpiel game that is small enough to list, walked once and then stepped by a kernel.

Asking OpenSpiel from Python takes many times longer than a network does to choose the move.
"""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.envs.adapters.openspiel import OpenSpielGame, OpenSpielInfo, OpenSpielState
from randori.envs.env import Env, NotRestoredError, Pausing, Step
from randori.envs.game_state import CHANCE, OVER
from randori.maths.rng import uniform

_MAX_NODES = 20_000  # The walk then takes under a second.
_MAX_NUMBERS = 4_000_000  # In all the observations and masks.
_PROBES = 8


class Tree(NamedTuple):
    """A game tree in arrays [node, ...]. The root is node 0, and siblings are adjacent."""

    movers: Array  # A seat, CHANCE or OVER.
    children: Array  # [node, 2] the first, and one past the last.
    parents: Array
    moves: Array  # From its parent.
    probs: Array  # Of that move, if chance made it.
    returns: Array  # [node, seat] or 0 until some seat has acted, so that the first step pays all.
    observations: Array  # [node, feature] the mover's
    masks: Array


_trees: dict[str, Tree | None] = {}  # Of the latest game that its text describes in full.


def tree_of(spiel: OpenSpielInfo) -> Tree | None:
    """The game's tree, if it is turn-based and small."""
    if not spiel.is_built_in:
        return _new_tree(spiel)
    key = repr((spiel.kind.short_name, spiel.game.get_parameters()))  # str() rounds numbers.
    if key not in _trees:
        _trees.clear()
        _trees[key] = _new_tree(spiel)
    return _trees[key]


def _new_tree(spiel: OpenSpielInfo) -> Tree | None:
    small = spiel.repeatable and not spiel.simultaneous and _seems_small(spiel.game)
    return _walk(spiel) if small and not spiel.has_hidden_chance else None


class TreeGame(Pausing, Env):
    """Copies of a game on its `Tree`. Only the drawing of chance differs from `OpenSpielGame`."""

    def __init__(self, spiel: OpenSpielInfo, tree: Tree, copies: int) -> None:
        self._spiel, self._tree, self.copies = spiel, tree, copies
        self.layout, self.rules = OpenSpielGame(spiel).layout(), OpenSpielGame(spiel).rules()
        self._step = step = Step.allocate(self.layout, copies)
        seen = step.observations[0].reshape(copies, spiel.seats, -1)
        self._outputs = seen, cast(Array, step.masks[0]), step.alive, step.acting
        self._nodes, self._rng_states = np.zeros(copies, np.int64), np.zeros(copies, np.uint64)
        self._restarts = True

    def reset(self, seeds: Array) -> Step:
        return self.restore({"nodes": 0, "streams": seeds})

    def step(self, actions: Sequence[Array]) -> Step:
        step = self._step
        outcome = step.rewards, step.terminated, step.finished
        state = self._tree, self._nodes, self._rng_states
        if (copy := _advance(*state, actions[0], self._restarts, outcome, self._outputs)) >= 0:
            raise ValueError(f"The action in copy {copy} is illegal.")
        return step

    def snapshot(self) -> State:
        return {"nodes": self._nodes.copy(), "streams": self._rng_states.copy()}

    def restore(self, snapshot: State) -> Step:
        if "nodes" not in snapshot or np.max(snapshot["nodes"]) >= len(self._tree.movers):
            raise NotRestoredError  # The game's file has been edited.
        self._nodes[:], self._rng_states[:] = snapshot["nodes"], snapshot["streams"]
        self._restarts = True
        self._step.clear_outcome()
        _begin(self._tree, self._nodes, self._rng_states, self._outputs)
        return self._step

    def position(self, copy: int) -> OpenSpielState:
        return OpenSpielState(self._spiel, self._state(copy))

    def text(self, copy: int, seat: int | None) -> str:
        return self._spiel.text(self._state(copy), seat)

    def action_name(self, copy: int, seat: int, action: int) -> str:
        return str(self._state(copy).action_to_string(seat, action))

    def board(self, copy: int) -> None:
        return None

    def is_public(self, copy: int, action: int, viewer: int) -> bool:
        return self._spiel.is_public(self._state(copy), action, viewer)

    def chance_events(self, copy: int) -> list[str]:
        return self._spiel.chance_events(self._state(copy))

    def _state(self, copy: int) -> Any:
        node, moves = self._nodes[copy], []
        while node:
            moves.append(int(self._tree.moves[node]))
            node = self._tree.parents[node]
        state = self._spiel.game.new_initial_state()
        for move in reversed(moves):
            state.apply_action(move)
        return state


def _seems_small(game: Any) -> bool:
    """Whether a few random games show no sign of a large tree (Knuth, 1975)."""
    rng = random.Random(0)
    for _ in range(_PROBES):
        state, lines = game.new_initial_state(), 1.0
        while not state.is_terminal():
            legal = state.legal_actions()
            lines *= max(len(legal), 1.01)  # So that an endless line of forced moves counts too.
            if not legal or lines > 5 * _MAX_NODES:
                return False
            state.apply_action(rng.choice(legal))
    return True


def _walk(spiel: OpenSpielInfo) -> Tree | None:
    features, actions = math.prod(spiel.shape), spiel.game.num_distinct_actions()
    max_nodes = min(_MAX_NODES, _MAX_NUMBERS // (features + actions))
    observations, masks = (
        np.zeros((max_nodes, features), np.float32),
        np.zeros((max_nodes, actions), bool),
    )
    # The state, its parent, the move, its chance, and whether any seat has acted.
    found: list[tuple[Any, int, int, float, bool]] = [
        (spiel.game.new_initial_state(), 0, 0, 1.0, False)
    ]
    movers, children, returns = [], [], []
    for node, (state, _, _, _, begun) in enumerate(found):
        mover = OVER if state.is_terminal() else state.current_player()
        listed = state.chance_outcomes() if mover == CHANCE else []
        listed = listed or [(action, 1.0) for action in state.legal_actions()]
        if len(found) + len(listed) > max_nodes or not (begun if mover == OVER else listed):
            return None
        if mover >= 0:
            observations[node] = spiel.observe(state, mover).ravel()
            masks[node, state.legal_actions()] = True
        movers.append(mover)
        children.append((len(found), len(found) + len(listed)))
        returns.append(state.returns() if begun else [0.0] * spiel.seats)
        acted = begun or mover >= 0
        found += [(state.child(move), node, move, chance, acted) for move, chance in listed]
    _, parents, moves, chances, _ = zip(*found, strict=True)
    columns = map(np.array, (movers, children, parents, moves, chances, returns))
    return Tree._make([*columns, observations[: len(found)], masks[: len(found)]])


@kernel
def _after_chance(tree: Tree, node: int, rng_states: Array, copy: int) -> int:
    while tree.movers[node] == CHANCE:
        left, last = uniform(rng_states, copy), tree.children[node, 1] - 1
        node = tree.children[node, 0]
        while node < last and left >= tree.probs[node]:
            left -= tree.probs[node]
            node += 1
    return node


@kernel
def _write_node(
    tree: Tree, node: int, copy: int, outputs: tuple[Array, Array, Array, Array]
) -> None:
    observations, masks, alive, acting = outputs
    mover = tree.movers[node]
    for seat in range(alive.shape[1]):
        alive[copy, seat], acting[copy, seat] = mover != OVER, mover == seat
    if mover >= 0:
        for i in range(observations.shape[2]):
            observations[copy, mover, i] = tree.observations[node, i]
        for action in range(masks.shape[2]):
            masks[copy, mover, action] = tree.masks[node, action]


@kernel
def _begin(
    tree: Tree, nodes: Array, rng_states: Array, outputs: tuple[Array, Array, Array, Array]
) -> None:
    for copy in range(len(nodes)):
        nodes[copy] = _after_chance(tree, nodes[copy], rng_states, copy)
        _write_node(tree, nodes[copy], copy, outputs)


@kernel
def _advance(
    tree: Tree,
    nodes: Array,
    rng_states: Array,
    actions: Array,
    restarts: bool,
    outcome: tuple[Array, Array, Array],
    outputs: tuple[Array, Array, Array, Array],
) -> int:
    """Move in each copy that is in play. Returns -1, or the first copy whose action is illegal."""
    rewards, terminated, finished = outcome
    for copy in range(len(nodes)):
        node = before = nodes[copy]
        mover = tree.movers[before]
        playing = mover >= 0 and outputs[3][copy, mover]
        if playing:
            node = tree.children[before, 0]
            while node < tree.children[before, 1] and tree.moves[node] != actions[copy, mover]:
                node += 1
            if node == tree.children[before, 1]:
                return copy
            node = _after_chance(tree, node, rng_states, copy)
        finished[copy] = over = playing and tree.movers[node] == OVER
        for seat in range(rewards.shape[1]):
            rewards[copy, seat] = tree.returns[node, seat] - tree.returns[before, seat]
            terminated[copy, seat] = over
        if playing:
            nodes[copy] = _after_chance(tree, 0, rng_states, copy) if over and restarts else node
            _write_node(tree, nodes[copy], copy, outputs)
    return -1
