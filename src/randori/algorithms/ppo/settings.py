"""PPO's settings."""

from pydantic import Field

from randori.base.settings import PositiveOrNone, PositiveSchedule, Share, Whole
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
