"""The two ways to serve: a player as it is, and an agent that learns."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.base.errors import whole_number
from randori.base.types import State
from randori.learning.factory import threads_for
from randori.maths.rng import MAX_SEED
from randori.serving.agent_loader import AgentLoader
from randori.serving.limits import ServerLimits
from randori.serving.online_training import ServedTrainer
from randori.serving.policy_server import PolicyServer
from randori.serving.server import Server
from randori.training.limits import Limits


def serve_player(
    server: Server, lender: AgentLoader, limits: ServerLimits, seed: int, follow: bool
) -> None:
    """Until a signal."""
    policy_server = PolicyServer(
        lender.named_player, lender.groups, limits, whole_number("seed", seed, 0, MAX_SEED)
    )
    policy_server.news = lender.news()
    _choose_threads(lender.named_player.player)
    server.run(policy_server, functools.partial(lender.follow, policy_server) if follow else None)


def serve_learner(
    server: Server,
    trainer: ServedTrainer,
    limits: ServerLimits,
    until: Limits,
    show: Callable[[State], object],
) -> None:
    """Until a signal, or until learning fails."""
    trainer.require_room(limits.queued_steps)
    trainer.save()  # So that the run can be loaded from the start.
    agent, inbox = trainer.agent, trainer.inbox
    groups = [policy.group for policy in policies_of(agent)]
    policy_server = PolicyServer(
        NamedPlayer("agent", agent), groups, limits, inbox.seeds.next(0), inbox
    )
    policy_server.news = trainer.news()
    _choose_threads(agent)
    server.run(
        policy_server, functools.partial(trainer.learn_from, policy_server, until, show), inbox.shut
    )


def _choose_threads(player: Any) -> None:
    """Clients often share the machine, and a thread that must wait for a core slows the rest."""
    if all(threads_for(policy) == 1 for policy in policies_of(player)):
        torch.set_num_threads(1)
