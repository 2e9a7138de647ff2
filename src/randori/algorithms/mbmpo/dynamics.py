"""An ensemble of one-step dynamics models, which run as one batched computation.

The ensemble is saved in the agent, as its auxiliary state. So it travels with the policy and its
statistics, and none of them can be out of step.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.codecs import ObservationCodec
from randori.agents.network_config import require_network_fits
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.sampling import uniforms
from randori.maths.statistics import Moments
from randori.nets.distributions import ActionDistribution
from randori.nets.mlp import MLP

_PSEUDOCOUNT = 0.01  # Added to a count of what may never have been seen.


class Examples(NamedTuple):
    """Steps as the models' inputs and targets. The tensors are [..., feature]."""

    inputs: Tensor
    classes: Tensor  # The next observation's discrete entries, and then whether it terminated.
    deltas: Tensor  # The change of each entry of a Box, and then the reward; standardised.

    def take(self, rows: Array) -> "Examples":
        """A copy of `rows` [...]."""
        flat = torch.from_numpy(rows.ravel()).to(self.inputs.device)
        return Examples(*(each.index_select(0, flat).unflatten(0, rows.shape) for each in self))


class Ensemble:
    """A set of `size` MLPs, each of which predicts a step's `deltas` and the logits of its
    `classes`.

    Those are as in `Examples`, and steps have the dtype `step_type`.
    """

    def __init__(
        self, group: SeatGroup, size: int, hidden: Sequence[int], device: torch.device
    ) -> None:
        self._obs_spec = obs_spec = group.observations
        self._boxes = [leaf for leaf in obs_spec.leaves if leaf.counts is None]
        self._codecs = {
            "observation": ObservationCodec(obs_spec, normalise=True),
            "action": ObservationCodec(group.actions, normalise=True),
        }
        self._categoricals = ActionDistribution((*obs_spec.choices, 2))
        deltas = sum(leaf.size for leaf in self._boxes) + 1  # The last is the reward.
        features = sum(codec.features for codec in self._codecs.values())
        sizes = [features, *hidden, self._categoricals.size + deltas]
        require_network_fits(
            size * int(np.dot(sizes[:-1], sizes[1:])), "`ensemble` or `model_hidden`"
        )
        self.mlp = MLP(sizes, "silu")  # Only its architecture is used.
        self.weights = nn.Parameter(torch.zeros(size, len(self.mlp.weights), device=device))
        self._delta_moments = Moments.initial(deltas)
        self._termination_logit = 0.0  # That of the real steps, from which a member starts.
        # [2, delta] the minimum and maximum of each entry of a Box, and of the reward.
        self._trusted_range, self._bounds = np.zeros((2, 2, deltas))

    @property
    def max_reward(self) -> float:
        """The largest size of reward that is believed, with room for rare ones not yet seen."""
        return 100 * max(float(np.abs(self._trusted_range[:, -1]).max()), 1)

    def initialise(self, member: int, generator: np.random.Generator) -> None:
        """Give one member fresh weights, with which it predicts the mean."""
        self.mlp.initialise(generator)
        self.weights.detach()[member] = self.mlp.weights.detach()

    def prepare(self, steps: Array) -> Examples:
        """Take its statistics from real `steps` [row], and make examples of them."""
        steps = self._without_blow_ups(steps)
        for name, codec in self._codecs.items():
            codec.set_moments(Moments.initial(len(codec.moments.mean)))
            codec.measure(steps[name])
        before = self._continuous(steps["observation"], steps["reward"])
        after = self._continuous(steps["next"], steps["reward"])
        self._set_bounds(
            np.minimum(before, after).min(axis=0), np.maximum(before, after).max(axis=0)
        )
        after[:, :-1] -= before[:, :-1]
        self._delta_moments = Moments.of(after)
        terminations = int(steps["terminated"].sum())
        self._termination_logit = math.log(
            (terminations + _PSEUDOCOUNT) / (len(steps) - terminations + _PSEUDOCOUNT)
        )
        discrete = [self._obs_spec.indices(steps["next"])] if self._obs_spec.choices else []
        classes = np.column_stack([*discrete, steps["terminated"]])
        deltas = (after - self._delta_moments.mean) / self._delta_moments.scale
        return Examples(self._inputs(steps), self._tensor(classes), self._tensor(deltas))

    def errors(self, weights: Tensor, examples: Examples) -> Tensor:
        """The losses [member, row] of `weights` [member, weight] on `examples` [member, row, ...].

        A loss is the changes' mean squared error, plus the reward's, plus the classes'
        cross-entropy.
        """
        outputs = self._outputs(examples.inputs, weights)
        logits = self._categoricals.size
        squares = (outputs[..., logits:] - examples.deltas).square()
        changes = squares[..., :-1].sum(-1) / max(squares.shape[-1] - 1, 1)
        log_probs, _ = self._categoricals.score(
            outputs.flatten(0, 1), None, examples.classes.flatten(0, 1)
        )
        return changes + squares[..., -1] - log_probs.view_as(changes)

    def predict(self, weights: Tensor, steps: Array, rng_states: Array) -> Array:
        """Fill in what follows the observations and actions of `steps` [row].

        The rows are shared evenly, in order, among `weights` [member, weight]. Returns whether each
        has escaped, which means that it left the trusted range and was clipped.
        """
        with torch.no_grad():
            inputs = self._inputs(steps).unflatten(0, (len(weights), -1))
            outputs = self._outputs(inputs, weights).flatten(0, 1).numpy(force=True)
        not_finite = ~np.isfinite(outputs).all(axis=1)
        outputs[not_finite] = 0
        logits = np.ascontiguousarray(outputs[:, : self._categoricals.size])
        classes = self._categoricals.sample(logits, None, rng_states, greedy=False)[0].astype(
            np.int64
        )
        deltas = outputs[:, self._categoricals.size :]
        values = self._delta_moments.unstandardised(deltas)
        values += self._continuous(steps["observation"], np.zeros(len(steps)))
        escaped = ((values < self._trusted_range[0]) | (values > self._trusted_range[1])).any(
            axis=1
        )
        self._write(steps, classes, values.clip(*self._bounds), rng_states)
        return np.asarray(escaped | not_finite)

    def disagreement(self, members: list[int], steps: Array) -> float:
        """The standard deviation of the predictions among `members`.

        It is a mean over `steps`, and over the standardised changes and the probabilities of the
        next observation's discrete entries.
        """
        with torch.no_grad():
            inputs = self._inputs(steps).expand(len(members), -1, -1)
            outputs = self._outputs(inputs, self.weights[members])
            probs = self._categoricals.log_probs(outputs.flatten(0, 1), None).exp()
            probs = probs.unflatten(0, outputs.shape[:2])[..., :-2]
            both = torch.cat([probs, outputs[..., self._categoricals.size : -1]], dim=-1)
            return float(both.std(dim=0, correction=0).mean())

    def state(self) -> State:
        """The weights, with all the statistics without which they mean nothing."""
        return {
            "models": self.weights.numpy(force=True).copy(),
            "sizes": list(self.mlp.sizes),
            **{name: codec.state() for name, codec in self._codecs.items()},
            "amounts": asdict(self._delta_moments),
            "ending": self._termination_logit,
            "reach": self._trusted_range.copy(),
            "bounds": self._bounds.copy(),
        }

    def fits(self, state: State) -> bool:
        """Whether an agent's auxiliary `state` is an ensemble of this shape."""
        if "models" not in state:
            return False
        return (len(state["models"]), *state["sizes"]) == (len(self.weights), *self.mlp.sizes)

    def restore(self, state: State) -> None:
        """Continue from `state`."""
        self.weights.detach().copy_(torch.tensor(state["models"]))
        for name, codec in self._codecs.items():
            codec.restore(state[name])
        self._delta_moments = Moments(**state["amounts"])
        self._termination_logit = state["ending"]
        self._trusted_range, self._bounds = state["reach"], state["bounds"]

    def _without_blow_ups(self, steps: Array) -> Array:
        """`steps`, but with no change where a termination left an absurd observation.

        A simulator may end by blowing up. No policy reads that, but it would swamp the statistics.
        """
        before = self._continuous(steps["observation"], steps["reward"])
        after = self._continuous(steps["next"], steps["reward"])
        blown_up = ~(np.abs(after) <= 20 * np.maximum(np.abs(before).max(axis=0), 1)).all(axis=1)
        for _, invalid in self._obs_spec.find_invalid(steps["next"]):
            blown_up |= invalid
        blown_up &= steps["terminated"]
        if blown_up.any():
            steps = steps.copy()
            steps["next"][blown_up] = steps["observation"][blown_up]
        return steps

    def _outputs(self, inputs: Tensor, weights: Tensor) -> Tensor:
        outputs = self.mlp.plain(inputs, weights)
        offsets = outputs.new_zeros(outputs.shape[-1])
        offsets[self._categoricals.size - 1] = self._termination_logit
        return outputs + offsets

    def _inputs(self, steps: Array) -> Tensor:
        parts = [codec.encode(steps[name])[0] for name, codec in self._codecs.items()]
        return self._tensor(np.concatenate(parts, axis=1))

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.astype(np.float32, copy=False)).to(self.weights.device)

    def _continuous(self, observations: Array, rewards: Array) -> Array:
        """The float64 [row, delta] entries of the Boxes, and then `rewards`."""
        pairs = zip(self._obs_spec.leaves, self._obs_spec.parts(observations), strict=True)
        boxes = [part.reshape(len(part), leaf.size) for leaf, part in pairs if leaf.counts is None]
        return np.concatenate([*boxes, rewards[:, None]], axis=1, dtype=float)

    def _write(self, steps: Array, classes: Array, values: Array, rng_states: Array) -> None:
        steps["reward"], steps["terminated"] = values[:, -1], classes[:, -1]
        for leaf, part in zip(
            self._obs_spec.leaves, self._obs_spec.parts(steps["next"]), strict=True
        ):
            if leaf.counts is None:
                own = values[:, : leaf.size].reshape(part.shape)
                values = values[:, leaf.size :]
                part[...] = (
                    own if part.dtype.kind == "f" else _round_stochastically(own, rng_states)
                )
            else:
                part[...] = classes[:, : leaf.size].reshape(part.shape) + leaf.starts
                classes = classes[:, leaf.size :]

    def _set_bounds(self, minima: Array, maxima: Array) -> None:
        """Let predictions go beyond the real range by its own width, on either side.

        They also keep to those of the space's bounds that the environment itself has kept to.
        """
        width = maxima - minima + 1e-4 * np.maximum(np.abs(maxima), 1)  # Constants round, too.
        self._trusted_range = np.array([minima - width, maxima + width])
        low, high = (
            np.concatenate([*(getattr(leaf.space, side).ravel() for leaf in self._boxes), [end]])
            for side, end in (("low", -np.inf), ("high", np.inf))
        )
        kept = np.where(minima >= low, low, -np.inf), np.where(maxima <= high, high, np.inf)
        self._bounds = self._trusted_range.clip(*kept)


def _round_stochastically(values: Array, rng_states: Array) -> Array:
    """Round up or down at random, keeping the mean. A small fraction is only the model's error."""
    draws = uniforms(rng_states, values[0].size).reshape(values.shape)
    return np.asarray(np.floor(values + draws.clip(0.1, 0.9)))
