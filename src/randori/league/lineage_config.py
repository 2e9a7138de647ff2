"""Each lineage's table, checked and laid over the league's settings."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from randori.base.errors import UsageError, brief, error_context, unknown
from randori.base.foreign_names import unknown_setting
from randori.base.setting_types import NotNegative, Share, Whole
from randori.base.settings import Checked, Settings, validated
from randori.base.types import State
from randori.league import mutation
from randori.league.matchmaking import MAIN, find_rule, live_mains
from randori.league.roles import ROLES
from randori.league.settings import OWN, LeagueSettings
from randori.learning.algorithm import OptionalSettings

_RESERVED = BEST, NASH = "best", "nash"  # After RUN#.
_POOL_RULES = "latest", "last", "hard", "even", "capped", "closest", "nash", "forgotten", "threats"


class LineageOptions(Checked):
    """What a lineage's table holds besides settings."""

    role: str
    share: NotNegative
    opponents: dict[str, NotNegative]
    reset_chance: Share
    side: Annotated[Whole, Field(ge=0)] | None = None  # The only one that it learns, if any.


@dataclass(frozen=True)
class LineageConfig:
    """The options and settings of one lineage."""

    options: LineageOptions
    settings: LeagueSettings

    def require_mutable(self) -> None:
        """Refuse a `mutate` that its settings do not suit. Those must have the task's defaults."""
        mutable = [key for key in _settable(self.settings) if key not in OWN]
        mutation.require_bounds(self.settings, mutable)


def lineage_configs(league: LeagueSettings) -> dict[str, LineageConfig]:
    """Each lineage's config by name. Raises `UsageError` unless they could make a league."""
    if OptionalSettings.of(league).seats is not None:
        raise UsageError("Every lineage plays every side, so leave `seats` out. Teams are `sides`.")
    _require_names([*league.lineages, *league.outsiders])
    configs = {}
    for name, table in league.lineages.items():
        with error_context(f"The lineage {name}"):
            configs[name] = _lineage_config(name, table, league)
    if not any(each.options.share for each in configs.values()):
        raise UsageError("No lineage would learn. Give one a `share` above 0.")
    mains = [name for name, each in configs.items() if each.options.role == MAIN]
    for name, each in configs.items():
        with error_context(f"The lineage {name}"):
            _require_opponents(each.options, mains, league)
    return configs


def lead_of(configs: Mapping[str, LineageConfig]) -> str:
    """The lineage whose agent is the run's: the first main, if there is one."""
    return min(configs, key=lambda name: configs[name].options.role != MAIN)


def _lineage_config(name: str, table: State, league: LeagueSettings) -> LineageConfig:
    if "role" not in table and name not in ROLES:
        raise UsageError(f"It needs a `role`, which is one of: {', '.join(ROLES)}.")
    if not isinstance(role := table.get("role", name), str) or role not in ROLES:
        raise unknown("role", role, ROLES)
    given = {key: value for key, value in table.items() if key in LineageOptions.model_fields}
    defaults = {key: value for key, value in ROLES[role]._asdict().items() if key != "targets"}
    options = validated(LineageOptions, defaults | given | {"role": role}, "entry")
    own = {key: value for key, value in table.items() if key not in given}
    known, settable = type(league).model_fields, _settable(league)
    for key in (key.partition(".")[0] for key in own):
        if key not in known:
            raise unknown_setting(key, [*LineageOptions.model_fields, *settable])
        if key not in settable:
            raise UsageError(f"`{key}` is the same for every lineage. Set it at the top level.")
    settings = league.revised({"freeze_steps": league.min_freeze_steps} | own)
    if role != MAIN and league.freeze_steps is None and "freeze_steps" not in own:
        # Even an idle exploiter must be frozen, and so start again, a few times in a run.
        shorter = math.ceil(league.min_freeze_steps * settings.idle_share)
        settings = settings.revised({"freeze_steps": shorter})
    if role != MAIN and "schedule_steps" not in own:
        settings = settings.revised({"schedule_steps": 2 * settings.min_freeze_steps})
    return LineageConfig(options, settings)


def _settable(league: LeagueSettings) -> list[str]:
    common = {*Settings.model_fields, *OWN, *league.fixed} - set(league.by_lineage)
    return [name for name in type(league).model_fields if name not in common]


def _require_names(names: list[str]) -> None:
    folded = [name.lower() for name in names]  # As some file systems have them.
    for name in names:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,39}", name):
            raise UsageError(
                f"{brief(name)} cannot name a lineage or an outsider. Use up to 40 letters, digits "
                "and underscores, beginning with a letter."
            )
        if name.lower() in _RESERVED or folded.count(name.lower()) > 1:
            raise UsageError(f"The name {name!r} is taken. Give the lineage or outsider another.")


def _require_opponents(
    options: LineageOptions, mains: Collection[str], league: LeagueSettings
) -> None:
    rules = [name for name, share in options.opponents.items() if share]
    if not rules:
        raise UsageError("Its `opponents` must give some rule a share above 0.")
    if not mains and (ROLES[options.role].targets is live_mains or "mains" in rules):
        raise UsageError(
            "It has no possible opponent, since no lineage has the role main. Add one."
        )
    if not (mains or league.outsiders) and all(r.partition(":")[0] in _POOL_RULES for r in rules):
        raise UsageError(
            "It has no possible opponent, since the pool would begin empty. Add a main lineage, or "
            "`outsiders`."
        )
    for rule in rules:
        find_rule(rule)
        if rule.startswith("fixed:"):
            name = rule.removeprefix("fixed:")
            known = [*league.lineages, *league.outsiders]
            if re.sub("-[0-9]+$", "", name) not in league.lineages and name not in known:
                advice = f"Add it to `outsiders`, or choose from: {', '.join(known)}."
                raise unknown("fixed opponent", name, known, advice)
