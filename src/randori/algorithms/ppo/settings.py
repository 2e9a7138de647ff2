"""The settings of PPO and MAPPO."""

from typing import ClassVar

from pydantic import Field

from randori.base.settings import PositiveOrNone, PositiveSchedule, Share, Whole, Widths
from randori.toolkit.clipped import ClippedSettings
from randori.toolkit.policy_settings import TeamSettings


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


class MAPPOSettings(PPOSettings, TeamSettings):
    """What a central critic adds."""

    fixed: ClassVar[tuple[str, ...]] = (*PPOSettings.fixed, "global_state", "critic_hidden")

    critic_hidden: Widths = Field((64, 64), description="Widths of the central critic's layers.")
