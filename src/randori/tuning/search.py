"""The trials of a study, and then a final round between the best of them and the defaults.

The best of many noisy scores is partly luck. So the final round trains on new seeds and plays new
episodes, and the defaults stay unless a trial's settings beat them there by more than the noise.
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from randori.base.errors import UsageError
from randori.base.text import format_number
from randori.base.types import State
from randori.maths.rng import MAX_SEED, Purpose, derive
from randori.tuning.results import Finalist, Trial
from randori.tuning.space import Space, near_defaults, suggest
from randori.tuning.trials import TrialError, TrialProcess

FIRST_TRIALS = 12  # These stay near the defaults, since most of a space is far worse.
_FINALISTS, _FINAL_SEEDS = 3, 5
_FAILURES_TO_GIVE_UP = 5  # Of the first trials.


class Search:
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
                if (number := len(self._study.trials)) < FIRST_TRIALS:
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
        candidates: dict[int | None, State] = {None: {}}
        candidates |= {each.number: each.settings for each in best}
        config = self._config | {"eval_steps": self._steps}

        def key(number: int | None, repeat: int) -> str:
            return f"final {json.dumps(candidates[number])} {repeat}"

        def run(process: TrialProcess, job: tuple[int | None, int]) -> None:
            score = None
            with contextlib.suppress(TrialError):
                seed = derive(self._seed, Purpose.LEARNER, 1, job[1]) & MAX_SEED
                score = process.run(config | candidates[job[0]], seed, self._steps, True, bool)
            with self._lock:
                if not self._is_stopping:
                    self._study.set_user_attr(key(*job), score)

        jobs = [(number, repeat) for number in candidates for repeat in range(_FINAL_SEEDS)]
        if left := [job for job in jobs if key(*job) not in self._study.user_attrs]:
            self._say(
                f"Training the best {len(best)} and the defaults on {_FINAL_SEEDS} new seeds."
            )
            self._side_by_side(run, left)
        scores = self._study.user_attrs
        return [
            Finalist.of(number, settings, [scores[key(number, n)] for n in range(_FINAL_SEEDS)])
            for number, settings in candidates.items()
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
