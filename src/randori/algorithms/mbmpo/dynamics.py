"""Fits an ensemble to real steps, each member on its own split and with its own early stop.

An ensemble of models of one step, which run as one batched computation.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.codecs import ObservationCodec
from randori.agents.network_config import require_modest
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.rng import Purpose, derive, spawn
from randori.maths.sampling import uniforms
from randori.maths.statistics import Moments
from randori.nets.distributions import ActionDistribution
from randori.nets.mlp import MLP
from randori.nets.optimisers import Adam

_SLIGHT = 0.01  # Added to a count of what may never have been seen.


class Examples(NamedTuple):
    """Steps as the models read and predict them. The tensors are [..., feature]."""

    inputs: Tensor
    choices: Tensor  # The next observation's discrete entries, and then whether it terminated.
    amounts: Tensor  # The change of each entry of a Box, and then the reward; standardised.

    def take(self, rows: Array) -> "Examples":
        """A copy of `rows` [...]."""
        flat = torch.from_numpy(rows.ravel()).to(self.inputs.device)
        return Examples(*(each.index_select(0, flat).unflatten(0, rows.shape) for each in self))


class Ensemble:
    """Each member predicts a step's amounts, and the odds of its choices, as in `Examples`.

    Steps are as in `real.step_type`.
    """

    def __init__(
        self, group: SeatGroup, size: int, hidden: Sequence[int], device: torch.device
    ) -> None:
        self._form = form = group.observations
        self._boxes = [leaf for leaf in form.leaves if leaf.counts is None]
        self._codecs = {
            "observation": ObservationCodec(form, normalise=True),
            "action": ObservationCodec(group.actions, normalise=True),
        }
        self._head = ActionDistribution((*form.choices, 2))
        amounts = sum(leaf.size for leaf in self._boxes) + 1
        features = sum(codec.features for codec in self._codecs.values())
        sizes = [features, *hidden, self._head.size + amounts]
        require_modest(size * int(np.dot(sizes[:-1], sizes[1:])), "`ensemble` or `model_hidden`")
        self.mlp = MLP(sizes, "silu")  # Only for its form.
        self.weights = nn.Parameter(torch.zeros(size, len(self.mlp.weights), device=device))
        self._amounts = Moments.initial(amounts)
        self._ending = 0.0  # The log-odds that a step terminates, from which a member starts.
        # [2, amount] the least and greatest of each entry of a Box, and of the reward.
        self._reach, self._bounds = np.zeros((2, 2, amounts))

    @property
    def max_reward(self) -> float:
        """A size beyond which no reward is believed, with room for rare ones not yet seen."""
        return 100 * max(float(np.abs(self._reach[:, -1]).max()), 1)

    def initialise(self, member: int, generator: np.random.Generator) -> None:
        """Give one member fresh weights, with which it predicts the mean."""
        self.mlp.initialise(generator)
        self.weights.detach()[member] = self.mlp.weights.detach()

    def study(self, steps: Array) -> Examples:
        """Take the statistics of real `steps` [row] as its own, and make examples of them."""
        steps = self._without_wrecks(steps)
        for name, codec in self._codecs.items():
            codec.adopt(Moments.initial(len(codec.moments.mean)))
            codec.measure(steps[name])
        before = self._levels(steps["observation"], steps["reward"])
        after = self._levels(steps["next"], steps["reward"])
        self._fence(np.minimum(before, after).min(axis=0), np.maximum(before, after).max(axis=0))
        after[:, :-1] -= before[:, :-1]
        self._amounts, endings = Moments.of(after), int(steps["terminated"].sum())
        self._ending = math.log((endings + _SLIGHT) / (len(steps) - endings + _SLIGHT))
        discrete = [self._form.indices(steps["next"])] if self._form.choices else []
        choices = np.column_stack([*discrete, steps["terminated"]])
        amounts = (after - self._amounts.mean) / self._amounts.scale
        return Examples(self._inputs(steps), self._tensor(choices), self._tensor(amounts))

    def errors(self, weights: Tensor, examples: Examples) -> Tensor:
        """[member, row] for `weights` [member, weight] and `examples` [member, row, ...].

        That is the changes' mean squared error, plus the reward's, plus the choices' cross-entropy.
        """
        outputs, logits = self._outputs(examples.inputs, weights), self._head.size
        squares = (outputs[..., logits:] - examples.amounts).square()
        changes = squares[..., :-1].sum(-1) / max(squares.shape[-1] - 1, 1)
        log_probs, _ = self._head.score(outputs.flatten(0, 1), None, examples.choices.flatten(0, 1))
        return changes + squares[..., -1] - log_probs.view_as(changes)

    def predict(self, weights: Tensor, steps: Array, streams: Array) -> Array:
        """Fill in what follows the observations and actions of `steps` [row].

        The rows are shared evenly, in order, among `weights` [member, weight]. Returns whether each
        has escaped: gone so far from all that is real that it had to be pulled back.
        """
        with torch.no_grad():
            inputs = self._inputs(steps).unflatten(0, (len(weights), -1))
            outputs = self._outputs(inputs, weights).flatten(0, 1).numpy(force=True)
        broken = ~np.isfinite(outputs).all(axis=1)
        outputs[broken] = 0
        logits = np.ascontiguousarray(outputs[:, : self._head.size])
        choices = self._head.sample(logits, None, streams, greedy=False)[0].astype(np.int64)
        levels = outputs[:, self._head.size :] * self._amounts.scale + self._amounts.mean
        levels += self._levels(steps["observation"], np.zeros(len(steps)))
        escaped = ((levels < self._reach[0]) | (levels > self._reach[1])).any(axis=1)
        self._write(steps, choices, levels.clip(*self._bounds), streams)
        return np.asarray(escaped | broken)

    def disagreement(self, members: list[int], steps: Array) -> float:
        """The standard deviation among these members of a standardised change, or of a next
        observation's odds, as a mean over those and over `steps`.
        """
        with torch.no_grad():
            inputs = self._inputs(steps).expand(len(members), -1, -1)
            outputs = self._outputs(inputs, self.weights[members])
            odds = self._head.log_probs(outputs.flatten(0, 1), None).exp()
            odds = odds.unflatten(0, outputs.shape[:2])[..., :-2]
            both = torch.cat([odds, outputs[..., self._head.size : -1]], dim=-1)
            return float(both.std(dim=0, correction=0).mean())

    def state(self) -> State:
        """The weights, with all the statistics without which they mean nothing."""
        return {
            "models": self.weights.numpy(force=True).copy(),
            "sizes": list(self.mlp.sizes),
            **{name: codec.state() for name, codec in self._codecs.items()},
            "amounts": asdict(self._amounts),
            "ending": self._ending,
            "reach": self._reach.copy(),
            "bounds": self._bounds.copy(),
        }

    def fits(self, state: State) -> bool:
        """Whether an agent's aid is an ensemble of this form."""
        if "models" not in state:
            return False
        return (len(state["models"]), *state["sizes"]) == (len(self.weights), *self.mlp.sizes)

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.weights.detach().copy_(torch.tensor(state["models"]))
        for name, codec in self._codecs.items():
            codec.restore(state[name])
        self._amounts, self._ending = Moments(**state["amounts"]), state["ending"]
        self._reach, self._bounds = state["reach"], state["bounds"]

    def _without_wrecks(self, steps: Array) -> Array:
        """`steps`, but with no change where a termination left an absurd observation.

        A simulator may end by blowing up. No policy reads that, but it would swamp the statistics.
        """
        seen, after = (self._levels(steps[n], steps["reward"]) for n in ("observation", "next"))
        wrecked = ~(np.abs(after) <= 20 * np.maximum(np.abs(seen).max(axis=0), 1)).all(axis=1)
        for _, invalid in self._form.find_invalid(steps["next"]):
            wrecked |= invalid
        if (wrecked := wrecked & steps["terminated"]).any():
            steps = steps.copy()
            steps["next"][wrecked] = steps["observation"][wrecked]
        return steps

    def _outputs(self, inputs: Tensor, weights: Tensor) -> Tensor:
        outputs = self.mlp.plain(inputs, weights)
        offsets = outputs.new_zeros(outputs.shape[-1])
        offsets[self._head.size - 1] = self._ending
        return outputs + offsets

    def _inputs(self, steps: Array) -> Tensor:
        parts = [codec.encode(steps[name])[0] for name, codec in self._codecs.items()]
        return self._tensor(np.concatenate(parts, axis=1))

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.astype(np.float32, copy=False)).to(self.weights.device)

    def _levels(self, observations: Array, rewards: Array) -> Array:
        """Float64 [row, amount]: the entries of the Boxes, and then `rewards`."""
        pairs = zip(self._form.leaves, self._form.parts(observations), strict=True)
        boxes = [part.reshape(len(part), leaf.size) for leaf, part in pairs if leaf.counts is None]
        return np.concatenate([*boxes, rewards[:, None]], axis=1, dtype=float)

    def _write(self, steps: Array, choices: Array, levels: Array, streams: Array) -> None:
        steps["reward"], steps["terminated"] = levels[:, -1], choices[:, -1]
        for leaf, part in zip(self._form.leaves, self._form.parts(steps["next"]), strict=True):
            if leaf.counts is None:
                own, levels = levels[:, : leaf.size].reshape(part.shape), levels[:, leaf.size :]
                part[...] = own if part.dtype.kind == "f" else _rounded(own, streams)
            else:
                own, choices = choices[:, : leaf.size].reshape(part.shape), choices[:, leaf.size :]
                part[...] = own + leaf.starts

    def _fence(self, least: Array, most: Array) -> None:
        """Let predictions go beyond the real range by its own width, on either side.

        They also keep to those of the space's bounds that the environment itself has kept to.
        """
        width = most - least + 1e-4 * np.maximum(np.abs(most), 1)  # Constants round, too.
        self._reach = np.array([least - width, most + width])
        low, high = (
            np.concatenate([*(getattr(leaf.space, side).ravel() for leaf in self._boxes), [end]])
            for side, end in (("low", -np.inf), ("high", np.inf))
        )
        kept = np.where(least >= low, low, -np.inf), np.where(most <= high, high, np.inf)
        self._bounds = self._reach.clip(*kept)


def _rounded(values: Array, streams: Array) -> Array:
    """Up or down by chance, which keeps the mean. A small fraction is only the model's error."""
    draws = uniforms(streams, values[0].size).reshape(values.shape)
    return np.asarray(np.floor(values + draws.clip(0.1, 0.9)))


_ROUND = 50  # Gradient steps between validations.
_MAX_ROWS, _MAX_NUMBERS = 2048, 20_000_000  # In a validation: of each member, and in all.
_MIN_SHARE, _MIN_GAIN = 0.01, 1e-4  # To count as progress, the error must fall by both.
_AVERAGED = 20  # About so many of the latest weights are averaged, which removes Adam's jitter.
_WILD = 100  # A member that predicts the mean has an error of about 3.


class Fit(NamedTuple):
    """How each member fared. The arrays are [member]."""

    errors: Array  # On its own validation steps.
    updates: Array
    diverged: Array


def held_out(seed: int, members: int, first: int, end: int, share: float) -> Array:
    """[member, row] whether each of the run's steps from `first` to `end` is for validation.

    A step keeps its side for good, since members go on from their last weights.
    """
    seeds = (derive(seed, Purpose.DATA, member) for member in range(members))
    return np.array([spawn(each, end - first, first) / 2.0**64 < share for each in seeds])


def fit(
    ensemble: Ensemble,
    examples: Examples,
    held: Array,
    settings: MBMPOSettings,
    generator: np.random.Generator,
) -> Fit:
    """Leave each member with the weights that did best on its `held` [member, row] examples.

    One whose gradient or error runs away has diverged, and stops without touching the others.
    """
    trained, judged = ([_rows_of(side) for side in sides] for sides in (~held, held))
    room = max(_MAX_NUMBERS // (len(held) * sum(ensemble.mlp.sizes)), 1)
    count = min(max(map(len, judged)), _MAX_ROWS, room)
    validation = examples.take(
        np.array([np.resize(generator.permutation(r), count) for r in judged])
    )

    def validate(weights: Tensor) -> Array:
        return ensemble.errors(weights, validation).mean(1).numpy(force=True).astype(float)

    best = ensemble.weights.detach()
    live, average, errors = nn.Parameter(best.clone()), best.clone(), validate(best)
    optimiser, updates = Adam([live]), np.zeros(len(best), int)
    gained_at, diverged = updates.copy(), ~np.isfinite(errors)
    going = ~diverged
    while going.any():
        members, done = np.flatnonzero(going), int(updates.max())
        steps = min(_ROUND, settings.model_patience, settings.model_updates - done)
        shape = steps, settings.model_minibatch
        lots = np.stack([generator.choice(trained[member], shape) for member in members], axis=1)
        for number, rows in enumerate(lots, done + 1):
            optimiser.zero_gradient()
            weights = live if going.all() else live[members]
            ensemble.errors(weights, examples.take(rows)).mean(1).sum().backward()
            diverged |= _withhold_runaways(live)
            # Adam's first steps have full size however good the weights already are.
            optimiser.step(settings.model_lr * min(number / _AVERAGED, 1), max_norm=None)
            average.lerp_(live.detach(), 1 / _AVERAGED)
        updates[members] += steps
        latest = validate(average)
        diverged |= going & ~(latest <= _WILD * np.maximum(errors, 1))
        enough = np.minimum((1 - _MIN_SHARE) * errors, errors - _MIN_GAIN)
        gained_at[going & (latest < enough)] = done + steps
        for member in np.flatnonzero(going & (latest < errors)).tolist():
            best[member], errors[member] = average[member], latest[member]
        going &= ~diverged & (updates - gained_at < settings.model_patience)
        going &= updates < settings.model_updates
    return Fit(errors, updates, diverged)


def _rows_of(side: Array) -> Array:
    """With very few steps, a side may be empty. It then borrows them all."""
    return np.flatnonzero(side) if side.any() else np.arange(len(side))


def _withhold_runaways(weights: nn.Parameter) -> Array:
    """Zero the gradient of each member for which it is too large to square, and say which."""
    assert weights.grad is not None
    runaway = ~(torch.linalg.vector_norm(weights.grad, dim=1) < 1e15)
    if runaway.any():
        weights.grad[runaway] = 0
    return np.asarray(runaway.numpy(force=True))
