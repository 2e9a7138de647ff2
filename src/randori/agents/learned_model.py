"""The `Model` that MuZero's search looks ahead with: the network's own dynamics."""

import numpy as np

from randori.agents.muzero_model import MuZeroModel
from randori.agents.search_models import NetworkRoots
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.game_state import OVER
from randori.search.guided import NO_SPANS, ModelOutput

MIN_REACH_PROB = 0.02  # A node that the game is less likely to reach is taken as terminal.


class LearnedModel(NetworkRoots):
    """MuZero's learned model of a game.

    Below the root it is told nothing: not what is legal, who moves or when the game ends. A node's
    rewards and values are weighted by the predicted probability that the game gets that far.

    With chance codes, a draw picks one by its learned probability, and the node is its outcome. The
    outcome's predicted advantage is taken off its reward. That changes no move's expected value,
    but one visit then gives about the mean over all outcomes, as an afterstate's value would.
    """

    def __init__(self, model: MuZeroModel, model_input: Array, legal: Array, nodes: int) -> None:
        super().__init__(model, model_input, legal, nodes)
        self.has_chance = model.network.chance is not None
        self._states = np.empty((nodes, *self._root_states.shape), np.float32)
        self._movers = np.empty((nodes, len(model_input)), np.intp)
        self._reach_probs = np.ones((nodes, len(model_input)), np.float32)
        self._states[0], self._movers[0] = self._root_states, self._roots.movers

    def expand(self, parents: Array, actions: Array, draws: Array, node: int) -> ModelOutput:
        model, seats = self._model, self._model.seats
        states = self._states[parents, self._rows]
        before = self._movers[parents, self._rows]
        if self.has_chance:
            outcome, prediction_logits = model.network.chance_inference(states, actions, draws)
            self._states[node], dynamics_logits, advantages, spans = outcome
            rewards = model.support.read(dynamics_logits, 0, seats, before)
            rewards[self._rows[:, None], model.turn_order(before)] -= (
                model.support.unit * advantages
            )
        else:
            inferred = model.network.recurrent_inference(states, actions)
            self._states[node], dynamics_logits, prediction_logits = inferred
            rewards, spans = model.support.read(dynamics_logits, 0, seats, before), NO_SPANS
        movers = _next_movers(dynamics_logits, seats, before, self._reach_probs, parents, node)
        logits, values = model.decode(prediction_logits, movers, None)
        rewards *= self._reach_probs[parents, self._rows, None]
        values *= self._reach_probs[node, :, None]
        self._movers[node] = movers
        is_terminal = self._reach_probs[node] < MIN_REACH_PROB
        return ModelOutput(logits, values, rewards, np.where(is_terminal, OVER, movers), spans)


@kernel
def _next_movers(
    dynamics_logits: Array, seats: int, before: Array, reach_probs: Array, parents: Array, node: int
) -> Array:
    """The likeliest seats [root] to move after those `before`. It writes `reach_probs[node]`."""
    movers = np.empty_like(before)
    for root in range(len(before)):
        logits = dynamics_logits[root, -seats - 1 :]  # `DynamicsHeads.mover_logits`
        passed = 0  # The places that the turn moves on by.
        going_on = 0.0  # The probability that the game continues.
        for seat in range(seats):
            passed = seat if logits[seat] > logits[passed] else passed
            going_on += np.exp(logits[seat] - logits[seats])
        movers[root] = (before[root] + passed) % seats
        reach_probs[node, root] = reach_probs[parents[root], root] * (1 - 1 / (1 + going_on))
    return movers
