"""The rows of the page's tables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from randori.base.arguments import masked_within
from randori.base.plain import leaves
from randori.base.text import shown
from randori.base.types import State
from randori.evaluation.across_runs import RunReturns, across_like_runs, setting_for_display
from randori.reporting.groups import RunData, RunGroup, differing
from randori.reporting.history import PHASES, interval_of, is_number

_MAX_DIFFERENCES, _MAX_CHANGES = 60, 50
_BASELINES = RunGroup({}, letter="-", label="baseline")


class Score(NamedTuple):
    """A row of evaluations."""

    group: RunGroup
    name: str
    facts: State  # As in a result's `evaluation`, of which any may be missing.
    mean: float | None
    interval: tuple[float, float] | None
    is_summary: bool = False
    bar: tuple[float, ...] = ()  # The interval's ends and the mean, from 0 to 100.


def differences(groups: Sequence[RunGroup]) -> list[tuple[str, list[str | None]]]:
    """Each fact that differs, with each group's value."""
    names = differing(groups)[:_MAX_DIFFERENCES]
    return [(name, [group.facts.get(name) for group in groups]) for name in names]


def time_spent(group: RunGroup) -> tuple[float, list[tuple[str, float]]]:
    """The mean seconds of a group's runs, and each phase's share of them."""
    seconds = np.mean([run.history.phases for run in group.runs], axis=0)
    shares = seconds / (seconds.sum() or 1)
    return float(seconds.sum()), list(zip(PHASES, shares.tolist(), strict=True))


def changes(run: RunData) -> list[tuple[float, str]]:
    """The changes that stages, callbacks and resumes made, each with its step."""
    resumed = [
        (each["steps"], {each["setting"]: setting_for_display(each["setting"], each["new"])})
        for each in run.record.changes[:_MAX_CHANGES]
    ]
    staged = [(steps, masked_within(changed)) for steps, changed in run.history.changes]
    return [
        (steps, ", ".join(f"{name.replace('/', '.')} = {shown(v)}" for name, v in leaves(changed)))
        for steps, changed in sorted(staged + resumed, key=lambda each: each[0])
    ]


def fresh_scores(groups: Sequence[RunGroup]) -> list[Score]:
    """Each run's fresh episodes, and for several seeds their interquartile mean."""
    rows = []
    for group in groups:
        played = [(run, run.evaluation) for run in group.runs if run.evaluation is not None]
        for run, evaluation in played:
            facts = vars(evaluation) | {"task": run.task, "steps": run.steps}
            rows.append(_score(group, run.name, facts))
        scored = [
            RunReturns(run.name, run.record, run.iteration, run.task, evaluation.returns)
            for run, evaluation in played
        ]
        for each in across_like_runs(scored):
            name = f"interquartile mean of {each.runs} runs"
            rows.append(Score(group, name, {}, each.iqm, each.iqm_ci95, True))
    for run in (run for group in groups for run in group.runs):
        for baseline in run.baselines:
            facts = vars(baseline) | {"task": run.task}
            rows.append(_score(_BASELINES, baseline.player, facts))
    return _with_bars(rows)


def latest_scores(groups: Sequence[RunGroup]) -> list[Score]:
    """Each run's last evaluation during training, and any that are nested in it."""
    rows = []
    for group, run in ((each, run) for each in groups for run in each.runs):
        if (line := run.history.evaluated) is not None and line.evaluation:
            nested = {f": {k}": v for k, v in line.evaluation.items() if isinstance(v, dict)}
            for suffix, facts in list(({"": line.evaluation} | nested).items())[:16]:
                if "return_mean" in facts:
                    rows.append(_score(group, run.name + suffix, facts | {"steps": line.steps}))
    return _with_bars(rows)


def _score(group: RunGroup, name: str, facts: State) -> Score:
    mean = facts["return_mean"] if is_number(facts["return_mean"]) else None
    return Score(group, name, facts, mean, interval_of(facts))


def _with_bars(rows: list[Score]) -> list[Score]:
    points = [() if r.mean is None else (*(r.interval or [r.mean] * 2), r.mean) for r in rows]
    tasks = {(r.facts.get("task"), str(r.facts.get("opponent"))) for r in rows if r.facts}
    if len(rows) == 1 or len(tasks) > 1:  # A bar has no scale but its neighbours on the same task.
        return rows
    every = [each for row in points for each in row] or [0]
    low, span = min(every), max(every) - min(every)
    return [
        row._replace(bar=tuple(round(100 * (v - low) / span, 1) if span else 50 for v in values))
        for row, values in zip(rows, points, strict=True)
    ]
