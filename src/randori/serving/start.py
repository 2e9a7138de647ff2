"""The two modes of `randori serve`: a fixed player, and an agent that learns from its clients."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.base.errors import whole_number
from randori.base.types import State
from randori.learning.factory import torch_threads_for
from randori.maths.rng import MAX_SEED
from randori.serving.agent_loader import AgentLoader
from randori.serving.limits import ServerLimits
from randori.serving.online_training import ServedTrainer
from randori.serving.policy_server import PolicyServer
from randori.serving.server import Server
from randori.training.limits import Limits


def serve_player(
    server: Server, loader: AgentLoader, limits: ServerLimits, seed: int, follow: bool
) -> None:
    """Serve the loader's player until a signal. With `follow`, serve each new checkpoint."""
    policy_server = PolicyServer(
        loader.named_player, loader.groups, limits, whole_number("seed", seed, 0, MAX_SEED)
    )
    policy_server.status = loader.status()
    _choose_threads(loader.named_player.player)
    server.run(policy_server, functools.partial(loader.follow, policy_server) if follow else None)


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
    server.run(
        policy_server,
        functools.partial(trainer.learn_from, policy_server, training_limits, show),
        source.shut,
    )


def _choose_threads(player: Any) -> None:
    """Clients often share the machine, and a thread that must wait for a core slows the rest."""
    if all(torch_threads_for(policy) == 1 for policy in policies_of(player)):
        torch.set_num_threads(1)
