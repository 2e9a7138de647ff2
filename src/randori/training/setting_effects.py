"""The check that each setting which the user chose has an effect on the run.

The conditions are declared beside the settings, in each class's `conditions`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from randori.base.conditions import RunFacts
from randori.base.errors import UsageError, error_context
from randori.base.settings import Settings
from randori.base.types import State
from randori.envs import spaces
from randori.envs.env import EnvSpec
from randori.league.lineage_config import lineage_configs
from randori.league.settings import LeagueSettings
from randori.training.curriculum import Curriculum


class _Phase(NamedTuple):
    """The settings that some learner will have in some stage."""

    stage: int
    lineage: str | None
    settings: Settings
    facts: RunFacts


def chosen_in(given: Mapping[str, Any], settings_cls: type[Settings]) -> State:
    """The user's own choices among the settings `given` to a new run.

    A config that names most settings is a copy of a trainer's, in which the defaults are not
    choices.
    """
    if 2 * len(given) <= len(settings_cls.model_fields):
        return dict(given)
    usual = settings_cls.parse({}).plain()
    return {name: value for name, value in given.items() if value != usual.get(name)}


def has_images(env_spec: EnvSpec) -> bool:
    """Whether any observation, or the global state, holds an image."""
    leaves = [leaf for group in env_spec.groups for leaf in group.observations.leaves]
    if env_spec.state_space is not None:
        leaves += spaces.leaves(env_spec.state_space, "state")
    return any(leaf.image for leaf in leaves)


def has_continuous_actions(env_spec: EnvSpec) -> bool:
    """Whether any part of any seat's action is a Box."""
    return any(leaf.counts is None for group in env_spec.groups for leaf in group.actions.leaves)


def require_effect(
    base: Settings,
    curriculum: Curriculum,
    chosen: Mapping[str, Any],
    facts_for: Callable[[Settings], RunFacts],
) -> None:
    """Raise `UsageError` unless each `chosen` setting acts in this stage or in a later one."""
    stages = range(curriculum.stage, max(len(base.stages), curriculum.stage + 1))
    in_force = {stage: replace(curriculum, stage=stage).settings_over(base) for stage in stages}
    phases = [
        phase
        for stage in stages
        for phase in _phases(stage, in_force[stage], facts_for(in_force[stage]))
    ]
    for name in chosen:
        _require_in_force(name, base, curriculum, list(in_force.values()))
    _require_conditions(base.itemised(chosen), phases)
    if "stages" in chosen:
        for stage, entries in list(enumerate(base.stages))[curriculum.stage :]:
            with error_context(f"Stage {stage + 1}"):
                _require_conditions(base.itemised(entries), [p for p in phases if p.stage >= stage])


def _phases(stage: int, settings: Settings, facts: RunFacts) -> Iterator[_Phase]:
    if not isinstance(settings, LeagueSettings):
        yield _Phase(stage, None, settings, facts)
        return
    for name, config in lineage_configs(settings).items():
        own = facts._replace(has_opponent=True, resets=config.options.reset_chance > 0)
        yield _Phase(stage, name, config.settings, own)
        for mutable, (_, high) in config.settings.mutate.items():
            yield _Phase(stage, name, config.settings.revised({mutable: high}), own)


def _require_in_force(
    name: str, base: Settings, curriculum: Curriculum, stages: list[Settings]
) -> None:
    """Refuse a top-level setting that is always overridden."""
    value = getattr(base, name, None)
    if name not in type(base).model_fields or isinstance(value, dict):
        return
    if name not in curriculum.settings and all(getattr(each, name) != value for each in stages):
        raise UsageError(
            f"`{name}` would have no effect, since the stages set it. Change it in `stages`."
        )
    tables = [table for each in stages for table in getattr(each, "lineages", {}).values()]
    if tables and all(name in table for table in tables):
        raise UsageError(
            f"`{name}` would have no effect, since every lineage sets it. Change it in `lineages`."
        )


def _require_conditions(entries: Mapping[str, Any], phases: Sequence[_Phase]) -> None:
    for key, value in entries.items():
        name, _, rest = key.partition(".")
        if name == "lineages":
            lineage, _, inner = rest.partition(".")
            with error_context(f"The lineage {lineage}"):
                _require_conditions({inner: value}, [p for p in phases if p.lineage == lineage])
        elif name == "mutate":
            with error_context("In `mutate`"):
                for mutable in [rest] if rest else value:
                    _require_met(mutable, phases)
        elif any(_is_on(getattr(phase.settings, name, None)) for phase in phases):
            _require_met(name, phases)


def _require_met(name: str, phases: Sequence[_Phase]) -> None:
    unmet = None
    for _, _, settings, facts in phases:
        conditions = settings.conditions_on(name)
        unmet = next((each for each in conditions if not each.holds(settings, facts)), None)
        if unmet is None:
            return
    if unmet is not None:
        raise UsageError(
            f"`{name}` would have no effect. It needs {unmet.needs}. Otherwise omit it."
        )


def _is_on(value: Any) -> bool:
    """A value of none, false or 0 turns something off, and the user gets what they asked for."""
    return any(value) if isinstance(value, tuple) else bool(value)
