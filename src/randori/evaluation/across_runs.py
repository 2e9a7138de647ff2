"""Summaries across runs that differ only in their seed, for `eval` and for reports."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from randori.base import arguments
from randori.base.plain import leaves
from randori.base.text import shown
from randori.maths.intervals import Interval, interquartile_interval, interquartile_mean
from randori.storage.run import RunRecord

RUN_FIELDS = {"algorithm", "league", "env", "env_args", "opponent", "init", "data", "initial_data"}
RUN_FIELDS |= {"callback", "evaluator", "workers", "device"}
# These change neither what is learned nor how fast.
_BOOKKEEPING = {"budget", "checkpoint_seconds", "keep_checkpoints", "keep_records", "tensorboard"}
_BOOKKEEPING |= {"env_processes", "track_metrics", "track_checkpoints", "track_seconds"}
_MIN_SHARE = 0.8  # Of the longest run's iterations.
_DIGEST_LENGTH = 8


class RunReturns(NamedTuple):
    """One run's returns, on the same episodes as the others."""

    player: str
    record: RunRecord
    iteration: int  # That it has trained to.
    conditions: str  # All else that its returns depend on, such as the task and the opponent.
    returns: Sequence[float]


@dataclass(frozen=True)
class AcrossRuns:
    """The interquartile mean of like runs' mean returns."""

    runs: int
    iqm: float
    iqm_ci95: Interval | None
    players: list[str]


def comparable_settings(record: RunRecord) -> dict[str, str]:
    """A run's settings apart from its seed, as flat text. Like runs have the same."""
    settings = record.model_dump(include=RUN_FIELDS) | {
        name: value for name, value in record.settings.items() if name not in _BOOKKEEPING
    }
    settings["env_args"] = arguments.shown(record.env_args)
    for name, value in record.env_args.items():
        if not arguments.same_task({name: value}, {name: value}):  # Nothing is known of it.
            settings["env_args"][name] += f" in run {record.id[:_DIGEST_LENGTH]}"
    settings["code"] = {part: digest[:_DIGEST_LENGTH] for part, digest in record.code.items()}
    # What a resume changed: the record has only the latest value.
    for change in reversed(record.changes):
        if (setting := change.get("setting")) in settings:
            old = shown(setting_for_display(setting, change.get("old")))
            latest = shown(settings[setting])
            settings[setting] = f"{old} until step {change.get('steps')}, then {latest}"
    return {name.replace("/", "."): shown(value) for name, value in leaves(settings)}


def setting_for_display(name: str, value: Any) -> Any:
    """A value from a run's log of changes, as JSON for people."""
    return arguments.shown(value) if name == "env_args" and isinstance(value, dict) else value


def across_like_runs(runs: Sequence[RunReturns]) -> list[AcrossRuns]:
    """A summary of each set of two or more like runs.

    They have the same settings and conditions, and about as much training. A seed counts once, by
    its longest run, since two runs with one seed are not independent.
    """
    by_seed: dict[str, dict[int, RunReturns]] = {}
    for run in runs:
        key = json.dumps([comparable_settings(run.record), run.conditions], sort_keys=True)
        seeds = by_seed.setdefault(key, {})
        if run.iteration >= seeds.get(run.record.seed, run).iteration:
            seeds[run.record.seed] = run
    summaries = []
    for alike in (list(seeds.values()) for seeds in by_seed.values()):
        # Leaving the short ones out would bias the rest, since a run may stop for doing well.
        lengths = [run.iteration for run in alike]
        if len(alike) > 1 and min(lengths) >= _MIN_SHARE * max(lengths):
            returns = np.array([run.returns for run in alike])
            iqm = float(interquartile_mean(returns.mean(axis=1)))
            names = [run.player for run in alike]
            summaries.append(AcrossRuns(len(alike), iqm, interquartile_interval(returns), names))
    return summaries
