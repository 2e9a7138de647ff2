"""An on-policy iteration on `DenseRollout`s, which never leave their device.

It does what `PolicyLearner.learn` and `gae_batch` do, and tests hold it to them. Only the guard
against outliers is missing, since that would need the data on the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from randori.collect.dense_actor import DenseRollout, feature_encoder
from randori.learning.algorithm import Lesson
from randori.learning.batch import Batch
from randori.learning.train_state import TrainState
from randori.maths.statistics import Moments
from randori.nets.network import Inputs


def learn_dense(
    train_state: TrainState[Any],
    rollouts: Sequence[DenseRollout],
    steps: int,
    gae_lambda: float,
    fit: Callable[[Batch], dict[str, float]],
) -> Lesson:
    """One iteration on consecutive `rollouts`. `fit` takes the gradient steps."""
    codec, replicas = train_state.agent.observations, train_state.replicas
    *tensors, parts = zip(*rollouts, strict=True)
    own = functools.reduce(Moments.merge, parts)
    rollout = DenseRollout._make([*map(torch.cat, tensors), own])
    replicas.weigh(own.count)
    replicas.agree_on(train_state.generator)
    moments = functools.reduce(Moments.merge, replicas.gather(own), codec.moments)

    is_first = train_state.awaits_statistics
    if is_first:
        codec.set_moments(moments)
    batch = dense_batch(train_state, rollout, gae_lambda)
    few = len(train_state.first_few(np.arange(len(batch))))
    train_state.begin_iteration(steps, _inputs(batch.inputs.features[:few]))
    metrics = fit(batch) | train_state.end_iteration()
    if codec.normalise and not (is_first or train_state.holds_statistics):
        codec.set_moments(moments)
    metrics["explained_variance"] = train_state.explained_variance
    return Lesson(len(batch), len(train_state.grad_norms), metrics)


def dense_batch(train_state: TrainState[Any], rollout: DenseRollout, gae_lambda: float) -> Batch:
    """A batch of tensors, with whitened generalised advantages and standardised value targets."""
    agent, settings = train_state.agent, train_state.settings
    encode = feature_encoder(agent.observations, agent.network.device)
    inputs, next_inputs = (
        _inputs(encode(each.flatten(0, 1)))
        for each in (rollout.observations, rollout.next_observations)
    )
    both = agent.network.value_tensor(inputs, next_inputs).view(2, *rollout.rewards.shape)
    values, next_values = both * agent.returns.scale.item() + agent.returns.mean.item()
    rewards = rollout.rewards
    if settings.max_reward is not None:
        rewards = rewards.clamp(-settings.max_reward, settings.max_reward)

    advantages = rewards + settings.gamma * next_values * ~rollout.terminated - values
    decays = settings.gamma * gae_lambda * ~rollout.finished
    for time in reversed(range(len(advantages) - 1)):
        advantages[time] += decays[time] * advantages[time + 1]
    returns = values + advantages

    moments = _moments(torch.stack([returns.flatten(), advantages.flatten()], dim=1))
    moments = functools.reduce(Moments.merge, train_state.replicas.gather(moments))
    if settings.normalise_returns:
        of_returns = Moments(moments.count, moments.mean[:1], moments.variance[:1])
        agent.returns = agent.returns.merge(of_returns)
    total, unexplained = moments.variance.tolist()
    train_state.explained_variance = 1 - unexplained / total if total > 0 else None
    whitened = (advantages - moments.mean[1].item()) / (unexplained**0.5 + 1e-12)
    targets = (returns - agent.returns.mean.item()) / agent.returns.scale.item()
    columns: list[Any] = [rollout.samples, rollout.log_probs, whitened, targets]
    return Batch(inputs, None, *(each.flatten(0, 1) for each in columns))


def _inputs(features: Any) -> Inputs:
    return Inputs(features, (), features[:, :0])


def _moments(samples: Tensor) -> Moments:
    variance, mean = torch.stack(torch.var_mean(samples, dim=0, correction=0)).numpy(force=True)
    return Moments(len(samples), mean.astype(float), variance.astype(float))
