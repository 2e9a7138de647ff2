"""Runs that differ only in their seed, and what sets each such group apart."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from randori.base import user_code
from randori.evaluation.across_runs import RUN_FIELDS, comparable_settings
from randori.evaluation.episodes import Evaluation
from randori.reporting.history import EVALUATION, RETURN, History
from randori.reporting.traces import Trace
from randori.storage.run import RunRecord

_MAX_LABEL_FACTS = 3


@dataclass
class RunData:
    """Everything that the report knows about one run."""

    name: str
    folder: Path
    record: RunRecord
    history: History
    evaluation: Evaluation | None = None  # Of its latest checkpoint, played for the report.
    task: str = ""  # That evaluation's environment if it is not the run's own, and its arguments.
    steps: int = 0  # These two are of that checkpoint.
    iteration: int = 0
    baselines: list[Evaluation] = field(default_factory=list)  # If it is the first of its task.
    traces: dict[str, Trace] = field(default_factory=dict)  # Its own, and the baselines'.

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """The run's configuration apart from its seed, as flat text."""
        return comparable_settings(self.record)


@dataclass
class RunGroup:
    """Runs with equal `facts`."""

    facts: dict[str, str]
    runs: list[RunData] = field(default_factory=list)
    letter: str = ""
    label: str = ""
    colour: int | None = None  # None if it is not drawn.

    @property
    def env(self) -> str:
        """Its environment's name, without the folder of a file."""
        return short_name(self.runs[0].record.env or "a Python object")

    def derives(self, name: str) -> bool:
        """Whether its runs chose this setting by themselves."""
        record = self.runs[0].record
        if name == "schedule_steps":
            return record.span is not None
        return any(name.partition(".")[0] in each["values"] for each in record.defaults)

    @property
    def has_distinct_seeds(self) -> bool:
        """Whether its runs are independent."""
        return len({run.record.seed for run in self.runs}) == len(self.runs)

    @property
    def score(self) -> float:
        """A rough final return, to choose among more groups than can be drawn."""
        final_curves = (
            run.history.curves.get(EVALUATION, run.history.curves.get(RETURN)) for run in self.runs
        )
        values = sorted(float(curve.values[-1]) for curve in final_curves if curve is not None)
        return values[len(values) // 2] if values else -float("inf")


def group_runs(runs: Iterable[RunData]) -> dict[str, list[RunGroup]]:
    """The groups in each environment, with their letters and labels."""
    groups: dict[str, RunGroup] = {}
    for run in runs:
        facts = run.facts
        groups.setdefault(json.dumps(facts, sort_keys=True), RunGroup(facts)).runs.append(run)
    by_env: dict[str, list[RunGroup]] = {}
    for group in groups.values():
        by_env.setdefault(group.runs[0].record.env or "", []).append(group)
    for number, group in enumerate(group for env_groups in by_env.values() for group in env_groups):
        group.letter = _letters(number)
    for env_groups in by_env.values():
        by_algorithm: dict[str, list[RunGroup]] = {}
        for group in env_groups:
            record = group.runs[0].record
            suffix = " league" if record.league else ""
            by_algorithm.setdefault(short_name(record.algorithm) + suffix, []).append(group)
        for algorithm, same_algorithm in by_algorithm.items():
            names = differing(same_algorithm)
            # What followed from the user's choices, or from the task, would crowd those out.
            names = [n for n in names if not all(g.derives(n) for g in same_algorithm)] or names
            for group in same_algorithm:
                differences = [
                    f"{n}={short_name(group.facts.get(n, 'unset'))}"
                    for n in names[:_MAX_LABEL_FACTS]
                ]
                if len(names) > _MAX_LABEL_FACTS:
                    differences.append("…")
                group.label = " ".join([algorithm, *differences])
    return by_env


def differing(groups: Sequence[RunGroup]) -> list[str]:
    """The facts on which those that have them disagree, the most varied first."""
    counts = {}
    for name in dict.fromkeys(name for group in groups for name in group.facts):
        root = name.partition(".")[0]
        is_shared = root in {*RUN_FIELDS, "code"}
        concerned = (g for g in groups if is_shared or root in g.runs[0].record.settings)
        counts[name] = len({group.facts.get(name) for group in concerned})
    return sorted((name for name in counts if counts[name] > 1), key=lambda name: -counts[name])


def short_name(name: str) -> str:
    """A name, without the folders if it is in a Python file."""
    return name.replace("\\", "/").rpartition("/")[2] if user_code.is_reference(name) else name


def _letters(number: int) -> str:
    """A to Z, then AA."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)
