"""`Trainer`, the public face of training. It turns its arguments into a `RunSpec`."""

import contextlib
import copy
import logging
import os
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch

from randori.agents.agent import Agent
from randori.api.extract import STRICT_SETTINGS, find_data
from randori.base import arguments, imports, secrets
from randori.base.errors import RandoriError, UsageError, whole_number
from randori.base.paths import anchored, user_path
from randori.base.plain import leaves
from randori.base.settings import Settings
from randori.base.text import format_number
from randori.collect.user_metrics import MetricsFn
from randori.datasets.step_files import DataLike
from randori.distributed.placement import Placement
from randori.learning.defaults import note_given
from randori.maths.rng import MAX_SEED
from randori.registry import references, trackers
from randori.registry.algorithms import find_algorithm
from randori.registry.configs import ConfigLike, read_config
from randori.registry.environments import EnvLike
from randori.registry.players import Origin, PlayerLike, load_to_train, with_origin
from randori.registry.space_files import without_simulator
from randori.storage.metrics_log import read_results
from randori.storage.run import METRICS, Run, RunRecord, SpanRecord, is_run, require_vacant
from randori.tracking import downloads
from randori.tracking.tracker import outcome_of
from randori.training import callbacks, opponents, run_record, setting_effects
from randori.training.build import build_run, make_setup
from randori.training.callbacks import Callback
from randori.training.curriculum import check_stages
from randori.training.limits import Limits
from randori.training.loop import CHECKPOINT_PARTS
from randori.training.notebook import progress_bar
from randori.training.offline import NO_RETURNS, env_or_spaces, require_one_source
from randori.training.periodic_evaluation import EvaluatorFn
from randori.training.rollout_worker import WorkerSpec
from randori.training.setup import RunSpec, StoredRun
from randori.training.warm_start import (
    EVALUATOR_DEFAULTS,
    initial_settings,
    settings_class,
    start_from,
)

log = logging.getLogger(__name__)


class Trainer:
    """Trains `algorithm` on `env` in a new run. Use it in a `with` block, or call `close`.

    `config` is a dict or a TOML file of settings, laid over the task's defaults. `out` is the
    run's folder, by default a new one under `runs`, and a run that is there is replaced only with
    `overwrite`. `env_args` go to the environment. `init` is
    an agent to start from, which is loaded under `trust_code`. In a game the agent plays itself,
    unless there is an `opponent`. With `league`, a population trains, and any `opponent` joins it.
    `data` is recorded play for `bc` to clone, or for `sac`, `dqn` or `mbmpo` to begin from. With
    `strict`, one bad replay in it is an error. `bc` needs no `env` if the data states its spaces,
    or if `spaces` is a file of them.

    `workers` other processes do the playing, on the Ray at `address`, or else on the one that this
    process is on, or else on a private one. `cluster` is a dict of options for them.

    Three functions may be given, each as itself or as path/to/file.py:name:
    - `metrics(transition)` returns numbers to track, and may log records.
    - `callback(control)` is called between iterations. A list of them is called in order.
    - `evaluator(agent, play)` replaces the evaluation during training.

    `track` is "wandb:PROJECT", "mlflow:EXPERIMENT" or your own `Tracker`, or a list of them.
    `limits` is a dict of those that `fit` takes, which the run then keeps from its very start.
    """

    _make_setup = staticmethod(make_setup)  # A server's trainer has its own.

    @anchored()
    def __init__(
        self,
        algorithm: str,
        env: EnvLike | None = None,
        config: ConfigLike = None,
        *,
        seed: int | Literal["random"] = 0,
        workers: int = 0,
        address: str | None = None,
        cluster: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        env_args: Mapping[str, Any] | None = None,
        device: str | torch.device = "cpu",
        metrics: MetricsFn | str | None = None,
        callback: Callback | str | Sequence[Callback | str] | None = None,
        evaluator: EvaluatorFn | str | None = None,
        track: trackers.TrackLike = None,
        init: Agent | str | os.PathLike[str] | None = None,
        opponent: PlayerLike | None = None,
        league: bool = False,
        data: DataLike = None,
        spaces: str | os.PathLike[str] | None = None,
        strict: bool = False,
        trust_code: bool = False,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        settings_cls = settings_class(algorithm, league)
        if strict and data is None:
            raise UsageError("--strict is for the replays in --data. Leave it out.")
        given = read_config(config)
        if strict and "max_bad_share" in settings_cls.model_fields:
            given |= STRICT_SETTINGS
        if isinstance(init, str) and downloads.is_tracked(init):
            init = downloads.pin_one(init)
        init_agent = init if isinstance(init, Agent | None) else load_to_train(init, trust_code)
        settings, kept = initial_settings(
            algorithm, settings_cls, given, init_agent, evaluator is not None
        )
        if seed == "random":
            seed = random.SystemRandom().randrange(2**31)
            log.warning("The seed is %s.", seed)
        placement = Placement.parse(workers, address, cluster)
        first_limits = Limits.parse(limits or {})
        if out is not None and not (overwrite and is_run(user_path(out))):
            require_vacant(user_path(out))
        found = None if data is None else find_data(data)
        found = found.absolute() if isinstance(found, Path) else found
        if overwrite and out is not None and isinstance(found, Path):
            require_outside(found, user_path(out))
        data_path = None if found is None else str(found)
        is_initial_data = find_algorithm(algorithm).takes_logged_steps
        env = env_or_spaces(env, spaces, None if is_initial_data else found)
        record = RunRecord(
            algorithm=references.portable_name(algorithm) or algorithm,
            league=bool(league),
            env=references.portable_name(env),
            env_args=arguments.store(env_args or {}),
            metrics=references.portable_name(metrics),
            callback=callbacks.names_of(callback),
            evaluator=references.required_name(evaluator),
            init=os.fspath(init) if isinstance(init, str | os.PathLike) else None,
            data=None if is_initial_data else data_path,
            initial_data=data_path if is_initial_data else None,
            trust_code=bool(trust_code),
            seed=whole_number("seed", seed, 0, MAX_SEED),
            device=str(device),
            settings={},
            span=None if "schedule_steps" in given else SpanRecord(),
            limits={name: float(v) for name, v in first_limits.given().items()},
            versions=run_record.versions(),
        )
        run_trackers = trackers.choose(track, record)
        opponent_spec = None if league else opponents.choose(opponent, record)
        require_one_source(record, settings)
        _require_returns(first_limits, record, settings)
        check_stages(settings)
        worker = WorkerSpec(
            algorithm=record.algorithm,
            env=env if record.data is None else without_simulator(env),
            env_args=env_args or {},
            opponent=opponent_spec,
            teachers=opponents.teachers(settings.plain(), given, record),
            metrics_fn=references.find_function("metrics", metrics),
        )
        settings, outsiders = opponents.outsiders(settings, opponent, record)
        warm_start, inherited = None, {}
        if init_agent is not None:
            warm_start = start_from(init_agent, record.init, settings, given)
            if record.data is None:
                inherited = {name: getattr(settings, name) for name in settings.fixed}
        spec = RunSpec(
            record=record,
            worker=worker,
            settings=settings,
            placement=placement,
            given=inherited | given,
            chosen=setting_effects.chosen_in(given, settings_cls),
            kept=kept,
            warm_start=warm_start,
            outsiders=outsiders,
            evaluator=references.find_function("evaluator", evaluator),
            callback=callbacks.combined(callback),
            trackers=run_trackers,
            out=out,
            overwrite=overwrite,
            data=found,
        )
        self._loop, self._resources = build_run(spec, self._make_setup)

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
        callback: Callback | str | Sequence[Callback | str] | None = None,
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
        with contextlib.ExitStack() as resources:
            folder = Run.open(user_path(run))
            resources.callback(folder.close)
            checkpoint = folder.checkpoint_manager.read(CHECKPOINT_PARTS)
            saved = checkpoint.parts["trainer"] if checkpoint else None
            before = folder.read_record(saved and saved["record"])
            if before.imported_from is not None:
                imports.search_in(Path(before.imported_from))

            # Each argument replaces what the run recorded.
            placement = run_record.recall_placement(before, workers, address, cluster)
            algorithm = run_record.recall_algorithm(before, algorithm)
            old_settings = settings_class(algorithm, before.league).parse(before.settings)
            settings = old_settings.revised(given, moved_code=True)
            if evaluator not in (None, "none") and settings.eval_steps is None:
                settings = settings.revised(EVALUATOR_DEFAULTS | given)
            env, all_env_args = run_record.recall_environment(before, env, env_args or {})
            metrics = run_record.recall_function(before.metrics, metrics)
            callback = run_record.recall_function(before.callback, callback)
            evaluator = run_record.recall_function(before.evaluator, evaluator)

            record = before.model_copy(deep=True)
            record.algorithm = algorithm
            note_given(record.defaults, given)
            record.span = None if "schedule_steps" in given else record.span
            record.env = references.portable_name(env)
            record.env_args = arguments.store(all_env_args)
            run_trackers = trackers.choose(track, record)
            record.trust_code |= bool(trust_code)
            if opponent is None or before.league:
                opponent_spec = opponents.recall(folder, record)
            else:
                opponent_spec = opponents.choose(opponent, record)
            record.metrics = references.portable_name(metrics)
            record.device = str(device or before.device)
            record.callback = callbacks.names_of(callback)
            record.evaluator = references.required_name(evaluator)

            require_one_source(record, settings)
            curriculum = run_record.recall_curriculum(
                saved, settings, given, record, all_env_args, env_args or {}
            )
            check_stages(settings)
            all_values = [settings.plain(), curriculum.settings]
            worker = WorkerSpec(
                algorithm=algorithm,
                env=env if record.data is None else without_simulator(env),
                env_args=all_env_args,
                opponent=opponent_spec,
                teachers=opponents.teachers(all_values, given, record, folder),
                metrics_fn=references.find_function("metrics", metrics),
            )
            settings, outsiders = opponents.outsiders(settings, opponent, record, folder)
            warm_start = None
            if checkpoint is None and record.init is not None:
                init_agent = load_to_train(record.init, record.trust_code)
                warm_start = start_from(init_agent, record.init, settings, given)
            spec = RunSpec(
                record=record,
                worker=worker,
                settings=settings,
                placement=placement,
                curriculum=curriculum,
                given=given,
                chosen=old_settings.effective_changes(given),
                warm_start=warm_start,
                outsiders=outsiders,
                evaluator=references.find_function("evaluator", evaluator),
                callback=callbacks.combined(callback),
                trackers=run_trackers,
                stored=StoredRun(folder, before, checkpoint),
            )
            self = cls.__new__(cls)
            self._loop, built = build_run(spec, cls._make_setup)
            resources.push(built)
            self._resources = resources.pop_all()
        return self

    @property
    def run(self) -> Path:
        """The run's folder."""
        return self._loop.run.folder

    @property
    def config(self) -> dict[str, Any]:
        """A copy of every setting in force."""
        return self._loop.setup.settings.plain()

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
        changes = secrets.masked(loop.setup.env_changes)
        origin = Origin(loop.record.masked(), changes, loop.result["iteration"], is_trusted=True)
        return with_origin(loop.setup.agent(), origin)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A flat dict of each iteration's single values, for `pandas.DataFrame`."""
        return [
            {name: value for name, value in leaves(result) if not isinstance(value, dict | list)}
            for result in read_results(self.run / METRICS)
        ]

    def __repr__(self) -> str:
        record, result = self._loop.record, self._loop.result
        task = " on ".join(map(references.short_name, (record.algorithm, record.env)))
        has_return = result["return_mean"] is not None and not result["self_play"]
        mean = f", return {format_number(result['return_mean'])}" if has_return else ""
        return f"<Trainer of {task} in {result['run']}: {result['steps']:,} steps{mean}>"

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
        _require_returns(limits, self._loop.record, self._loop.setup.settings)
        before = self._loop.result["iteration"]
        with progress_bar(lambda result: self._loop.limits.share_done(result)) as show:

            def after_each() -> None:
                show(self._loop.result)
                if progress is not None:
                    progress(self.result)

            self._loop.fit(limits, after_each)
        if self._loop.result["iteration"] == before:
            self._say_why_idle()
        elif not self._loop.result["updates"] and "replay_fill" in self.config:
            log.warning("Nothing has been learned yet. Train for longer, or lower `replay_fill`.")
        return self.result

    def _say_why_idle(self) -> None:
        if (limit := self._loop.limits.met(self._loop.result)) is not None:
            log.warning("The run has already met its limit. To go on, raise `%s`.", limit)
        elif (reason := self._loop.result["finished"]) is not None:
            log.warning("Nothing is left to train: the run has finished by its `%s`.", reason)

    def read_records(self) -> list[Any]:
        """The records that the metrics function has logged, oldest first. This clears the log."""
        return self._loop.records.pop_all()

    def save(self) -> Path:
        """Write a checkpoint, and return its folder."""
        return self._loop.save()

    def close(self) -> None:
        """Save any progress, close the environments and workers, and free the run."""
        with self._resources:
            self._loop.save_progress()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
            return
        self._loop.trackers.outcome = outcome_of(error)
        # An error on its way out says more than a second one from saving.
        with contextlib.suppress(RandoriError):
            self.close()
        if isinstance(error, UsageError) and self._loop.result["iteration"] == 0:
            self._loop.run.discard_if_unused()  # It would only block the corrected command.


def require_outside(source: Path, run: Path) -> None:
    """Refuse to replace a `run` that holds what the new one is made from."""
    if source.resolve().is_relative_to(run.resolve()):
        raise UsageError(
            f"{source} is within {run}, so replacing that run would delete it. Move it, or choose "
            "another --out."
        )


def _require_returns(limits: Limits, record: RunRecord, settings: Settings) -> None:
    if limits.stop_return is not None and record.data is not None and settings.eval_steps is None:
        raise UsageError(f"{NO_RETURNS} Set `eval_steps`, or leave --stop-return out.")
