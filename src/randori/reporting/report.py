"""Gathers what a report shows. It only ever reads the runs, so they may be in progress."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from randori.api.evaluate import MAX_EPISODES, EvalConfig
from randori.base.errors import UsageError, brief, describe, whole_number
from randori.base.paths import user_path
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.player_sets import expand
from randori.registry.players import PlayerLike, find_player
from randori.reporting import page
from randori.reporting.evaluations import EvalRequest, RunEvaluator
from randori.reporting.groups import RunData, grouped
from randori.reporting.history import read_history
from randori.reporting.leagues import read_league
from randori.storage.outputs import Output, head
from randori.storage.run import METRICS, RECORD, checkpoints_of, is_run, peek_record
from randori.tracking.downloads import is_tracked
from randori.training.loop import CHECKPOINT_PARTS

PathLike: TypeAlias = str | os.PathLike[str]

_MAX_RUNS = 1000
_FILMS_OF_AN_ENVIRONMENT = 3

log = logging.getLogger(__name__)


def report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike = "report.html",
    *,
    episodes: int = 20,
    seed: int = 0,
    opponent: PlayerLike | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Path:
    """Write one HTML page about `runs`, which may be folders or globs of runs, and return its path.

    Each run's latest agent plays `episodes` fresh episodes, in `env` or else its own, and in a game
    against `opponent`. An environment or a network that a run names as code is run only with
    `trust_code`. What cannot be shown is noted on the page. `progress` is called with each run's
    name. A file that is no earlier report is replaced only with `overwrite`.
    """
    episodes = whole_number("episodes", episodes, 0, MAX_EPISODES)
    rival = None if opponent is None else find_player(opponent, trust_code)
    plan = EvalConfig(episodes or 1, seed, trust_code=trust_code, opponent=rival)
    terms = EvalRequest(plan, env, env_args or {}) if episodes else None
    folders, path = _folders(runs), user_path(out)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"A report must be a file that ends in .html, not {path}.")
    output = Output(path, overwrite, _is_report)
    if env is not None:
        with environments.opened(env, 1, env_args or {}):  # A mistake in it is no run's fault.
            pass

    exhibits, subjects, to_film = (
        page.ReportData({}, {}, []),
        [],
        list[tuple[RunData, RunEvaluator]](),
    )
    for name, folder in folders.items():
        if progress is not None:
            progress(name)
        with _noting(f"{name} is left out.", exhibits):
            subjects.append(subject := _subject(name, folder, exhibits))
            with _noting(f"{name} has not played.", exhibits):
                trial = _examine(subject, terms, exhibits)
                if trial and _is_to_film(subject, [each for each, _ in to_film]):
                    to_film.append((subject, trial))
    if not subjects:
        raise UsageError("No run could be read, so there is no report.")
    groups = grouped(subjects)
    output.write(page.render(groups, exhibits))
    if to_film:  # The rest is written first, since a renderer with no display may end the process.
        for subject, trial in to_film:
            with _noting(f"{subject.name} has no film.", exhibits):
                if (film := trial.film()) is not None:
                    exhibits.films[subject.name] = film
        output.write(page.render(groups, exhibits))
    return path


def _is_report(path: Path) -> bool:
    start = head(path).lstrip()
    return start.startswith(b"<!doctype html>") and b"<title>Randori report: " in start[:400]


def _folders(runs: PathLike | Sequence[PathLike]) -> dict[str, Path]:
    """Each run once, by its name."""
    found: dict[Path, str] = {}
    for given in map(str, [runs] if isinstance(runs, str | os.PathLike) else runs):
        if is_tracked(given):
            raise UsageError(f"A tracker holds only the agent of {given}. Give the run's folder.")
        for name in [given] if is_run(user_path(given)) else expand(given):
            folder = user_path(name)
            if not (is_run(folder) or (folder / METRICS).is_file()):
                raise UsageError(
                    f"{brief(name)} is not a run. Give a run's own folder, or a folder of runs."
                )
            found.setdefault(folder.resolve(), name)
    if not 1 <= len(found) <= _MAX_RUNS:
        raise UsageError(f"A report takes 1 to {_MAX_RUNS:,} runs, not {len(found):,}.")
    return {name: folder for folder, name in found.items()}


def _subject(name: str, folder: Path, exhibits: page.ReportData) -> RunData:
    if (record := peek_record(folder)) is None:
        raise UsageError(f"Its {RECORD} is missing or damaged.")
    history = read_history(folder / METRICS)
    if history.damaged:
        _note(f"{name} has damaged lines in its {METRICS}: {history.damaged:,}.", exhibits)
    return RunData(name, folder, record, history)


def _examine(
    subject: RunData, terms: EvalRequest | None, exhibits: page.ReportData
) -> RunEvaluator | None:
    """Take all that needs a checkpoint from the same one, since the run may soon delete it."""
    is_league = subject.record.league and len(exhibits.leagues) < page.MAX_LEAGUES
    if terms is None and not is_league:
        return None
    if (checkpoint := checkpoints_of(subject.folder).read(CHECKPOINT_PARTS)) is None:
        raise UsageError("It has no checkpoint yet.")
    if is_league:
        population = checkpoint.parts["trainer"]["learner"]["population"]
        exhibits.leagues[subject.name] = read_league(subject.folder, population)
    if terms is None:
        return None
    trial = RunEvaluator(subject, checkpoint.parts, terms)
    subject.fresh, subject.task = trial.evaluate(), trial.task
    ledger = checkpoint.parts["trainer"]["ledger"]
    subject.steps, subject.iteration = ledger["steps"], ledger["iteration"]
    return trial


def _is_to_film(subject: RunData, filmed: list[RunData]) -> bool:
    """One seed stands for the rest."""
    rivals = [each.facts for each in filmed if each.record.env == subject.record.env]
    has_room = len(filmed) < page.MAX_VIDEOS and len(rivals) < _FILMS_OF_AN_ENVIRONMENT
    return has_room and subject.facts not in rivals


@contextlib.contextmanager
def _noting(outcome: str, exhibits: page.ReportData) -> Iterator[None]:
    """One run's trouble costs only that part of the page."""
    try:
        yield
    except Exception as error:
        _note(f"{outcome} {describe(error)}", exhibits)


def _note(text: str, exhibits: page.ReportData) -> None:
    log.warning("%s", text)
    exhibits.notes.append(text)
