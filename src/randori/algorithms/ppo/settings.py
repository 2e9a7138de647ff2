"""PPO's settings."""

from typing import Annotated, Literal

from pydantic import Field

from randori.base.settings import (
    ANY_CASE,
    Number,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Schedule,
    Settings,
    Share,
    Whole,
    Widths,
)


class PPOSettings(Settings):
    """A schedule is one number, or a list of them spread evenly over `schedule_steps`."""

    fixed = (
        "hidden",
        "activation",
        "shared_network",
        "initial_std",
        "normalise_observations",
        "normalise_returns",
    )

    epochs: Whole = Field(8, ge=1, le=1000, description="Passes over each batch.")
    minibatch: Whole = Field(256, ge=1, description="Most decisions in one gradient step.")
    lr: PositiveSchedule = Field((1e-3, 1e-4), description="Adam's learning rate; a schedule.")
    gamma: Share = Field(0.99, description="Discount for each decision.")
    gae_lambda: Share = Field(0.95, description="Decay of the advantage estimate's trace.")
    clip: PositiveSchedule = Field(
        (0.2,), description="How far a probability ratio may gain from leaving 1; a schedule."
    )
    entropy_bonus: Schedule = Field((0.01, 0.001), description="Weight of the entropy; a schedule.")
    value_weight: Number = Field(1.0, ge=0, description="Weight of the value loss.")
    max_kl: PositiveOrNone = Field(
        None, description="End an iteration's epochs once a minibatch's KL is above this."
    )
    max_grad_norm: PositiveOrNone = Field(0.5, description="Clip the gradient's norm to this.")
    hidden: Widths = Field((64, 64), description="Widths of the hidden layers.")
    activation: Annotated[Literal["tanh", "relu", "elu", "gelu", "silu"], ANY_CASE] = Field(
        "tanh", description="tanh, relu, elu, gelu or silu. The first two are fused."
    )
    shared_network: bool = Field(False, description="Policy and value share their hidden layers.")
    initial_std: Positive = Field(
        1.0, description="First spread of continuous actions, in halves of their range."
    )
    normalise_observations: bool = Field(True, description="Standardise Box observations.")
    normalise_returns: bool = Field(True, description="Learn values as standardised returns.")
    fused: bool = Field(True, description="Run small networks on compiled kernels on the CPU.")
