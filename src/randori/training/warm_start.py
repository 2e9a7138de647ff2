"""A new run's first settings, and the agent that it starts from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from randori.agents.agent import Agent
from randori.agents.multi_policy import MultiPolicyAgent
from randori.algorithms.bc import BC
from randori.base import secrets
from randori.base.errors import UsageError, brief
from randori.base.settings import Settings, gather_dotted
from randori.league.population import WarmStart
from randori.league.settings import LeagueSettings, in_league
from randori.registry import league_members
from randori.registry.algorithms import find_algorithm
from randori.registry.players import locate
from randori.toolkit import PolicySettings

EVALUATING = {"eval_steps": 10_000}  # For an evaluator that comes without that setting.


def settings_kind(algorithm: str, league: bool) -> type[Settings]:
    """The settings that a run of `algorithm` has."""
    kind: type[Settings] = find_algorithm(algorithm).settings
    return in_league(kind) if league else kind


def first_settings(
    kind: type[Settings],
    tuned: Mapping[str, Any],
    given: Mapping[str, Any],
    first: Agent | None,
    has_evaluator: bool,
) -> Settings:
    """What was `given`, over the `tuned` preset. `first` is any agent to start from."""
    _require_no_secret(given)
    league = issubclass(kind, LeagueSettings)
    # A dotted setting changes an entry of a table, so that must be there.
    tables = {"lineages": LeagueSettings.model_fields["lineages"].default} if league else {}
    preset = tables | dict(tuned) | (EVALUATING if has_evaluator else {})
    if first is None:
        return kind.parse({**preset, **given})
    if first.cloned and issubclass(kind, PolicySettings) and kind is not BC.settings:
        preset = (PolicySettings if league else kind).after_a_clone(preset)
    return _in_form_of(kind, preset, given, first)


def start_from(
    first: Agent, name: str | None, settings: Settings, given: Mapping[str, Any]
) -> WarmStart:
    """The agent `first`, with any optimiser that is kept under its `name`."""
    spread = getattr(settings, "initial_std", None) if "initial_std" in given else None
    optimiser = {} if name is None else league_members.optimiser(*locate(name))
    return WarmStart(name or "agent", first.state(spread), optimiser)


def _require_no_secret(given: Mapping[str, Any]) -> None:
    tables = gather_dotted(given)
    for name in ("encoder_args", "network_args"):
        if secrets.is_masked(secrets.masked(tables.get(name))):
            raise UsageError(
                f"`{name}` holds a secret, and would be stored in the agent. Read it from "
                "os.environ inside your module."
            )


def _in_form_of(
    kind: type[Settings], preset: Mapping[str, Any], given: Mapping[str, Any], first: Agent
) -> Settings:
    """Settings in which those that shape the agent `first` are its own."""
    form = {k: v for k, v in dataclasses.asdict(first.design).items() if k in kind.model_fields}
    if (
        isinstance(first, MultiPolicyAgent)
        and "policies" in kind.model_fields
        and first.is_separate
    ):
        preset = {**preset, "policies": "separate"}
    own, settings = (kind.parse({**preset, **form, **more}) for more in ({}, given))
    for name in own.differences_in_form(settings, moved_code=True):
        if name in form:
            raise UsageError(
                f"The agent to start from has `{name}` = {brief(own.plain()[name])}, and that "
                "cannot change. Leave the setting out."
            )
    return settings
