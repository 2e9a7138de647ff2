"""The settings that fix a network's architecture, and the functions that build it.

A network is an encoder (`build_encoder`), a torso (`randori.nets.actor_critic.build_tower`) and a
head (a `Distribution`). `build_network` joins them into the standard actor-critic. A learner that
needs another shape, such as Q(s, a), builds the parts itself.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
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
    """A network's architecture. Each field is the setting of the same name."""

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

    @property
    def core(self) -> tuple[str, int] | None:
        """The kind and the size of its recurrent layer, if it has one."""
        return None if self.memory == "none" else (self.memory, self.memory_size)


def build_network(
    config: NetworkConfig,
    codec: ObservationCodec,
    seat_features: int,
    head: ActionDistribution,
    offered: Mapping[str, Any],
) -> Network:
    """The actor-critic that reads `codec`'s features, followed by `seat_features` more.

    A user's class is given those of the `offered` arguments that it names.
    """
    if config.network is not None:
        return _custom_network(config.network, config, codec, seat_features, head, offered)
    encoder, features = torso_input(config, codec, seat_features, offered, head.size)
    return ActorCritic(
        features,
        head,
        config.hidden,
        config.activation,
        config.shared_network,
        config.core,
        encoder,
    )


def torso_input(
    config: NetworkConfig,
    codec: ObservationCodec,
    seat_features: int,
    offered: Mapping[str, Any],
    outputs: int,
) -> tuple[Encoder | None, int]:
    """Any encoder, and how many features the torso reads. A torso too large to load is refused."""
    encoder = build_encoder(config, codec, seat_features, offered)
    features = codec.features + seat_features if encoder is None else encoder.features
    widths = [features, *config.hidden, outputs]
    weights = int(np.dot(widths[:-1], widths[1:]))
    if config.core is not None:
        weights += 4 * features * config.memory_size
    require_network_fits(weights, "`hidden` or `memory_size`")
    return encoder, features


def build_encoder(
    config: NetworkConfig, codec: ObservationCodec, seat_features: int, offered: Mapping[str, Any]
) -> Encoder | None:
    """The user's encoder, or convolutions for any images, or None if the features are flat."""
    features = codec.features + seat_features
    if config.encoder is not None:
        module = build_module("encoder", config.encoder, offered, config.encoder_args)
        return CustomEncoder(module, codec.arrange, seat_features, example_inputs(codec, features))
    return Convolutions(features, codec.image_specs) if codec.image_specs else None


def _custom_network(
    reference: str,
    config: NetworkConfig,
    codec: ObservationCodec,
    seat_features: int,
    head: ActionDistribution,
    offered: Mapping[str, Any],
) -> Network:
    offered = {**offered, "outputs": head.size}
    module = build_module("network", reference, offered, config.network_args)
    network = CustomNetwork(module, codec.arrange, seat_features, head)
    example = example_inputs(codec, codec.features + seat_features)
    memory = np.zeros((len(example), network.memory_size), np.float32)
    network.infer_policy(replace(example, memory=memory))  # This checks the outputs' shapes.
    return network


def example_inputs(codec: ObservationCodec, features: int) -> Inputs:
    """Inputs of two rows of zeros, on which to try a network."""
    return Inputs(
        features=np.zeros((2, features), np.float32),
        images=tuple(
            np.zeros((2, p.height, p.width, p.channels), np.uint8) for p in codec.image_specs
        ),
        memory=np.zeros((2, 0), np.float32),
    )


def module_arguments(codec: ObservationCodec, group: SeatGroup) -> dict[str, Any]:
    """The arguments that any user's module may ask for, by name."""
    return {
        "shape": codec.shapes(),
        "observation_space": codec.form.space,
        "action_space": group.action_space,
    }


def require_network_fits(weights: int, settings: str) -> None:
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
    """The user's module, given its `options` and those of the `offered` arguments it names.

    It stays in evaluation mode: with dropout or batch statistics, learning would not see the policy
    that acted.
    """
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
    module = make(**arguments)
    if not isinstance(module, nn.Module):
        raise UsageError(f"The {role} must be a torch.nn.Module, not {brief(module)}.")
    return module.eval()
