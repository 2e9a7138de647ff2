"""`randori.report`, which gathers what the page shows. It only reads, so runs may be training."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from randori.api.evaluate import MAX_EPISODES, EvalConfig
from randori.base.errors import UsageError, brief, describe, whole_number
from randori.base.paths import user_path
from randori.evaluation.cases import CasesLike
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.registry.player_sets import expand
from randori.registry.players import PlayerLike, find_player
from randori.reporting import page
from randori.reporting.evaluations import EvalRequest, RunEvaluator
from randori.reporting.groups import RunData, group_runs
from randori.reporting.history import read_history
from randori.reporting.leagues import read_league
from randori.storage.outputs import Output, head
from randori.storage.run import METRICS, RECORD, checkpoints_of, is_run, peek_record
from randori.tracking.downloads import is_tracked
from randori.training.loop import CHECKPOINT_PARTS

PathLike: TypeAlias = str | os.PathLike[str]

_MAX_RUNS = 1000
_MAX_VIDEOS_PER_ENV = 3
_MAX_BASELINES = 5

log = logging.getLogger(__name__)


def report(
    runs: PathLike | Sequence[PathLike],
    out: PathLike = "report.html",
    *,
    episodes: int = 20,
    seed: int = 0,
    greedy: bool = False,
    cases: CasesLike = None,
    baseline: PlayerLike | Sequence[PlayerLike] | None = None,
    opponent: PlayerLike | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Path:
    """Write one HTML page about `runs`, which may be folders or globs of runs, and return its path.

    Each run's latest agent plays `episodes` fresh episodes, in `env` or else its own, and in a game
    against `opponent`. `greedy`, `cases` and `baseline`, which may be a list, are as in `evaluate`.
    An environment or a network that a run names as code is run only with
    `trust_code`. What cannot be shown is noted on the page. `progress` is called with each run's
    name. A file that is no earlier report is replaced only with `overwrite`.
    """
    episodes = whole_number("episodes", episodes, 0, MAX_EPISODES)
    opponent_spec = None if opponent is None else find_player(opponent, trust_code)
    given: Any = baseline if isinstance(baseline, list | tuple) else filter(None, [baseline])
    baselines = [find_player(each, trust_code) for each in given]
    if len(baselines) > _MAX_BASELINES:
        raise UsageError(f"A report takes up to {_MAX_BASELINES} baselines.")
    config = EvalConfig(
        episodes=(episodes or 1) if cases is None else None,
        seed=seed,
        greedy=greedy,
        trust_code=trust_code,
        opponent=opponent_spec,
        cases=cases,
        baseline=next(iter(baselines), None),
    )
    request = EvalRequest(config, env, env_args or {}, baselines) if episodes else None
    folders = _folders(runs)
    path = user_path(out)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError(f"A report must be a file that ends in .html, not {path}.")
    output = Output(path, overwrite, _is_report)
    if env is not None:
        with environments.opened(env, 1, env_args or {}):  # A mistake in it is no run's fault.
            pass

    data = page.ReportData({}, {}, [])
    run_data: list[RunData] = []
    to_record: list[tuple[RunData, RunEvaluator]] = []
    for name, folder in folders.items():
        if progress is not None:
            progress(name)
        with _noting_errors(f"{name} is left out.", data):
            run = _read_run(name, folder, data)
            run_data.append(run)
            with _noting_errors(f"{name} has not played.", data):
                evaluator = _evaluate_checkpoint(run, request, data)
                if evaluator and _needs_video(run, [each for each, _ in to_record]):
                    to_record.append((run, evaluator))
                    run.traces = evaluator.trace()
                tasks = {(each.record.env, each.task) for each in run_data if each.baselines}
                if evaluator and baselines and (run.record.env, run.task) not in tasks:
                    run.baselines = evaluator.evaluate_baselines()
    if not run_data:
        raise UsageError("No run could be read, so there is no report.")
    groups = group_runs(run_data)
    output.write(page.render(groups, data))
    if to_record:  # The rest is written first: a renderer with no display may end the process.
        for run, evaluator in to_record:
            with _noting_errors(f"{run.name} has no video.", data):
                if (video := evaluator.record_video()) is not None:
                    data.videos[run.name] = video
        output.write(page.render(groups, data))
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


def _read_run(name: str, folder: Path, data: page.ReportData) -> RunData:
    if (record := peek_record(folder)) is None:
        raise UsageError(f"Its {RECORD} is missing or damaged.")
    history = read_history(folder / METRICS)
    if history.damaged:
        _note(f"{name} has damaged lines in its {METRICS}: {history.damaged:,}.", data)
    return RunData(name, folder, record, history)


def _evaluate_checkpoint(
    run: RunData, request: EvalRequest | None, data: page.ReportData
) -> RunEvaluator | None:
    """Take all that needs a checkpoint from the same one, since the run may soon delete it."""
    is_league = run.record.league and len(data.leagues) < page.MAX_LEAGUES
    if request is None and not is_league:
        return None
    if (checkpoint := checkpoints_of(run.folder).read(CHECKPOINT_PARTS)) is None:
        raise UsageError("It has no checkpoint yet.")
    if is_league:
        population = checkpoint.parts["trainer"]["learner"]["population"]
        data.leagues[run.name] = read_league(run.folder, population)
    if request is None:
        return None
    evaluator = RunEvaluator(run, checkpoint.parts, request)
    run.evaluation, run.task = evaluator.evaluate(), evaluator.task
    counters = checkpoint.parts["trainer"]["ledger"]
    run.steps, run.iteration = counters["steps"], counters["iteration"]
    return evaluator


def _needs_video(run: RunData, recorded: list[RunData]) -> bool:
    """Whether `run` gets a video. One seed stands for its whole group."""
    same_env = [each.facts for each in recorded if each.record.env == run.record.env]
    has_room = len(recorded) < page.MAX_VIDEOS and len(same_env) < _MAX_VIDEOS_PER_ENV
    return has_room and run.facts not in same_env


@contextlib.contextmanager
def _noting_errors(outcome: str, data: page.ReportData) -> Iterator[None]:
    """A context that turns an error into a note, so that it costs only that part of the page."""
    try:
        yield
    except Exception as error:
        _note(f"{outcome} {describe(error)}", data)


def _note(text: str, data: page.ReportData) -> None:
    log.warning("%s", text)
    data.notes.append(text)
