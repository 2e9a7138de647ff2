"""The settings of algorithms whose agents are a network with an output for each action."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from randori.agents.network_config import NetworkConfig
from randori.agents.preprocessing import FramePreprocessor
from randori.base.conditions import IMAGES, Condition, condition
from randori.base.memory import FLOAT_BYTES, Need
from randori.base.setting_types import (
    ANY_CASE,
    NONE_AS_WORD,
    OR_NONE,
    Arguments,
    Code,
    NotNegative,
    Number,
    Positive,
    PositiveOrNone,
    PositiveSchedule,
    Schedule,
    Seats,
    Share,
    TeamsOrNone,
    TextOrNone,
    Whole,
    Widths,
)
from randori.base.settings import Checked, Settings, iteration_steps
from randori.base.task import Defaults, Task
from randori.buffers.global_state import GlobalStateSpec
from randori.envs.env import EnvSpec, SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.learning import memory_estimates
from randori.nets.network import find_device, max_rows
from randori.nets.precision import set_precision

Activation = Annotated[Literal["tanh", "relu", "elu", "gelu", "silu"], ANY_CASE]
Memory = Annotated[Literal["none", "lstm", "gru"], ANY_CASE, NONE_AS_WORD]
ImageSize = Annotated[Annotated[Whole, Field(ge=8, le=1024)] | None, OR_NONE]


class ExplorationSettings(Checked):
    """The setting of the exploration bonus. List it in `acting`."""

    exploration_bonus: NotNegative = Field(
        0.0,
        description=(
            "Weight of an intrinsic reward for observations that are new in their episode, for "
            "tasks whose rewards are rare. Reported returns leave it out."
        ),
    )


class DeviceSettings(Checked):
    """The settings of where and how a network computes. List both in `acting`."""

    actor_device: TextOrNone = Field(
        None,
        description=(
            "Device on which actors run the network; none is the learner's for convolutions "
            "without --workers, and otherwise cpu."
        ),
    )
    precision: Annotated[Literal["auto", "float32", "bfloat16"], ANY_CASE] = Field(
        "auto",
        description=(
            "Mixed precision of convolutions and custom modules in training: bfloat16, float32, or "
            "auto for bfloat16 in large built-in networks where the device has it."
        ),
    )

    def place_for_acting(self, network: nn.Module, learner_device: torch.device) -> None:
        """Move an actor's `network` to its device. Each step there is a round trip."""
        if self.actor_device is not None:
            network.to(find_device(self.actor_device))
        elif any(isinstance(part, nn.Conv2d) for part in network.modules()):
            network.to(learner_device)
        set_precision(network, self.precision, only_acts=True)


class AgentSettings(DeviceSettings, Settings):
    """The settings of a network and its optimiser, for policy gradients and Q-learning alike.

    A schedule is one number, or a list of them spread evenly over `schedule_steps`.
    """

    has_learner_per_policy: ClassVar[bool] = False  # Or else one learner trains them all.
    fixed: ClassVar[tuple[str, ...]] = (
        *(field.name for field in fields(NetworkConfig)),
        *("policies", "seats", "teams"),
    )
    acting: ClassVar[tuple[str, ...]] = (
        *Settings.acting,
        "opening",
        "fused",
        "actor_device",
        "precision",
    )
    conditions: ClassVar[tuple[Condition, ...]] = (
        IMAGES,
        condition(
            "hidden activation shared_network",
            "the built-in network, without `network`",
            lambda s, _: not s.network,
        ),
        condition("memory_size", "`memory` = lstm or gru", lambda s, _: s.memory != "none"),
    )

    lr: PositiveSchedule = Field((1e-3, 1e-4), description="Learning rate (Adam); a schedule.")
    gamma: Share = Field(0.99, description="Discount factor, applied once per action of the agent.")
    max_grad_norm: PositiveOrNone = Field(
        0.5, description="Gradient clipping: the maximum norm of the gradient."
    )
    max_reward: PositiveOrNone = Field(
        None,
        description=(
            "Reward clipping: the maximum absolute reward in learning. Reported returns are not "
            "clipped."
        ),
    )
    policies: Annotated[Literal["shared", "separate"], ANY_CASE] = Field(
        "shared",
        description=(
            "Parameter sharing: shared (one policy for seats with equal spaces) or separate (one "
            "per seat)."
        ),
    )
    seats: Seats = Field(
        None,
        description=(
            "Seats that the agent plays against an opponent; none rotates through the teams or "
            "seats."
        ),
    )
    teams: TeamsOrNone = Field(
        None, description="Teams, as lists of seat numbers or names; none uses the game's own."
    )
    opening: Whole = Field(
        0,
        ge=0,
        le=10_000,
        description="Random starts: maximum random actions at the start of a training episode.",
    )
    hidden: Widths = Field((64, 64), description="Hidden layer sizes.")
    activation: Activation = Field(
        "tanh",
        description=(
            "Activation function: tanh, relu, elu, gelu or silu. The first two have compiled "
            "kernels."
        ),
    )
    shared_network: bool = Field(
        False, description="Share hidden layers between the policy and the value function."
    )
    memory: Memory = Field("none", description="Recurrent layer: none, lstm or gru.")
    memory_size: Whole = Field(
        64, ge=1, le=4096, description="Hidden state size of the LSTM or GRU."
    )
    sequence: Whole = Field(
        32, ge=1, description="Maximum sequence length for backpropagation through time."
    )
    frames: Whole = Field(
        1,
        ge=1,
        le=64,
        description="Frame stack: the number of recent observations in the agent's input.",
    )
    image_size: ImageSize = Field(
        None, description="Image size: resize images to a square of this many pixels a side."
    )
    greyscale: bool = Field(False, description="Convert colour images to greyscale.")
    encoder: Code = Field(
        None,
        description="Custom feature extractor: a PyTorch module from observations to features.",
    )
    encoder_args: Arguments = Field({}, description="Keyword arguments for `encoder`.")
    network: Code = Field(
        None, description="Custom PyTorch module that replaces the whole network."
    )
    network_args: Arguments = Field({}, description="Keyword arguments for `network`.")
    normalise_observations: bool = Field(
        True,
        description=(
            "Observation normalisation: standardise Box observations with a running mean and "
            "variance."
        ),
    )
    fused: bool = Field(
        True, description="Run small networks and some losses on compiled CPU kernels, not PyTorch."
    )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.network and self.encoder:
            raise ValueError("Give `encoder` or `network`, not both: a network includes its own.")
        if self.network and self.memory != "none":
            raise ValueError(
                "`memory` cannot be added to a whole `network`. Give your module as `encoder`, or "
                "make it recurrent itself, with a `memory_size`."
            )
        for role in ("encoder", "network"):
            if getattr(self, f"{role}_args") and not getattr(self, role):
                raise ValueError(f"`{role}_args` is set, but `{role}` is not. Name your module.")
        return self

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        yield from super().defaults_for(task)
        if task.is_atari and task.has_images:  # The convolutions end in a dense layer.
            yield Defaults("an Atari game", {"hidden": (), "lr": (2.5e-4,)})

    def design(self) -> NetworkConfig:
        """The settings that shape the agent."""
        return NetworkConfig(
            **{field.name: getattr(self, field.name) for field in fields(NetworkConfig)}
        )

    def _trained_groups(self, layout: EnvSpec) -> list[SeatGroup]:
        """The spaces and seats of each policy."""
        wanted = set(range(layout.seats) if self.seats is None else self.seats)
        groups = [group for group in layout.groups if wanted & set(group.seats)]
        if self.policies == "shared":
            return groups
        return [replace(g, seats=(seat,)) for g in groups for seat in g.seats if seat in wanted]

    def _network_size(self, group: SeatGroup) -> memory_estimates.NetworkSize:
        """The size of one policy. A user's own module counts only by its inputs and outputs."""
        size, features = memory_estimates.encoder_size(self._view(group))
        outputs = sum(leaf.width for leaf in group.actions.leaves)
        if self.network:
            return size.plus(memory_estimates.mlp_size(features, (), outputs))._replace(weights=0)
        features = 0 if self.encoder else features
        memory = 0 if self.memory == "none" else self.memory_size
        for width in [outputs + 1] if self.shared_network else [outputs, 1]:
            size = size.plus(memory_estimates.mlp_size(features, self.hidden, width, memory))
        return size

    def _view(self, group: SeatGroup) -> SpaceSpec:
        """The space of observations once they are resized and stacked."""
        return FramePreprocessor(
            group.observations, self.frames, self.image_size, self.greyscale
        ).form

    def _networks_need(
        self, layout: EnvSpec, copies: int = memory_estimates.TRAINED_COPIES
    ) -> Need:
        """The memory for so many `copies` of every policy's weights."""
        weights = sum(self._network_size(each).weights for each in self._trained_groups(layout))
        return memory_estimates.weights_need(
            "networks", weights, "`hidden` or `memory_size`", copies
        )


class PolicySettings(AgentSettings):
    """The settings of an algorithm that learns a stochastic policy and a value."""

    has_learner_per_policy: ClassVar[bool] = True
    fixed: ClassVar[tuple[str, ...]] = (*AgentSettings.fixed, "initial_std", "normalise_returns")
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition(
            "sequence",
            "`memory`, or a recurrent `network`",
            lambda s, _: s.memory != "none" or s.network,
        ),
        condition("initial_std", "continuous actions", lambda _, run: run.has_continuous_actions),
        condition(
            "hold_statistics", "`normalise_observations`", lambda s, _: s.normalise_observations
        ),
    )

    entropy_bonus: Schedule = Field((0.01, 0.001), description="Entropy coefficient; a schedule.")
    value_weight: Number = Field(1.0, ge=0, description="Value loss coefficient.")
    warmup_steps: Whole = Field(
        0,
        ge=0,
        description=(
            "Value warm-up: only the value function learns until the run reaches this many "
            "timesteps."
        ),
    )
    hold_statistics: bool = Field(
        False,
        description=(
            "Freeze the observation normalisation statistics, when fine-tuning with --init."
        ),
    )
    initial_std: Positive = Field(
        1.0,
        description=(
            "Initial standard deviation of continuous actions, where 1 is half their range."
        ),
    )
    normalise_returns: bool = Field(
        True, description="Value normalisation: the value function learns standardised returns."
    )

    def defaults_for(self, task: Task) -> Iterator[Defaults]:
        yield from super().defaults_for(task)
        if task.is_masked and not (task.is_one_team or task.has_opponent):
            # With less exploration, self-play settles on one line and knows nothing of the others.
            yield Defaults("self-play", {"entropy_bonus": (0.2, 0.05)})

    @classmethod
    def fine_tuning_defaults(cls, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The `defaults` for a run that starts from a cloned agent.

        A clone's value is of another's play, if it has one at all. New statistics would change
        its policy in ways that no gradient asked for.
        """
        return {"warmup_steps": 4096, "hold_statistics": True, **defaults}

    def memory_needs(self, layout: EnvSpec) -> list[Need]:
        steps = iteration_steps(self)
        groups = self._trained_groups(layout)
        batch = sum(steps * len(group.seats) * self._decision_bytes(group) for group in groups)
        passes = [self._pass_need(group, steps * len(group.seats)) for group in groups]
        return [
            self._networks_need(layout),
            Need(f"A batch of {steps:,} steps", batch, "Lower `envs`, `rollout` or `batch`."),
            *sorted(passes, key=lambda each: each.size)[-1:],  # Policies learn one at a time.
        ]

    def _decision_bytes(self, group: SeatGroup) -> int:
        """The size of one row of a batch, as it is recorded, gathered and encoded."""
        obs_spec = self._view(group)
        logits = sum(group.actions.choices)
        mask_bytes = logits if group.masked else 0
        features = sum(leaf.width for leaf in obs_spec.leaves if not leaf.image)
        memory = 0 if self.memory == "none" else 4 * self.memory_size
        floats = features + memory + logits * self._stored_distributions()
        return 3 * (obs_spec.bytes + mask_bytes + FLOAT_BYTES * floats + 64)

    def _stored_distributions(self) -> int:
        """The number of other policies whose distributions a batch holds."""
        return 0

    def _evaluates_whole_batches(self) -> bool:
        """Whether learning needs a policy's outputs, and not only values, for a whole batch."""
        return False

    def _pass_need(self, group: SeatGroup, decisions: int) -> Need:
        """The largest pass through the network, with gradients or without."""
        size = self._network_size(group)
        rows = min(getattr(self, "minibatch", decisions), decisions)
        step = memory_estimates.minibatch_need(rows, size.gradient_bytes)
        rows = self.envs * len(group.seats)
        values_need_policy = self.shared_network or self.network is not None
        if values_need_policy or self._evaluates_whole_batches():
            rows = max(rows, min(decisions, max_rows(maps=False)))
        advice = "Lower `envs` or `rollout`, or make the spaces smaller."
        whole = Need(
            f"The network outputs for {rows:,} samples", rows * size.inference_bytes, advice
        )
        return max(step, whole, key=lambda each: each.size)


class TeamSettings(AgentSettings):
    """The settings of an algorithm that learns from a team's reward and its global state."""

    global_state: Annotated[Literal["own", "joined"], ANY_CASE] = Field(
        "own",
        description=(
            "Global state for centralised training: own (the environment's, if it has one) or "
            "joined (the team's observations concatenated)."
        ),
    )

    def _state_network_size(
        self, layout: EnvSpec, hidden: tuple[int, ...], outputs: int
    ) -> memory_estimates.NetworkSize:
        """The size of a network that reads the global state."""
        state = GlobalStateSpec(layout, self.global_state == "own", self.design()).form
        size, features = memory_estimates.encoder_size(state)
        return size.plus(memory_estimates.mlp_size(features, hidden, outputs))
