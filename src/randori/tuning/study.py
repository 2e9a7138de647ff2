"""`randori.tune`: the opening of a study in its folder, whether it is new or goes on."""

import contextlib
import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from randori.base import arguments
from randori.base.errors import UsageError, missing_extra, whole_number
from randori.base.paths import anchored, user_path
from randori.base.threads import cores
from randori.base.types import State
from randori.datasets.step_files import DataLike
from randori.maths.rng import MAX_SEED, Purpose, derive
from randori.registry import env_ids, environments
from randori.registry.configs import ConfigLike, read_config
from randori.registry.environments import EnvLike
from randori.registry.players import PlayerLike
from randori.training.trainer import Trainer
from randori.tuning import results
from randori.tuning.results import Tuning
from randori.tuning.search import FIRST_TRIALS, Search
from randori.tuning.space import SpaceLike, default_space, read_space
from randori.tuning.trials import TrialProcess

_JOURNAL, _SCRATCH, _LOCK = "study.log", ".randori-trials", "lock"
_MAX_TRIALS = 10_000
_EVALUATIONS = 4  # Of a trial. It may be pruned at any but the first and the last.
_EPISODES, _GAMES = 20, 100


@anchored()
def tune(
    algorithm: str,
    env: EnvLike,
    config: ConfigLike = None,
    *,
    steps: int,
    out: str | os.PathLike[str],
    trials: int = 30,
    space: SpaceLike = None,
    seed: int = 0,
    jobs: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    init: str | os.PathLike[str] | None = None,
    opponent: PlayerLike | None = None,
    data: DataLike = None,
    trust_code: bool = False,
    progress: Callable[[str], object] | None = None,
) -> Tuning:
    """Search for the settings with which `algorithm` does best after `steps`, in the folder `out`.

    The same call continues a study that was stopped, up to `trials` in all. What `config` sets is
    not varied, unless it is in `space`, a TOML file or a dict. `jobs` trials train at once, by
    default one on each core. `progress` gets a line for each. The rest is as in `Trainer`.
    """
    optuna = _import_optuna()
    steps, seed = whole_number("steps", steps), whole_number("seed", seed, 0, MAX_SEED)
    trials = whole_number("trials", trials, most=_MAX_TRIALS)
    job_count = whole_number("jobs", cores() if jobs is None else jobs, most=1000)
    given, folder = read_config(config), user_path(out).absolute()
    options: State = {
        "algorithm": algorithm,
        "env": env_ids.portable(environments.require_factory(env)),
    }
    options |= {"env_args": env_args or {}, "init": init, "opponent": opponent, "data": data}
    options |= {"trust_code": trust_code}
    with _locked(folder), contextlib.ExitStack() as stack:
        # One run is built here, which shows any mistake and the defaults for this task.
        evaluation = {"eval_steps": math.ceil(steps / _EVALUATIONS), "tensorboard": False}
        scratch, limits = folder / _SCRATCH / "first", {"steps": steps}
        with Trainer(**options, config=given | evaluation, limits=limits, out=scratch) as first:
            setup = first._loop.setup
            settings, record = setup.base, first._loop.record
            is_game = setup.periodic_evaluator.has_eval_opponent(settings)
        if not given.keys() & {"eval_episodes", "eval_cases"}:
            evaluation["eval_episodes"] = _GAMES if is_game else _EPISODES
        if space is None:
            kept = {*given, *(settings.fixed if init is not None else ())}
            ranges = {
                name: each for name, each in default_space(settings).items() if name not in kept
            }
        else:
            ranges = read_space(space, settings)
        if not ranges:
            raise UsageError(
                "All the usual hyperparameters are set. Give others to vary, in --space."
            )
        if jobs is None and environments.known_limit(options["env"], env_args or {}) is not None:
            job_count = 1

        journal = optuna.storages.journal
        (folder / f"{_JOURNAL}.lock").unlink(missing_ok=True)  # A kill may have left it.
        lock = journal.JournalFileOpenLock(str(folder / _JOURNAL))
        storage = journal.JournalStorage(journal.JournalFileBackend(str(folder / _JOURNAL), lock))
        study = optuna.create_study(
            storage=storage, study_name="randori", direction="maximize", load_if_exists=True
        )
        conditions = record.masked().model_dump(
            mode="json",
            include={"algorithm", "env", "env_args", "init", "opponent", "data", "initial_data"},
        )
        conditions |= {
            "steps": steps,
            "seed": seed,
            "config": arguments.masked_within(given),
            "space": repr(ranges),
        }
        _require_same_study(study, json.loads(json.dumps(conditions, default=str)), folder)
        study.sampler = optuna.samplers.TPESampler(
            seed=derive(seed, Purpose.LEARNER, len(study.trials)) % 2**32,
            n_startup_trials=FIRST_TRIALS,
            multivariate=True,
        )
        study.pruner = optuna.pruners.PercentilePruner(75, n_startup_trials=5, n_warmup_steps=2)

        processes = [
            TrialProcess(options, folder / _SCRATCH, max(cores() // job_count, 1))
            for _ in range(job_count)
        ]
        for process in processes:
            stack.callback(process.close)
        search = Search(optuna, study, processes, given | evaluation, steps, seed, progress)
        search.run_trials(trials, ranges, settings.plain(), is_own_space=space is not None)
        finalists = search.run_final_round()
        importances = _importances(optuna, study)
        return results.write(folder, given, search.trials(), finalists, importances)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a new or earlier study's `folder`, with empty scratch space in it."""
    others = {each.name for each in folder.glob("*")} - {_LOCK, _SCRATCH}
    if folder.is_file() or (others and _JOURNAL not in others):
        raise UsageError(f"{folder} already exists and holds no study. Choose another --out.")
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"The study {folder} is in use by another process. Stop that first."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot write a study at {folder}: {error.strerror}.") from None
    with lock:
        shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        (folder / _SCRATCH).mkdir()
        try:
            yield
        finally:
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)


def _require_same_study(study: Any, conditions: State, folder: Path) -> None:
    has_scores = any(each.value is not None for each in study.trials)
    for name, value in study.user_attrs.get("conditions", {}).items() if has_scores else ():
        if value != conditions[name]:
            raise UsageError(
                f"The study in {folder} has another `{name}`. Give the same to continue it, or "
                "choose another --out."
            )
    study.set_user_attr("conditions", conditions)


def _importances(optuna: Any, study: Any) -> dict[str, float]:
    """Each setting's share in what sets the best trials apart, if there are enough to tell."""
    complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    if len(complete) < 5 or len({each.value for each in complete}) == 1:
        return {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Optuna calls it experimental.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in shares.items()}


def _import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise missing_extra("optuna", "`tune` needs Optuna") from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna
