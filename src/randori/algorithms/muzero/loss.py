"""The loss of MuZero, and the minibatch of unrolls that it is taken on.

An unroll is a few steps of play from a sampled position, with the targets for each step.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from randori.agents.muzero_model import MuZeroModel
from randori.algorithms.muzero.chance import RealOutcomes, assign_codes
from randori.base.kernels import kernel
from randori.base.types import Array, State
from randori.buffers.replay import ReplayBuffer
from randori.envs.symmetries import Symmetries
from randori.maths.returns import n_step_return_parts
from randori.nets.chance_codes import Outcomes
from randori.nets.divergence import weighted_kl
from randori.nets.muzero import MuZeroNetwork

# Of a transition that an unused code is trained on. It is small, to spare a code that is only rare.
_REVIVAL_WEIGHT = 0.05
_MAX_TD_ERROR = 0.2  # In typical rewards. Past this root mean square, their loss is scaled down.


@dataclass(frozen=True)
class Unrolls:
    """A minibatch. Unless noted, arrays are [start, step], and step 0 is the sampled position.

    An unroll may run past the last recorded position. If the game ended there, that is what it
    teaches. Nothing is learned of the later steps.
    """

    indices: Array  # [start] in the replay buffer
    weights: Array  # [start] importance weights
    rows: Array  # Of `row_type`. Past the last real one they repeat it, with no policy.
    is_real: Array  # Whether the step is a recorded position.
    has_transition: Array  # Whether the result of the step's move is known.
    has_value: Array  # Whether the step has a value target.
    reward_sums: Array  # [start, step, seat] the n-step return, before it bootstraps
    discounts: Array  # Of the value that it bootstraps from.
    bootstrap_rows: Array  # The rows that hold those values.
    bootstraps: Array  # Whether that row is a later one. If not, the value is the step's own.
    gamma: float
    reanalysed: int = 0  # Values that the target network has refreshed.
    researched: int = 0  # Starts whose policies come from a new search.

    def value_targets(self) -> Array:
        """The n-step returns [start, step, seat]."""
        bootstraps = self.bootstraps[..., None]
        values = np.where(bootstraps, self.bootstrap_rows["values"], self.rows["values"])
        return np.asarray(self.reward_sums + self.discounts[..., None] * values)

    def take(self, starts: slice) -> Self:
        """A view of some starts."""
        arrays: State = {n: a[starts] for n, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)


def make_unrolls(
    replay: ReplayBuffer, indices: Array, weights: Array, unroll: int, td_steps: int, gamma: float
) -> Unrolls:
    """The unrolls that begin at the rows with these `indices`."""
    steps = np.arange(unroll + 1)
    remaining = replay.steps_remaining[indices % len(replay.rows)][:, None]
    is_real = steps <= remaining
    visited = indices[:, None] + np.minimum(steps, remaining)
    rows = replay.read(visited)
    reward_sums, discounts, bootstrap_indices = n_step_return_parts(
        replay.rows["rewards"],
        replay.rows["ended"],
        replay.rows["strayed"],
        replay.steps_remaining,
        visited.ravel(),
        td_steps,
        float(gamma),
    )
    reward_sums = reward_sums.reshape(*is_real.shape, -1)
    discounts = discounts.reshape(is_real.shape)
    bootstrap_indices = bootstrap_indices.reshape(is_real.shape)
    bootstraps = is_real & (bootstrap_indices > visited)
    reward_sums[~is_real] = discounts[~is_real] = rows["policy"][~is_real] = 0
    return Unrolls(
        indices=indices,
        weights=weights.astype(np.float32),
        rows=rows,
        is_real=is_real,
        has_transition=(steps < remaining) | (is_real & rows["ended"]),
        has_value=bootstraps | (is_real & (rows["ended"] | rows["strayed"])),
        reward_sums=reward_sums,
        discounts=discounts,
        bootstrap_rows=replay.read(bootstrap_indices),
        bootstraps=bootstraps,
        gamma=gamma,
    )


def augment(unrolls: Unrolls, symmetries: Symmetries, generator: np.random.Generator) -> None:
    """Put each start and all its steps under one symmetry, drawn at random, in place."""
    cell_orders, move_orders = symmetries
    rows, model_input = unrolls.rows, unrolls.rows["sight"]
    which = generator.integers(len(cell_orders), size=len(rows))
    for column, orders in (
        (model_input["view"], cell_orders),
        (rows["legal"], move_orders),
        (rows["policy"], move_orders),
    ):
        flat = np.ascontiguousarray(column).reshape(len(rows), -1, orders.shape[1])
        column[...] = _permuted(flat, orders, which).reshape(column.shape)
    # [symmetry, move] what each move becomes, counted from 1 with 0 for none
    new_moves = np.pad(np.argsort(move_orders, axis=1) + 1, [(0, 0), (1, 0)])
    rows["move"] = new_moves[which[:, None], rows["move"] + 1] - 1
    model_input["recent"] = new_moves[which[:, None, None], model_input["recent"]]


@kernel
def _permuted(values: Array, orders: Array, which: Array) -> Array:
    """`values` [start, part, i], with each start's last axis in the order `orders[which]`."""
    result = np.empty_like(values)
    for start in range(values.shape[0]):
        for part in range(values.shape[1]):
            for i in range(values.shape[2]):
                result[start, part, i] = values[start, part, orders[which[start], i]]
    return result


class Losses(NamedTuple):
    """The terms of the loss, each summed over the starts. Unless noted they are KL divergences."""

    policy_loss: Tensor
    value_loss: Tensor
    reward_loss: Tensor
    mover_loss: Tensor
    consistency_loss: Tensor  # Squared error
    chance_loss: Tensor
    advantage_loss: Tensor  # Huber


def muzero_losses(model: MuZeroModel, batch: Unrolls, consistency: bool) -> tuple[Losses, Array]:
    """The losses, and the value [start] that the network gave each start's mover.

    The first step counts in full, and the unrolled ones count as one between them.
    """
    network, support, seats = model.network, model.support, model.seats
    rows, is_real = batch.rows.T, batch.is_real.T  # From here on, arrays are [step, start].
    steps, starts = rows.shape
    movers = rows["sight"]["seat"]
    weights = np.outer([1] + [1 / max(steps - 1, 1)] * (steps - 1), batch.weights).astype("f4")

    # What each move led to.
    is_known = batch.has_transition.T[:-1]
    move_weights = weights[1:] * is_known
    if steps > 1:
        reward_probs = support.spread(rows["rewards"][:-1].reshape(-1, seats), movers[:-1].ravel())
        # The places that the turn moves on by, or `seats` for the end of the game.
        next_movers = np.where(is_real[1:], np.diff(movers, axis=0) % seats, seats).ravel()
        mover_probs = np.eye(seats + 1, dtype=np.float32)[next_movers]
    if steps > 1 and (consistency or network.chance is not None):
        with torch.no_grad():
            real_states = network.represent(model.inputs(rows["sight"][1:].ravel()))

    # Unroll the dynamics along the recorded moves.
    states = [network.represent(model.inputs(rows["sight"][0]))]
    prediction_logits = [network.predict(states[0])]
    dynamics_logits, advantages = [], []
    chance_loss = states[0].new_zeros(())
    for step in range(steps - 1):
        # Halving the gradient that goes back keeps its total the same for any length of unroll.
        before = torch.lerp(states[-1].detach(), states[-1], 0.5) if step else states[-1]
        moves = network.tensor(rows["move"][step])
        if network.chance is None:
            state, dynamics, prediction = network.advance(before, moves)
        else:
            at = slice(step * starts, (step + 1) * starts)
            real = RealOutcomes(
                real_states[at].flatten(1).numpy(force=True),
                is_real[step + 1],
                reward_probs[at],
                mover_probs[at],
                is_known[step],
            )
            outcomes = network.outcomes(before, moves)
            followed = _follow(network, outcomes, real, move_weights[step], revive=step == 0)
            state, dynamics, advantage, loss = followed
            advantages.append(advantage)
            prediction = network.predict(state)
            chance_loss = chance_loss + loss
        states.append(state)
        dynamics_logits.append(dynamics)
        prediction_logits.append(prediction)

    predicted = network.sizes.unpack_prediction(torch.cat(prediction_logits))
    policies = rows["policy"].reshape(-1, model.moves.count)
    returns = batch.value_targets().transpose(1, 0, 2).reshape(-1, seats)
    value_probs = support.spread(returns, movers.ravel())
    policy_loss = weighted_kl(policies, predicted.policy_logits, weights, network.fused)
    value_loss = weighted_kl(
        value_probs, predicted.value_logits, weights * batch.has_value.T, network.fused
    )

    reward_loss = mover_loss = consistency_loss = advantage_loss = policy_loss.new_zeros(())
    if dynamics_logits:
        moved = network.sizes.unpack_dynamics(torch.cat(dynamics_logits))
        reward_loss = weighted_kl(reward_probs, moved.reward_logits, move_weights, network.fused)
        mover_loss = weighted_kl(mover_probs, moved.mover_logits, move_weights, network.fused)
    if dynamics_logits and consistency:
        errors = (torch.cat(states[1:]) - real_states).square().flatten(1).mean(1)
        consistency_loss = errors @ network.tensor((weights[1:] * is_real[1:]).ravel())
    if advantages:
        targets = _td_errors(model, batch, torch.cat(prediction_logits)) / np.float32(support.unit)
        errors = huber_loss(torch.cat(advantages), network.tensor(targets), reduction="none")
        # Where values are many rewards large, so are TD errors. They would swamp the other losses.
        squares = np.square(targets).mean(1) * is_known.ravel()
        errors = errors / max(float(squares.mean()) / _MAX_TD_ERROR**2, 1)
        advantage_loss = errors.mean(1) @ network.tensor(move_weights.ravel())

    _, values = model.decode(prediction_logits[0].contiguous().numpy(force=True), movers[0], None)
    of_dynamics = reward_loss, mover_loss, consistency_loss, chance_loss, advantage_loss
    losses = Losses(policy_loss, value_loss, *of_dynamics)
    return losses, values[np.arange(starts), movers[0]]


def _follow(
    network: MuZeroNetwork, outcomes: Outcomes, real: RealOutcomes, weights: Array, revive: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The states, dynamics logits and advantages of the codes that fit `real`, and the codes' loss.

    To `revive` unused codes, it also gives them a gradient, which adds nothing to that loss.
    """
    starts, count = outcomes.code_logits.shape
    codes, unused, worst = assign_codes(network, outcomes, real)
    loss = weighted_kl(
        np.eye(count, dtype=np.float32)[codes], outcomes.code_logits, weights, network.fused
    )
    taken = np.arange(starts) * count + codes
    if revive := revive and len(unused) > 0:
        taken = np.concatenate([taken, worst * count + unused])
    indices = network.tensor(taken)
    states = network.normalised(outcomes.states.flatten(0, 1).index_select(0, indices))
    logits = outcomes.dynamics_logits.flatten(0, 1).index_select(0, indices)
    if revive:
        errors = (states[starts:].flatten(1) - network.tensor(real.states[worst])).square().sum(1)
        moved = network.sizes.unpack_dynamics(logits[starts:])
        misfit = (
            errors @ network.tensor(weights[worst] * real.has_state[worst])
            + weighted_kl(
                real.reward_probs[worst], moved.reward_logits, weights[worst], network.fused
            )
            + weighted_kl(
                real.mover_probs[worst], moved.mover_logits, weights[worst], network.fused
            )
        )
        loss = loss + _REVIVAL_WEIGHT * (misfit - misfit.detach())
    advantages = outcomes.advantages.flatten(0, 1).index_select(0, indices[:starts])
    return states[:starts], logits[:starts], advantages, loss


def _td_errors(model: MuZeroModel, batch: Unrolls, prediction_logits: Tensor) -> Array:
    """The TD errors [step * start, seat] of the unrolled values, in turn order from each mover.

    Those of a move's outcomes differ from their advantages by one constant.
    """
    rows = batch.rows.T
    movers = rows["sight"]["seat"]
    _, values = model.decode(prediction_logits.numpy(force=True), movers.ravel(), None)
    values = values.reshape(*rows.shape, -1) * batch.is_real.T[..., None]
    errors = rows["rewards"][:-1] + np.float32(batch.gamma) * values[1:] - values[:-1]
    return np.take_along_axis(errors, model.turn_order(movers[:-1]), 2).reshape(-1, model.seats)
