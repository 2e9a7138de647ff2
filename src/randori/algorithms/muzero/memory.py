"""Estimates of the memory that a run of MuZero or AlphaZero needs."""

import math
from typing import TYPE_CHECKING

from randori.agents.muzero_model import FlatActionSpace
from randori.agents.preprocessing import FramePreprocessor
from randori.base.memory import FLOAT_BYTES, Need
from randori.envs.env import EnvSpec
from randori.envs.space_spec import SpaceSpec
from randori.learning import memory_estimates
from randori.nets.chance_codes import HIDDEN_WIDTH, MAX_RANK
from randori.nets.muzero import MAX_KEPT_FEATURES
from randori.search.tree import Tree

if TYPE_CHECKING:
    from randori.algorithms.muzero.settings import SearchSettings


def search_memory_needs(settings: "SearchSettings", layout: EnvSpec) -> list[Need]:
    """As `Settings.memory_needs`."""
    group = layout.groups[0]
    design = settings.design()
    unroll = getattr(settings, "unroll", 0)
    moves = FlatActionSpace(group.actions).count
    obs_spec = FramePreprocessor(
        group.observations, design.frames, design.image_size, design.greyscale
    ).form
    network, state = _network_size(settings, obs_spec, moves, layout.seats)
    if codes := design.chance_codes:
        heads = codes * (min(state, MAX_RANK) + layout.seats * (settings.bins + 2))
        network = network.plus(memory_estimates.mlp_size(2 * state + moves, [HIDDEN_WIDTH], heads))
        # Every code's state is made in training.
        network = network.plus(memory_estimates.mlp_size(0, [codes * state], 0))
    row = obs_spec.bytes + (FLOAT_BYTES + 1) * moves  # With the search's policy, and a mask.
    held_rows = settings.envs * (settings.sequence + unroll + settings.td_steps + settings.rollout)
    simulations = max(settings.simulations, settings.play_simulations or 0)
    tree = (simulations + 1) * (Tree.node_bytes(moves, layout.seats) + FLOAT_BYTES * state)
    widths = "`hidden`" if settings.architecture == "mlp" else "`channels` or `blocks`"
    copies = memory_estimates.TRAINED_COPIES + 4  # The target network's too.
    return [
        memory_estimates.weights_need("a network", network.weights, widths, copies),
        memory_estimates.minibatch_need(
            settings.minibatch * (unroll + 1), network.gradient_bytes + 2 * row
        ),
        Need(
            "The episodes in progress",
            2 * held_rows * row,
            "Lower `envs`, `sequence` or `rollout`.",
        ),
        # Large trees grow one at a time on each of two threads.
        Need(f"A search of {simulations:,} simulations", 2 * tree, "Ask for fewer."),
        memory_estimates.replay_need(settings.replay_megabytes),
    ]


def _network_size(
    settings: "SearchSettings", obs_spec: SpaceSpec, moves: int, seats: int
) -> tuple[memory_estimates.NetworkSize, int]:
    """The network's size, and its hidden state's. A user's module counts only by outputs."""
    outputs = moves + 2 * seats * settings.bins
    if settings.network:
        return memory_estimates.mlp_size(128, (), outputs), 0
    if settings.architecture == "resnet":
        state = settings.channels * min(math.prod(obs_spec.leaves[0].shape[-2:]), 400)
        layers = 2 * settings.blocks * (3 if settings.dynamics else 2)
        maps = memory_estimates.mlp_size(0, [state] * layers, 0)
        head_inputs = moves + (2 * state if settings.dynamics else 0)
        heads = memory_estimates.mlp_size(head_inputs, [128], outputs)
        return maps._replace(weights=layers * 9 * settings.channels**2).plus(heads), state
    size, features = memory_estimates.encoder_size(obs_spec)
    features += (settings.design().frames - 1) * moves
    state = settings.latent + (
        features if features <= MAX_KEPT_FEATURES or not settings.latent else 0
    )
    size = size.plus(memory_estimates.mlp_size(state, settings.hidden, outputs))
    if settings.latent:
        size = size.plus(
            memory_estimates.mlp_size(features, settings.dynamics_hidden[:1], settings.latent)
        )
    if settings.dynamics:
        size = size.plus(memory_estimates.mlp_size(state, (), state))
        size = size.plus(memory_estimates.mlp_size(state + moves, settings.dynamics_hidden, state))
    return size, state
