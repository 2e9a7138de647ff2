"""PPO's settings."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from randori.base.kinds import PositiveOrNone, PositiveSchedule, Share, Whole
from randori.toolkit.clipped import ClippedSettings


class PPOSettings(ClippedSettings):
    """What PPO adds to the settings of any policy."""

    epochs: Whole = Field(8, ge=1, le=1000, description="Passes over each batch.")
    minibatch: Whole = Field(256, ge=1, description="Decisions in one gradient step.")
    gae_lambda: Share = Field(0.95, description="Decay of the advantage estimate's trace.")
    clip: PositiveSchedule = Field(
        (0.2,), description="How far a probability ratio may gain from leaving 1; a schedule."
    )
    max_kl: PositiveOrNone = Field(
        None, description="End an iteration's epochs once a minibatch's KL is above this."
    )

    @classmethod
    def after_a_clone(cls, preset: Mapping[str, Any]) -> dict[str, Any]:
        """A preset's small batches and large steps would undo a skill that is already there."""
        most = cls.model_fields["lr"].default[0]
        rates = cls.parse({k: v for k, v in preset.items() if k == "lr"}).lr
        gentle = {"batch": 2048, "entropy_bonus": 0}
        return gentle | super().after_a_clone(preset) | {"lr": [min(r, most) for r in rates]}
