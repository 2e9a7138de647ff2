"""`randori.tune`: the trials, and then a final round between the best of them and the defaults.

The best of many noisy scores is partly luck. So the final round trains on new seeds and plays new
episodes, and the defaults stay unless a trial's settings beat them there by more than the noise.
"""

import contextlib
import json
import logging
import math
import os
import queue
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from randori.base import arguments
from randori.base.errors import UsageError, missing_extra, whole_number
from randori.base.paths import anchored, user_path
from randori.base.text import format_number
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
from randori.tuning.results import Finalist, Trial, Tuning
from randori.tuning.space import Space, SpaceLike, default_space, near_defaults, read_space, suggest
from randori.tuning.trials import TrialError, TrialProcess

_JOURNAL, _SCRATCH, _LOCK = "study.log", ".randori-trials", "lock"
_MAX_TRIALS = 10_000
_EVALUATIONS = 4  # Of a trial. It may be pruned at any but the first and the last.
_EPISODES, _GAMES = 20, 100
_FIRST_TRIALS = 12  # These stay near the defaults, since most of a space is far worse.
_FINALISTS, _FINAL_SEEDS = 3, 5
_FAILURES_TO_GIVE_UP = 5  # Of the first trials.

log = logging.getLogger(__name__)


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
    most_jobs = whole_number("jobs", cores() if jobs is None else jobs, most=1000)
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
        with Trainer(
            **options, config=given | evaluation, out=folder / _SCRATCH / "first"
        ) as first:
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
            most_jobs = 1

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
            n_startup_trials=_FIRST_TRIALS,
            multivariate=True,
        )
        study.pruner = optuna.pruners.PercentilePruner(75, n_startup_trials=5, n_warmup_steps=2)

        processes = [
            TrialProcess(options, folder / _SCRATCH, max(cores() // most_jobs, 1))
            for _ in range(most_jobs)
        ]
        for process in processes:
            stack.callback(process.close)
        search = _Search(optuna, study, processes, given | evaluation, steps, seed, progress)
        search.run_trials(trials, ranges, settings.plain(), is_own_space=space is not None)
        finalists = search.run_final_round()
        importances = _importances(optuna, study)
        return results.write(folder, given, search.trials(), finalists, importances)


class _Search:
    """The running of a `study`'s trials on `processes`. All that it finds is kept in the study."""

    def __init__(
        self,
        optuna: Any,
        study: Any,
        processes: Sequence[TrialProcess],
        config: State,
        steps: int,
        seed: int,
        progress: Callable[[str], object] | None,
    ) -> None:
        self._states, self._study, self._processes = optuna.trial.TrialState, study, processes
        self._config, self._steps, self._seed = config, steps, seed
        self._say = progress or (lambda line: None)
        self._lock = threading.Lock()  # Of the study.
        self._is_stopping = False

    def trials(self) -> list[Trial]:
        """The trials that have ended. One that a kill cut off does not count."""
        ended = [t for t in self._study.trials if "ended" in t.user_attrs and t.state.is_finished()]
        return [
            Trial(
                number,
                each.user_attrs["settings"],
                each.value,
                each.state.name.lower(),
                each.user_attrs.get("error"),
            )
            for number, each in enumerate(ended, 1)
        ]

    def run_trials(self, count: int, space: Space, base: State, is_own_space: bool) -> None:
        for each in self._study.get_trials(states=[self._states.RUNNING]):
            self._study.tell(each.number, state=self._states.FAIL)

        def run(process: TrialProcess, _: int) -> None:
            with self._lock:
                if (number := len(self._study.trials)) < _FIRST_TRIALS:
                    generator = np.random.default_rng([self._seed, number])
                    self._study.enqueue_trial(near_defaults(space, base, generator))
                trial = self._study.ask()
                values = suggest(trial, space, base)
                if not is_own_space:  # Show, and keep, only what differs from the defaults.
                    values = {name: each for name, each in values.items() if each != base[name]}
                trial.set_user_attr("settings", values)
            scores: list[float] = []

            def goes_on(score: float) -> bool:
                with self._lock:
                    scores.append(score)
                    trial.report(score, len(scores))
                    return not trial.should_prune()

            score, error = None, None
            try:
                seed = derive(self._seed, Purpose.LEARNER, 0, trial.number) & MAX_SEED
                score = process.run(self._config | values, seed, self._steps, False, goes_on)
            except TrialError as failure:
                error = str(failure)
            with self._lock:
                if self._is_stopping:
                    return
                trial.set_user_attr("error", error)
                trial.set_user_attr("ended", True)
                unscored = self._states.PRUNED if error is None else self._states.FAIL
                self._study.tell(trial, score, unscored if score is None else None)
                ended = self.trials()
                outcome = format_number(score) if score is not None else error or "pruned"
                self._say(f"Trial {len(ended)} of {count}: {outcome}")
                if len(ended) >= min(count, _FAILURES_TO_GIVE_UP) and all(
                    each.error for each in ended
                ):
                    raise UsageError(f"Every trial has failed. The last: {error}")

        self._side_by_side(run, range(len(self.trials()), count))

    def run_final_round(self) -> list[Finalist]:
        """The scores of the defaults, and then of the best trials, on new seeds."""
        complete = [each for each in self.trials() if each.state == "complete"]
        best = sorted(complete, key=lambda each: -(each.score or 0))[:_FINALISTS]
        entrants: dict[int | None, State] = {None: {}}
        entrants |= {each.number: each.settings for each in best}
        config = self._config | {"eval_steps": self._steps}

        def key(number: int | None, repeat: int) -> str:
            return f"final {json.dumps(entrants[number])} {repeat}"

        def run(process: TrialProcess, job: tuple[int | None, int]) -> None:
            score = None
            with contextlib.suppress(TrialError):
                seed = derive(self._seed, Purpose.LEARNER, 1, job[1]) & MAX_SEED
                score = process.run(config | entrants[job[0]], seed, self._steps, True, bool)
            with self._lock:
                if not self._is_stopping:
                    self._study.set_user_attr(key(*job), score)

        jobs = [(number, repeat) for number in entrants for repeat in range(_FINAL_SEEDS)]
        if left := [job for job in jobs if key(*job) not in self._study.user_attrs]:
            self._say(
                f"Training the best {len(best)} and the defaults on {_FINAL_SEEDS} new seeds."
            )
            self._side_by_side(run, left)
        scores = self._study.user_attrs
        return [
            Finalist.of(number, settings, [scores[key(number, n)] for n in range(_FINAL_SEEDS)])
            for number, settings in entrants.items()
        ]

    def _side_by_side(self, run: Callable[[TrialProcess, Any], None], jobs: Sequence[Any]) -> None:
        idle: queue.SimpleQueue[TrialProcess] = queue.SimpleQueue()
        for process in self._processes:
            idle.put(process)

        def run_on_any(job: Any) -> None:
            process = idle.get()
            try:
                run(process, job)
            finally:
                idle.put(process)

        with ThreadPoolExecutor(len(self._processes)) as pool:
            try:
                list(pool.map(run_on_any, jobs))
            except BaseException:
                self._is_stopping = True
                pool.shutdown(wait=False, cancel_futures=True)
                for process in self._processes:
                    process.close()
                raise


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
