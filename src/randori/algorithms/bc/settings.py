"""The settings that cloning and distillation share."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field

from randori.base.conditions import Condition, condition
from randori.base.errors import UsageError
from randori.base.setting_types import (
    CountOrNone,
    Number,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Schedule,
    TextOrNone,
    Whole,
)
from randori.base.task import Defaults, Task
from randori.datasets.settings import ExtractionSettings, LoaderSettings
from randori.learning.defaults import shared_defaults
from randori.learning.settings import AgentSettings
from randori.toolkit import (
    PolicySettings,
)

# A teacher never runs out, so only a budget ends distillation.
_WITH_A_TEACHER = {"rollout": 64, "epochs": 4, "lr": (3e-3, 1e-4), "budget": 300_000}
_DATA_ONLY = (
    *ExtractionSettings.model_fields,
    *LoaderSettings.model_fields,
    "temperature",
    "patience",
)


class ImitationSettings(LoaderSettings, ExtractionSettings, PolicySettings):
    """The settings of cloning. For distillation, `_WITH_A_TEACHER` replaces some defaults."""

    fixed: ClassVar[tuple[str, ...]] = (*PolicySettings.fixed, *ExtractionSettings.model_fields)
    acting: ClassVar[tuple[str, ...]] = (*PolicySettings.acting, "teacher")
    conditions: ClassVar[tuple[Condition, ...]] = (
        Condition(_DATA_ONLY, "--data, in place of a `teacher`", lambda s, _: not s.teacher),
        condition("default_rating", "`rating_weights`", lambda s, _: s.rating_weights),
        condition(
            "gamma td_steps max_reward normalise_returns",
            "a `value_weight` above 0",
            lambda s, _: s.value_weight,
        ),
    )

    rollout: Whole = PolicySettings._with_default("rollout", 512)
    budget: Whole = PolicySettings._with_default("budget", 10**15)
    lr: PositiveSchedule = PolicySettings._with_default("lr", (3e-3,))
    entropy_bonus: Schedule = PolicySettings._with_default("entropy_bonus", (0.0,))
    max_grad_norm: PositiveOrNone = PolicySettings._with_default("max_grad_norm", 2.0)
    initial_std: Positive = PolicySettings._with_default("initial_std", 0.5)

    teacher: TextOrNone = Field(
        None, description="Teacher policy to distil, instead of learning from --data."
    )
    epochs: Whole = Field(
        500, ge=1, description="Maximum epochs over the dataset; with a teacher, epochs per batch."
    )
    minibatch: Whole = Field(256, ge=1, description="Minibatch size: samples per gradient step.")
    weight_decay: Number = Field(
        0.01, ge=0, le=10, description="Weight decay, decoupled as in AdamW."
    )
    temperature: Number = Field(
        1.0,
        ge=0.01,
        le=100,
        description=(
            "Temperature of the cloned policy; below 1 favours the data's likelier actions."
        ),
    )
    patience: CountOrNone = Field(
        5,
        description=(
            "Early stopping patience: validations in a row without improvement; none disables it."
        ),
    )

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        """PPO's network and `gamma`, so that a clone suits a run that starts from it."""
        if task.is_atari:
            yield from AgentSettings.defaults_for(self, task)
        yield from shared_defaults(task)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        settings = super().parse(values)
        if settings.teacher is None:
            if settings.opening or settings.reward_weights:
                name = "opening" if settings.opening else "reward_weights"
                raise UsageError(
                    f"`{name}` needs rollouts in the environment, and so a `teacher`. Leave it out."
                )
            if settings.temperature != 1 and settings.network is not None:
                raise UsageError(
                    "`temperature` cannot be applied to a custom `network`. Leave it out."
                )
            return settings
        return super().parse(_WITH_A_TEACHER | dict(values))

    def _stored_distributions(self) -> int:
        return int(self.teacher is not None)

    def _evaluates_whole_batches(self) -> bool:
        return self.teacher is None  # To validate.

    def revised(self, changes: Mapping[str, Any], moved_code: bool = False) -> Self:
        new = super().revised(changes, moved_code)
        if (new.teacher is None) != (self.teacher is None):
            raise UsageError(
                "A run learns from either --data or a `teacher` throughout. Begin another with "
                "--init."
            )
        return new
