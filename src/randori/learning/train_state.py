"""A policy in training: the agent, its optimiser, its schedules and the statistics of its data."""

import copy
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from randori.agents.policy_agent import PolicyAgent
from randori.base.errors import DivergedError
from randori.base.types import Array, State
from randori.envs.env import EnvSpec
from randori.learning.factory import allow_fusing, init_agent, restore_policies, torch_threads_for
from randori.learning.outliers import OutlierGuard
from randori.learning.settings import PolicySettings
from randori.maths.rng import Purpose, derive
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.nets.network import Inputs, summarise
from randori.nets.optimisers import Adam

OwnSettings = TypeVar("OwnSettings", bound=PolicySettings)


class TrainState(Generic[OwnSettings]):
    """The part that a learner holds in order to train one policy, for the group in `env_spec`.

    An iteration is `begin_iteration`, any number of backward passes that are each followed by
    `step`, and `end_iteration`. During the warm-up, a step moves only the value's own weights.
    """

    def __init__(
        self, env_spec: EnvSpec, settings: OwnSettings, seed: int, device: torch.device
    ) -> None:
        self.agent = init_agent(PolicyAgent, env_spec, env_spec.groups[0], settings, seed)
        network = self.agent.network
        torch.nn.init.constant_(network.head.log_stds, math.log(settings.initial_std))
        self.optimiser = Adam(network.to(device).parameters())
        self.generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self.outliers = OutlierGuard(len(self.agent.group.seats))
        self.notes: State = {}  # Plain data of the learner's own, which is saved with the rest.
        self.retune(settings)

        # These describe the current iteration, and are not saved.
        self.steps = 0  # The run's count of environment steps before it.
        self.lr = 0.0
        self.grad_norms: list[float] = []  # One for each optimiser step, before clipping.
        self.explained_variance: float | None = None  # Of the latest returns, by the values.
        self._value_only: dict[torch.nn.Parameter, torch.Tensor] = {}

    def retune(self, settings: OwnSettings) -> None:
        """Go on with new `settings`."""
        allow_fusing(self.agent.network, settings.fused)
        self.settings = settings
        self.threads = torch_threads_for(self.agent)

    def now(self, schedule: Sequence[float]) -> float:
        """The present value of a setting that is a schedule."""
        return scheduled(schedule, self.steps, self.settings.schedule_steps)

    def begin_iteration(self, steps: int, example: Inputs) -> None:
        """Begin the iteration that follows `steps`. `example` is some of the network's inputs."""
        self.steps = steps
        self.lr = self.now(self.settings.lr)
        self.grad_norms = []
        if self.is_warming_up:
            self._value_only = self.agent.network.value_only(example)
        else:
            self.optimiser.release()
        self.optimiser.zero_gradient()

    def step(self, weight_decay: float = 0.0) -> None:
        """Take one clipped Adam step against the gradient so far, and zero that gradient."""
        if self.is_warming_up:
            self.optimiser.freeze(self._value_only)
            weight_decay = 0.0
        norm = self.optimiser.step(self.lr, self.settings.max_grad_norm, weight_decay=weight_decay)
        self.grad_norms.append(norm)
        self.optimiser.zero_gradient()

    def end_iteration(self, example: Inputs) -> dict[str, float | None]:
        """Check that the outputs for `example` are finite, and return the optimiser's metrics."""
        # Only a later gradient would show that the last step did harm, and it may be saved first.
        if not self.agent.network.is_finite(example):
            raise DivergedError("the network's output")
        return {
            "grad_norm": float(np.mean(self.grad_norms)) if self.grad_norms else None,
            "lr": self.lr,
            "entropy_bonus": self.now(self.settings.entropy_bonus),
        }

    def first_few(self, rows: Array) -> Array:
        """As many of `rows` as a quick check of the network can afford."""
        return rows[: 8 if self.agent.observations.image_specs else 64]

    @property
    def is_warming_up(self) -> bool:
        """Whether only the value learns."""
        return self.steps < self.settings.warmup_steps

    @property
    def holds_statistics(self) -> bool:
        """Whether observation statistics must stay as they are. New ones change the policy."""
        return self.is_warming_up or self.settings.hold_statistics

    @property
    def awaits_statistics(self) -> bool:
        """Whether the first observation statistics can be taken at once, even if then held.

        They cannot change a fresh policy whose outputs ignore its inputs.
        """
        return self.agent.observations.unmeasured and self.agent.network.starts_with_zero_outputs

    def value_targets(self, returns: Array, update_statistics: bool = True) -> Array:
        """`returns` [row] standardised, as the network's value output is to give them."""
        agent = self.agent
        if update_statistics and self.settings.normalise_returns:
            agent.returns = agent.returns.merge(Moments.of(returns[:, None]))
        return np.asarray((returns - agent.returns.mean) / agent.returns.scale, np.float32)

    def state(self) -> State:
        """All that a resumed run needs, besides the agent."""
        return {
            "optimiser": self.optimiser.state(),
            "generator": self.generator.bit_generator.state,
            "notes": copy.deepcopy(self.notes),
            "outliers": self.outliers.state(),
        }

    def restore(self, weights: State, state: State) -> None:
        """Continue from an agent's `weights` and from `state`."""
        restore_policies([self.agent], weights)
        self.optimiser.restore(state["optimiser"])
        self.generator.bit_generator.state = state["generator"]
        self.notes = copy.deepcopy(state["notes"])
        self.outliers.restore(state.get("outliers"))

    def summary(self) -> str:
        """A few lines that describe the network."""
        return summarise(self.agent.network, self.agent.network.fused)
