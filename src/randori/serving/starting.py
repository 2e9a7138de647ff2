"""The two ways to serve: a player as it is, and an agent that learns."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from randori.base.errors import whole_number
from randori.base.types import State
from randori.maths.streams import MOST_SEED
from randori.players.player import Entrant
from randori.players.squad import policies_of
from randori.serving.desk import Desk
from randori.serving.learning import ServedTrainer
from randori.serving.lending import Lender
from randori.serving.limits import ServerLimits
from randori.serving.server import Server
from randori.toolkit.agents import threads_for
from randori.training.limits import Limits


def serve_player(
    server: Server, lender: Lender, limits: ServerLimits, seed: int, follow: bool
) -> None:
    """Until a signal."""
    desk = Desk(lender.entrant, lender.groups, limits, whole_number("seed", seed, 0, MOST_SEED))
    desk.news = lender.news()
    _choose_threads(lender.entrant.player)
    server.run(desk, functools.partial(lender.follow, desk) if follow else None)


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
    desk = Desk(Entrant("agent", agent), groups, limits, inbox.seeds.next(0), inbox)
    desk.news = trainer.news()
    _choose_threads(agent)
    server.run(desk, functools.partial(trainer.learn_from, desk, until, show), inbox.shut)


def _choose_threads(player: Any) -> None:
    """Clients often share the machine, and a thread that must wait for a core slows the rest."""
    if all(threads_for(policy) == 1 for policy in policies_of(player)):
        torch.set_num_threads(1)
