"""The settings that SAC and DQN share."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from randori.agents.preprocessing import FramePreprocessor
from randori.base.conditions import Condition, condition
from randori.base.errors import UsageError
from randori.base.memory import Need
from randori.base.setting_types import ANY_CASE, CountOrNone, PositiveOrNone, Whole
from randori.base.task import Defaults, Task
from randori.buffers.replay import OVERHEAD_BYTES
from randori.buffers.transitions import (
    step_bytes,
)
from randori.collect.held_noise import MAX_HELD_STEPS
from randori.envs.env import EnvSpec
from randori.learning import memory_estimates
from randori.learning.off_policy import ReplayRatio, ReplaySettings
from randori.learning.settings import AgentSettings

_MAX_STEPS, _MAX_BYTES = 1_000_000, 512 * 2**20  # Of a replay buffer whose size is not given.
_default = AgentSettings._with_default
_Activation = Annotated[Literal["relu_norm", "tanh", "relu", "elu", "gelu", "silu"], ANY_CASE]


class TransitionSettings(ReplaySettings, AgentSettings):
    """The settings of an algorithm that learns from single transitions."""

    has_learner_per_policy: ClassVar[bool] = True
    fixed: ClassVar[tuple[str, ...]] = (*AgentSettings.fixed, "her")
    acting: ClassVar[tuple[str, ...]] = (*AgentSettings.acting, "max_noise_period", "noise_steps")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition("sequence", "`memory`", lambda s, _: s.memory != "none"),
        condition("shared_network network_args", "another algorithm", lambda *_: False),
    )

    max_grad_norm: PositiveOrNone = _default("max_grad_norm", 10.0)
    activation: _Activation = Field(  # type: ignore[assignment]
        "relu_norm",
        description="Activation function: relu_norm (ReLU, then RMS normalisation), tanh, relu, "
        "elu, gelu or silu. The first three have compiled kernels.",
    )
    updates_per_step: ReplayRatio = ReplaySettings._with_default("updates_per_step", 1.0)
    target_updates: Whole = Field(
        100,
        ge=1,
        description="Target network lag in gradient steps: the Polyak rate τ is 1 / this.",
    )
    replay_size: CountOrNone = Field(
        None,
        description="Replay buffer size in timesteps; none for a million, or what 512 MiB hold.",
    )
    minibatch: Whole = Field(
        128, ge=1, le=65_536, description="Minibatch size: transitions per gradient step."
    )
    td_steps: Whole = Field(3, ge=1, le=1000, description="The n of the n-step return.")
    max_noise_period: Whole = Field(
        32,
        ge=1,
        le=MAX_HELD_STEPS,
        description="Correlated exploration: each environment holds its action noise for a number "
        "of steps that cycles from 1 up to this.",
    )
    noise_steps: CountOrNone = Field(
        None, description="Timesteps of each environment for which noise is held; none for all."
    )
    her: Annotated[
        Literal["auto"] | bool, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)
    ] = Field(
        "auto",
        description="Hindsight experience replay: true, false, or auto where the environment has "
        "goals and `compute_reward`.",
    )

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.network is not None:
            raise ValueError("This algorithm builds its own heads. Give your module as `encoder`.")
        if self.her is True and not self._allows_hindsight:
            raise ValueError("`her` does not work with `frames`, `memory` or `opening`.")
        return self

    @property
    def _allows_hindsight(self) -> bool:
        return self.frames == 1 and self.memory == "none" and not self.opening

    def uses_hindsight(self, env_spec: EnvSpec) -> bool:
        """Whether goals are relabelled in such an environment."""
        if self.her is True and not env_spec.has_goals:
            raise UsageError(
                "`her` needs a single Gymnasium environment with compute_reward(), whose "
                "observation is a Dict with `achieved_goal` and `desired_goal`."
            )
        return bool(self.her) and env_spec.has_goals and self._allows_hindsight

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        yield from super().defaults_for(task)
        if task.has_opponent or task.in_league:  # Its random numbers would be held too.
            yield Defaults("an opponent", {"max_noise_period": 1})
        if self.expects_hindsight(task):
            values = {"her": True, "envs": 8, "td_steps": 1, "gamma": 0.96}
            yield Defaults("an environment with goals", values)

    def expects_hindsight(self, task: Task) -> bool:
        """As `uses_hindsight`, for the choice of defaults."""
        return task.has_goals and bool(self.her) and self._allows_hindsight

    def replay_limits(self, row_bytes: int) -> tuple[float, float]:
        row_bytes += OVERHEAD_BYTES
        steps = self.replay_size or min(_MAX_STEPS, _MAX_BYTES // row_bytes)
        return math.inf, math.ceil(steps * row_bytes) / 2**20

    def memory_needs(self, layout: EnvSpec) -> list[Need]:
        replay_bytes = pass_bytes = 0.0
        for group in self._trained_groups(layout):
            frame = FramePreprocessor(group.observations, 1, self.image_size, self.greyscale).form
            floats = sum(leaf.size for leaf in group.actions.leaves)
            floats += 0 if self.memory == "none" else 2 * self.memory_size
            size = step_bytes(
                frame, floats, sum(group.actions.choices), self.uses_hindsight(layout)
            )
            replay_bytes += self.replay_limits(size)[1] * 2**20
            pass_bytes = max(pass_bytes, 2 * self._network_size(group).gradient_bytes)
        steps = f" of {self.replay_size:,} steps" if self.replay_size else ""
        return [
            self._networks_need(layout, 2 * memory_estimates.TRAINED_COPIES),
            Need(f"The replay buffer{steps}", replay_bytes, "Lower `replay_size`."),
            memory_estimates.minibatch_need(self.minibatch, pass_bytes),
        ]
