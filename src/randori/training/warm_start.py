"""A new run's initial settings, and the agent that it starts from."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from randori.agents.agent import Agent
from randori.agents.multi_policy import policies_in
from randori.algorithms.bc.settings import ImitationSettings
from randori.base import secrets
from randori.base.errors import UsageError, brief
from randori.base.settings import Settings, gather_dotted
from randori.base.types import Array, State
from randori.league.population import WarmStart
from randori.league.settings import LeagueSettings, in_league
from randori.learning.algorithm import OptionalSettings
from randori.learning.factory import OTHER_NETWORK
from randori.registry import league_members
from randori.registry.algorithms import find_algorithm
from randori.registry.players import locate
from randori.toolkit import PolicySettings

EVALUATOR_DEFAULTS = {"eval_steps": 10_000}  # For an evaluator that is given without it.
_MIN_CLONE_STD, _RESET_STD = 0.1, 0.5
_RESET_ENTROPY_BONUS = 0.03, 0.01, 0.0


def settings_class(algorithm: str, league: bool) -> type[Settings]:
    """The class of the settings that a run of `algorithm` has."""
    settings_cls: type[Settings] = find_algorithm(algorithm).settings
    return in_league(settings_cls) if league else settings_cls


def initial_settings(
    algorithm: str,
    settings_cls: type[Settings],
    given: Mapping[str, Any],
    init_agent: Agent | None,
    has_evaluator: bool,
) -> tuple[Settings, frozenset[str]]:
    """What was `given`, over what suits the `init_agent` to start from.

    It also returns the names of the latter settings, which a task's defaults must leave alone.
    """
    _require_no_secret(given)
    league = issubclass(settings_cls, LeagueSettings)
    # A dotted setting changes an entry of a table, so that must be there.
    tables = {"lineages": LeagueSettings.model_fields["lineages"].default} if league else {}
    defaults = dict[str, Any](EVALUATOR_DEFAULTS if has_evaluator else {})
    if init_agent is None:
        return settings_cls.parse({**tables, **defaults, **given}), frozenset(defaults)
    if (
        init_agent.cloned
        and issubclass(settings_cls, PolicySettings)
        and not find_algorithm(algorithm).learns_from_data
    ):
        defaults = (PolicySettings if league else settings_cls).fine_tuning_defaults(defaults)
        if any(each.any() for _, each in _narrow_stds(init_agent.state())):
            defaults["entropy_bonus"] = _RESET_ENTROPY_BONUS
    kept = frozenset({*defaults, *init_agent.default_settings(), "noise_period"})
    return _fitting_agent(settings_cls, tables | defaults, given, init_agent), kept


def start_from(
    init_agent: Agent, name: str | None, settings: Settings, given: Mapping[str, Any]
) -> WarmStart:
    """The `init_agent`, with any optimiser that is kept under its `name`."""
    initial_std = OptionalSettings.of(settings).initial_std if "initial_std" in given else None
    optimiser = {} if name is None else league_members.optimiser(*locate(name))
    weights = init_agent.state(initial_std)
    is_fine_tuning = init_agent.cloned and not isinstance(settings, ImitationSettings)
    if is_fine_tuning and initial_std is None:
        for log_stds, is_narrow in _narrow_stds(weights):
            log_stds[is_narrow] = math.log(_RESET_STD)
    return WarmStart(name or "agent", weights, optimiser)


def _narrow_stds(weights: State) -> Iterator[tuple[Array, Array]]:
    """Each policy's log standard deviations, and which are too small for it to explore.

    The clone of a script is almost deterministic, so a policy gradient would learn nothing.
    """
    for policy in policies_in(weights):
        log_stds = policy.get("weights", {}).get("head.log_stds", np.zeros(0))
        yield log_stds, log_stds < math.log(_MIN_CLONE_STD)


def _require_no_secret(given: Mapping[str, Any]) -> None:
    tables = gather_dotted(given)
    for name in ("encoder_args", "network_args"):
        if secrets.is_masked(secrets.masked(tables.get(name))):
            raise UsageError(
                f"`{name}` holds a secret, and would be stored in the agent. Read it from "
                "os.environ inside your module."
            )


def _fitting_agent(
    settings_cls: type[Settings],
    defaults: Mapping[str, Any],
    given: Mapping[str, Any],
    init_agent: Agent,
) -> Settings:
    """Settings that take the shape of the network, and the like, from `init_agent`."""
    known = settings_cls.model_fields
    if init_agent.fixed_settings().get("activation") == "relu_norm" and "her" not in known:
        raise UsageError(OTHER_NETWORK)
    fixed = {k: v for k, v in init_agent.fixed_settings().items() if k in known}
    defaults = {
        **defaults,
        **{k: v for k, v in init_agent.default_settings().items() if k in known},
    }
    own, settings = (settings_cls.parse({**defaults, **fixed, **more}) for more in ({}, given))
    for name in own.fixed_differences(settings, moved_code=True):
        if name in fixed:
            raise UsageError(
                f"The agent to start from has `{name}` = {brief(own.plain()[name])}, and that "
                "cannot change. Leave the setting out."
            )
    return settings
