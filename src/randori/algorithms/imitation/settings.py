"""The settings of cloning and distillation."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field

from randori.base.conditions import Condition, condition
from randori.base.errors import UsageError
from randori.base.kinds import (
    CountOrNone,
    Number,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Schedule,
    TextOrNone,
    Whole,
)
from randori.experience.data_settings import Dealing, Extraction
from randori.toolkit import PolicySettings

# A teacher never runs out, so only a budget ends its lessons.
_WITH_A_TEACHER = {"rollout": 64, "epochs": 4, "lr": (3e-3, 1e-4), "budget": 300_000}
_WITH_A_TEACHER["schedule_steps"] = _WITH_A_TEACHER["budget"]
FOR_DATA = *Extraction.model_fields, *Dealing.model_fields, "temperature", "patience"


class ImitationSettings(Dealing, Extraction, PolicySettings):
    """The defaults are for data. `_WITH_A_TEACHER` replaces some."""

    fixed: ClassVar[tuple[str, ...]] = (*PolicySettings.fixed, *Extraction.model_fields)
    acting: ClassVar[tuple[str, ...]] = (*PolicySettings.acting, "teacher")
    in_self_play: ClassVar[Mapping[str, Any]] = {}
    conditions: ClassVar[tuple[Condition, ...]] = (
        Condition(FOR_DATA, "--data, in place of a `teacher`", lambda s, _: not s.teacher),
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

    teacher: TextOrNone = Field(None, description="A player to distil, in place of --data.")
    epochs: Whole = Field(
        500, ge=1, description="Most passes over the data; with a teacher, passes over each batch."
    )
    minibatch: Whole = Field(256, ge=1, description="Decisions in one gradient step.")
    weight_decay: Number = Field(
        0.01, ge=0, le=10, description="Each step shrinks the weights by this times `lr`."
    )
    temperature: Number = Field(
        1.0, ge=0.01, le=100, description="Below 1, the clone favours the data's likelier actions."
    )
    patience: CountOrNone = Field(
        5, description="Stop after so many validations in a row that are no better; none for never."
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        settings = super().parse(values)
        if settings.teacher is None:
            if settings.opening or settings.reward_weights:
                name = "opening" if settings.opening else "reward_weights"
                raise UsageError(f"`{name}` needs play, and so a `teacher`. Leave it out.")
            if settings.temperature != 1 and settings.network is not None:
                raise UsageError("`temperature` cannot reach into your `network`. Leave it out.")
            return settings
        return super().parse(_WITH_A_TEACHER | dict(values))

    def _stored_distributions(self) -> int:
        return int(self.teacher is not None)

    def _infers_whole_batches(self) -> bool:
        return super()._infers_whole_batches() or self.teacher is None  # To validate.

    def revised(self, changes: Mapping[str, Any], moved_code: bool = False) -> Self:
        new = super().revised(changes, moved_code)
        if (new.teacher is None) != (self.teacher is None):
            raise UsageError(
                "A run learns from either --data or a `teacher` throughout. Begin another with "
                "--init."
            )
        return new
