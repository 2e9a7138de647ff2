"""The replay buffer of real steps, and the fitting of the ensemble to it.

Each member is fitted on its own split of the steps, and stops early by itself.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from randori.agents.codecs import ObservationCodec
from randori.algorithms.mbmpo.dynamics import Ensemble, Examples
from randori.algorithms.mbmpo.imagined import ImaginedEnv
from randori.algorithms.mbmpo.real_steps import RewardAndDoneFns, step_type
from randori.algorithms.mbmpo.settings import MBMPOSettings
from randori.base.settings import iteration_steps
from randori.base.types import Array, State
from randori.buffers.replay import Episodes, ReplayBuffer, require_capacity
from randori.envs.env import SeatGroup
from randori.learning.outliers import OBSERVATIONS, REWARDS, OutlierGuard, RowLocator, near_step
from randori.maths.rng import Purpose, derive, spawn
from randori.nets.optimisers import Adam

# A model must learn even rare states, so every recurrence counts.
_OBSERVATIONS = OBSERVATIONS._replace(min_share=0)
# A reward stays in every later fit, where its error is squared.
_REWARDS = REWARDS._replace(margin=1)

_MAX_FIT_SIZE = 20_000_000  # Numbers in the steps of one fit. Of more, it takes a sample.
_CHECKED_AT_ONCE = 4096  # Steps on which the user's functions are checked in one call.
_VALIDATE_EVERY = 50  # Gradient steps.
_MAX_VALIDATION_ROWS = 2048  # Of each member.
_MAX_VALIDATION_SIZE = 20_000_000  # Activations of all members.
_MIN_RELATIVE_GAIN, _MIN_GAIN = 0.01, 1e-4  # To count as progress, the error must fall by both.
_EMA_STEPS = 20  # About so many of the latest weights are averaged, which removes Adam's jitter.
_DIVERGED_RATIO = 100  # A member that predicts the mean has an error of about 3.

log = logging.getLogger(__name__)


class DynamicsTrainer:
    """The real steps so far, and the ensemble that is fitted to them. Call `retune` first."""

    def __init__(
        self, group: SeatGroup, settings: MBMPOSettings, seed: int, device: torch.device
    ) -> None:
        self._group, self._seed = group, seed
        self.ensemble = Ensemble(group, settings.ensemble, settings.model_hidden, device)
        generator = np.random.default_rng(derive(seed, Purpose.NETWORK, 1))
        for member in range(settings.ensemble):
            self.ensemble.initialise(member, generator)
        self._buffer = ReplayBuffer(step_type(group), math.inf, settings.replay_megabytes)
        self.filter = StepFilter(group)
        self.usable_members: list[int] = []  # Those that were fitted, and did not diverge.
        self._task_start = 0  # The number of the present task's first step.

    @property
    def steps(self) -> int:
        """The number of real steps that the models can be fitted to."""
        return self._buffer.end - self._first

    @property
    def ready(self) -> bool:
        """Whether there are enough real steps to begin."""
        return self.steps >= self._settings.replay_fill

    def retune(self, settings: MBMPOSettings) -> None:
        """Go on with `settings`, or raise `UsageError`."""
        needed = max(settings.replay_fill, iteration_steps(settings))
        require_capacity(self._buffer.rows.dtype, settings.replay_megabytes, needed, "rollout")
        self._user_fns = RewardAndDoneFns(self._group, settings)
        self._settings = settings

    def begin_task(self) -> None:
        """Leave the steps so far out of later fits. They are costly, so they stay in the buffer."""
        if self.steps and not self._settings.earlier_tasks:
            log.warning(
                "The task has changed, so the dynamics models ignore the %s earlier real steps. "
                "If dynamics and rewards are unchanged, set `earlier_tasks=true`.",
                f"{self.steps:,}",
            )
        elif self._buffer.end > self._task_start:  # The setting may be from an earlier change.
            log.warning(
                "The task has changed, and with `earlier_tasks` the models are still fitted to the "
                "earlier real steps. If dynamics or rewards differ, set `earlier_tasks=false`."
            )
        self._task_start = self._buffer.end

    def add(self, steps: Array, generator: np.random.Generator) -> None:
        """Keep real `steps`."""
        self.filter.update(steps, near_step(self._buffer.end))
        self._buffer = self._buffer.within(math.inf, self._settings.replay_megabytes)
        ones = np.ones(len(steps), np.int64)
        self._buffer.add(Episodes(steps, ones, ones), generator)

    def check_user_fns(self) -> None:
        """Raise `UsageError` unless the user's functions agree with this task's real steps."""
        if not self._user_fns:
            return
        buffer = self._buffer
        for first in range(max(self._task_start, buffer.first), buffer.end, _CHECKED_AT_ONCE):
            indices = np.arange(first, min(first + _CHECKED_AT_ONCE, buffer.end))
            steps = buffer.read(indices)
            ordinary = self.filter.rewards(steps) == steps["reward"]
            self._user_fns.check(steps[ordinary & self.filter.are_usable(steps)])

    def fit_models(self, generator: np.random.Generator) -> State:
        """Fit the members to the real steps, and return each one's metrics by its number."""
        settings, buffer, ensemble = self._settings, self._buffer, self.ensemble
        rows = np.arange(self.steps)
        max_rows = _MAX_FIT_SIZE // ensemble.mlp.sizes[0]
        if len(rows) > max_rows:
            rows = generator.choice(rows, max_rows, replace=False)
        steps = buffer.read(self._first + rows)
        usable = self.filter.are_usable(steps)
        if usable.any():
            rows, steps = rows[usable], steps[usable]
        steps["reward"] = self.filter.rewards(steps)

        is_validation = validation_split(
            self._seed, settings.ensemble, self._first, buffer.end, settings.validation_share
        )[:, rows]
        examples = ensemble.prepare(steps)
        result = fit(ensemble, examples, is_validation, settings, generator)
        self.usable_members = np.flatnonzero(~result.diverged).tolist()
        diverged_members = np.flatnonzero(result.diverged).tolist()
        if diverged_members:
            log.warning(
                "Models %s diverged, so the policy does not learn from them in this iteration. "
                "They are reinitialised in the next. If this continues, lower `model_lr`.",
                diverged_members,
            )
        for member in diverged_members:
            ensemble.initialise(member, generator)
        return {
            str(member): {
                "validation_error": None if diverged else float(result.errors[member]),
                "updates": int(result.updates[member]),
                "diverged": diverged,
            }
            for member, diverged in enumerate(result.diverged.tolist())
        }

    def imagined_env(self) -> ImaginedEnv:
        """The usable members as an environment, whose episodes start at real observations."""
        settings, rows = self._settings, self._buffer.rows
        slots = np.arange(self._first, self._buffer.end) % len(rows)
        if (ordinary := self.filter.are_ordinary(rows["observation"][slots])).any():
            slots = slots[ordinary]
        if settings.start_from == "first" and (firsts := rows["first"][slots]).any():
            slots = slots[firsts]
        starts = rows["observation"][slots]
        return ImaginedEnv(
            self._group,
            self.ensemble,
            self.usable_members,
            settings.imagined_envs,
            starts,
            settings.horizon,
            self._user_fns,
        )

    def state(self) -> State:
        """All but the ensemble, which goes with the agent."""
        return {
            "replay": self._buffer.state(),
            "sound": [*self.usable_members],
            "task": self._task_start,
            "outliers": self.filter.guard.state(),
        }

    def restore(self, auxiliary_state: State | None, state: State) -> None:
        """Continue from `state`, and from the ensemble in `auxiliary_state` if that fits."""
        if auxiliary_state is not None and self.ensemble.fits(auxiliary_state):
            self.ensemble.restore(auxiliary_state)
        self._buffer = ReplayBuffer(
            self._buffer.rows.dtype, math.inf, self._settings.replay_megabytes
        )
        self._buffer.restore(state["replay"])
        self.usable_members = list(state["sound"])
        self._task_start = state["task"]
        self.filter.guard.restore(state.get("outliers"))
        if "outliers" not in state:  # An older checkpoint.
            steps = self._buffer.read(np.arange(self._buffer.first, self._buffer.end))
            self.filter.update(steps, lambda row: f"near step {self._buffer.first + row:,}")

    @property
    def _first(self) -> int:
        return max(self._buffer.first, 0 if self._settings.earlier_tasks else self._task_start)


class StepFilter:
    """A filter of the outliers in real steps, whose dtype is `step_type`.

    The buffer keeps steps as they were played, and they are filtered each time that they are read.
    So an outlier that proves real is learned after all.
    """

    def __init__(self, group: SeatGroup) -> None:
        self._codec = ObservationCodec(group.observations, normalise=True)
        self.guard = OutlierGuard(seats=1)

    def update(self, steps: Array, where: RowLocator) -> None:
        """Take note of new `steps`, and report any outliers. Call this first."""
        self.guard.clip_rewards(steps["reward"], where, _REWARDS)
        if self._codec.normalise:
            values = self._codec.box_values(steps["observation"])
            self.guard.clip("observation", values, _OBSERVATIONS, where, self._codec.place_of)

    def are_ordinary(self, observations: Array) -> Array:
        """A mask [row] of the `observations` that have no outlier."""
        if not self._codec.normalise:
            return np.ones(len(observations), bool)
        outliers = self.guard.filters["observation"].find(self._codec.box_values(observations))
        return np.asarray(~outliers.any(axis=1))

    def are_usable(self, steps: Array) -> Array:
        """A mask [row] of the `steps` whose observations are ordinary, terminal ones aside."""
        usable = self.are_ordinary(steps["observation"])
        usable &= steps["terminated"] | self.are_ordinary(steps["next"])
        return usable

    def rewards(self, steps: Array) -> Array:
        """The rewards [row], with outliers clipped."""
        return self.guard.filters["reward"].clip(steps["reward"][:, None])[:, 0]


class FitResult(NamedTuple):
    """The result of fitting each member. The arrays are [member]."""

    errors: Array  # On its own validation steps.
    updates: Array
    diverged: Array


def validation_split(seed: int, members: int, first: int, end: int, share: float) -> Array:
    """A mask [member, row] of which of the run's steps from `first` to `end` are for validation.

    A step's side follows from its number. Members go on from their last weights, so a fresh split
    would validate them on steps that they had been fitted to.
    """
    seeds = (derive(seed, Purpose.DATA, member) for member in range(members))
    return np.array([spawn(each, end - first, first) / 2.0**64 < share for each in seeds])


def fit(
    ensemble: Ensemble,
    examples: Examples,
    is_validation: Array,
    settings: MBMPOSettings,
    generator: np.random.Generator,
) -> FitResult:
    """Train each member, and leave it with the weights that did best on its validation examples.

    `is_validation` is [member, row]. A member whose gradient or error explodes has diverged, and
    stops without touching the others.
    """
    train_rows = [_rows_of(side) for side in ~is_validation]
    validation = examples.take(_validation_rows(ensemble, is_validation, generator))

    def validate(weights: Tensor) -> Array:
        return ensemble.errors(weights, validation).mean(1).numpy(force=True).astype(float)

    best = ensemble.weights.detach()  # Writing to this changes the ensemble.
    online = nn.Parameter(best.clone())
    average = best.clone()
    optimiser = Adam([online])
    errors = validate(best)
    updates = np.zeros(len(best), int)
    improved_at = updates.copy()
    diverged = ~np.isfinite(errors)
    active = ~diverged
    while active.any():
        # Take some gradient steps with the members that have not stopped.
        members = np.flatnonzero(active)
        done = int(updates.max())
        steps = min(_VALIDATE_EVERY, settings.model_patience, settings.model_updates - done)
        shape = steps, settings.model_minibatch
        minibatches = np.stack([generator.choice(train_rows[m], shape) for m in members], axis=1)
        for update, rows in enumerate(minibatches, done + 1):
            optimiser.zero_gradient()
            weights = online if active.all() else online[members]
            ensemble.errors(weights, examples.take(rows)).mean(1).sum().backward()
            diverged |= _zero_exploding_grads(online)
            # Warm up, since Adam's first steps have full size however good the weights are.
            optimiser.step(settings.model_lr * min(update / _EMA_STEPS, 1), max_norm=None)
            average.lerp_(online.detach(), 1 / _EMA_STEPS)
        updates[members] += steps

        # Keep the averaged weights where they are the best so far, and stop those that stall.
        latest = validate(average)
        diverged |= active & ~(latest <= _DIVERGED_RATIO * np.maximum(errors, 1))
        threshold = np.minimum((1 - _MIN_RELATIVE_GAIN) * errors, errors - _MIN_GAIN)
        improved_at[active & (latest < threshold)] = done + steps
        for member in np.flatnonzero(active & (latest < errors)).tolist():
            best[member] = average[member]
            errors[member] = latest[member]
        active &= ~diverged & (updates - improved_at < settings.model_patience)
        active &= updates < settings.model_updates
    return FitResult(errors, updates, diverged)


def _validation_rows(
    ensemble: Ensemble, is_validation: Array, generator: np.random.Generator
) -> Array:
    """Equally many validation rows [member, row] for each member, so that they form one batch."""
    candidates = [_rows_of(side) for side in is_validation]
    max_rows = max(_MAX_VALIDATION_SIZE // (len(candidates) * sum(ensemble.mlp.sizes)), 1)
    count = min(max(map(len, candidates)), _MAX_VALIDATION_ROWS, max_rows)
    return np.array([np.resize(generator.permutation(rows), count) for rows in candidates])


def _rows_of(side: Array) -> Array:
    """With very few steps, a side may be empty. It then borrows them all."""
    return np.flatnonzero(side) if side.any() else np.arange(len(side))


def _zero_exploding_grads(weights: nn.Parameter) -> Array:
    """Zero the gradient of each member for which it is too large to square, and say which."""
    assert weights.grad is not None
    exploding = ~(torch.linalg.vector_norm(weights.grad, dim=1) < 1e15)
    if exploding.any():
        weights.grad[exploding] = 0
    return np.asarray(exploding.numpy(force=True))
