"""The part of Stochastic MuZero's dynamics that comes after the move: what chance makes of it."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.nets.mlp import MLP

HIDDEN_WIDTH = 64
MAX_RANK = 48  # Of the changes that codes make to a state. A larger state shares one basis.


class Outcomes(NamedTuple):
    """Every result that a move may have, one for each chance code."""

    code_logits: Tensor  # [row, code]
    states: Tensor  # [row, code, state] flat, and not yet normalised
    dynamics_logits: Tensor  # [row, code, dynamics]
    advantages: Tensor  # [row, code, seat] over the mean outcome


class SampledOutcome(NamedTuple):
    """One result of a move in each row."""

    states: Array
    dynamics_logits: Array
    advantages: Array
    spans: Array  # [row, 2] the draws that give the same code


class ChanceCodes(nn.Module):
    """A head for each of `count` codes: its probability, and what it adds to an afterstate.

    It reads a row of `inputs` features. An afterstate is a state of `state_size` numbers, followed
    by `dynamics_size` logits. The codes begin alike, adding nothing.

    A head also gives its outcome's advantage for each of the `seats`, in turn order from the mover:
    how much better it is than the afterstate, in typical rewards. Under the codes' probabilities
    the advantages have a mean of exactly 0, so a search can use them as a control variate.
    """

    def __init__(
        self, count: int, inputs: int, state_size: int, dynamics_size: int, seats: int
    ) -> None:
        super().__init__()
        self.count = count
        self._rank = min(state_size, MAX_RANK)
        self._seats = seats
        self._widths = [self._rank, dynamics_size, seats]
        self.heads = MLP([inputs, HIDDEN_WIDTH, count * (1 + sum(self._widths))], "relu")
        self.basis = MLP([self._rank, state_size], "relu") if self._rank < state_size else None

    def initialise(self, generator: np.random.Generator) -> None:
        """Draw fresh weights."""
        self.heads.initialise(generator)
        if self.basis is not None:
            self.basis.initialise(generator, zero_last_layer=False)

    def forward(self, inputs: Tensor, afterstates: Tensor, dynamics_logits: Tensor) -> Outcomes:
        """The outcomes of `afterstates` [row, state], with their `dynamics_logits`."""
        code_logits, heads = self.heads(inputs).tensor_split([self.count], 1)
        changes, logits, values = heads.unflatten(1, (self.count, -1)).split(self._widths, 2)
        advantages = values - code_logits.detach().softmax(1)[:, None] @ values
        if self.basis is not None:
            changes = self.basis(changes.flatten(0, 1)).unflatten(0, (-1, self.count))
        return Outcomes(
            code_logits,
            afterstates[:, None] + changes,
            dynamics_logits[:, None] + logits,
            advantages,
        )

    def sample(
        self, inputs: Array, afterstates: Array, dynamics_logits: Array, draws: Array
    ) -> SampledOutcome:
        """Of what `forward` gives, the outcomes that `draws` [row], from [0, 1), fall on."""
        heads, spans = _drawn_heads(self.heads.infer(inputs), self.count, self._seats, draws)
        changes, logits = heads[:, : self._rank], heads[:, self._rank : -self._seats]
        if self.basis is not None:
            changes = self.basis.infer(changes)
        advantages = heads[:, -self._seats :]
        return SampledOutcome(afterstates + changes, dynamics_logits + logits, advantages, spans)


@kernel
def _drawn_heads(outputs: Array, count: int, seats: int, draws: Array) -> tuple[Array, Array]:
    """Each row's head for the code at its draw in the cumulative probabilities, and that span.

    A head ends with a value for each seat, from which the mean over the codes is taken.
    """
    width = outputs.shape[1] // count - 1
    heads = np.empty((len(outputs), width), np.float32)
    spans = np.empty((len(outputs), 2))
    sums = np.zeros(count + 1)
    for row in range(len(outputs)):
        largest = outputs[row, :count].max()
        for code in range(count):
            sums[code + 1] = sums[code] + np.exp(outputs[row, code] - largest)
        code = 0
        while code < count - 1 and draws[row] >= sums[code + 1] / sums[count]:
            code += 1
        spans[row, 0], spans[row, 1] = sums[code] / sums[count], sums[code + 1] / sums[count]
        for i in range(width):
            heads[row, i] = outputs[row, count + code * width + i]
        for code in range(count):
            prob = (sums[code + 1] - sums[code]) / sums[count]
            for i in range(width - seats, width):
                heads[row, i] -= prob * outputs[row, count + code * width + i]
    return heads, spans
