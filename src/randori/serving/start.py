"""The two modes of `randori serve`: a fixed player, and an agent that learns from its clients."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from randori.agents.agent import Agent
from randori.agents.multi_policy import policies_of
from randori.agents.player import ActInput, NamedPlayer
from randori.base.errors import whole_number
from randori.base.types import State
from randori.learning.factory import torch_threads_for
from randori.maths.rng import MAX_SEED, spawn
from randori.players.scripts import RandomPlayer
from randori.serving.agent_loader import AgentLoader
from randori.serving.app import build_app
from randori.serving.limits import ServerLimits
from randori.serving.moves import MoveService
from randori.serving.online_training import ServedTrainer
from randori.serving.policy_server import PolicyServer
from randori.serving.server import Server
from randori.training.limits import Limits

log = logging.getLogger(__name__)


def serve_player(
    server: Server, loader: AgentLoader, limits: ServerLimits, seed: int, follow: bool
) -> None:
    """Serve the loader's player until a signal. With `follow`, serve each new checkpoint."""
    policy_server = PolicyServer(
        loader.named_player, loader.groups, limits, whole_number("seed", seed, 0, MAX_SEED)
    )
    policy_server.status = loader.status()
    _choose_threads(loader.named_player.player)
    moves = None
    if loader.envs:
        moves = MoveService(loader.envs, lambda: loader.player_spec, loader.greedy, seed)
    elif getattr(loader.named_player.player, "searches_real_rules", False):
        log.warning("This agent needs the game's rules to search. Give --env, and use /v1/move.")
    named = loader.named_player
    if getattr(named.player, "samples_actions", False) and not named.greedy:
        log.warning("The agent samples its actions. With --greedy it would take its best.")
    elif isinstance(named.player, Agent):
        log.warning("The agent takes its best action, and does not sample.")
    following = functools.partial(loader.follow, policy_server) if follow else None
    _run(server, policy_server, moves, following)


def serve_learner(
    server: Server,
    trainer: ServedTrainer,
    limits: ServerLimits,
    training_limits: Limits,
    show: Callable[[State], object],
) -> None:
    """Serve and train the trainer's agent, until a signal or a failure of the learner."""
    trainer.require_room(limits.queued_steps)
    trainer.save()  # So that the run can be loaded from the start.
    agent = trainer.agent
    source = trainer.external_source
    groups = [policy.group for policy in policies_of(agent)]
    policy_server = PolicyServer(
        NamedPlayer("agent", agent), groups, limits, source.seeds.next(0).seed, source
    )
    policy_server.status = trainer.status()
    _choose_threads(agent)
    _run(
        server,
        policy_server,
        None,
        functools.partial(trainer.learn_from, policy_server, training_limits, show),
        source.shut,
    )


def _choose_threads(player: Any) -> None:
    """Clients often share the machine, and a thread that must wait for a core slows the rest."""
    if all(torch_threads_for(policy) == 1 for policy in policies_of(player)):
        torch.set_num_threads(1)


def _run(
    server: Server,
    policy_server: PolicyServer,
    moves: MoveService | None,
    background: Callable[[threading.Event], object] | None,
    interrupt_background: Callable[[], object] | None = None,
) -> None:
    _warm_up(policy_server)
    server.run(
        build_app(policy_server, server.has_token, moves),
        f"Serving at {server.url}. Its routes are described at {server.url}/docs.",
        policy_server=policy_server,
        background=background,
        interrupt_background=interrupt_background,
    )


def _warm_up(policy_server: PolicyServer) -> None:
    """Load the kernels now, and not while the first client waits."""
    player = policy_server.named_player.player
    if not isinstance(player, Agent | RandomPlayer):
        return
    if isinstance(player, Agent) and player.searches_real_rules:
        player = player.with_simulations(0)  # It would warn that it has no rules to search.
    for codec in policy_server.codecs:
        group = codec.group
        obs = group.observations.zeros(1)
        for leaf, part in zip(
            group.observations.leaves, group.observations.parts(obs), strict=True
        ):
            part[...] = leaf.starts
        copies = np.zeros(1, np.int64)
        seats = copies + group.seats[0]
        masks = np.ones((1, group.actions.edges[-1]), bool) if group.masked else None
        memory = np.zeros((1, player.memory_size), np.float32)
        player.choose(ActInput(group, copies, seats, obs, masks, memory, spawn(0, 1), False))
