"""The settings of a league. They lie beside those of its algorithm, in one namespace."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import BeforeValidator, Field, create_model

from randori.base import user_code
from randori.base.conditions import Condition, condition
from randori.base.errors import UsageError, brief
from randori.base.plain import plain
from randori.base.setting_types import (
    ANY_CASE,
    OR_NONE,
    CountOrNone,
    Number,
    Share,
    Whole,
    as_reference,
    split,
)
from randori.base.settings import Settings
from randori.base.types import State
from randori.league.matchmaking import is_users_rule
from randori.league.roles import ROLES

_MAX_LINEAGES = _MAX_OUTSIDERS = 64


def name_for(player: str) -> str:
    """A name for an outsider that was given none."""
    last = user_code.short_name(player) if user_code.is_reference(player) else player
    last = re.split(r"[/\\]", last.rstrip("/\\"))[-1]
    name = re.sub("[^A-Za-z0-9]+", "_", last).strip("_")[:28]
    return name if name[:1].isalpha() else f"run_{name}"


def _by_name(players: Any) -> Any:
    if isinstance(players, Mapping):
        return players
    listed = [] if players in (None, "none") else split(players)
    if not all(isinstance(player, str) for player in listed):
        raise ValueError("it must list players by their names")
    if len(named := {name_for(each.strip()): each.strip() for each in listed}) < len(listed):
        raise ValueError('two of them would share a name, so give a table of name = "player"')
    return named


def _tables(lineages: Any) -> Any:
    """With dotted keys put in place, and the user's rules named so that any process finds them."""
    if isinstance(lineages, str | list | tuple):
        lineages = {name: {} for name in split(lineages)}
    if not isinstance(lineages, Mapping):
        raise ValueError("it must be a table of tables")
    tables: dict[str, Any] = {}
    for key, value in sorted(lineages.items(), key=lambda item: "." in str(item[0])):
        name, _, rest = str(key).partition(".")
        if not isinstance(part := {rest: value} if rest else value, Mapping):
            raise ValueError(f"the lineage {name!r} must be a table")
        tables[name] = {**tables.get(name, {}), **part}
    for table in tables.values():
        if dotted := [key for key in table if str(key).startswith("opponents.")]:
            raise ValueError(f"`{dotted[0]}` must be given as a whole table of `opponents`")
        if (rules := table.get("opponents")) is not None:
            shares = rules if isinstance(rules, Mapping) else dict.fromkeys(split(rules), 1)
            table["opponents"] = {_rule_name(rule): share for rule, share in shares.items()}
    return plain(tables, "It")


def _rule_name(rule: Any) -> Any:
    return rule if isinstance(rule, str) and not is_users_rule(rule) else as_reference(rule)


_Sides = Annotated[tuple[tuple[Whole, ...], tuple[Whole, ...]] | None, OR_NONE]


class LeagueSettings(Settings):
    """A league's settings. Those in `by_lineage` may be given again in a lineage's table."""

    algorithm_kind: ClassVar[type[Settings]]
    by_lineage: ClassVar[tuple[str, ...]] = (
        *("freeze_steps", "freeze_win_rate", "reset_to", "turn_steps", "turn_opponents"),
        *("forgetting", "mutate", "mutation_chance", "mutation_warmup", "keep_optimiser"),
        *("rollout", "batch", "schedule_steps", "reward_weights"),
    )
    conditions: ClassVar[tuple[Condition, ...]] = (
        condition("reset_to", "a lineage with a `reset_chance` above 0", lambda _, run: run.resets),
        condition("mutation_chance mutation_warmup", "`mutate`", lambda s, _: s.mutate),
        condition(
            "mutation_warmup", "an algorithm with `warmup_steps`", lambda s, _: s.can_warm_up
        ),
    )

    lineages: Annotated[
        dict[str, dict[str, Any]],
        Field(min_length=1, max_length=_MAX_LINEAGES),
        BeforeValidator(_tables),
    ] = Field({role: {} for role in ROLES}, description="A table for each lineage, by its name.")
    outsiders: Annotated[
        dict[str, str], Field(max_length=_MAX_OUTSIDERS), BeforeValidator(_by_name)
    ] = Field({}, description="Players to put in the pool: a list, or a table by name.")
    sides: _Sides = Field(
        None, description="The seats of each side; none for the two teams or seats."
    )
    freeze_steps: CountOrNone = Field(
        None, description="A lineage's least steps between freezes; none for schedule_steps / 40."
    )
    freeze_win_rate: Share = Field(
        0.7, description="Against all of its targets, for a freeze before twice those steps."
    )
    reset_to: Annotated[Literal["start", "main"], ANY_CASE] = Field(
        "start", description="Reset a lineage to the start, or to the main agent as it then is."
    )
    turn_steps: CountOrNone = Field(
        None, description="Least steps in a lineage's turn; none for freeze_steps / 4, up to 8,192."
    )
    turn_opponents: Whole = Field(
        8, ge=1, le=64, description="Most opponents that one turn's new games draw from."
    )
    forgetting: Annotated[Share, Field(lt=1)] = Field(
        0.1, description="Share of a lineage's record that is forgotten in each of its turns."
    )
    win_rate: Annotated[Literal["returns", "outcomes"], ANY_CASE] = Field(
        "returns", description="From returns, or from outcomes whatever their stakes."
    )
    spare_share: Annotated[Share, Field(le=0.9)] = Field(
        0.05, description="Share of all steps that goes to matches between members."
    )
    rated: Whole = Field(32, ge=2, le=200, description="Most members that are rated at once.")
    mutate: dict[str, tuple[Number, Number]] = Field(
        {}, description="The least and most value of each setting that may mutate."
    )
    mutation_chance: Share = Field(0.5, description="That each of them does, after a freeze.")
    mutation_warmup: Share = Field(
        0.1, description="Share of `freeze_steps` in which only the value then learns."
    )
    keep_optimiser: bool = Field(False, description="Store its optimiser with each member.")

    @property
    def min_freeze_steps(self) -> int:
        """`freeze_steps`, or what stands for it."""
        return self.freeze_steps or max(self.schedule_steps // 40, 1)

    @property
    def min_turn_steps(self) -> int:
        """`turn_steps`, likewise."""
        return self.turn_steps or min(-(-self.min_freeze_steps // 4), 8192)

    @property
    def can_warm_up(self) -> bool:
        """Whether its algorithm can have the value learn alone."""
        return "warmup_steps" in type(self).model_fields

    def of_algorithm(self, **changes: Any) -> Settings:
        """The settings that are its algorithm's own, with any `changes`."""
        return self.algorithm_kind.parse(for_algorithm(self.plain()) | changes)

    @classmethod
    def itemised(cls, changes: Mapping[str, Any]) -> State:
        """A change to some lineages leaves the rest alone."""
        items = {}
        for name, value in changes.items():
            if name != "lineages":
                items[name] = value
                continue
            try:
                tables = _tables(value)
            except ValueError as error:
                raise UsageError(f"`lineages` cannot be {brief(value)}: {error}.") from None
            for lineage, table in tables.items():
                entries = table or {"role": lineage}
                items |= {f"lineages.{lineage}.{key}": entry for key, entry in entries.items()}
        return items


OWN = tuple(name for name in LeagueSettings.model_fields if name not in Settings.model_fields)


@functools.cache
def in_league(kind: type[Settings]) -> type[LeagueSettings]:
    """An algorithm's settings with a league's."""
    if shared := set(OWN) & set(kind.model_fields):
        raise UsageError(f"The algorithm's setting `{min(shared)}` is a league's too. Rename it.")
    both: Any = create_model(f"League{kind.__name__}", __base__=(kind, LeagueSettings))
    both.fixed, both.algorithm_kind = (*kind.fixed, "sides"), kind
    return cast(type[LeagueSettings], both)


def for_algorithm(values: Mapping[str, Any]) -> State:
    """`values` without a league's own settings."""
    kept = {name: value for name, value in values.items() if name.partition(".")[0] not in OWN}
    if isinstance(stages := kept.get("stages"), list | tuple):
        kept["stages"] = [for_algorithm(stage) for stage in stages]
    return kept
