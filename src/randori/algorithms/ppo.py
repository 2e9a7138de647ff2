"""Proximal policy optimisation (Schulman et al., 2017).

Collect a rollout, estimate each decision's advantage, and take a few epochs of gradient steps on
an objective that stops rewarding a change in an action's probability beyond a clipped ratio.

Departures from the paper:
- Observations are standardised by running moments.
- The value network learns standardised returns, so no setting depends on the rewards' scale.
- Advantages are whitened over the whole batch, and the gradient's norm is clipped.
- Output layers start at zero.
- The epochs can stop early on a KL limit.
- In the first episodes, exploration noise can be held for several steps.
- `Regularisers`, which are off by default, add KL penalties towards a teacher and towards a moving
  average of the policy (the magnet), and imitate actions that a server's clients chose themselves.

Below are the settings, the learner, the loss and the epochs. IMPALA and MAPPO call the last two.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from randori.base.setting_types import PositiveOrNone, PositiveSchedule, Share, Whole
from randori.base.task import Defaults, Task
from randori.base.types import Array, State
from randori.collect.actor import Actor, Context
from randori.collect.dense_actor import DenseActor, DenseRollout, dense_obstacle
from randori.collect.held_noise import MAX_HELD_STEPS
from randori.envs.env import Env, EnvSpec
from randori.envs.tensor_env import TensorEnv
from randori.learning.algorithm import Lesson
from randori.learning.batch import score
from randori.learning.defaults import ppo_defaults
from randori.learning.dense import learn_dense
from randori.learning.fused_ppo import (
    FusedGradient,
    can_fuse_loss,
    fused_epochs,
    fused_loss_backward,
)
from randori.learning.fused_ppo_loss import KL
from randori.learning.regularisers import Regularisers, RegulariserSettings, with_references
from randori.learning.settings import ExplorationSettings
from randori.maths.losses import half_squared_error, sampled_kl
from randori.maths.rng import MAX_SEED
from randori.maths.sampling import BOUND_WEIGHT
from randori.maths.statistics import whiten
from randori.nets.actor_critic import ActorCritic
from randori.nets.fused.adam import StepConfig
from randori.nets.network import Network
from randori.nets.replicas import Replicas
from randori.toolkit import Algorithm, Batch, PolicyLearner, PolicySettings, Rollout, policy_actor

log = logging.getLogger(__name__)


class PPOSettings(ExplorationSettings, RegulariserSettings, PolicySettings):
    """The settings that PPO adds to those of any policy."""

    acting: ClassVar[tuple[str, ...]] = (
        *PolicySettings.acting,
        "teacher",
        "noise_period",
        "exploration_bonus",
    )

    epochs: Whole = Field(8, ge=1, le=1000, description="Epochs: passes over each batch.")
    minibatch: Whole = Field(256, ge=1, description="Minibatch size: samples per gradient step.")
    gae_lambda: Share = Field(
        0.95, description="GAE λ, which trades bias against variance in the advantages."
    )
    clip: PositiveSchedule = Field(
        (0.2,), description="Clip range ε of the PPO objective; a schedule."
    )
    max_kl: PositiveOrNone = Field(
        None,
        description=(
            "Target KL: stop an iteration's epochs early once a minibatch's KL divergence "
            "exceeds this."
        ),
    )
    whole_episodes: bool = Field(
        False,
        description=(
            "While all episodes have the same length, of up to 400 steps, lengthen each batch to "
            "hold a whole one from every environment."
        ),
    )
    noise_period: Whole = Field(
        1,
        ge=1,
        le=MAX_HELD_STEPS,
        description=(
            "Correlated exploration: steps for which the action noise is held, in each "
            f"environment's first episode of the run and for up to {MAX_HELD_STEPS} steps."
        ),
    )

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        yield from super().defaults_for(task)
        yield from ppo_defaults(task)

    @classmethod
    def fine_tuning_defaults(cls, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The `defaults` for fine-tuning. Small batches and large steps would undo the skill."""
        max_lr = cls.model_fields["lr"].default[0]
        usual_lr = cls.parse({name: defaults[name] for name in defaults if name == "lr"}).lr
        capped = {"lr": [min(lr, max_lr) for lr in usual_lr]}
        return {"batch": 2048, "entropy_bonus": 0} | super().fine_tuning_defaults(defaults) | capped


class PPOLearner(PolicyLearner[PPOSettings]):
    """PPO's learner: advantages once for each rollout, and then several epochs over it."""

    def __init__(
        self, layout: EnvSpec, settings: PPOSettings, seed: int, device: torch.device
    ) -> None:
        super().__init__(layout, settings, seed, device)
        self._regularisers = Regularisers(self.train_state)

    def learn(self, experiences: Sequence[Any], steps: int) -> Lesson:
        if isinstance(experiences[0], DenseRollout):  # It is on the device, and stays there.
            gae_lambda = self.settings.gae_lambda
            return learn_dense(self.train_state, experiences, steps, gae_lambda, self._fit)
        return super().learn(experiences, steps)

    def improve(self, rollout: Rollout) -> dict[str, float]:
        batch, _ = self.prepare(rollout, self.settings.gae_lambda)
        batch = with_references(batch, rollout)
        return self._fit(whiten_advantages(batch, self.train_state.replicas))

    def _fit(self, batch: Batch) -> dict[str, float]:
        settings, regularisers = self.settings, self._regularisers
        batch = regularisers.attach_magnet(batch)
        weights = loss_weights(self, clip=self.now(settings.clip))
        infos = ppo_epochs(
            self,
            batch,
            weights,
            regularisers,
            epochs=settings.epochs,
            minibatch_size=settings.minibatch,
            max_kl=settings.max_kl,
        )
        return regularisers.end_iteration(len(batch), mean_info(infos)) | {"clip": weights.clip}

    def state(self) -> State:
        return super().state() | self._regularisers.state()

    def restore(self, weights: State, state: State) -> None:
        super().restore(weights, state)
        self._regularisers.restore(state)


def whiten_advantages(batch: Batch, replicas: Replicas) -> Batch:
    """`batch` with advantages of mean 0 and standard deviation 1, over all the `replicas`."""
    advantages = whiten_own_actions(
        batch.advantages.astype(float), batch.is_logged_action, replicas
    )
    return replace(batch, advantages=advantages.astype(np.float32))


def whiten_own_actions(
    advantages: Array, is_logged_action: Array | None, replicas: Replicas
) -> Array:
    """`advantages` [row] whitened among the policy's own actions, and 0 for any logged ones."""
    if is_logged_action is None:
        return replicas.jointly(whiten, advantages)
    whitened = np.zeros_like(advantages)
    is_own = ~is_logged_action
    if is_own.any():
        whitened[is_own] = whiten(advantages[is_own])
    return whitened


class LossWeights(NamedTuple):
    """The clip range ε, and the weights of the loss's terms. The kernels rely on this order."""

    clip: float
    entropy_bonus: float
    value_weight: float
    teacher_weight: float = 0.0
    magnet_weight: float = 0.0


class LossInfo(NamedTuple):
    """The loss's terms and diagnostics, as means over a minibatch. The kernels keep this order."""

    policy_loss: float
    value_loss: float
    entropy: float
    kl: float  # From the policy that acted.
    clip_fraction: float
    teacher_kl: float
    magnet_kl: float


def loss_weights(learner: PolicyLearner[Any], clip: float) -> LossWeights:
    """The weights that the schedules of `learner` now give."""
    settings = learner.settings
    return LossWeights(
        clip=clip,
        entropy_bonus=learner.now(settings.entropy_bonus),
        value_weight=settings.value_weight,
        teacher_weight=learner.now(settings.teacher_weight),
        magnet_weight=learner.now(settings.magnet_weight),
    )


def clipped_surrogate(*, log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The policy loss: the mean of -min(r * A, clamp(r, 1 - ε, 1 + ε) * A), for ratios r [row]."""
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratios * advantages, clipped * advantages).mean()


def ppo_loss(network: Network, minibatch: Batch, weights: LossWeights) -> tuple[Tensor, Tensor]:
    """The loss, and the fields of `LossInfo` as one tensor. It runs on any device."""
    scores = score(network, minibatch)  # One forward pass.
    log_ratios = scores.log_probs - scores.old_log_probs
    policy_loss = clipped_surrogate(
        log_ratios=log_ratios, advantages=scores.advantages, clip=weights.clip
    )
    value_loss = half_squared_error(predictions=scores.values, targets=scores.targets)
    entropy = scores.entropies.mean()
    teacher_kl = scores.teacher_kls.mean()  # 0 without a teacher.
    magnet_kl = scores.magnet_kls.mean()  # 0 without a magnet.
    loss = policy_loss + weights.value_weight * value_loss - weights.entropy_bonus * entropy
    loss = loss + weights.teacher_weight * teacher_kl + weights.magnet_weight * magnet_kl
    loss = loss + BOUND_WEIGHT * scores.bound_losses.mean()

    with torch.no_grad():
        kl = sampled_kl(log_ratios)
        clip_fraction = (log_ratios.expm1().abs() > weights.clip).float().mean()
        info = [policy_loss, value_loss, entropy, kl, clip_fraction, teacher_kl, magnet_kl]
        return loss, torch.stack(info)


def ppo_backward(network: Network, minibatch: Batch, weights: LossWeights) -> Tensor:
    """Add the loss's gradient to that of `network`, and return the fields of `LossInfo`."""
    loss, info = ppo_loss(network, minibatch, weights)
    loss.backward()
    return info


def ppo_epochs(
    learner: PolicyLearner[Any],
    batch: Batch,
    weights: LossWeights,
    regularisers: Regularisers,
    *,
    epochs: int,
    minibatch_size: int,
    max_kl: float | None = None,
) -> Array:
    """Make `epochs` shuffled passes over `batch`, with an optimiser step for each minibatch.

    Returns each minibatch's `LossInfo`, as [minibatch, field]. One after the first whose KL is over
    `max_kl` is the last, and takes no step.
    """
    network, train_state = learner.agent.network, learner.train_state
    backward: Callable[[Batch, LossWeights], Tensor]
    backward = functools.partial(ppo_backward, network)

    # On a small network, autograd and Python cost more than the arithmetic. So compiled kernels,
    # which tests hold to the code in this file, replace the whole loop below, or else its gradient,
    # or for any other network on the CPU just the loss.
    if isinstance(network, ActorCritic) and network.fused:
        has_logged_actions = batch.is_logged_action is not None and batch.is_logged_action.any()
        is_plain = not (network.memory_size or train_state.is_warming_up or has_logged_actions)
        if is_plain and train_state.replicas.count == 1:
            max_grad_norm = learner.settings.max_grad_norm or math.inf
            step = StepConfig(float(train_state.lr), float(max_grad_norm))
            seeds = train_state.generator.integers(MAX_SEED, size=epochs)
            fused_infos, grad_norms = fused_epochs(
                network, train_state.optimiser, batch, weights, step, minibatch_size, seeds, max_kl
            )
            train_state.grad_norms += grad_norms.tolist()
            return fused_infos
        backward = FusedGradient(network)
    elif learner.settings.fused and can_fuse_loss(network):
        backward = functools.partial(fused_loss_backward, network)

    infos: list[Tensor] = []
    earlier_steps = len(train_state.grad_norms)
    for rows in learner.epochs(batch, minibatch_size, epochs):
        infos.append(backward(regularisers.imitate_logged_actions(rows), weights))
        if max_kl is not None and len(infos) > 1:
            kl = train_state.replicas.average(infos[-1][KL].clone())
            if train_state.stop_if(kl > max_kl):
                break
        learner.step()
    all_infos = train_state.read(torch.stack(infos))
    return all_infos[: len(train_state.grad_norms) - earlier_steps + 1]


def mean_info(infos: Array) -> dict[str, float]:
    """The means of `infos` [minibatch, field], by the names of `LossInfo`."""
    return LossInfo(*np.mean(infos, axis=0).tolist())._asdict()


def _actor(env: Env, settings: PPOSettings, context: Context) -> Actor[Any]:
    """The usual actor, or for an environment of tensors, one that stays on the learner's device."""
    if isinstance(env, TensorEnv) and context.device.type != "cpu":
        has_extras = settings.teacher or settings.opening or settings.exploration_bonus
        obstacle = dense_obstacle(env, settings.design(), context, bool(has_extras))
        if obstacle is None:
            return DenseActor(
                env, settings.design(), settings.rollout, context.device, settings.precision
            )
        log.warning("The environment is stepped on the CPU, because of %s.", obstacle)
    return policy_actor(env, settings, context)


PPO = Algorithm(
    "Proximal policy optimisation.",
    PPOSettings,
    PPOLearner,
    _actor,
    can_be_served=True,
    is_data_parallel=True,
    has_dense_actor=True,
)
