"""Soft actor-critic (Haarnoja et al., 2018), with an automatic temperature.

Two critics learn the return of each action, with a bonus for the policy's entropy, from a replay
buffer. The policy follows the gradient of the lower one. The temperature, which weights the
entropy, moves so as to keep that at a target.

Departures from the paper, most of them from SimbaV2 (Lee et al., 2025):
- Observations are standardised, and values are learned in units of the returns' size.
- Each hidden layer is normalised, which keeps the critics from extrapolating wildly.
- Targets are n-step returns, with no correction for the policy that acted.
- The temperature starts at 0.01, and its target is half as far below 0.
- The policy is updated at every second step.
- Before learning starts, the exploration noise is held for several steps at a time.
- With an encoder, only the critics train it (Yarats et al., 2021).
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from randori.agents.soft_agent import SoftAgent
from randori.base.setting_types import (
    CountOrNone,
    Number,
    Positive,
    PositiveSchedule,
    Whole,
    Widths,
)
from randori.base.task import Defaults, Task
from randori.base.types import Array, State
from randori.buffers.transitions import Transitions
from randori.datasets.settings import DataSettings
from randori.envs.env import EnvSpec
from randori.learning.algorithm import Algorithm
from randori.learning.factory import init_agent
from randori.learning.fused_sac import SACStep, fused_sac_updates, next_log_temperature
from randori.learning.transition_actor import transition_actor
from randori.learning.transition_learner import TransitionLearner
from randori.learning.transition_settings import TransitionSettings
from randori.maths.losses import half_squared_error
from randori.nets.fused.adam import StepConfig
from randori.nets.optimisers import Adam
from randori.nets.replicas import Replicas
from randori.nets.soft_actor_critic import SoftActorCritic

_MAX_SMALL_TASK = 10  # Numbers in an observation and an action together.
_MAX_HELD_ACTIONS = 2
_MAX_FILL = 5000

_default = TransitionSettings._with_default


class SACSettings(DataSettings, TransitionSettings):
    """SAC's own settings, and the defaults that it changes."""

    envs: Whole = _default("envs", 4)
    rollout: Whole = _default("rollout", 32)
    budget: Whole = _default("budget", 100_000)
    lr: PositiveSchedule = _default("lr", (1e-3, 1e-3, 2e-4))
    hidden: Widths = _default("hidden", (128, 128))
    noise_steps: CountOrNone = _default("noise_steps", 250)
    policy_delay: Whole = Field(
        2, ge=1, le=100, description="Gradient steps of the critics for each one of the policy."
    )
    target_entropy: Number = Field(
        -0.5, description="Target entropy of the policy, for each action dimension."
    )
    initial_temperature: Positive = Field(
        0.01, description="Initial entropy coefficient, in units of the returns' size."
    )

    @model_validator(mode="after")
    def _has_no_memory(self) -> Self:
        if self.memory != "none":
            raise ValueError("`sac` has no recurrent network. Stack `frames`, or use `ppo`.")
        return self

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        values: dict[str, Any]
        if task.has_images:
            values = {"hidden": (256,), "lr": (3e-4,), "updates_per_step": 0.25, "minibatch": 64}
            yield Defaults("images", values)
        elif task.observation_size + task.continuous_actions <= _MAX_SMALL_TASK:
            yield Defaults("a small task", {"hidden": (64, 64), "lr": (2e-3, 2e-3, 2e-4)})
        if self.expects_hindsight(task):
            values = {"hidden": (128, 128), "updates_per_step": 2, "target_entropy": 0}
            values |= {"max_noise_period": 8, "noise_steps": None}
            yield Defaults("an environment with goals", values)
        elif task.continuous_actions > _MAX_HELD_ACTIONS:  # Held torques only topple a body.
            yield Defaults("many actions", {"max_noise_period": 1})
            if task.random_play.episode_steps < (task.time_limit or 0) / 2:
                # A long return sees a fall coming.
                yield Defaults("episodes that can end early", {"td_steps": 8})
            elif task.time_limit is not None:
                # A longer return would add only the bias of old actions.
                values = {"td_steps": 1} | ({} if task.has_images else {"updates_per_step": 2})
                yield Defaults("episodes that last to their limit", values)
        elif task.time_limit is not None:  # Each copy should explore for a whole episode.
            steps = min(max(self.envs * task.time_limit, self.replay_fill), _MAX_FILL)
            values = {"replay_fill": steps, "noise_steps": math.ceil(steps / self.envs)}
            yield Defaults(f"episodes of up to {task.time_limit:,} steps", values)
        yield from super().defaults_for(task)


class LossInfo(NamedTuple):
    """The means over a minibatch. The policy's are 0 in a step that does not update it."""

    critic_loss: float
    q_mean: float
    grad_norm: float  # The critics'.
    entropy: float  # At the next observations.
    policy_loss: float


def critic_loss(
    network: SoftActorCritic,
    target: SoftActorCritic,
    batch: Transitions,
    noise: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the two critics' losses, their mean Q-value, and the policy's entropy."""
    assert batch.next_inputs is not None
    with torch.no_grad():
        next_outputs = network.policy(network.features(batch.next_inputs))
        next_samples, log_probs = network.head.rsample(next_outputs, noise)
        next_qs = target.q_values(target.features(batch.next_inputs), next_samples)
        soft_values = next_qs.amin(dim=0) - temperature * log_probs
        targets = network.tensor(batch.rewards) + network.tensor(batch.discounts) * soft_values
    q_values = network.q_values(network.features(batch.inputs), network.tensor(batch.samples))
    first, second = (half_squared_error(predictions=each, targets=targets) for each in q_values)
    return first + second, q_values.mean(), -log_probs.mean()


def policy_loss(
    network: SoftActorCritic, batch: Transitions, noise: Tensor, temperature: float
) -> Tensor:
    """The mean of temperature · log π(a) - Q(a), for actions that the policy samples now."""
    with torch.no_grad():
        features = network.features(batch.inputs)
    samples, log_probs = network.head.rsample(network.policy(features), noise)
    return (temperature * log_probs - network.q_values(features, samples).amin(dim=0)).mean()


class SACLearner(TransitionLearner[SACSettings]):
    """The learner of the critics, the policy and the temperature."""

    metric_names = LossInfo._fields
    agent: SoftAgent
    target: SoftActorCritic

    def __init__(
        self, env_spec: EnvSpec, settings: SACSettings, seed: int, device: torch.device
    ) -> None:
        (group,) = env_spec.groups
        agent = init_agent(SoftAgent, env_spec, group, settings, seed)
        network = agent.network.to(device)
        target = SoftAgent(group, agent.design).network.to(device)
        self.policy_optimiser = Adam(network.policy.parameters())
        others = [w for name, w in network.named_parameters() if not name.startswith("policy.")]
        self.log_temperature = math.log(settings.initial_temperature)
        super().__init__(env_spec, settings, seed, agent, target, Adam(others))

    def update(self, batch: Transitions, count: int, lr: float) -> Array:
        settings, network = self.settings, self.agent.network
        generator = self.replicas.own_generator(self.generator)
        noise = generator.standard_normal((2, *batch.samples.shape), np.float32)
        step = SACStep(
            optimiser=StepConfig(lr, settings.max_grad_norm or math.inf),
            polyak=1 / settings.target_updates,
            policy_delay=settings.policy_delay,
            target_entropy=settings.target_entropy * network.head.parts,
        )
        # On a small network, autograd and Python cost more than the arithmetic. So one kernel,
        # which tests hold to the code below, takes all `count` steps.
        if self.is_fused:
            optimisers = self.optimiser, self.policy_optimiser
            infos, self.log_temperature = fused_sac_updates(
                network, self.target, *optimisers, batch, noise, count, step, self.log_temperature
            )
            return infos

        temperature = math.exp(self.log_temperature)
        next_noise, own_noise = network.tensor(noise)
        loss, q_mean, entropy = critic_loss(network, self.target, batch, next_noise, temperature)
        self.optimiser.set_gradient([self.optimiser.grads(loss)])
        grad_norm = self.optimiser.step(lr, settings.max_grad_norm)
        own_loss = 0.0
        if self.optimiser.steps % settings.policy_delay == 0:
            objective = policy_loss(network, batch, own_noise, temperature)
            self.policy_optimiser.set_gradient([self.policy_optimiser.grads(objective)])
            self.policy_optimiser.step(lr, settings.max_grad_norm)
            own_loss = objective.item() * settings.policy_delay
        entropy = self.replicas.average(entropy)
        self.log_temperature = next_log_temperature(self.log_temperature, entropy.item(), step)
        self.update_target()
        return np.array([LossInfo(loss.item(), q_mean.item(), grad_norm, entropy.item(), own_loss)])

    def join(self, replicas: Replicas) -> None:
        super().join(replicas)
        self.policy_optimiser.replicas = replicas

    def own_metrics(self) -> dict[str, float | None]:
        return {"temperature": math.exp(self.log_temperature)}

    def state(self) -> State:
        return super().state() | {
            "policy_optimiser": self.policy_optimiser.state(),
            "log_temperature": self.log_temperature,
        }

    def restore(self, weights: State, state: State) -> None:
        super().restore(weights, state)
        self.policy_optimiser.restore(state["policy_optimiser"])
        self.log_temperature = state["log_temperature"]


SAC = Algorithm(
    "Soft actor-critic, for continuous actions from few steps.",
    SACSettings,
    SACLearner,
    functools.partial(transition_actor, SoftAgent),
    takes_logged_steps=True,
    is_data_parallel=True,
)
