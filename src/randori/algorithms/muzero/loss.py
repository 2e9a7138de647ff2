"""The loss of a batch of unrolls.

Batches: a few steps of play from each of some positions in a replay, with their targets.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from randori.agents.muzero_model import MuZeroModel
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.buffers.replay import ReplayBuffer
from randori.envs.symmetries import Symmetries
from randori.maths.returns import look_ahead


@dataclass(frozen=True)
class Unrolls:
    """The arrays are [start, step, ...], and step 0 is the position that was drawn.

    An unroll may run past the last recorded position. If the game ended there, that is what it
    teaches. Nothing is learned of the later steps.
    """

    numbers: Array  # [start] in the replay
    weights: Array  # [start] of importance
    rows: Array  # See `row_type`. Past the last real one they repeat it, with no policy.
    real: Array  # Whether the step is a recorded position.
    moved: Array  # Whether what came of the step's move is known.
    valued: Array  # Whether the step has a value to learn.
    sums: Array  # [start, step, seat] the discounted rewards up to a landing
    discounts: Array  # Of the landing's value.
    landings: Array  # Rows.
    looked: Array  # Whether the landing is a later row. If not, the value is the search's own.
    reanalysed: int = 0  # Values that a target network has refreshed.
    researched: int = 0  # Starts whose policies come from a new search.

    def values(self) -> Array:
        """The values' targets [start, step, seat]."""
        ends = np.where(self.looked[..., None], self.landings["values"], self.rows["values"])
        return np.asarray(self.sums + self.discounts[..., None] * ends)

    def take(self, starts: slice) -> Self:
        """A view of some starts."""
        arrays: State = {n: a[starts] for n, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)


def unrolled(
    replay: ReplayBuffer, numbers: Array, weights: Array, unroll: int, td_steps: int, gamma: float
) -> Unrolls:
    """The unrolls that begin at the rows with these `numbers`."""
    steps, left = np.arange(unroll + 1), replay.steps_remaining[numbers % len(replay.rows)][:, None]
    real, visited = steps <= left, numbers[:, None] + np.minimum(steps, left)
    rows, all_rows = replay.read(visited), replay.rows
    sums, discounts, landings = look_ahead(
        *(all_rows["rewards"], all_rows["ended"], all_rows["strayed"], replay.steps_remaining),
        *(visited.ravel(), td_steps, float(gamma)),
    )
    sums, discounts = sums.reshape(*real.shape, -1), discounts.reshape(real.shape)
    landings = landings.reshape(real.shape)
    looked = real & (landings > visited)
    sums[~real] = discounts[~real] = rows["policy"][~real] = 0
    return Unrolls(
        numbers=numbers,
        weights=weights.astype(np.float32),
        rows=rows,
        real=real,
        moved=(steps < left) | (real & rows["ended"]),
        valued=looked | (real & (rows["ended"] | rows["strayed"])),
        sums=sums,
        discounts=discounts,
        landings=replay.read(landings),
        looked=looked,
    )


def turn(unrolls: Unrolls, symmetries: Symmetries, generator: np.random.Generator) -> None:
    """Put each start and all its steps under one symmetry, drawn at random."""
    rows, (of_cells, of_moves) = unrolls.rows, symmetries
    which, sights = generator.integers(len(of_cells), size=len(rows)), rows["sight"]
    for column, orders in (
        (sights["view"], of_cells),
        *((rows[n], of_moves) for n in ("legal", "policy")),
    ):
        flat = np.ascontiguousarray(column).reshape(len(rows), -1, orders.shape[1])
        column[...] = _reordered(flat, orders, which).reshape(column.shape)
    places = np.pad(np.argsort(of_moves, axis=1) + 1, [(0, 0), (1, 0)])  # Counted from 1.
    rows["move"] = places[which[:, None], rows["move"] + 1] - 1
    sights["recent"] = places[which[:, None, None], sights["recent"]]


@kernel
def _reordered(values: Array, orders: Array, which: Array) -> Array:
    turned = np.empty_like(values)
    for start in range(values.shape[0]):
        for part in range(values.shape[1]):
            for i in range(values.shape[2]):
                turned[start, part, i] = values[start, part, orders[which[start], i]]
    return turned


class Losses(NamedTuple):
    """Each is summed over the starts. A cross-entropy is given less its target's own entropy."""

    policy_loss: Tensor
    value_loss: Tensor
    reward_loss: Tensor
    mover_loss: Tensor
    consistency_loss: Tensor


def losses(guide: MuZeroModel, batch: Unrolls, consistency: bool) -> tuple[Losses, Array]:
    """The losses, and the value that the network gave each start's mover.

    The first step counts in full, and the unrolled ones count as one between them.
    """
    network, support, seats, moves = guide.network, guide.support, guide.seats, guide.moves.count
    rows, real, moved, valued = (a.T for a in (batch.rows, batch.real, batch.moved, batch.valued))
    (steps, starts), movers = rows.shape, rows["sight"]["seat"]
    weights = np.outer([1] + [1 / max(steps - 1, 1)] * (steps - 1), batch.weights).astype("f4")

    def divergence(logits: Tensor, odds: Array, counted: Array) -> Tensor:
        """`odds` [row, ..., choice] against `logits`, with weights `counted` [row]."""
        each = counted.reshape(-1, *[1] * (odds.ndim - 1)) / np.float32(odds[0, ..., 0].size)
        weighted = odds * each
        # With the choices first, the softmax is vectorised however few they are.
        log_probs = logits.reshape(-1, odds.shape[-1]).T.log_softmax(0)
        cross = (network.tensor(weighted.reshape(-1, odds.shape[-1]).T) * log_probs).sum()
        return float((weighted * np.log(odds + np.float32(1e-30))).sum()) - cross

    states, outcomes = [network.represent(guide.inputs(rows["sight"][0]))], []
    outlooks = [network.predict(states[0])]
    for step in range(steps - 1):
        # Halving the gradient that goes back keeps its total the same for any length of unroll.
        before = torch.lerp(states[-1].detach(), states[-1], 0.5) if step else states[-1]
        state, outcome, prediction_size = network.advance(
            before, network.tensor(rows["move"][step])
        )
        states.append(state)
        outcomes.append(outcome)
        outlooks.append(prediction_size)
    logits, value_logits = torch.cat(outlooks).split([moves, seats * support.bins], 1)

    targets = support.spread(batch.values().transpose(1, 0, 2).reshape(-1, seats), movers.ravel())
    policy = divergence(logits, rows["policy"].reshape(-1, moves), weights)
    value = divergence(value_logits, targets, weights * valued)
    reward = mover = gap = policy.new_zeros(())
    if outcomes:
        reward_logits, mover_logits = torch.cat(outcomes).split(
            [seats * support.bins, seats + 1], 1
        )
        paid = support.spread(rows["rewards"][:-1].reshape(-1, seats), movers[:-1].ravel())
        passed = np.where(real[1:], np.diff(movers, axis=0) % seats, seats).ravel()
        known = weights[1:] * moved[:-1]
        reward = divergence(reward_logits, paid, known)
        mover = divergence(mover_logits, np.eye(seats + 1, dtype=np.float32)[passed], known)
    if outcomes and consistency:
        with torch.no_grad():
            seen = network.represent(guide.inputs(rows["sight"][1:].ravel()))
        gaps = (torch.cat(states[1:]) - seen).square().flatten(1).mean(1)
        gap = gaps @ network.tensor((weights[1:] * real[1:]).ravel())

    _, first = guide.read(outlooks[0].contiguous().numpy(force=True), movers[0], None)
    return Losses(policy, value, reward, mover, gap), first[np.arange(starts), movers[0]]
