"""The public face of training: builds a run from names, or picks one up."""

import contextlib
import copy
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from randori.agents.agent import Agent
from randori.api.extract import STRICT, find_data
from randori.base import arguments, imports, secrets
from randori.base.errors import RandoriError, UsageError, whole_number
from randori.base.paths import anchored, user_path
from randori.base.settings import Settings
from randori.collect.user_metrics import MetricsFn
from randori.distributed.placement import Placement
from randori.league.settings import LeagueSettings
from randori.maths.rng import MAX_SEED
from randori.registry import references, trackers
from randori.registry.configs import ConfigLike, league_preset_for, preset_for, read_config
from randori.registry.environments import EnvLike
from randori.registry.players import Origin, PlayerLike, load, with_origin
from randori.storage.run import Run, RunRecord, require_vacant
from randori.tracking import downloads
from randori.tracking.tracker import outcome_of
from randori.training import opponents, run_record, setting_effects
from randori.training.callbacks import Callback
from randori.training.curriculum import Curriculum, check_stages
from randori.training.league import LeagueSetup
from randori.training.limits import Limits
from randori.training.loop import CHECKPOINT_PARTS, Loop
from randori.training.offline import NO_RETURNS, OfflineSetup, require_one_source
from randori.training.online import OnlineSetup
from randori.training.periodic_evaluation import EvaluatorFn
from randori.training.setup import BaseSetup, RunSpec, Task
from randori.training.warm_start import EVALUATING, first_settings, settings_kind, start_from

log = logging.getLogger(__name__)


class Trainer:
    """Trains `algorithm` on `env` in a new run. Use it in a `with` block, or call `close`.

    `config` is a dict or a TOML file of settings, laid over the environment's preset. `out` is the
    run's folder, by default a new one under `runs`. `env_args` go to the environment. `init` is
    an agent to start from, which is loaded under `trust_code`. In a game the agent plays itself,
    unless there is an `opponent`. With `league`, a population trains, and any `opponent` joins it.
    `data` is recorded play for `bc` to clone, in which with `strict` one bad replay is an error.

    `workers` other processes do the playing, on the Ray at `address`, or else on the one that this
    process is on, or else on a private one. `cluster` is a dict of options for them.

    Three functions may be given, each as itself or as path/to/file.py:name:
    - `metrics(transition)` returns numbers to track, and may log records.
    - `callback(control)` is called between iterations.
    - `evaluator(agent, play)` replaces the evaluation during training.

    `track` is "wandb:PROJECT", "mlflow:EXPERIMENT" or your own `Tracker`, or a list of them.
    `limits` is a dict of those that `fit` takes, which the run then keeps from its very start.
    """

    @anchored()
    def __init__(
        self,
        algorithm: str,
        env: EnvLike,
        config: ConfigLike = None,
        *,
        seed: int = 0,
        workers: int = 0,
        address: str | None = None,
        cluster: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        env_args: Mapping[str, Any] | None = None,
        device: str | torch.device = "cpu",
        metrics: MetricsFn | str | None = None,
        callback: Callback | str | None = None,
        evaluator: EvaluatorFn | str | None = None,
        track: trackers.TrackLike = None,
        init: Agent | str | os.PathLike[str] | None = None,
        opponent: PlayerLike | None = None,
        league: bool = False,
        data: str | os.PathLike[str] | None = None,
        strict: bool = False,
        trust_code: bool = False,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        kind = settings_kind(algorithm, league)
        if strict and data is None:
            raise UsageError("--strict is for the replays in --data. Leave it out.")
        given = read_config(config)
        if strict and "max_bad_share" in kind.model_fields:
            given |= STRICT
        if isinstance(init, str) and downloads.is_tracked(init):
            init = downloads.pin_one(init)
        first = init if isinstance(init, Agent | None) else load(init, trust_code=trust_code)
        tuned = preset_for(algorithm, env, env_args)
        if league:
            tuned = league_preset_for(algorithm, env, given)
        settings = first_settings(kind, tuned, given, first, evaluator is not None)
        placement = Placement.parse(workers, address, cluster)
        first_limits = Limits.parse(limits or {})
        if out is not None:
            require_vacant(user_path(out))
        record = RunRecord(
            algorithm=references.portable_name(algorithm) or algorithm,
            league=bool(league),
            env=references.portable_name(env),
            env_args=arguments.store(env_args or {}),
            metrics=references.portable_name(metrics),
            callback=references.required_name(callback),
            evaluator=references.required_name(evaluator),
            init=os.fspath(init) if isinstance(init, str | os.PathLike) else None,
            data=None if data is None else str(find_data(data).absolute()),
            trust_code=bool(trust_code),
            seed=whole_number("seed", seed, 0, MAX_SEED),
            device=str(device),
            settings={},
            limits={name: float(v) for name, v in first_limits.given().items()},
            versions=run_record.versions(),
        )
        with contextlib.ExitStack() as if_failed, contextlib.ExitStack() as held:
            tracked = trackers.choose(track, record)
            rival = None if league else opponents.choose(opponent, record)
            require_one_source(record, settings, given)
            _require_returns(first_limits, record, settings)
            taught_by = opponents.teachers(settings.plain(), given, record)
            measure = references.find_function("metrics", metrics)
            judge = references.find_function("evaluator", evaluator)
            task = Task(env, env_args or {}, measure, judge, rival, taught_by)
            task = replace(task, untuned=not tuned, tracked=bool(tracked))
            called = references.find_function("callback", callback)
            form = () if first is None or data is not None else settings.fixed
            inherited = {name: getattr(settings, name) for name in form}
            commission = RunSpec(record, task, settings, inherited | given, Curriculum(), placement)
            rig = self._rig(commission, opponent, None)
            held.callback(rig.close)
            record.code = run_record.code_digests(env, record)
            rig.require_effect(Curriculum(), setting_effects.chosen_in(given, kind, tuned))
            if first is not None:
                rig.warm_start(start_from(first, record.init, settings, given))
            if out is None:
                stem = "-".join(references.short_name(name) for name in (algorithm, record.env))
                run = Run.create_numbered(user_path("runs") / re.sub(r"[^\w-]+", "-", stem), record)
            else:
                run = Run.create(user_path(out), record)
            if_failed.callback(run.discard_if_unused)  # It would block the corrected command.
            held.callback(run.close)
            opponents.keep(rival, taught_by, run, record)
            rig.attach_to_run(run, resumed=False)
            trackers.note_folder(record, run, bool(tracked))
            self._loop = Loop(rig, Curriculum(), called, run, record, tracked)
            held.callback(self._loop.close)
            if tracked:
                run.write_record(record)
            if first is not None or getattr(rig.base, "outsiders", None):
                self._loop.save()  # So that no resume ever needs the other agents.
            self._held = held.pop_all()
            if_failed.pop_all()
        run_record.warn_of_lost_arguments(record)

    @classmethod
    @anchored()
    def resume(
        cls,
        run: str | os.PathLike[str],
        config: ConfigLike = None,
        *,
        workers: int | None = None,
        address: str | None = None,
        cluster: Mapping[str, Any] | None = None,
        env: EnvLike | None = None,
        env_args: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        metrics: MetricsFn | str | None = None,
        callback: Callback | str | None = None,
        evaluator: EvaluatorFn | str | None = None,
        track: trackers.TrackLike = None,
        algorithm: str | None = None,
        opponent: PlayerLike | None = None,
        trust_code: bool = False,
    ) -> Self:
        """Continue a run from its last whole checkpoint, with the settings in `config` changed.

        This imports the code that the run names. The other arguments replace what it recorded;
        they are needed when a file has moved, or for an object that has no importable name.
        """
        given = read_config(config)
        with contextlib.ExitStack() as held:
            folder = Run.open(user_path(run))
            held.callback(folder.close)
            checkpoint = folder.checkpoint_manager.read(CHECKPOINT_PARTS)
            saved = checkpoint.parts["trainer"] if checkpoint else None
            before = folder.read_record(saved and saved["record"])
            if before.imported_from is not None:
                imports.search_in(Path(before.imported_from))
            placement = run_record.recall_placement(before, workers, address, cluster)
            algorithm = run_record.recall_algorithm(before, algorithm)
            kind = settings_kind(algorithm, before.league)
            settings = kind.parse(before.settings).revised(given, moved_code=True)
            env, all_args = run_record.recall_environment(before, env, env_args or {})
            record = before.model_copy(deep=True)
            record.algorithm = algorithm
            record.env = references.portable_name(env)
            record.env_args = arguments.store(all_args)
            tracked = trackers.choose(track, record)
            record.trust_code |= bool(trust_code)
            kept = opponent is None or before.league
            rival = opponents.recall(folder, record) if kept else opponents.choose(opponent, record)
            if evaluator not in (None, "none") and settings.eval_steps is None:
                settings = settings.revised(EVALUATING | given)
            metrics = run_record.recall_function(before.metrics, metrics)
            callback = run_record.recall_function(before.callback, callback)
            evaluator = run_record.recall_function(before.evaluator, evaluator)
            record.metrics = references.portable_name(metrics)
            record.device = str(device or before.device)
            record.callback = references.required_name(callback)
            record.evaluator = references.required_name(evaluator)
            require_one_source(record, settings, given)
            called = references.find_function("callback", callback)
            course = run_record.recall_course(
                saved, settings, given, record, all_args, env_args or {}
            )
            named = [settings.plain(), course.settings]
            taught_by = opponents.teachers(named, given, record, folder)
            measure = references.find_function("metrics", metrics)
            judge = references.find_function("evaluator", evaluator)
            task = Task(env, all_args, measure, judge, rival, taught_by, tracked=bool(tracked))
            commission = RunSpec(record, task, settings, given, course, placement)
            rig = cls._rig(commission, opponent, folder)
            held.callback(rig.close)
            rig.require_effect(course, kind.parse(before.settings).news_in(given))
            record.code = run_record.code_digests(env, record)
            record.task += run_record.is_new_task(record, before)
            if checkpoint is None and record.init is not None:
                first = load(record.init, trust_code=record.trust_code)
                rig.warm_start(start_from(first, record.init, settings, given))
            rig.attach_to_run(folder, resumed=checkpoint is not None)

            trackers.note_folder(record, folder, bool(tracked))
            self = cls.__new__(cls)
            self._loop = Loop(rig, course, called, folder, record, tracked, checkpoint)
            held.callback(self._loop.close)
            run_record.note_changes(record, before, self.result["steps"])
            opponents.keep(rival, taught_by, folder, record)
            folder.write_record(record)
            if checkpoint is None:
                log.warning("The run has no checkpoint, so it begins again from its seed.")
            self._held = held.pop_all()
        if arguments.missing(record.env_args) != arguments.missing(before.env_args):
            run_record.warn_of_lost_arguments(record)
        return self

    @property
    def run(self) -> Path:
        """The run's folder."""
        return self._loop.run.folder

    @property
    def config(self) -> dict[str, Any]:
        """A copy of every setting in force."""
        return self._loop.rig.settings.plain()

    @property
    def limits(self) -> dict[str, float]:
        """The totals at which `fit` stops if it is given no others."""
        return self._loop.limits.given()

    @property
    def result(self) -> dict[str, Any]:
        """A copy of the latest iteration's result."""
        return copy.deepcopy(self._loop.result)

    @property
    def agent(self) -> Agent:
        """A copy of the agent as it is now, which further training leaves alone."""
        loop = self._loop
        changes = secrets.masked(loop.rig.env_changes)
        return with_origin(
            loop.rig.agent(), Origin(loop.record.masked(), changes, loop.result["iteration"])
        )

    def train(self) -> dict[str, Any]:
        """Run one iteration, and return its result."""
        self._loop.train()
        return self.result

    def fit(
        self,
        steps: float | None = None,
        *,
        updates: float | None = None,
        iterations: float | None = None,
        seconds: float | None = None,
        stop_return: float | None = None,
        progress: Callable[[dict[str, Any]], object] | None = None,
    ) -> dict[str, Any]:
        """Train up to the first limit that is met, save, and return the last result.

        `steps`, `updates` and `iterations` are totals for the run, and `seconds` counts from now.
        With no limit, the run's last limits apply, or else its `budget`. `progress` is called
        with each result. Ctrl-C and SIGTERM save, then raise `KeyboardInterrupt`.
        """
        limits = Limits(steps, updates, iterations, seconds, stop_return)
        _require_returns(limits, self._loop.record, self._loop.rig.settings)
        self._loop.fit(limits, lambda: progress and progress(self.result))
        return self.result

    def read_records(self) -> list[Any]:
        """The records that the metrics function has logged, oldest first. This clears the log."""
        return self._loop.records.take()

    def save(self) -> Path:
        """Write a checkpoint, and return its folder."""
        return self._loop.save()

    def close(self) -> None:
        """Save any progress, close the environments and workers, and free the run."""
        with self._held:
            self._loop.save_progress()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._loop.trackers.outcome = outcome_of(error)
        # An error on its way out says more than a second one from saving.
        with contextlib.suppress(*([] if error is None else [RandoriError])):
            self.close()
        if isinstance(error, UsageError) and self._loop.result["iteration"] == 0:
            self._loop.run.discard_if_unused()  # It would only block the corrected command.

    @classmethod
    def _rig(cls, commission: RunSpec, opponent: PlayerLike | None, run: Run | None) -> BaseSetup:
        """The rig, whose final settings are also put in the run's record."""
        check_stages(commission.base)
        rig = cls._placed_rig(commission, opponent, run)
        commission.record.settings = rig.base.plain()
        return rig

    @classmethod
    def _placed_rig(
        cls, commission: RunSpec, opponent: PlayerLike | None, run: Run | None
    ) -> BaseSetup:
        record, settings, placement = commission.record, commission.base, commission.placement
        rig: BaseSetup
        if isinstance(settings, LeagueSettings):
            settings, guests = opponents.outsiders(settings, opponent, record, run)
            rig = LeagueSetup(commission._replace(base=settings), guests)
        elif placement.options.learners is not None:
            raise UsageError("Only a league has several `learners`. Leave the option out.")
        elif record.data is not None:
            rig, placement = OfflineSetup(commission), Placement()
        else:
            rig = OnlineSetup(commission)
        run_record.note_placement(record, placement)
        record.imported_from = record.imported_from or imports.searched_working_folder()
        return rig


def _require_returns(limits: Limits, record: RunRecord, settings: Settings) -> None:
    if limits.stop_return is not None and record.data is not None and settings.eval_steps is None:
        raise UsageError(f"{NO_RETURNS} Set `eval_steps`, or leave --stop-return out.")
