"""The loss of a batch of unrolls."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from randori.algorithms.muzero.unrolls import Unrolls
from randori.base.types import Array
from randori.players.guide import Guide


class Losses(NamedTuple):
    """Each is summed over the starts. A cross-entropy is given less its target's own entropy."""

    policy_loss: Tensor
    value_loss: Tensor
    reward_loss: Tensor
    mover_loss: Tensor
    consistency_loss: Tensor


def losses(guide: Guide, batch: Unrolls, consistency: bool) -> tuple[Losses, Array]:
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
        state, outcome, outlook = network.advance(before, network.tensor(rows["move"][step]))
        states.append(state)
        outcomes.append(outcome)
        outlooks.append(outlook)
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
