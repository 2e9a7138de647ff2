"""The `Model`s that a guided search looks ahead with.

MuZero's is in `learned_model`. AlphaZero's is the game's real rules, in one of three forms: a
compiled game (in `compiled_simulator`), any other `GameState`, or an environment's snapshots.
"""

import abc
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from randori.agents.muzero_model import MuZeroModel
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs.chance import CERTAIN
from randori.envs.env import Step
from randori.envs.game_state import OVER
from randori.envs.reward_components import own_weight
from randori.envs.state_batch import StateBatch
from randori.maths.rng import branch
from randori.search.guided import NO_SPANS, ModelOutput


class NetworkRoots:
    """The roots of a model, from `model_input` [root] and `legal` [root, move]."""

    has_chance = False
    seconds = 0.0  # Spent in the game's real rules.

    def __init__(self, model: MuZeroModel, model_input: Array, legal: Array, nodes: int) -> None:
        self._model = model
        self._nodes = nodes
        self._rows = np.arange(len(model_input))
        self._root_states, prediction_logits = model.network.initial_inference(
            model.inputs(model_input)
        )
        movers = model_input["seat"].astype(np.intp)
        logits, values = model.decode(prediction_logits, movers, legal)
        self._roots = ModelOutput(logits, values, np.zeros_like(values), movers)

    def roots(self) -> ModelOutput:
        return self._roots


class Simulator(NetworkRoots, abc.ABC):
    """AlphaZero's model: the real rules, with the network's priors and values.

    The rewards are weighted by `reward_weights`, as were those that the values were learned from.
    """

    def __init__(
        self,
        reward_weights: Mapping[str, float],
        model: MuZeroModel,
        model_input: Array,
        legal: Array,
        nodes: int,
    ) -> None:
        super().__init__(model, model_input, legal, nodes)
        self._reward_weights = reward_weights
        self._own_weight = own_weight(reward_weights)
        # [root, ...] the newest nodes, which `_move` writes
        self._observations = model.group.observations.zeros(len(model_input))
        self._legal = np.ones_like(legal)
        self._rewards = np.zeros_like(self._roots.rewards)
        self._movers = np.zeros_like(self._roots.movers)
        self._spans = np.tile(CERTAIN, (len(legal), 1)) if self.has_chance else NO_SPANS
        self._truncated = np.zeros(len(legal), bool)  # Over by a time limit, so it has a value.

    def expand(self, parents: Array, actions: Array, draws: Array, node: int) -> ModelOutput:
        began = time.perf_counter()
        self._move(parents, actions, draws, node)
        self.seconds += time.perf_counter() - began
        model = self._model
        over = self._movers == OVER
        seats = self._movers.clip(0)
        model_input, _ = model.preprocess(self._observations, None, seats)
        _, prediction_logits = model.network.initial_inference(model.inputs(model_input))
        logits, values = model.decode(prediction_logits, seats, self._legal | over[:, None])
        values[over & ~self._truncated] = 0
        return ModelOutput(logits, values, self._rewards, self._movers, self._spans)

    @abc.abstractmethod
    def _move(self, parents: Array, actions: Array, draws: Array, node: int) -> None:
        """Make `actions` [root] in the states of `parents` [root], and keep those as `node`."""


class GameStateSimulator(Simulator):
    """A simulator of a game that runs in Python, whose positions are in `batch`."""

    has_chance = True

    def __init__(self, batch: StateBatch, *arguments: Any) -> None:
        super().__init__({}, *arguments)
        self._batch = batch

    def _move(self, parents: Array, actions: Array, draws: Array, node: int) -> None:
        leaves = self._batch.step(parents, actions, draws)
        self._observations, self._legal, self._rewards[:], self._movers, self._spans = leaves


class SnapshotSimulator(Simulator):
    """A simulator of an environment whose `snapshot` is arrays [copy, ...].

    The roots are its `copies` [root]. It is stepped itself, so restore it afterwards. The
    snapshot's "streams" are replaced by the search's own, so it cannot foresee random events. A
    step that uses them gives one sample of its outcomes.
    """

    has_chance = True

    def __init__(self, env: Any, snapshot: State, copies: Array, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._env = env
        self._saved = {
            name: np.repeat(a[None, copies], self._nodes, 0) for name, a in snapshot.items()
        }
        self._padding = np.resize(self._rows, env.copies)  # Every copy must take a legal step.

    def _move(self, parents: Array, actions: Array, draws: Array, node: int) -> None:
        model, rows, padding = self._model, self._rows, self._padding
        snapshot = {name: each[parents, rows][padding] for name, each in self._saved.items()}
        if "streams" in snapshot:
            snapshot["streams"] = branch(draws.view(np.uint64).copy(), rows)[padding]
        self._env.restore(snapshot)
        step: Step = self._env.step(
            [model.moves.actions(actions[padding, None].repeat(model.seats, 1))]
        )
        for name, each in self._env.snapshot().items():
            self._saved[name][node] = each[rows]
        if "streams" in snapshot:
            drew = self._saved["streams"][node] != snapshot["streams"][rows]
            self._spans[:] = np.where(drew[:, None], draws[:, None], CERTAIN)
        over = step.finished[rows]
        movers = step.acting[rows].argmax(axis=1)
        self._truncated[:] = over & ~step.terminated[rows, 0]
        self._observations[:] = step.observations[0][rows, movers]
        self._observations[self._truncated] = step.final_observations[0][rows[self._truncated], 0]
        masks = step.masks[0]
        self._legal[:] = model.moves.legal(
            None if masks is None else masks[rows, movers], len(rows)
        )
        self._rewards[:] = self._own_weight * step.rewards[rows]
        self._movers[:] = np.where(over, OVER, movers)


def no_rules_error() -> UsageError:
    """The error for a game that `alphazero` cannot look ahead in."""
    return UsageError(
        "`alphazero` needs the game's rules or snapshots. The built-in and compiled environments "
        "give them, as do OpenSpiel's games, and a randori.Game with `perfect_information = True`. "
        "Use `muzero`, which learns the rules."
    )
