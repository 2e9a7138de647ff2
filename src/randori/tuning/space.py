"""The hyperparameters that a study varies, and their ranges."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from pydantic import Field, model_validator

from randori.base.errors import UsageError, brief, error_context
from randori.base.paths import user_path
from randori.base.plain import plain
from randori.base.setting_types import Number
from randori.base.settings import Checked, Settings, validated
from randori.base.types import State
from randori.registry.configs import read_toml

SpaceLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

_EXAMPLE = "lr = { low = 1e-4, high = 1e-2, log = true }"
_MAX_SETTINGS, _MAX_CHOICES = 50, 100


class Range(Checked):
    """A range of numbers."""

    low: Number
    high: Number
    log: Annotated[bool, Field(strict=True)] = False

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must be below `high`, and with `log` above 0.")
        return self


class WholeRange(Range):
    """A range for a setting that takes only whole numbers."""


Space: TypeAlias = dict[str, Range | list[Any]]


def default_space(settings: Settings) -> Space:
    """Ranges around these `settings`, for those of the usual hyperparameters that they have."""
    values = settings.plain()

    def around(name: str, below: float, above: float) -> Range:
        own = values.get(name) or 1
        own = own[0] if isinstance(own, list) else own
        return Range(low=own / below, high=own * above, log=True)

    def doublings(name: str, *factors: float) -> list[int]:
        return sorted({max(round(values.get(name, 1) * factor), 1) for factor in factors})

    hidden = values.get("hidden") or []
    space: Space = {
        "lr": around("lr", 8, 4),
        "gamma": sorted({0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, values.get("gamma", 0.99)}),
        "hidden": [[max(round(width * k), 1) for width in hidden] for k in (0.5, 1, 2)],
        "minibatch": doublings("minibatch", 0.25, 0.5, 1, 2),
        "rollout": doublings("rollout", 0.125, 0.25, 0.5, 1, 2),
        "epochs": doublings("epochs", 0.5, 1, 2, 3),
        "gae_lambda": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98],
        "entropy_bonus": Range(
            low=1e-4, high=max(around("entropy_bonus", 1, 3).high, 0.05), log=True
        ),
        "updates_per_step": around("updates_per_step", 2, 3),
        "target_updates": doublings("target_updates", 0.25, 0.5, 1, 2, 4),
        "td_steps": [1, 2, 3, 5, 10],
        "simulations": doublings("simulations", 0.5, 1, 2),
        "horizon": doublings("horizon", 0.5, 1, 2),
    }
    if values.get("entropy_bonus") == 0:
        space["entropy_bonus"] = Range(low=1e-5, high=0.01, log=True)
    left_out = {"rollout"} if "replay_fill" in values else set()  # It only sets how often to log.
    if not hidden or values.get("network"):
        left_out.add("hidden")
    if "patience" in values:  # Cloning, which stops by itself and does not act.
        left_out |= {"epochs", "gamma", "rollout", "td_steps", "entropy_bonus"}
    return {name: each for name, each in space.items() if name in values.keys() - left_out}


def read_space(given: str | os.PathLike[str] | Mapping[str, Any], settings: Settings) -> Space:
    """The space in a TOML file or a dict. Both ends of each range are tried on `settings`."""
    table = (
        given
        if isinstance(given, Mapping)
        else read_toml(user_path(given), "search space", _EXAMPLE)
    )
    if not 1 <= len(table) <= _MAX_SETTINGS:
        raise UsageError(
            f"A search space must have 1 to {_MAX_SETTINGS} settings, as in {_EXAMPLE}."
        )
    space: Space = {}
    for name, entry in table.items():
        with error_context(f"The search space of {brief(name)}"):
            if isinstance(entry, Mapping):
                space[name] = own = validated(Range, entry, "key")
                ends = [own.low, own.high]
            elif isinstance(entry, list | tuple) and 1 <= len(entry) <= _MAX_CHOICES:
                space[name] = ends = plain(entry, "It")
            else:
                raise UsageError(
                    f"Give a list of up to {_MAX_CHOICES} values, or a range as in {_EXAMPLE}."
                )
            for value in ends:
                parsed = settings.parse(settings.plain() | {name: value}).plain().get(name)
            if isinstance(entry, Mapping) and type(parsed) is int:
                space[name] = validated(WholeRange, entry, "key")
    return space


def suggest(trial: Any, space: Space, base: State) -> State:
    """The settings of an Optuna `trial`. A range scales a schedule in `base`, to keep its shape."""
    values = {}
    for name, entry in space.items():
        own = base.get(name)
        if not isinstance(entry, Range):  # Their order is a hint for the sampler.
            values[name] = entry[trial.suggest_int(name, 0, len(entry) - 1)]
        elif isinstance(entry, WholeRange):
            values[name] = trial.suggest_int(name, int(entry.low), int(entry.high), log=entry.log)
        else:
            value = trial.suggest_float(name, entry.low, entry.high, log=entry.log)
            is_schedule = isinstance(own, list) and len(own) > 1 and own[0]
            values[name] = (
                [_rounded(value * x / own[0]) for x in own]
                if is_schedule and own
                else _rounded(value)
            )
    return values


def near_defaults(space: Space, base: State, generator: np.random.Generator) -> State:
    """Optuna's parameters that keep all but a random third of `space` as they are in `base`."""
    names = generator.permutation(list(space))[math.ceil(len(space) / 3) :].tolist()
    params: State = {}
    for name in names:
        entry, own = space[name], base.get(name)
        first = own[0] if isinstance(own, list) and own else own
        if isinstance(entry, Range):
            if isinstance(first, int | float):
                value = min(max(first, entry.low), entry.high)
                params[name] = int(value) if isinstance(entry, WholeRange) else value
        elif own in entry:
            params[name] = entry.index(own)
    return params


def _rounded(value: float) -> float:
    """Three figures of `value`, or of its distance from 1 if that is the smaller."""
    return round(1 - float(f"{1 - value:.3g}"), 12) if 0.9 < value < 1 else float(f"{value:.3g}")
