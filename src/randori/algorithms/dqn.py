"""Deep Q-learning (Mnih et al., 2015), with the parts of Rainbow (Hessel et al., 2018) that pay.

A network gives each action's Q-value, and learns from a replay buffer towards an n-step return that
ends in a target network's value. It is double (the online network picks the action there) and
duelling. Prioritised replay, and a distributional head of quantiles (Dabney et al., 2018), are
options.

Departures from the papers:
- Observations are standardised, and values are learned in units of the returns' size.
- Each hidden layer is normalised, as in PQN (Gallici et al., 2025).
- The target network is a moving average, and the loss is squared unless there are quantiles.
- An n-step return stops before a random action, so that it is the greedy policy's.
- With memory, a sequence begins from the hidden state that was stored with it, with no burn-in.
- Some of the environments hold their random actions for several steps (Dabney et al., 2021).
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from randori.agents.q_agent import DuellingAgent, DuellingConfig
from randori.base.conditions import Condition, condition
from randori.base.setting_types import PositiveSchedule, ProbabilitySchedule, Share, Whole, Widths
from randori.base.task import Defaults, Task
from randori.base.types import Array, State
from randori.buffers.transitions import Sampling, Transitions
from randori.datasets.settings import DataSettings
from randori.envs.env import EnvSpec
from randori.learning.algorithm import Algorithm
from randori.learning.factory import init_agent
from randori.learning.fused_dqn import VALUE_WEIGHT, fused_dqn_updates
from randori.learning.off_policy import ReplayRatio
from randori.learning.settings import ExplorationSettings
from randori.learning.transition_actor import transition_actor
from randori.learning.transition_learner import TransitionLearner
from randori.learning.transition_settings import TransitionSettings
from randori.maths.losses import half_squared_error, quantile_huber_losses
from randori.maths.sampling import NO_MASKS, masked_argmax
from randori.nets.duelling import DuellingNetwork
from randori.nets.fused.adam import StepConfig
from randori.nets.optimisers import Adam

_MAX_SMALL_OBSERVATION = 64  # Numbers.
_MAX_STALE_UPDATES = 8  # That are sampled under the same priorities.
_MIN_PRIORITY = 1e-3

_default = TransitionSettings._with_default


class DQNSettings(DataSettings, ExplorationSettings, TransitionSettings):
    """DQN's own settings, and the defaults that it changes."""

    fixed: ClassVar[tuple[str, ...]] = (*TransitionSettings.fixed, "quantiles")
    acting: ClassVar[tuple[str, ...]] = (*TransitionSettings.acting, "exploration_bonus")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition(
            "priority_correction", "a `priority_power` above 0", lambda s, _: s.priority_power
        ),
    )

    envs: Whole = _default("envs", 8)
    rollout: Whole = _default("rollout", 32)
    budget: Whole = _default("budget", 200_000)
    lr: PositiveSchedule = _default("lr", (1e-3, 1e-3, 5e-5))
    hidden: Widths = _default("hidden", (128, 128))
    shared_network: bool = _default("shared_network", True)
    sequence: Whole = _default("sequence", 16)
    updates_per_step: ReplayRatio = _default("updates_per_step", 0.25)
    target_updates: Whole = _default("target_updates", 50)
    epsilon: ProbabilitySchedule = Field(
        (1.0, 0.1, 0.05, 0.04, 0.03, 0.02, 0.01),
        description="Exploration rate ε of the ε-greedy policy; a schedule.",
    )
    max_noise_period: Whole = _default("max_noise_period", 16)
    quantiles: Whole = Field(
        1, ge=1, le=256, description="Quantiles of a distributional head (QR-DQN); 1 is the mean."
    )
    priority_power: Share = Field(
        0.0, description="Prioritised replay's exponent on the TD error; 0 samples uniformly."
    )
    priority_correction: Share = Field(
        0.5, description="Prioritised replay's β: the exponent of the importance weights."
    )

    def design(self) -> DuellingConfig:
        return DuellingConfig(**vars(super().design()), quantiles=self.quantiles)

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        values: dict[str, Any]
        if task.has_images:
            values = {"hidden": (), "lr": (2.5e-4,), "minibatch": 32, "updates_per_step": 0.125}
            yield Defaults("images", values | {"budget": 1_000_000, "target_updates": 200})
        elif task.seats > 1 or task.observation_size > _MAX_SMALL_OBSERVATION:
            values = {"envs": 32, "hidden": (256, 128), "updates_per_step": 0.04}
            values |= {"normalise_observations": task.random_play.binary_share < 1}
            reason = "a game" if task.seats > 1 else "a large observation"
            yield Defaults(reason, values | {"budget": 1_000_000})
        if task.has_rivals:  # Self-play must keep meeting new positions.
            values = {"max_noise_period": 1, "td_steps": 1, "epsilon": (1, 0.3, 0.2, 0.15, 0.1)}
            yield Defaults("play against others", values | {"replay_size": 200_000})
        yield from super().defaults_for(task)


class LossInfo(NamedTuple):
    """The means over a minibatch, in the learner's unit of value."""

    td_loss: float
    value_loss: float  # Of the estimate that `agent.value` gives.
    q_mean: float
    grad_norm: float


def dqn_loss(
    network: DuellingNetwork, target: DuellingNetwork, batch: Transitions
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the first fields of `LossInfo`, and the size of each transition's TD error."""
    tensor, edges = network.tensor, network.head.edges

    def best_actions(outputs: Tensor, masks: Array) -> Tensor:
        advantages = network.advantages(outputs).numpy(force=True)
        return tensor(masked_argmax(advantages, masks if masks.size else NO_MASKS, edges))

    outputs, _ = network.outputs(batch.inputs)
    with torch.no_grad():
        if batch.next_inputs is not None:
            next_outputs, target_outputs = (
                n.outputs(batch.next_inputs)[0] for n in (network, target)
            )
        else:  # Both ends of each transition lie in the packed sequences.
            next_outputs = outputs[batch.next_rows]
            target_outputs = target.outputs(batch.inputs)[0][batch.next_rows]
        next_qs = target.q_quantiles(target_outputs, best_actions(next_outputs, batch.next_masks))
        targets = tensor(batch.rewards)[:, None] + tensor(batch.discounts)[:, None] * next_qs
    outputs = outputs if batch.rows is None else outputs[batch.rows]

    q_values = network.q_quantiles(outputs, tensor(batch.samples.astype(np.int64) + edges[:-1]))
    errors = (q_values - targets).mean(dim=1)
    losses = 0.5 * errors.square()
    if network.quantiles > 1:
        losses = quantile_huber_losses(predictions=q_values, targets=targets)
    td_loss = (tensor(batch.weights) * losses).mean()
    best_qs = network.q_quantiles(outputs.detach(), best_actions(outputs, batch.masks)).mean(dim=1)
    value_loss = half_squared_error(predictions=outputs[:, -1], targets=best_qs)
    info = torch.stack([td_loss, value_loss, q_values.mean()])
    return td_loss + VALUE_WEIGHT * value_loss, info.detach(), errors.detach().abs()


class DQNLearner(TransitionLearner[DQNSettings]):
    """The learner of one Q-network."""

    metric_names = LossInfo._fields
    agent: DuellingAgent
    target: DuellingNetwork

    def __init__(
        self, env_spec: EnvSpec, settings: DQNSettings, seed: int, device: torch.device
    ) -> None:
        (group,) = env_spec.groups
        agent = init_agent(DuellingAgent, env_spec, group, settings, seed)
        optimiser = Adam(agent.network.to(device).parameters())
        target = DuellingAgent(group, agent.design).network.to(device)
        super().__init__(env_spec, settings, seed, agent, target, optimiser)

    def update(self, batch: Transitions, count: int, lr: float) -> Array:
        settings, network = self.settings, self.agent.network
        # On a small network, autograd and Python cost more than the arithmetic. So one kernel,
        # which tests hold to the other branch, takes all `count` steps.
        if self.is_fused:
            step = StepConfig(lr, settings.max_grad_norm or math.inf)
            infos, errors = fused_dqn_updates(
                network, self.target, self.optimiser, batch, count, step, settings.target_updates
            )
        else:
            loss, info, sizes = dqn_loss(network, self.target, batch)
            self.optimiser.set_gradient([self.optimiser.grads(loss)])
            grad_norm = self.optimiser.step(lr, settings.max_grad_norm)
            self.update_target()
            infos, errors = np.array([[*info.tolist(), grad_norm]]), sizes.numpy(force=True)

        if settings.priority_power:
            priorities = (errors + _MIN_PRIORITY) ** settings.priority_power
            self.replay.update_priorities(batch.indices, priorities)
        else:
            self.replay.reset_priorities()
        return infos

    @property
    def is_fused(self) -> bool:
        return super().is_fused and self.settings.quantiles == 1

    @property
    def max_updates_at_once(self) -> int:
        count = super().max_updates_at_once
        return min(count, _MAX_STALE_UPDATES) if self.settings.priority_power else count

    def sampling(self) -> Sampling:
        return super().sampling()._replace(correction=self.settings.priority_correction)

    def own_metrics(self) -> dict[str, float | None]:
        return {"epsilon": self._epsilon}

    def weights(self) -> State:
        return self.agent.state() | {"epsilon": self._epsilon}

    @property
    def _epsilon(self) -> float:
        # Until there has been a reward, all Q-values are 0 and the greedy action is arbitrary.
        return self.now(self.settings.epsilon) if self.agent.returns.count else 1.0


DQN = Algorithm(
    "Deep Q-learning, for discrete actions from few steps.",
    DQNSettings,
    DQNLearner,
    functools.partial(transition_actor, DuellingAgent),
    takes_logged_steps=True,
    is_data_parallel=True,
)
