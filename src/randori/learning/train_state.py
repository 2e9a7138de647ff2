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
from randori.nets.fused.adam import StepConfig
from randori.nets.network import Inputs, summarise
from randori.nets.optimisers import Adam
from randori.nets.precision import set_precision
from randori.nets.replicas import ALONE, Replicas

OwnSettings = TypeVar("OwnSettings", bound=PolicySettings)


class TrainState(Generic[OwnSettings]):
    """The part that a learner holds in order to train one policy, for the group in `env_spec`.

    An iteration is `begin_iteration`, any number of backward passes that are each followed by
    `step`, and `end_iteration`. During the warm-up, a step moves only the value's own weights.

    On an accelerator, steps are queued without a wait, and `read` learns how they went.
    """

    replicas = ALONE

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
        self._example: Inputs | None = None  # On which the network is checked after its steps.
        self._is_checked = False
        self._queued: list[torch.Tensor] = []  # Each step's norm, or -1 if it was not taken.
        self._is_going = torch.ones((), dtype=torch.bool, device=device)  # See `stop_if`.

    def join(self, replicas: Replicas) -> None:
        """Share gradients and statistics with `replicas`, each of which has its own experience."""
        self.replicas = self.optimiser.replicas = self.outliers.replicas = replicas

    def retune(self, settings: OwnSettings) -> None:
        """Go on with new `settings`."""
        allow_fusing(self.agent.network, settings.fused)
        set_precision(self.agent.network, settings.precision)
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
        self._example, self._is_checked, self._queued = example, False, []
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
        max_norm = self.settings.max_grad_norm
        if self._is_going.is_cpu:
            self.grad_norms.append(
                self.optimiser.step(self.lr, max_norm, weight_decay=weight_decay)
            )
        else:
            config = StepConfig(self.lr, max_norm or math.inf, weight_decay=weight_decay)
            norm = self.optimiser.queue_step(config, self._is_going, len(self._queued))
            self._queued.append(torch.where(self._is_going, norm, -1))
        self._is_checked = False
        self.optimiser.zero_gradient()

    def stop_if(self, condition: torch.Tensor) -> bool:
        """Take no more steps until `read`, if `condition` holds. Says whether that is known to.

        To know it on an accelerator would be a wait, so there the later steps are masked instead.
        """
        if self._is_going.is_cpu:
            return bool(condition)
        self._is_going &= ~condition
        return False

    def read(self, metrics: torch.Tensor | None = None) -> Array:
        """Count the queued steps, check the network, and fetch any `metrics`, all in one wait."""
        assert self._example is not None
        # Only a later gradient would show that the last step did harm, and it may be saved first.
        is_finite = self.agent.network.is_finite(self._example)
        parts = [is_finite.float(), *self._queued, *([] if metrics is None else [metrics])]
        flat = torch.cat([each.flatten() for each in parts]).numpy(force=True)
        (was_finite,), norms, values = np.split(flat, [1, 1 + len(self._queued)])
        self._queued, self._is_checked = [], True
        self._is_going.fill_(True)
        self.grad_norms += norms[norms != -1].tolist()
        self.optimiser.count(norms[norms != -1])
        if not was_finite:
            raise DivergedError("the network's output")
        return values if metrics is None else values.reshape(metrics.shape)

    def end_iteration(self) -> dict[str, float | None]:
        """Check that the network's outputs are finite, and return the optimiser's metrics."""
        if not self._is_checked:
            self.read()
        self._example = None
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
            agent.returns = agent.returns.merge(Moments.of(self.replicas.joined(returns)[:, None]))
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
