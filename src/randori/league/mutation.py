"""Small random changes to a lineage's settings, as in population-based training."""

from collections.abc import Collection
from typing import Any

import numpy as np

from randori.base.errors import UsageError, error_context, unknown
from randori.base.types import State
from randori.league.settings import LeagueSettings

_FACTOR = 1.25
_NEAR_ONE = "gamma", "gae_lambda", "trace_lambda"  # For these it is 1 - x that is scaled.
_OFF_THE_END = 0.01  # Of the range. No factor would move a value that stands at 0.


def value_of(settings: LeagueSettings, name: str) -> Any:
    """A setting, or with a dot an entry of one, as plain data."""
    table, _, key = name.partition(".")
    value = settings.model_dump(mode="json", include={table}).get(table)
    return value.get(key) if key and isinstance(value, dict) else None if key else value


def require_bounds(settings: LeagueSettings, mutable: Collection[str]) -> None:
    """Raise `UsageError` unless every value that `mutate` allows could be used."""
    for name, (low, high) in settings.mutate.items():
        if name.partition(".")[0] not in mutable:
            raise unknown("setting to mutate:", name, mutable)
        value = value_of(settings, name)
        if not all(isinstance(x, float) for x in (value if isinstance(value, list) else [value])):
            raise UsageError(f"`{name}` can mutate only if it is set to a real number or schedule.")
        if low > high:
            raise UsageError(f"In `mutate`, `{name}` must be [min, max], not [{low}, {high}].")
        with error_context("In `mutate`"):
            for bound in (low, high):
                settings.revised({name: bound})


def mutations(settings: LeagueSettings, generator: np.random.Generator) -> State:
    """New values for some of the settings in `mutate`. A schedule is scaled by its peak."""
    changes = {}
    for name, (low, high) in settings.mutate.items():
        if generator.random() >= settings.mutation_chance:
            continue
        origin, old = float(name in _NEAR_ONE), np.array(value_of(settings, name))
        peak = float(old.max())
        gap = peak - origin or (1 - 2 * origin) * _OFF_THE_END * (high - low)
        new = min(max(origin + gap * generator.choice([_FACTOR, 1 / _FACTOR]), low), high)
        if new != peak:
            changes[name] = np.where(old == peak, new, old * new / (peak or 1)).tolist()
    return changes
