"""The settings of MuZero and AlphaZero."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from randori.agents.muzero_model import FlatActionSpace, MuZeroConfig
from randori.agents.preprocessing import FramePreprocessor
from randori.agents.search_agent import MAX_SIMULATIONS
from randori.base.conditions import IMAGES, Condition, condition
from randori.base.memory import FLOAT_BYTES, Need
from randori.base.setting_types import (
    ANY_CASE,
    OR_NONE,
    Arguments,
    Code,
    Megabytes,
    Number,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Schedule,
    Seats,
    Share,
    TextOrNone,
    Whole,
    Widths,
)
from randori.base.settings import Settings
from randori.envs.env import EnvSpec
from randori.envs.space_spec import SpaceSpec
from randori.learning import memory_estimates
from randori.learning.off_policy import OffPolicySettings, ReplayRatio
from randori.learning.settings import Activation, ImageSize
from randori.nets.muzero import MAX_KEPT_FEATURES
from randori.search.guided import SearchConfig
from randori.search.tree import Tree
from randori.toolkit import PolicySettings

_Rule = Annotated[Literal["gumbel", "puct"], ANY_CASE]


def _as_in_policies(name: str) -> Any:
    """The field of this name that PPO has too, with its default and description."""
    return PolicySettings._with_default(name, PolicySettings.model_fields[name].default)


class SearchSettings(OffPolicySettings):
    """The settings that the two share."""

    dynamics: ClassVar[bool]  # Whether the rules are learned.
    fixed: ClassVar[tuple[str, ...]] = (
        *(field.name for field in fields(MuZeroConfig)),
        *("optimiser", "seats"),
    )
    acting: ClassVar[tuple[str, ...]] = (
        *Settings.acting,
        *(field.name for field in fields(SearchConfig)),
        *("opening", "random_share", "sequence", "td_steps", "actor_device", "reanalyse_device"),
    )
    in_self_play: ClassVar[Mapping[str, Any]] = {
        "envs": 128,
        "rollout": 8,
        "opening": 6,
        "hidden": (256, 128),
        "latent": 0,
        "bins": 11,
        "reanalyse_values": False,
        "updates_per_step": 0.02,
        "lr": (6e-3, 5e-4),
    }
    conditions: ClassVar[tuple[Condition, ...]] = (
        IMAGES,
        condition(
            "considered q_weight",
            "`search` or `play_search` = gumbel",
            lambda s, _: "gumbel" in (s.search, s.play_search),
        ),
        condition(
            "prior_weight",
            "`search` or `play_search` = puct",
            lambda s, _: "puct" in (s.search, s.play_search),
        ),
        condition("noise_share noise_alpha", "`search` = puct", lambda s, _: s.search == "puct"),
        condition("noise_alpha", "a `noise_share` above 0", lambda s, _: s.noise_share),
        condition(
            "play_search", "`play_simulations` above 0", lambda s, _: s.play_simulations != 0
        ),
        condition(
            "priority_correction", "a `priority_power` above 0", lambda s, _: s.priority_power
        ),
        condition("symmetries", "self-play", lambda _, run: not run.has_opponent),
        condition(
            "symmetries",
            "images as they are, without `image_size` or `greyscale`",
            lambda s, _: not (s.image_size or s.greyscale),
        ),
        condition(
            "target_updates reanalyse_on reanalyse_device",
            "`reanalyse_values`, or in `muzero` a `reanalyse_share`",
            lambda s, _: s.reanalyse_values or s.reanalyse_share,
        ),
        condition(
            "architecture hidden dynamics_hidden latent activation channels blocks",
            "the built-in network, without `network`",
            lambda s, _: not s.network,
        ),
        condition(
            "hidden dynamics_hidden latent activation",
            "`architecture` = mlp",
            lambda s, _: s.architecture == "mlp",
        ),
        condition(
            "dynamics_hidden",
            "`muzero`, or a `latent` above 0",
            lambda s, _: s.dynamics or s.latent,
        ),
        condition(
            "channels blocks", "`architecture` = resnet", lambda s, _: s.architecture == "resnet"
        ),
    )

    envs: Whole = Settings._with_default("envs", 32)
    rollout: Whole = Settings._with_default("rollout", 16)
    budget: Whole = Settings._with_default("budget", 500_000)
    schedule_steps: Whole = Settings._with_default("schedule_steps", 500_000)

    search: _Rule = Field("gumbel", description="gumbel or puct.")
    simulations: Whole = Field(
        16, ge=2, le=MAX_SIMULATIONS, description="Simulations for each move in training."
    )
    play_search: Annotated[_Rule | None, OR_NONE] = Field(
        None, description="The saved agent's rule; none for that of training."
    )
    play_simulations: Annotated[
        Annotated[Whole, Field(ge=0, le=MAX_SIMULATIONS)] | None, OR_NONE
    ] = Field(None, description="The saved agent's simulations; none for those of training.")
    temperature: Schedule = Field(
        (1.0,), description="Of PUCT's visit counts, or the size of Gumbel's noise; a schedule."
    )
    considered: Whole = Field(16, ge=2, description="Gumbel: actions that the root begins with.")
    q_weight: Positive = Field(0.1, description="Gumbel: weight of values against the prior.")
    prior_weight: Positive = Field(1.25, description="PUCT: weight of the prior against values.")
    noise_share: Share = Field(0.25, description="PUCT: share of noise in the root's prior.")
    noise_alpha: Positive = Field(1.0, description="PUCT: that noise's Dirichlet parameter.")
    opening: Whole = _as_in_policies("opening")
    random_share: Share = Field(
        0.0, description="Share of later moves that are random. Values allow for them."
    )
    seats: Seats = _as_in_policies("seats")

    replay_games: Whole = Field(
        20_000, ge=1, description="Latest games, or pieces of long ones, that the replay keeps."
    )
    replay_megabytes: Megabytes = OffPolicySettings._with_default("replay_megabytes", 256)
    admit: Annotated[Share, Field(gt=0)] = Field(
        1.0, description="Probability that a game enters the replay."
    )
    sequence: Whole = Field(
        64,
        ge=1,
        le=100_000,
        description="A longer game enters the replay in pieces of this length.",
    )
    priority_power: Share = Field(
        0.0, description="Draw steps by their value error to this power; 0 for uniformly."
    )
    priority_correction: Share = Field(1.0, description="Power of the importance weights.")
    symmetries: bool = Field(
        True, description="Turn and mirror positions, where the game says how."
    )

    gamma: Share = Field(0.99, description="Discount for each step.")
    td_steps: Whole = Field(5, ge=1, le=1000, description="Real rewards in a value's target.")
    reanalyse_values: bool = Field(
        True, description="End those targets with the target network's value, not the stored one."
    )
    target_updates: Whole = Field(100, ge=1, description="Updates between copies to that network.")
    reanalyse_on: Annotated[Literal["learner", "batches", "games"], ANY_CASE] = Field(
        "learner",
        description="learner, or have actors finish batches, or in muzero refresh stored games.",
    )

    updates_per_step: ReplayRatio = OffPolicySettings._with_default("updates_per_step", 0.05)
    minibatch: Whole = Field(128, ge=1, le=65_536, description="Positions in one gradient step.")
    optimiser: Annotated[Literal["adam", "sgd"], ANY_CASE] = Field(
        "adam", description="adam or sgd."
    )
    lr: PositiveSchedule = Field((2e-3, 2e-4), description="The learning rate; a schedule.")
    momentum: Annotated[Share, Field(lt=1)] = Field(
        0.9, description="Of SGD, or Adam's first decay."
    )
    weight_decay: Annotated[Number, Field(ge=0, le=10)] = Field(
        0.01, description="Each update shrinks the weights by this times `lr`."
    )
    max_grad_norm: PositiveOrNone = PolicySettings._with_default("max_grad_norm", 5.0)
    value_weight: Number = _as_in_policies("value_weight")

    architecture: Annotated[Literal["mlp", "resnet"], ANY_CASE] = Field(
        "mlp", description="mlp, which is fused, or resnet."
    )
    hidden: Widths = Field((128, 128), description="mlp: widths of the prediction's layers.")
    dynamics_hidden: Widths = Field(
        (128,), description="mlp: those of the dynamics. The representation has the first."
    )
    latent: Whole = Field(16, ge=0, le=4096, description="mlp: learned numbers in a state.")
    activation: Activation = PolicySettings._with_default("activation", "relu")
    channels: Whole = Field(32, ge=1, le=1024, description="resnet: planes in a state.")
    blocks: Whole = Field(1, ge=1, le=64, description="resnet: residual blocks in each part.")
    network: Code = Field(None, description="Your module in place of either architecture.")
    network_args: Arguments = _as_in_policies("network_args")
    bins: Whole = Field(
        31, ge=3, le=1001, description="Atoms of a value or a reward; an odd number."
    )
    max_value: PositiveOrNone = Field(
        None, description="The largest return that they can stand for; none to measure it."
    )
    image_size: ImageSize = _as_in_policies("image_size")
    greyscale: bool = _as_in_policies("greyscale")
    normalise_observations: bool = _as_in_policies("normalise_observations")

    actor_device: str = Field("cpu", description="Where actors search.")
    reanalyse_device: TextOrNone = Field(
        None, description="Where the target network runs; none for beside whoever uses it."
    )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.bins % 2 == 0:
            raise ValueError("`bins` must be odd, so that 0 is one of them.")
        if self.latent in (1, 2):
            raise ValueError("`latent` must be 0 or at least 3: standardising leaves fewer blank.")
        if self.network_args and not self.network:
            raise ValueError("`network_args` is set, but `network` is not. Name your module.")
        if self.reanalyse_on == "games" and not getattr(self, "reanalyse_share", 0):
            raise ValueError(
                "`reanalyse_on` = games searches stored games again, which needs `muzero` with a "
                "`reanalyse_share` above 0."
            )
        return self

    def design(self) -> MuZeroConfig:
        """The settings that shape the agent."""
        return MuZeroConfig(
            **{each.name: getattr(self, each.name) for each in fields(MuZeroConfig)}
        )

    def search_config(self) -> SearchConfig:
        """The settings of the search in training."""
        return SearchConfig(
            **{each.name: getattr(self, each.name) for each in fields(SearchConfig)}
        )

    def play_search_config(self) -> SearchConfig:
        """The settings of the saved agent's search."""
        count = self.simulations if self.play_simulations is None else self.play_simulations
        return replace(
            self.search_config(), search=self.play_search or self.search, simulations=count
        )

    def memory_needs(self, layout: EnvSpec) -> list[Need]:
        group = layout.groups[0]
        design = self.design()
        unroll = getattr(self, "unroll", 0)
        moves = FlatActionSpace(group.actions).count
        obs_spec = FramePreprocessor(
            group.observations, design.frames, design.image_size, design.greyscale
        ).form
        network, state = self._network_size(obs_spec, moves, layout.seats)
        row = obs_spec.bytes + (FLOAT_BYTES + 1) * moves  # With the search's policy, and a mask.
        held_rows = self.envs * (self.sequence + unroll + self.td_steps + self.rollout)
        simulations = max(self.simulations, self.play_simulations or 0)
        tree = (simulations + 1) * (Tree.node_bytes(moves, layout.seats) + FLOAT_BYTES * state)
        widths = "`hidden`" if self.architecture == "mlp" else "`channels` or `blocks`"
        copies = memory_estimates.TRAINED_COPIES + 4  # The target network's too.
        return [
            memory_estimates.weights_need("a network", network.weights, widths, copies),
            memory_estimates.minibatch_need(
                self.minibatch * (unroll + 1), network.gradient_bytes + 2 * row
            ),
            Need(
                "The games in progress",
                2 * held_rows * row,
                "Lower `envs`, `sequence` or `rollout`.",
            ),
            # Large trees grow one at a time on each of two threads.
            Need(f"A search of {simulations:,} simulations", 2 * tree, "Ask for fewer."),
            memory_estimates.replay_need(self.replay_megabytes),
        ]

    def _network_size(
        self, obs_spec: SpaceSpec, moves: int, seats: int
    ) -> tuple[memory_estimates.NetworkSize, int]:
        """The network's size, and its hidden state's. A user's module counts only by outputs."""
        outputs = moves + 2 * seats * self.bins
        if self.network:
            return memory_estimates.mlp_size(128, (), outputs), 0
        if self.architecture == "resnet":
            state = self.channels * min(math.prod(obs_spec.leaves[0].shape[-2:]), 400)
            layers = 2 * self.blocks * (3 if self.dynamics else 2)
            maps = memory_estimates.mlp_size(0, [state] * layers, 0)
            head_inputs = moves + (2 * state if self.dynamics else 0)
            heads = memory_estimates.mlp_size(head_inputs, [128], outputs)
            return maps._replace(weights=layers * 9 * self.channels**2).plus(heads), state
        size, features = memory_estimates.encoder_size(obs_spec)
        features += (self.design().frames - 1) * moves
        state = self.latent + (features if features <= MAX_KEPT_FEATURES or not self.latent else 0)
        size = size.plus(memory_estimates.mlp_size(state, self.hidden, outputs))
        if self.latent:
            size = size.plus(
                memory_estimates.mlp_size(features, self.dynamics_hidden[:1], self.latent)
            )
        if self.dynamics:
            size = size.plus(memory_estimates.mlp_size(state, (), state))
            size = size.plus(memory_estimates.mlp_size(state + moves, self.dynamics_hidden, state))
        return size, state


class AlphaZeroSettings(SearchSettings):
    """The settings of AlphaZero, with constants in place of those that only MuZero has.

    It unrolls nothing. A stored game has no live position, so cannot be searched again.
    """

    dynamics: ClassVar[bool] = False
    frames: ClassVar[int] = 1
    unroll: ClassVar[int] = 0
    outcome_weight: ClassVar[float] = 0.0
    consistency_weight: ClassVar[float] = 0.0
    reanalyse_share: ClassVar[float] = 0.0
    perfect_information: ClassVar[bool | None] = None


class MuZeroSettings(SearchSettings):
    """The settings of MuZero, which add those for learning the rules."""

    dynamics: ClassVar[bool] = True
    acting: ClassVar[tuple[str, ...]] = (*SearchSettings.acting, "unroll")
    in_self_play: ClassVar[Mapping[str, Any]] = {
        **SearchSettings.in_self_play,
        "unroll": 2,
        "consistency_weight": 30,
    }

    frames: Whole = Field(
        1, ge=1, le=64, description="Latest observations that it sees, with its actions between."
    )
    unroll: Whole = Field(4, ge=1, le=64, description="Steps of the dynamics that are trained.")
    outcome_weight: Positive = Field(
        1.0, description="Weight of the losses on rewards, and on who moves next."
    )
    consistency_weight: Number = Field(
        1.0, ge=0, description="Weight of the gap between unrolled states and the real ones'."
    )
    reanalyse_share: Share = Field(
        0.0, description="Share of each batch whose policies come from a new search."
    )
    perfect_information: Annotated[bool | None, OR_NONE] = Field(
        None, description="Whether every seat sees the whole game; none to take the game's word."
    )
