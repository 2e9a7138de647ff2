"""MuZero's learned model of a game, as a PyTorch module that can be traced.

It restates one expansion of `LearnedModel`, and a test holds the two to the same results.
"""

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.muzero_model import MuZeroModel
from randori.exporting.graph import TensorSpec, by_seat, expected_values, state_shape

_FLOAT, _INT = np.dtype("f4"), np.dtype("i8")


class DynamicsModule(nn.Module):
    """The module for one move. It takes a tensor for each of `inputs`, and gives its `outputs`."""

    def __init__(self, model: MuZeroModel) -> None:
        super().__init__()
        self._model = model
        self.network = model.network
        state, seats = state_shape(model), (model.seats,)
        self.inputs = [
            TensorSpec("state", _FLOAT, state, "The agent's state, or the last next_state."),
            TensorSpec("action", _INT, (), "From 0. Of several parts, the last changes fastest."),
        ]
        self.outputs = [
            TensorSpec("next_state", _FLOAT, state, "The hidden state after the action."),
            TensorSpec("rewards", _FLOAT, seats, "Each seat's reward for the action."),
            TensorSpec("continues", _FLOAT, (), "The probability that the game goes on."),
            TensorSpec("next_seat", _INT, (), "The seat that is likeliest to move next."),
            TensorSpec("probabilities", _FLOAT, (model.moves.count,), "Of its next action."),
            TensorSpec("values", _FLOAT, seats, "Each seat's expected return from there."),
        ]
        if model.seats > 1:
            self.inputs.append(TensorSpec("seat", _INT, (), "The seat that takes the action."))
        if model.network.chance is not None:
            self.inputs.append(TensorSpec("draw", _FLOAT, (), "Uniform from 0 to 1, for chance."))
            self.outputs.append(TensorSpec("code", _INT, (), "The outcome that was drawn."))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """One move from each of a batch of states."""
        given = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        model, network, sizes = self._model, self.network, self.network.sizes
        states, actions = given["state"], given["action"]
        seats = given.get("seat", torch.zeros_like(actions))
        advantages: Tensor | float = 0.0
        codes = []
        if network.chance is None:
            after, dynamics_logits, prediction_logits = network.advance(states, actions)
        else:
            code_logits, *outcomes = network.outcomes(states, actions)
            passed = code_logits.softmax(1).cumsum(1)[:, :-1] <= given["draw"][:, None]
            codes = [passed.long().sum(1)]
            chosen = (codes[0][:, None] == torch.arange(sizes.chance_codes)).float()[:, :, None]
            after, dynamics_logits, advantages = ((each * chosen).sum(1) for each in outcomes)
            after = network.normalised(after)
            prediction_logits = network.predict(after)
        reward_logits, mover_logits = sizes.unpack_dynamics(dynamics_logits)
        rewards = expected_values(model, reward_logits) - model.support.unit * advantages
        next_seats = (seats + mover_logits[:, :-1].argmax(1)) % model.seats
        policy_logits, value_logits = sizes.unpack_prediction(prediction_logits)
        return (
            after,
            by_seat(rewards, seats),
            1 - mover_logits.softmax(1)[:, -1],
            next_seats,
            policy_logits.softmax(1),
            by_seat(expected_values(model, value_logits), next_seats),
            *codes,
        )
