"""The settings of MuZero and AlphaZero."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from randori.agents.muzero_model import FlatActionSpace, MuZeroConfig
from randori.agents.options import MAX_SIMULATIONS
from randori.agents.preprocessing import FramePreprocessor
from randori.algorithms.muzero.defaults import search_defaults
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
from randori.base.task import Defaults, Task
from randori.envs.env import EnvSpec
from randori.envs.space_spec import SpaceSpec
from randori.learning import memory_estimates
from randori.learning.off_policy import OffPolicySettings, ReplayRatio
from randori.learning.settings import Activation, DeviceSettings, ImageSize
from randori.nets.chance_codes import HIDDEN_WIDTH, MAX_RANK
from randori.nets.muzero import MAX_KEPT_FEATURES
from randori.search.guided import SearchConfig
from randori.search.tree import Tree
from randori.toolkit import PolicySettings

_Rule = Annotated[Literal["gumbel", "puct"], ANY_CASE]


def _as_in_policies(name: str) -> Any:
    """The field of this name that PPO has too, with its default and description."""
    return PolicySettings._with_default(name, PolicySettings.model_fields[name].default)


class SearchSettings(DeviceSettings, OffPolicySettings):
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
        "precision",
    )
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

    search: _Rule = Field("gumbel", description="Tree search (MCTS) variant: gumbel or puct.")
    simulations: Whole = Field(
        16, ge=2, le=MAX_SIMULATIONS, description="MCTS simulations per move in training."
    )
    play_search: Annotated[_Rule | None, OR_NONE] = Field(
        None, description="Search variant of the saved agent; none uses `search`."
    )
    play_simulations: Annotated[
        Annotated[Whole, Field(ge=0, le=MAX_SIMULATIONS)] | None, OR_NONE
    ] = Field(
        None, description="MCTS simulations per move of the saved agent; none uses `simulations`."
    )
    temperature: Schedule = Field(
        (1.0,),
        description=(
            "Exploration temperature: applied to visit counts in PUCT, and the scale of the "
            "noise in Gumbel; a schedule."
        ),
    )
    considered: Whole = Field(
        16, ge=2, description="Maximum number of actions considered at the root (Gumbel's m)."
    )
    q_weight: Positive = Field(
        0.1, description="Scale of Q-values against the prior's logits (Gumbel's c_scale)."
    )
    prior_weight: Positive = Field(
        1.25, description="Exploration constant c_puct: the weight of the prior against Q-values."
    )
    noise_share: Share = Field(
        0.25, description="Exploration fraction: the weight of Dirichlet noise in the root's prior."
    )
    noise_alpha: Positive = Field(
        1.0, description="Dirichlet alpha of the root's exploration noise."
    )
    opening: Whole = _as_in_policies("opening")
    random_share: Share = Field(
        0.0,
        description=(
            "Probability of a random move after the `opening`, as in ε-greedy. Value targets "
            "include these moves."
        ),
    )
    seats: Seats = _as_in_policies("seats")

    replay_games: Whole = Field(
        20_000, ge=1, description="Replay buffer size in episodes, or chunks of long ones."
    )
    replay_megabytes: Megabytes = OffPolicySettings._with_default("replay_megabytes", 256)
    admit: Annotated[Share, Field(gt=0)] = Field(
        1.0, description="Probability that an episode is added to the replay buffer."
    )
    sequence: Whole = Field(
        64,
        ge=1,
        le=100_000,
        description="Chunk length: longer episodes are stored in chunks of this many timesteps.",
    )
    priority_power: Share = Field(
        0.0,
        description="Prioritised replay exponent (alpha) on the value error; 0 samples uniformly.",
    )
    priority_correction: Share = Field(
        1.0, description="Importance sampling exponent (beta) of prioritised replay."
    )
    symmetries: bool = Field(
        True,
        description=(
            "Data augmentation with the game's symmetries (rotations and reflections), if it has "
            "any."
        ),
    )

    gamma: Share = Field(0.99, description="Discount factor per timestep.")
    td_steps: Whole = Field(
        5, ge=1, le=1000, description="The n of the n-step returns used as value targets."
    )
    reanalyse_values: bool = Field(
        True,
        description=(
            "Reanalyse values: bootstrap from the target network instead of the stored value."
        ),
    )
    target_updates: Whole = Field(
        100, ge=1, description="Target network update interval, in gradient steps."
    )
    reanalyse_on: Annotated[Literal["learner", "batches", "games"], ANY_CASE] = Field(
        "learner",
        description=(
            "Where reanalysis runs: learner; batches (actors reanalyse sampled batches); or, in "
            "muzero, games (actors refresh stored episodes)."
        ),
    )

    updates_per_step: ReplayRatio = OffPolicySettings._with_default("updates_per_step", 0.05)
    minibatch: Whole = Field(
        128, ge=1, le=65_536, description="Minibatch size: positions per gradient step."
    )
    optimiser: Annotated[Literal["adam", "sgd"], ANY_CASE] = Field(
        "adam", description="Optimiser: adam or sgd."
    )
    lr: PositiveSchedule = Field((2e-3, 2e-4), description="Learning rate; a schedule.")
    momentum: Annotated[Share, Field(lt=1)] = Field(
        0.9, description="Momentum of SGD, or Adam's beta1."
    )
    weight_decay: Annotated[Number, Field(ge=0, le=10)] = Field(
        0.01, description="Weight decay, decoupled as in AdamW."
    )
    max_grad_norm: PositiveOrNone = PolicySettings._with_default("max_grad_norm", 5.0)
    value_weight: Number = _as_in_policies("value_weight")

    architecture: Annotated[Literal["mlp", "resnet"], ANY_CASE] = Field(
        "mlp", description="Network architecture: mlp (on compiled CPU kernels) or resnet."
    )
    hidden: Widths = Field((128, 128), description="Hidden layer sizes of the prediction network.")
    dynamics_hidden: Widths = Field(
        (128,),
        description=(
            "Hidden layer sizes of the dynamics network. The representation network uses the first."
        ),
    )
    latent: Whole = Field(
        16,
        ge=0,
        le=4096,
        description="Latent size: the number of learned features in the hidden state.",
    )
    activation: Activation = PolicySettings._with_default("activation", "relu")
    channels: Whole = Field(32, ge=1, le=1024, description="Channels of the ResNet's hidden state.")
    blocks: Whole = Field(
        1, ge=1, le=64, description="Residual blocks in each part of the network."
    )
    network: Code = Field(
        None, description="Custom PyTorch module that replaces the built-in network."
    )
    network_args: Arguments = _as_in_policies("network_args")
    bins: Whole = Field(
        31,
        ge=3,
        le=1001,
        description=(
            "Support size: atoms of the categorical value and reward outputs; an odd number."
        ),
    )
    max_value: PositiveOrNone = Field(
        None,
        description=(
            "Support range: the largest return that `bins` can represent; none measures it."
        ),
    )
    image_size: ImageSize = _as_in_policies("image_size")
    greyscale: bool = _as_in_policies("greyscale")
    normalise_observations: bool = _as_in_policies("normalise_observations")

    reanalyse_device: TextOrNone = Field(
        None,
        description=(
            "Device of the target network; none uses that of the learner or actor that runs it."
        ),
    )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.bins % 2 == 0:
            raise ValueError("`bins` must be odd, so that 0 is one of them.")
        if self.latent in (1, 2):
            raise ValueError(
                "`latent` must be 0 or at least 3: fewer features carry almost no information "
                "once standardised."
            )
        if self.network_args and not self.network:
            raise ValueError("`network_args` is set, but `network` is not. Name your module.")
        if self.reanalyse_on == "games" and not getattr(self, "reanalyse_share", 0):
            raise ValueError(
                "`reanalyse_on` = games reanalyses stored episodes, which needs `muzero` with a "
                "`reanalyse_share` above 0."
            )
        return self

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        yield from super().defaults_for(task)
        yield from search_defaults(task, self.dynamics, self.simulations)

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
        if codes := design.chance_codes:
            heads = codes * (min(state, MAX_RANK) + layout.seats * (self.bins + 2))
            network = network.plus(
                memory_estimates.mlp_size(2 * state + moves, [HIDDEN_WIDTH], heads)
            )
            # Every code's state is made in training.
            network = network.plus(memory_estimates.mlp_size(0, [codes * state], 0))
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
                "The episodes in progress",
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
    chance_codes: ClassVar[int] = 0
    unroll: ClassVar[int] = 0
    outcome_weight: ClassVar[float] = 0.0
    consistency_weight: ClassVar[float] = 0.0
    reanalyse_share: ClassVar[float] = 0.0
    perfect_information: ClassVar[bool | None] = None


class MuZeroSettings(SearchSettings):
    """The settings of MuZero, which add those for learning the rules."""

    dynamics: ClassVar[bool] = True
    acting: ClassVar[tuple[str, ...]] = (*SearchSettings.acting, "unroll")

    frames: Whole = Field(
        1,
        ge=1,
        le=64,
        description=(
            "Frame stack: the number of recent observations in the input, with the actions "
            "between them."
        ),
    )
    chance_codes: Whole = Field(
        0,
        ge=0,
        le=256,
        description=(
            "Codebook size of Stochastic MuZero: the most outcomes that the model can give a move; "
            "0 learns a deterministic model."
        ),
    )
    unroll: Whole = Field(
        4,
        ge=1,
        le=64,
        description="Unroll length K: steps of the dynamics network that are trained.",
    )
    outcome_weight: Positive = Field(
        1.0,
        description=(
            "Reward loss coefficient. It also weights the losses on who moves next and on chance "
            "codes."
        ),
    )
    consistency_weight: Number = Field(
        1.0,
        ge=0,
        description=(
            "Consistency loss coefficient, between unrolled hidden states and those of the real "
            "observations."
        ),
    )
    reanalyse_share: Share = Field(
        0.0,
        description=(
            "Reanalyse fraction: the part of each batch whose policy targets come from a new "
            "search."
        ),
    )
    perfect_information: Annotated[bool | None, OR_NONE] = Field(
        None,
        description="Whether the game has perfect information; none uses what the game declares.",
    )
