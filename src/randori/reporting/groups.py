"""Runs that differ only in their seed, and what sets each such group apart."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from randori.api.compare import OF_THE_RUN, facts_of
from randori.base import user_code
from randori.evaluation.episodes import Evaluation
from randori.reporting.history import EVALUATION, RETURN, History
from randori.storage.run import RunRecord

_IN_A_LABEL = 3


@dataclass
class RunData:
    """One run."""

    name: str
    folder: Path
    record: RunRecord
    history: History
    fresh: Evaluation | None = None  # Of its latest checkpoint, in episodes played for the report.
    task: str = ""  # Their environment if it is not the run's own, and its arguments.
    steps: int = 0  # These two are of that checkpoint.
    iteration: int = 0

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """All that it was told but its seed, as flat text."""
        return facts_of(self.record)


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
        return short(self.runs[0].record.env or "a Python object")

    @property
    def has_distinct_seeds(self) -> bool:
        """Whether its runs are independent."""
        return len({run.record.seed for run in self.runs}) == len(self.runs)

    @property
    def score(self) -> float:
        """Roughly how well it ended, to choose among more groups than can be drawn."""
        ends = (
            run.history.curves.get(EVALUATION, run.history.curves.get(RETURN)) for run in self.runs
        )
        values = sorted(float(curve.values[-1]) for curve in ends if curve is not None)
        return values[len(values) // 2] if values else -float("inf")


def grouped(subjects: Iterable[RunData]) -> dict[str, list[RunGroup]]:
    """The groups in each environment, with their letters and labels."""
    groups: dict[str, RunGroup] = {}
    for subject in subjects:
        facts = subject.facts
        groups.setdefault(json.dumps(facts, sort_keys=True), RunGroup(facts)).runs.append(subject)
    by_env: dict[str, list[RunGroup]] = {}
    for group in groups.values():
        by_env.setdefault(group.runs[0].record.env or "", []).append(group)
    for number, group in enumerate(group for rivals in by_env.values() for group in rivals):
        group.letter = _letters(number)
    for rivals in by_env.values():
        kinds: dict[str, list[RunGroup]] = {}
        for group in rivals:
            record = group.runs[0].record
            kinds.setdefault(short(record.algorithm) + " league" * record.league, []).append(group)
        for kind, alike in kinds.items():
            names = differing(alike)
            for group in alike:
                own = [f"{n}={short(group.facts.get(n, 'unset'))}" for n in names[:_IN_A_LABEL]]
                group.label = " ".join([kind, *own, *["…"] * (len(names) > _IN_A_LABEL)])
    return by_env


def differing(groups: Sequence[RunGroup]) -> list[str]:
    """The facts on which those that have them disagree, the most varied first."""
    counts = {}
    for name in dict.fromkeys(name for group in groups for name in group.facts):
        root = name.partition(".")[0]
        is_shared = root in {*OF_THE_RUN, "code"}
        concerned = (g for g in groups if is_shared or root in g.runs[0].record.settings)
        counts[name] = len({group.facts.get(name) for group in concerned})
    return sorted((name for name in counts if counts[name] > 1), key=lambda name: -counts[name])


def short(name: str) -> str:
    """A name, without the folders if it is in a Python file."""
    return name.replace("\\", "/").rpartition("/")[2] if user_code.is_reference(name) else name


def _letters(number: int) -> str:
    """A to Z, then AA."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)
