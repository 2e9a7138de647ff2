"""Any algorithm as a trainable for Ray Tune."""

import functools
import math
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from randori.api.extract import find_data
from randori.base.code_bundle import CodeBundle
from randori.base.errors import UsageError, missing_extra, whole_or_none
from randori.base.settings import Settings
from randori.base.threads import cores
from randori.base.types import State
from randori.collect.user_metrics import MetricsFn
from randori.distributed import cluster
from randori.distributed.placement import Placement, Role, device_under_ray, require_amount
from randori.distributed.resources import bundles_for
from randori.registry import env_ids, environments, references
from randori.registry.algorithms import find_algorithm
from randori.registry.configs import ConfigLike, read_config
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike, find_player
from randori.storage.run import copy_latest, peek_record
from randori.training.limits import Limits
from randori.training.trainer import Trainer

_REPORTS = 20  # In a trial, unless told otherwise.


def trainable(
    algorithm: str,
    env: EnvLike,
    config: ConfigLike = None,
    *,
    steps: int | None = None,
    report_steps: int | None = None,
    workers: int = 0,
    address: str | None = None,
    cluster: Mapping[str, Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    device: str = "cpu",
    learner_cpus: float = 1,
    learner_gpus: float | None = None,
    metrics: MetricsFn | str | None = None,
    data: str | os.PathLike[str] | None = None,
    opponent: PlayerLike | None = None,
    trust_code: bool = False,
) -> Any:
    """What to give `ray.tune.Tuner`. If this process is on no Ray, it joins one as `Trainer` does.

    A trial's config holds settings, which lie over `config`, and may hold `seed` and `env_args`. It
    trains to `steps`, or else its `budget`. Every `report_steps`, by default a twentieth of that,
    it reports a result with a checkpoint that is a run's folder. Its learner asks Tune for
    `learner_cpus` and `learner_gpus`, by default one GPU on cuda. The rest is as in `Trainer`.
    """
    placement = Placement.parse(workers, None, cluster)._replace(address=address)
    settings, kind = read_config(config), find_algorithm(algorithm)
    checked = kind.settings.parse(settings).plain()
    with environments.opened(env, 1, env_args or {}):  # A mistake should not fail every trial.
        pass
    gpus = float(str(device).startswith("cuda")) if learner_gpus is None else learner_gpus
    trial = functools.partial(
        _run_trial,
        algorithm=references.portable_name(algorithm) or algorithm,
        env=env_ids.portable(environments.require_factory(env)),
        settings={name: checked[name] for name in {str(key).partition(".")[0] for key in settings}},
        steps=whole_or_none("steps", steps, most=10**15),
        report_steps=whole_or_none("report_steps", report_steps),
        env_args=dict(env_args or {}),
        options={
            "workers": workers,
            "cluster": cluster,
            "device": device_under_ray(str(device), gpus),
            "metrics": references.find_function("metrics", metrics),
            "opponent": None if opponent is None else find_player(opponent, trust_code),
            "data": None if data is None else Path(str(find_data(data))).absolute(),
            "trust_code": trust_code,
        },
    )
    if require_amount("learner_cpus", learner_cpus) == 0:
        raise UsageError("`learner_cpus` must be above 0, or Tune would start every trial at once.")
    learner = Role("learner", learner_cpus, require_amount("learner_gpus", gpus))
    return _with_resources(CodeBundle.pack(trial, placement.options.files), learner, placement)


def _with_resources(code_bundle: CodeBundle, learner: Role, placement: Placement) -> Any:
    cluster.import_ray()
    try:
        from ray import tune
    except ImportError:
        raise missing_extra("tune", "This needs Ray Tune") from None
    # Tune would start a Ray with its own defaults.
    cluster.stay_connected(placement, spare_cpus=learner.cpus)
    bundles, private = bundles_for(learner, placement), cluster.is_private()

    def randori_trial(config: State) -> None:
        cluster.set_private(private)
        # The variable that it inherits is for the whole machine, which other trials share.
        os.environ["OMP_NUM_THREADS"] = str(math.ceil(learner.cpus))
        torch.set_num_threads(cores())
        code_bundle.open(cluster.session_folder())(config)

    return tune.with_resources(randori_trial, tune.PlacementGroupFactory(bundles))


def _run_trial(
    config: State,
    *,
    algorithm: str,
    env: EnvLike,
    settings: State,
    steps: int | None,
    report_steps: int | None,
    env_args: State,
    options: State,
) -> None:
    from ray import tune

    own = dict(config)
    seed, env_args = own.pop("seed", 0), env_args | own.pop("env_args", {})
    options = options | {"env_args": env_args}
    with tempfile.TemporaryDirectory(prefix="randori-trial-") as scratch:
        run, reported = Path(scratch, "run"), Path(scratch, "shown")
        if (checkpoint := tune.get_checkpoint()) is None:
            trainer = Trainer(algorithm, env, settings | own, seed=seed, out=run, **options)
        else:
            checkpoint.to_directory(run)
            kind, record = find_algorithm(algorithm).settings, peek_record(run)
            own = _within_range(kind, own)
            changed = own if record is None else kind.parse(record.settings).effective_changes(own)
            del options["opponent"], options["data"]  # The run has its own copies.
            trainer = Trainer.resume(run, changed, env=env, **options)
        with trainer:
            total = steps or trainer.config["budget"]
            report_steps = report_steps or math.ceil(total / _REPORTS)
            trainer._loop.set_limits(Limits(total))  # So that the schedules span the trial.
            while (done := trainer.result["steps"]) < total and not trainer.result["finished"]:
                result = trainer.fit(min((done // report_steps + 1) * report_steps, total))
                in_force = {name: value for name, value in trainer.config.items() if name in own}
                shutil.rmtree(reported, ignore_errors=True)
                copy_latest(run, reported)
                # Or a scheduler might pause it, and Tune then flattens its last result's keys.
                is_last = result["steps"] >= total or bool(result["finished"])
                tune.report(
                    _numbers(result) | {"settings": in_force, "done": is_last},
                    checkpoint=tune.Checkpoint.from_directory(reported),
                )


def _within_range(kind: type[Settings], values: State) -> State:
    """Population-based training scales a number with no regard for its range or its type."""
    try:
        kind.model_validate(values)
    except ValidationError as error:
        for problem in (each for each in error.errors() if len(each["loc"]) == 1):
            name, bounds = str(problem["loc"][0]), problem.get("ctx", {})
            if problem["type"] == "int_from_float":
                return _within_range(kind, values | {name: round(values[name])})
            if (edge := bounds.get("le", bounds.get("ge"))) is not None:
                return _within_range(kind, values | {name: edge})
    return values


def _numbers(result: Mapping[str, Any]) -> State:
    """A result's numbers. Tune cannot rank None, and passes over NaN."""
    numbers: State = {}
    for name, value in result.items():
        if isinstance(value, dict) and not name.endswith("histogram"):
            numbers[name] = _numbers(value)
        elif isinstance(value, int | float) or name.endswith(("_mean", "_min", "_max")):
            numbers[name] = math.nan if value is None else value
    return numbers
