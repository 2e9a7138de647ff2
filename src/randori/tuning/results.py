"""The outcome of a study, and its files."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from randori.base import arguments
from randori.base.text import format_number, listed
from randori.base.types import State
from randori.reporting.page import template_environment
from randori.storage import files

BEST, REPORT = "best.toml", "report.html"


@dataclass(frozen=True)
class Trial:
    """One trial. Its `state` is complete, pruned or fail."""

    number: int
    settings: State
    score: float | None  # If it was pruned, its last.
    state: str
    error: str | None


@dataclass(frozen=True)
class Finalist:
    """Some settings' scores in the final round. The defaults have no `trial`."""

    trial: int | None
    settings: State
    scores: list[float | None]  # By seed, with None where training failed.
    mean: float | None  # These two are None after any failure.
    standard_error: float | None

    @classmethod
    def of(cls, trial: int | None, settings: State, scores: list[Any]) -> Self:
        """The finalist with these `scores`."""
        if None in scores:
            return cls(trial, settings, scores, None, None)
        error = statistics.stdev(scores) / math.sqrt(len(scores))
        return cls(trial, settings, scores, statistics.fmean(scores), error)


@dataclass(frozen=True)
class Tuning:
    """The outcome of a study."""

    path: str  # Of `best.toml`.
    best: State  # Its content.
    winner: int | None  # The trial, or None if none beat the defaults.
    finalists: list[Finalist]  # The defaults are first.
    importances: dict[str, float]
    trials: list[Trial] = field(repr=False)


def winner_of(finalists: Sequence[Finalist]) -> Finalist:
    """The best finalist, or the defaults unless it leads them by over a standard error."""
    defaults = finalists[0]
    best = max(finalists, key=lambda each: -math.inf if each.mean is None else each.mean)
    if defaults.mean is None or best.mean is None:
        return best
    noise = math.hypot(best.standard_error or 0, defaults.standard_error or 0)
    return best if best.mean - defaults.mean > noise else defaults


def write(
    folder: Path,
    given: State,
    trials: list[Trial],
    finalists: list[Finalist],
    importances: dict[str, float],
) -> Tuning:
    """Write the winning settings, over those that were `given`, and the report."""
    winner = winner_of(finalists)
    is_evaluated = given.get("eval_steps") is not None  # Otherwise `train` would refuse these.
    kept = {k: v for k, v in given.items() if is_evaluated or not str(k).startswith("eval_")}
    best = arguments.masked_within(kept | winner.settings)
    outcome = Tuning(str(folder / BEST), best, winner.trial, finalists, importances, trials)
    lines = [f"{_toml_key(name)} = {_toml(value)}" for name, value in best.items()]
    templates = template_environment(__package__)
    templates.filters |= {"figure": format_number, "listed": listed}
    page = templates.get_template("tuning.html").render(tuning=outcome, verdict=verdict(outcome))
    with files.writing(folder, files.TRY_AGAIN):
        files.replace_atomically(
            folder / BEST, "\n".join([f"# {verdict(outcome)}", *lines, ""]).encode()
        )
        files.replace_atomically(folder / REPORT, page.encode())
    return outcome


def verdict(tuning: Tuning) -> str:
    """The outcome in a sentence."""
    defaults = format_number(tuning.finalists[0].mean)
    if tuning.winner is None:
        return f"No trial clearly beat the defaults, which scored {defaults} on new seeds."
    mean = next(each.mean for each in tuning.finalists if each.trial == tuning.winner)
    own = format_number(mean)
    return f"Trial {tuning.winner} scored {own} on new seeds, and the defaults {defaults}."


def _toml_key(name: object) -> str:
    return str(name) if str(name).isidentifier() and str(name).isascii() else json.dumps(str(name))


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml_key(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(float(value))  # JSON spells infinity otherwise.
    return json.dumps("none" if value is None else value, ensure_ascii=False, default=str)
