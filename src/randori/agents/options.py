"""The options of one player, as in `PLAYER@strength=0.5,simulations=100`."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from randori.base.errors import UsageError, brief, unknown, whole_or_none
from randori.base.text import shown

MAX_SIMULATIONS = 100_000
MAX_TEMPERATURE = 1000
_EXAMPLE = "as in PLAYER@strength=0.5,simulations=100"


@dataclass(frozen=True)
class PlayerOptions:
    """How a player plays. None leaves it as it is."""

    simulations: int | None = None
    temperature: float | None = None
    strength: float | None = None
    greedy: bool | None = None

    def __post_init__(self) -> None:
        count = whole_or_none("simulations", self.simulations, 0, MAX_SIMULATIONS)
        object.__setattr__(self, "simulations", count)
        for name, most in ("temperature", MAX_TEMPERATURE), ("strength", 1):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if value is not None and not (is_number and 0 <= value <= most):
                raise UsageError(f"`{name}` must be a number from 0 to {most}, not {brief(value)}.")
        if not isinstance(self.greedy, bool | None):
            raise UsageError(f"`greedy` must be true or false, not {brief(self.greedy)}.")
        if self.greedy and self.temperature:
            raise UsageError("`greedy` is a `temperature` of 0. Give only one of them.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """The options in `key=value,key=value`."""
        names = [field.name for field in dataclasses.fields(cls)]
        values: dict[str, Any] = {}
        for pair in text.split(","):
            key, equals, value = (part.strip().lower() for part in pair.partition("="))
            if not equals:
                raise UsageError(f"{brief(pair)} is not key=value. Write options {_EXAMPLE}.")
            if key not in names:
                raise unknown("option of a player", key, names, f"There are {', '.join(names)}.")
            if key in values:
                raise UsageError(f"The option `{key}` is given twice. Keep one.")
            values[key] = {"true": True, "false": False}.get(value, value)
            with contextlib.suppress(ValueError):
                values[key] = float(value)
        return cls(**values)

    def given(self) -> dict[str, Any]:
        """The options that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def updated(self, newer: "PlayerOptions") -> "PlayerOptions":
        """These options, overridden by those that `newer` gives."""
        kept: Mapping[str, Any] = self.given()
        if newer.greedy or newer.temperature is not None:  # Either replaces the other.
            kept = {**kept, "greedy": None, "temperature": None}
        return PlayerOptions(**{**kept, **newer.given()})

    @property
    def changes_sampling(self) -> bool:
        """Whether the player's probabilities are not simply its own."""
        return self.temperature is not None or self.strength not in (None, 1)

    @property
    def suffix(self) -> str:
        """The options as they follow a player's name."""
        pairs = ",".join(f"{name}={shown(value)}" for name, value in self.given().items())
        return f"@{pairs}" if pairs else ""


NO_OPTIONS = PlayerOptions()


def split_options(name: str) -> tuple[str, str]:
    """A player's name, and its options with their @, or "". A path may hold an @ of its own."""
    stem, mark, tail = name.rpartition("@")
    has_options = stem and "=" in tail and not set(tail) & set("/\\#:")
    return (stem, mark + tail) if has_options and not os.path.exists(name) else (name, "")  # noqa: PTH110
