"""Makes the policies that a run's settings call for: to learn with, and to play with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from torch import nn

from randori.agents import mixture, search_agent
from randori.agents.multi_policy import policies_in
from randori.agents.policy import Policy, require_alike
from randori.agents.policy_agent import PolicyAgent
from randori.agents.saving import group_of
from randori.base.errors import UsageError
from randori.base.types import State
from randori.collect.actor import Context, PolicyActor, TrajectoryWriter, require_opponent
from randori.collect.lineups import sides
from randori.envs.env import Env, EnvSpec, SeatGroup
from randori.envs.teams import teamed
from randori.learning.settings import AgentSettings
from randori.maths.rng import Purpose, derive
from randori.nets.mlp import MLP
from randori.nets.recurrent import Recurrent

_MAX_POLICIES = 100

Kind = TypeVar("Kind", bound=PolicyAgent)


def policy_groups(layout: EnvSpec, settings: AgentSettings) -> list[SeatGroup]:
    """The seats and spaces of each policy that is to be trained."""
    wanted = (
        np.ones(layout.seats, bool) if settings.seats is None else sides(layout, settings.seats)[0]
    )
    if settings.policies == "shared":
        groups = [group for group in layout.groups if wanted[list(group.seats)].any()]
    else:
        groups = [replace(layout.group_of(s), seats=(s,)) for s in np.flatnonzero(wanted).tolist()]
    if len(groups) > _MAX_POLICIES:
        raise UsageError(
            f"That makes {len(groups)} policies, and the limit is {_MAX_POLICIES}. Share them."
        )
    return groups


def init_agent(
    kind: type[Kind], layout: EnvSpec, group: SeatGroup, settings: AgentSettings, seed: int
) -> Kind:
    """A policy for `group` with its first weights."""
    agent, own = kind(group, settings.design()), derive(seed, Purpose.NETWORK)
    agent.teams = layout.teams
    if agent.design.code is not None:
        # Every copy of a user's module is built from one seed, so that they agree even in what
        # they do not save. Only what they do save can follow the run's seed.
        agent.network.load_state_dict(kind(group, agent.design, own).network.state_dict())
    agent.network.initialise(np.random.default_rng(own))
    return agent


def restore_policies(agents: Sequence[PolicyAgent], weights: State) -> list[State]:
    """Give each of `agents` its own policy in `weights`, and return those."""
    saved = saved_policies(weights, [agent.group.seats for agent in agents])
    for agent, own in zip(agents, saved, strict=True):
        if own["kind"] != agent.kind:
            raise UsageError(
                "An agent of action values and one of probabilities cannot start each other's "
                "runs. Give one from the same algorithm."
            )
        require_alike(group_of(own), agent.group)
        agent.restore(own)
    return saved


def saved_policies(weights: State, wanted: Sequence[tuple[int, ...]]) -> list[State]:
    """The policies in `weights` that are for just the `wanted` seats."""
    if weights["kind"] == search_agent.KIND:
        raise UsageError("An agent that searches can start only a run of its own algorithm.")
    if weights["kind"] == mixture.KIND:
        raise UsageError("A mixture is several agents, so cannot start a run. Give one member.")
    saved = {tuple(policy["seats"]): policy for policy in policies_in(weights)}
    if not saved.keys() >= set(wanted):
        raise UsageError(
            f"The agent has policies for the seats {[*map(list, saved)]}, and this run needs them "
            f"for {[*map(list, wanted)]}. Use the game and the `policies` that it was trained with."
        )
    return [saved[seats] for seats in wanted]


def allow_fusing(module: nn.Module, allowed: bool) -> None:
    """Say whether the parts of `module` may run on the compiled kernels."""
    for part in module.modules():
        if isinstance(part, MLP | Recurrent):
            part.allow_fusing = allowed


def threads_for(agent: PolicyAgent) -> int | None:
    """As in `Learner`. A second gains a small network little, and costs much if a core is busy."""
    weights = sum(parameter.numel() for parameter in agent.network.parameters())
    pixels = sum(each.height * each.width for each in agent.observations.pictures)
    return 1 if agent.network.fused or (weights <= 400_000 and pixels <= 1024) else None


def actor_for(
    kind: type[PolicyAgent],
    env: Env,
    settings: AgentSettings,
    context: Context,
    writer: Callable[[EnvSpec, Sequence[Policy]], TrajectoryWriter],
) -> PolicyActor:
    """An actor that plays on the CPU. Its `scribe` is made from the teams and the policies."""
    require_opponent(settings.seats, context)
    layout, design = teamed(env.layout, settings.teams), settings.design()
    policies: list[Policy] = []
    for number, group in enumerate(policy_groups(layout, settings)):
        if context.inference is None:
            policies.append(agent := kind(group, design))
            allow_fusing(agent.network, settings.fused)
        else:
            policies.append(context.inference.policy((None, number), group, design))
    return PolicyActor(
        *(env, layout, policies, writer(layout, policies), settings.rollout, context),
        seats=settings.seats,
        opening=settings.opening,
        reward_weights=settings.reward_weights,
    )
