"""QMIX's settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from randori.base.conditions import Condition, condition
from randori.base.kinds import (
    ANY_CASE,
    NONE_AS_WORD,
    Megabytes,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Share,
    Whole,
    Widths,
    split_decimals,
)
from randori.base.memory import Need
from randori.envs.shape import Layout
from randori.toolkit import sizes
from randori.toolkit.policy_settings import Activation, Memory, TeamSettings

_default = TeamSettings._with_default
_Chances = Annotated[
    tuple[Share, ...], Field(min_length=1, max_length=100), BeforeValidator(split_decimals)
]


class QMIXSettings(TeamSettings):
    """What QMIX adds to the settings of any agent, and the defaults that it changes."""

    fixed: ClassVar[tuple[str, ...]] = (
        *TeamSettings.fixed,
        *("global_state", "mixer", "mixer_size", "hyper_hidden"),
    )
    acting: ClassVar[tuple[str, ...]] = (*TeamSettings.acting, "sequence")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition(
            "mixer_size hyper_hidden global_state", "`mixer` = qmix", lambda s, _: s.mixer == "qmix"
        ),
    )

    envs: Whole = _default("envs", 32)
    rollout: Whole = _default("rollout", 32)
    lr: PositiveSchedule = _default("lr", (2e-3, 3e-4))
    max_grad_norm: PositiveOrNone = _default("max_grad_norm", 10.0)
    hidden: Widths = _default("hidden", (64,))
    activation: Activation = _default("activation", "relu")
    shared_network: bool = _default("shared_network", True)
    memory: Memory = _default("memory", "gru")
    sequence: Whole = Field(
        64, ge=1, le=10_000, description="A longer episode is replayed in pieces of this length."
    )

    mixer: Annotated[Literal["qmix", "vdn", "none"], ANY_CASE, NONE_AS_WORD] = Field(
        "qmix", description="qmix, vdn for a plain sum, or none for independent learners."
    )
    mixer_size: Whole = Field(32, ge=1, le=1024, description="Width of the mixer's hidden layer.")
    hyper_hidden: Widths = Field((64,), description="Widths of the hypernetwork's layers.")
    epsilon: _Chances = Field(
        (1.0, 0.1, *[0.05] * 7), description="The chance of a random action; a schedule."
    )
    trace_lambda: Share = Field(0.5, description="TD(λ)'s weight on real rewards over values.")
    double_q: bool = Field(True, description="Choose a target's actions with the live network.")
    target_updates: Whole = Field(
        50, ge=1, description="Updates between copies to the target network."
    )
    updates_per_step: Annotated[Positive, Field(le=1000)] = Field(
        0.01, description="Gradient steps for each step of play."
    )
    minibatch: Whole = Field(32, ge=1, le=65_536, description="Sequences in one gradient step.")
    replay_games: Whole = Field(
        5000, ge=1, description="Latest episodes, or pieces of long ones, that the replay keeps."
    )
    replay_megabytes: Megabytes = Field(512, description="The replay's greatest size, in MiB.")
    replay_fill: Whole = Field(
        1000, ge=1, description="Steps in the replay before learning begins."
    )

    def memory_needs(self, layout: Layout) -> list[Need]:
        copies = sizes.TRAINED_COPIES + 4  # The target network's too.
        needs = [self._networks_need(layout, copies), sizes.replay_need(self.replay_megabytes)]
        step_bytes = stored_bytes = 0
        for group in self._trained_groups(layout):
            seats = len(group.seats)
            step_bytes += seats * self._network_size(group).gradient_bytes
            stored_bytes += seats * (self._view(group).bytes + sum(group.actions.choices))
        if self.mixer == "qmix":
            outputs = (layout.seats + 2) * self.mixer_size
            mixer = self._state_network_size(layout, self.hyper_hidden, outputs)
            needs.append(sizes.weights_need("a mixer", mixer.weights, "`hyper_hidden`", copies))
            step_bytes += mixer.gradient_bytes
        rows = self.minibatch * (self.sequence + 1)
        held = 2 * self.envs * (self.sequence + self.rollout)
        return [
            *needs,
            sizes.minibatch_need(rows, step_bytes, "`minibatch` or `sequence`"),
            Need("The episodes in progress", held * stored_bytes, "Lower `envs` or `sequence`."),
        ]
