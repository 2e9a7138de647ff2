"""MB-MPO's settings, and the checks of which environments can be modelled at what size."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from randori.agents.policy import Policy
from randori.base.conditions import Condition, condition
from randori.base.errors import UsageError
from randori.base.memory import Need
from randori.base.setting_types import (
    ANY_CASE,
    Code,
    Megabytes,
    NotNegative,
    Number,
    Positive,
    PositiveSchedule,
    Schedule,
    Share,
    Whole,
    Widths,
)
from randori.base.task import Defaults, Task
from randori.datasets.settings import DataSettings
from randori.envs.env import EnvSpec, SeatGroup
from randori.learning import memory_estimates
from randori.learning.settings import PolicySettings

_MAX_FEATURES = 2048  # In an observation and an action, with a one-hot code for each choice.
_MAX_SMALL_MODEL = 12  # Numbers in an observation and an action.
_MAX_HELD = 30_000_000  # Numbers in one round's rollouts, or in one gradient step of the models.

_default = PolicySettings._with_default


class MBMPOSettings(DataSettings, PolicySettings):
    """What MB-MPO adds to the settings of any policy, and the defaults that it changes."""

    fixed: ClassVar[tuple[str, ...]] = (*PolicySettings.fixed, "ensemble", "model_hidden")
    acting: ClassVar[tuple[str, ...]] = (
        *PolicySettings.acting,
        *("reward_function", "ending_function", "reward_tolerance"),
    )
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition(
            "memory_size sequence",
            "an algorithm that supports recurrent networks",
            lambda *_: False,
        ),
        condition("reward_tolerance", "a `reward_function`", lambda s, _: s.reward_function),
        condition(
            "inner_lr first_order inner_kl_target",
            "`inner_steps` above 0",
            lambda s, _: s.inner_steps,
        ),
    )

    envs: Whole = _default("envs", 1)
    rollout: Whole = _default("rollout", 200)
    budget: Whole = _default("budget", 20_000)
    schedule_steps: Whole = _default("schedule_steps", 20_000)
    window: Whole = _default("window", 5)
    checkpoint_seconds: Number = _default("checkpoint_seconds", 0)
    lr: PositiveSchedule = _default("lr", (3e-3, 1e-3))
    entropy_bonus: Schedule = _default("entropy_bonus", (0.01, 0.003))

    ensemble: Whole = Field(
        5,
        ge=1,
        le=64,
        description="Ensemble size: the number of dynamics models, each a meta-learning task.",
    )
    model_hidden: Widths = Field(
        (128, 128), description="Hidden layer sizes of each dynamics model."
    )
    model_lr: Positive = Field(2e-3, description="Learning rate of the dynamics models (Adam).")
    model_minibatch: Whole = Field(
        128,
        ge=1,
        le=65_536,
        description="Minibatch size of the dynamics models, in real transitions.",
    )
    model_updates: Whole = Field(
        1000, ge=1, description="Maximum gradient steps per dynamics model per iteration."
    )
    model_patience: Whole = Field(
        150, ge=1, description="Early stopping patience of a dynamics model, in gradient steps."
    )
    validation_share: Annotated[Number, Field(ge=0.01, le=0.5)] = Field(
        0.15,
        description="Validation split: the fraction of real transitions held out from each model.",
    )
    reward_function: Code = Field(
        None, description="Custom reward function, used instead of the learned one."
    )
    ending_function: Code = Field(
        None, description="Custom termination function, used instead of the learned one."
    )
    reward_tolerance: NotNegative = Field(
        1e-3,
        description=(
            "Tolerance, absolute and relative, when `reward_function` is checked against real "
            "rewards."
        ),
    )
    replay_megabytes: Megabytes = Field(
        128, description="Replay buffer size for real transitions, in MiB."
    )
    replay_fill: Whole = Field(
        200, ge=2, description="Real timesteps to collect before learning starts."
    )
    earlier_tasks: bool = Field(
        False, description="Also fit the models to transitions from before the environment changed."
    )

    horizon: Whole = Field(
        32,
        ge=1,
        le=10_000,
        description="Model rollout horizon: maximum timesteps of an imagined episode.",
    )
    imagined_envs: Whole = Field(
        32, ge=1, le=65_536, description="Number of parallel imagined environments per model."
    )
    start_from: Annotated[Literal["any", "first"], ANY_CASE] = Field(
        "any",
        description=(
            "Start states of model rollouts: any real observation, or only an episode's first."
        ),
    )
    meta_steps: PositiveSchedule = Field(
        (15, 5), description="Meta-updates per iteration, each on new model rollouts; a schedule."
    )
    inner_steps: Whole = Field(
        1, ge=0, le=10, description="Inner-loop (adaptation) gradient steps per model."
    )
    inner_lr: Positive = Field(0.02, description="Inner-loop learning rate.")
    first_order: bool = Field(
        False, description="First-order MAML: ignore the inner loop's second derivatives."
    )
    inner_kl_target: Positive = Field(
        0.02, description="Target KL divergence of the adaptive penalty on each inner step (ProMP)."
    )
    epochs: Whole = Field(
        6, ge=1, le=1000, description="Outer-loop gradient steps per meta-update."
    )
    clip: PositiveSchedule = Field(
        (0.2,), description="Clip range ε of the PPO objective; a schedule."
    )
    gae_lambda: Share = Field(
        0.95, description="GAE λ, which trades bias against variance in the advantages."
    )

    @model_validator(mode="after")
    def _can_be_modelled(self) -> Self:
        if self.memory != "none" or self.frames > 1:
            raise ValueError(
                "`mbmpo` predicts from single observations, so it takes no `memory` or `frames`. "
                "Put the history that it needs into the observation, or use `ppo`."
            )
        if self.opening:
            raise ValueError(
                "`mbmpo` does not support the random steps of an `opening`. Set it to 0."
            )
        return self

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        """Nothing here plays the environment, since every real step counts."""
        yield from super().defaults_for(task)
        values: dict[str, Any] = {"model_updates": 500, "model_patience": 100, "horizon": 16}
        if task.observation_size + task.continuous_actions <= _MAX_SMALL_MODEL:
            # Several copies start from several states, and so show more of the system sooner.
            values |= {"envs": 5, "rollout": 20, "replay_fill": 100, "imagined_envs": 48}
            values |= {"activation": "relu", "gae_lambda": 0.8, "meta_steps": (15, 3, 2, 1)}
            yield Defaults("a small state", values | {"budget": 5000})
        else:
            values |= {"envs": 2, "rollout": 500, "imagined_envs": 64, "meta_steps": (12, 5)}
            yield Defaults(
                "a large state", values | {"model_hidden": (200, 200), "budget": 100_000}
            )
        if task.time_limit is not None:  # A model's errors add up, so the horizon is short.
            gamma = round(min(max(1 - 10 / task.time_limit, 0.95), 0.99), 3)
            yield Defaults(f"episodes of up to {task.time_limit:,} steps", {"gamma": gamma})

    def memory_needs(self, layout: EnvSpec) -> list[Need]:
        group = layout.groups[0]
        members = self.ensemble
        if any(leaf.image for leaf in group.observations.leaves):
            return []  # They are refused, whatever their size.
        obs_size = sum(leaf.width for leaf in group.observations.leaves)
        action_size = sum(leaf.width for leaf in group.actions.leaves)
        model = memory_estimates.mlp_size(obs_size + action_size, self.model_hidden, obs_size)
        # Each member has its own copy of the policy, and of its weights after each inner step.
        copies = memory_estimates.TRAINED_COPIES + 2 * members * (self.inner_steps + 1)
        imagined = members * self.imagined_envs * self.horizon * (self.inner_steps + 1)
        return [
            self._networks_need(layout, copies),
            memory_estimates.weights_need(
                "models", members * model.weights, "`ensemble` or `model_hidden`"
            ),
            memory_estimates.minibatch_need(
                members * self.model_minibatch, model.gradient_bytes, "`model_minibatch`"
            ),
            memory_estimates.minibatch_need(
                imagined, self._network_size(group).gradient_bytes, "`imagined_envs` or `horizon`"
            ),
            memory_estimates.replay_need(self.replay_megabytes),
        ]

    @classmethod
    def fine_tuning_defaults(cls, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The value warms up in imagination, so it needs few real steps."""
        return super().fine_tuning_defaults({"warmup_steps": 400, **defaults})


def require_supported(env_spec: EnvSpec) -> SeatGroup:
    """The group of the only seat, or `UsageError` if the environment does not suit."""
    whole = env_spec.whole or env_spec
    group = whole.groups[0]
    if whole.seats > 1:
        raise UsageError(
            f"`mbmpo` models one agent, and this environment has {whole.seats} seats. Use `ppo`."
        )
    for leaf in group.observations.leaves:
        if leaf.image:
            raise UsageError(
                f"`mbmpo` cannot model pixels, and the observation{leaf.place} is an image. Give "
                "it the state as numbers, or use `ppo` or `muzero`."
            )
    if group.masked:
        raise UsageError(
            "`mbmpo` cannot predict which actions are legal, and this environment has action "
            "masks. Use `ppo` or `muzero`."
        )
    features = sum(leaf.width for leaf in (*group.observations.leaves, *group.actions.leaves))
    if features > _MAX_FEATURES:
        raise UsageError(
            f"An observation and an action make {features:,} numbers, and `mbmpo` can model "
            f"{_MAX_FEATURES:,}. If they are pixels, give it the state instead, or use `ppo`."
        )
    return group


def require_room(agent: Policy, settings: MBMPOSettings) -> None:
    """Refuse `settings` under which too much would be held at once."""
    features = agent.observations.features + agent.head.size
    members = settings.ensemble
    rows = members * settings.imagined_envs * settings.horizon * (settings.inner_steps + 1)
    model_rows = members * settings.model_minibatch
    for held, names in (
        (rows * (features + sum(settings.hidden)), "`imagined_envs`, `horizon`, `inner_steps`"),
        (model_rows * (features + sum(settings.model_hidden)), "`model_minibatch`"),
        (settings.envs * settings.rollout * features, "`envs`, `rollout`"),
    ):
        if held > _MAX_HELD:
            raise UsageError(
                f"These settings would hold {held:,} numbers at once, and the limit is "
                f"{_MAX_HELD:,}. Lower {names} or `ensemble`."
            )
