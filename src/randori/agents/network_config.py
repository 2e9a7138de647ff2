"""The choices that fix an agent's form, and the network that they call for."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from randori.agents.codecs import ObservationCodec
from randori.base import user_code
from randori.base.errors import UsageError, brief, unknown
from randori.base.memory import FLOAT_BYTES, Need, require_memory
from randori.envs.env import SeatGroup
from randori.nets.actor_critic import ActorCritic
from randori.nets.custom import CustomEncoder, CustomNetwork
from randori.nets.distributions import ActionDistribution
from randori.nets.encoders import Convolutions, Encoder
from randori.nets.network import Inputs, Network

_LOADED_COPIES = 3  # The file, its arrays and the network.


@dataclass(frozen=True)
class NetworkConfig:
    """Each field is the setting of the same name."""

    hidden: tuple[int, ...]
    activation: str
    shared_network: bool
    normalise_observations: bool
    memory: str = "none"
    memory_size: int = 0
    frames: int = 1
    image_size: int | None = None
    greyscale: bool = False
    encoder: str | None = None
    encoder_args: dict[str, Any] = field(default_factory=dict)
    network: str | None = None
    network_args: dict[str, Any] = field(default_factory=dict)

    @property
    def code(self) -> str | None:
        """The user's code that building this network runs, if any."""
        return self.encoder or self.network


def build_network(
    design: NetworkConfig,
    codec: ObservationCodec,
    seats: int,
    head: ActionDistribution,
    offered: Mapping[str, Any],
) -> Network:
    """The network for `codec`'s numbers followed by `seats` more.

    A user's class is given those of the `offered` arguments that it names. It stays in evaluation
    mode: with dropout or batch statistics, learning would not see the policy that acted.
    """
    features = codec.features + seats
    example = example_of(codec, features)
    if design.network is not None:
        offered = {**offered, "outputs": head.size}
        module = build_module("network", design.network, offered, design.network_args)
        network = CustomNetwork(module, codec.arrange, seats, head)
        memory = np.zeros((2, network.memory_size), np.float32)
        network.infer_policy(Inputs(example.numbers, example.images, memory))  # Checks its outputs.
        return network
    encoder: Encoder | None = None
    if design.encoder is not None:
        module = build_module("encoder", design.encoder, offered, design.encoder_args)
        encoder = CustomEncoder(module, codec.arrange, seats, example)
    elif codec.pictures:
        encoder = Convolutions(features, codec.pictures)
    features = features if encoder is None else encoder.features
    core = None if design.memory == "none" else (design.memory, design.memory_size)
    widths = [features, *design.hidden, head.size]
    weights = int(np.dot(widths[:-1], widths[1:])) + (4 * features * core[1] if core else 0)
    require_modest(weights, "`hidden` or `memory_size`")
    return ActorCritic(
        features, head, design.hidden, design.activation, design.shared_network, core, encoder
    )


def example_of(codec: ObservationCodec, features: int) -> Inputs:
    """Two blank rows, on which to try a network."""
    return Inputs(
        numbers=np.zeros((2, features), np.float32),
        images=tuple(
            np.zeros((2, p.height, p.width, p.channels), np.uint8) for p in codec.pictures
        ),
        memory=np.zeros((2, 0), np.float32),
    )


def offered_for(codec: ObservationCodec, group: SeatGroup) -> dict[str, Any]:
    """The arguments that any user's module may ask for."""
    return {
        "shape": codec.shapes(),
        "observation_space": codec.form.space,
        "action_space": group.action_space,
    }


def require_modest(weights: int, settings: str) -> None:
    """Refuse a network whose `weights` could not even be loaded, before it is built."""
    size = _LOADED_COPIES * FLOAT_BYTES * weights
    advice = f"Lower {settings}, or make the spaces smaller."
    require_memory(Need(f"A network of over {weights:,} weights", size, advice))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generator from which PyTorch's layers draw their weights, then put it back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_module(
    role: str, reference: str, offered: Mapping[str, Any], options: Mapping[str, Any]
) -> nn.Module:
    """The user's module, given its `options` and those of the `offered` arguments it names."""
    make = user_code.find_nearby(reference)
    if isinstance(make, nn.Module) or not callable(make):
        raise UsageError(
            f"`{role}` must name a torch.nn.Module class, or a function that makes a new module, "
            f"not {brief(make)}."
        )
    names = user_code.argument_names(make)
    arguments = {**{name: value for name, value in offered.items() if name in names}, **options}
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        for name in options.keys() - set(names):
            raise unknown(f"name in `{role}_args`:", name, set(names) - set(offered)) from None
        raise UsageError(
            f"Cannot build the {role} {user_code.short_name(reference)}: {error}. It can ask for "
            f"{', '.join(offered)}; give anything else in `{role}_args`."
        ) from None
    if not isinstance(module := make(**arguments), nn.Module):
        raise UsageError(f"The {role} must be a torch.nn.Module, not {brief(module)}.")
    return module.eval()
