"""What every learner of one policy has: the agent, its optimiser, its schedules and its saving."""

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
from randori.learning.factory import allow_fusing, init_agent, restore_policies, threads_for
from randori.learning.outliers import OutlierGuard
from randori.learning.settings import PolicySettings
from randori.maths.rng import Purpose, derive
from randori.maths.schedules import scheduled
from randori.maths.statistics import Moments
from randori.nets.network import Inputs, summarise
from randori.nets.optimisers import Adam

OwnSettings = TypeVar("OwnSettings", bound=PolicySettings)


class AgentLearner(Generic[OwnSettings]):
    """A `Learner` that lacks `learn`. Its policy is for the one group in its layout."""

    def __init__(
        self, layout: EnvSpec, settings: OwnSettings, seed: int, device: torch.device
    ) -> None:
        self.notes: State = {}
        self.agent = init_agent(PolicyAgent, layout, layout.groups[0], settings, seed)
        network = self.agent.network
        torch.nn.init.constant_(network.head.log_stds, math.log(settings.initial_std))
        self._optimiser = Adam(network.to(device).parameters())
        self._generator = np.random.default_rng(derive(seed, Purpose.LEARNER))
        self._outliers = OutlierGuard(len(self.agent.group.seats))
        self.retune(settings)
        # Of the iteration in hand.
        self._steps, self._lr = 0, 0.0
        self._norms: list[float] = []
        self._value_only: dict[torch.nn.Parameter, torch.Tensor] = {}

    def now(self, schedule: Sequence[float]) -> float:
        """The present value of a setting that is a schedule."""
        return scheduled(schedule, self._steps, self.settings.schedule_steps)

    def step(self, weight_decay: float = 0.0) -> None:
        """Take one step against the gradient that has been added up since the last."""
        if self._warming:
            self._optimiser.freeze(self._value_only)
        most, decay = self.settings.max_grad_norm, 0.0 if self._warming else weight_decay
        self._norms.append(self._optimiser.step(self._lr, most, weight_decay=decay))
        self._optimiser.zero_gradient()

    def retune(self, settings: OwnSettings) -> None:
        allow_fusing(self.agent.network, settings.fused)
        self.settings, self.threads = settings, threads_for(self.agent)

    def weights(self) -> State:
        return self.agent.state()

    def state(self) -> State:
        return {
            "optimiser": self._optimiser.state(),
            "generator": self._generator.bit_generator.state,
            "notes": copy.deepcopy(self.notes),
            "outliers": self._outliers.state(),
        }

    def restore(self, weights: State, state: State) -> None:
        restore_policies([self.agent], weights)
        self._optimiser.restore(state["optimiser"])
        self._generator.bit_generator.state = state["generator"]
        self.notes = copy.deepcopy(state["notes"])
        self._outliers.restore(state.get("outliers"))

    def summary(self) -> str:
        return summarise(self.agent.network, self.agent.network.fused)

    @property
    def _warming(self) -> bool:
        return self._steps < self.settings.warmup_steps

    @property
    def _holding_statistics(self) -> bool:
        """New ones would change the policy, which a warm-up must not."""
        return self._warming or self.settings.hold_statistics

    @property
    def _awaiting_statistics(self) -> bool:
        """A first policy that ignores its input takes them at once, even if they are then held."""
        return self.agent.observations.unmeasured and self.agent.network.blind_at_first

    def _begin(self, steps: int, example: Inputs) -> None:
        """Begin the iteration that follows `steps`, in which the network will read `example`."""
        self._steps, self._norms = steps, []
        self._lr = self.now(self.settings.lr)
        if self._warming:
            self._value_only = self.agent.network.value_only(example)
        else:
            self._optimiser.release()
        self._optimiser.zero_gradient()

    def _end(self, example: Inputs) -> dict[str, float | None]:
        """End the iteration, and return the metrics of its steps."""
        # Only a later gradient would show that the last step did harm, and it may be saved first.
        if not self.agent.network.is_finite(example):
            raise DivergedError("the network's output")
        return {
            "grad_norm": float(np.mean(self._norms)) if self._norms else None,
            "lr": self._lr,
            "entropy_bonus": self.now(self.settings.entropy_bonus),
        }

    def _few(self, rows: Array) -> Array:
        return rows[: 8 if self.agent.observations.pictures else 64]

    def _standardised(self, returns: Array, measure: bool = True) -> Array:
        """`returns` as the value output is to give them, by statistics that may first move."""
        agent = self.agent
        if measure and self.settings.normalise_returns:
            agent.returns = agent.returns.merge(Moments.of(returns[:, None]))
        return np.asarray((returns - agent.returns.mean) / agent.returns.scale, np.float32)
