"""The training loop, in which every algorithm runs.

An iteration is a training step, any evaluation, the user's callback, the logs and any checkpoint.
The loop also owns stopping and signals, and saves before an error gets out.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from randori.base import arguments, secrets
from randori.base.allocator import keep_freed_memory
from randori.base.errors import RandoriError, UsageError
from randori.base.interrupts import Interrupts
from randori.base.task import Defaults
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.learning.algorithm import announce_new_task, finished
from randori.learning.defaults import lengthened_run_defaults, short_run_defaults
from randori.learning.step import StepResult, training_step
from randori.storage.checkpoints import Checkpoint
from randori.storage.run import Run
from randori.tracking.tracker import FINISHED, outcome_of
from randori.training.callbacks import CallbackOutcome, run_callback
from randori.training.curriculum import Curriculum
from randori.training.defaults import describe
from randori.training.eval_workers import EvalWorkers
from randori.training.evaluation_schedule import EvaluationSchedule
from randori.training.fixed_length import batch_steps, fixed_length, late_defaults
from randori.training.limits import Limits
from randori.training.metrics import RecordLog, RunCounters, Timings
from randori.training.rare_rewards import RareRewardWatch
from randori.training.run_writer import RunWriter
from randori.training.schedule_span import ScheduleSpan
from randori.training.scoring import Scorer
from randori.training.setup import RunSpec, TrainingSetup

CHECKPOINT_PARTS = ("agent", "trainer")

log = logging.getLogger(__name__)


class Loop:
    """The loop that trains a setup's learner on what its source gives, and keeps `run` up to date.

    It continues from the spec's checkpoint, if any, and changes no file until that has worked.
    """

    def __init__(
        self, spec: RunSpec, setup: TrainingSetup, run: Run, eval_workers: EvalWorkers | None = None
    ) -> None:
        self.setup, self.run, self.record = setup, run, spec.record
        self.records = RecordLog()
        self._curriculum, self._callback = spec.curriculum, spec.callback
        self._counters = RunCounters()
        self._rare_rewards = RareRewardWatch()
        self._scorer = Scorer(setup, run.checkpoint_manager, spec.record)
        checkpoint = spec.checkpoint
        result = self._counters.blank() if checkpoint is None else self._restore(checkpoint)
        self.result = self._labelled(result)
        self._rank = self._scorer.unscored(self._task)  # Of the present state.
        self._saved = None if checkpoint is None else checkpoint.folder  # The present state's.
        self._unlogged: State | None = None  # The result of an iteration that is being evaluated.
        self._save_seconds = 0.0  # Spent on the last iteration's logs and checkpoint.
        self._is_consistent = True  # False while the learner, counters and logs may disagree.
        self._span = None if spec.record.span is None else ScheduleSpan(spec.record.span)
        # The settings that the user chose, while the run's length may still decide the others.
        self._given: set[str] | None = None
        if checkpoint is None:
            if not (spec.stored or spec.record.league or spec.record.init):
                self._given = {*spec.given, *(spec.kept or ())}
            self._follow_limits()
        self._writer = RunWriter(run, spec, setup, self._counters)
        self.trackers = self._writer.trackers
        self._evaluations = EvaluationSchedule(
            setup, self._scorer, run.checkpoint_manager, self._writer, eval_workers
        )

    @property
    def limits(self) -> Limits:
        """The limits that the run was last given, or else its budget."""
        return Limits(**(self.record.limits or {"steps": self.setup.settings.budget}))

    def train(self) -> None:
        """Run one iteration."""
        with self._guarded() as interrupts:
            self._iterate(interrupts, Limits())

    def set_limits(self, asked: Limits) -> None:
        """Replace the run's limits with any in `asked`, and have the schedules follow them."""
        self._require_consistent()
        before = self.record.model_copy(deep=True)
        if given := {name: float(value) for name, value in asked.given().items()}:
            if "seconds" in given:
                given["seconds"] += self._counters.seconds
            self.record.limits = given
        self._follow_limits()
        if self.record != before:
            self.run.write_record(self.record)

    def fit(self, asked: Limits, after_each: Callable[[], object]) -> None:
        """Run iterations up to the first limit, and save.

        Any limits in `asked` replace the run's own, with `seconds` counted from now.
        """
        self.set_limits(asked)
        limits = self.limits
        with self._guarded() as interrupts:
            while not (interrupts.requested or limits.met(self.result) or self.result["finished"]):
                self._iterate(interrupts, limits)
                self._follow_speed(limits)
                after_each()
                self._scorer.require_reachable(limits, self._curriculum.stage)
                if self.result["stopped"]:
                    break
            self.save()
            if not interrupts.requested:
                with interrupts.abandonable():
                    self.setup.after_fit()

    def close(self) -> None:
        """Close the logs. The loop cannot be used again."""
        self._is_consistent = False
        self._writer.close()

    # Settings that follow the run.

    def _follow_limits(self) -> None:
        base, limits = self.setup.base, Limits(**self.record.limits)
        # Cloning ends by itself, so its budget is no guide.
        budget = base.budget if self.record.data is None else base.schedule_steps
        if self._span is not None:
            self._set_span(self._span.for_limits(limits, self.result, base.schedule_steps, budget))
        if self._given is not None and self._counters.iteration == 0:
            self._follow_span(self._given)
        self._follow_lengthening(limits)

    def _follow_lengthening(self, limits: Limits) -> None:
        if found := lengthened_run_defaults(self.record.defaults, self.setup.base, limits.steps):
            self._change_defaults(found)

    def _follow_span(self, given: set[str]) -> None:
        base = self.setup.base
        found = short_run_defaults(self.record.defaults, base.schedule_steps)
        if found and found.values.keys() <= type(base).model_fields.keys():  # IMPALA has others.
            values = {name: value for name, value in found.values.items() if name not in given}
            self._change_base(values)
            self.record.defaults.append(found._replace(values=values)._asdict())
            self._given = None

    def _follow_speed(self, limits: Limits) -> None:
        if self._span and (span := self._span.after(self.result, limits, self.setup.base.budget)):
            self._set_span(span)
            self._follow_lengthening(limits)
            self.run.write_record(self.record)

    def _follow_length(self, lengths: Sequence[int]) -> None:
        base = self.setup.base
        if not base.stages and (found := late_defaults(self.record.defaults, base, lengths)):
            self._change_defaults(found)
            self.run.write_record(self.record)

    def _change_defaults(self, found: Defaults) -> None:
        self._change_base(found.values)
        self.record.defaults.append(found._asdict())
        for line in describe(self.record.defaults[-1:]):
            log.warning("%s", line)

    def _set_span(self, span: int) -> None:
        if span != self.setup.base.schedule_steps:
            self._change_base({"schedule_steps": span})

    def _change_base(self, values: Mapping[str, Any]) -> None:
        setup = self.setup
        base = setup.base.revised(values)
        setup.reconfigure(self._curriculum.settings_over(base), setup.env_changes)
        setup.base = base
        self.record.settings |= values

    # One iteration.

    def _iterate(self, interrupts: Interrupts, limits: Limits) -> None:
        length = fixed_length(self._counters.lengths)
        self._follow_length(self._counters.lengths)
        settings, task = self.setup.settings, self._task
        step = training_step(
            self.setup.learner,
            self.setup.source,
            min_steps=batch_steps(settings, length, self._counters.steps),
            steps_so_far=self._counters.steps,
            while_collecting=self._collecting(interrupts),
        )
        learned_at = time.perf_counter()
        is_save_due = self._writer.seconds_since_checkpoint() >= settings.checkpoint_seconds
        self._unlogged = result = self._count(step)
        self._rank = self._scorer.unscored(task)
        try:
            with interrupts.abandonable():
                self._evaluate(result, step.report)
                outcome = self._run_callback(result)
                result.update(outcome.fields)
                self._finish_evaluations(result, limits)
            self._apply(outcome.curriculum, result)
        finally:  # The iteration counts, whatever the user's code does.
            self._log()
        self._writer.add_to_tensorboard(result)

        # A new best by evaluation, or the last agent of a task, may not be there to save later.
        is_best = self._rank.score is not None and (self._rank.evaluation or task != self._task)
        is_awaited = result["iteration"] in self._evaluations.awaited
        if outcome.save or is_best or is_awaited or is_save_due:
            self.save()
        self._save_seconds = time.perf_counter() - learned_at - result["eval_seconds"]
        if step.lesson.trouble is not None:
            raise step.lesson.trouble

    @contextlib.contextmanager
    def _collecting(self, interrupts: Interrupts) -> Iterator[None]:
        """Collection can be abandoned. After it, nothing can be saved until the result's logged."""
        with interrupts.abandonable():
            yield
        self._is_consistent = False
        self._saved = None

    def _count(self, step: StepResult) -> State:
        """Add `step` to the counters, and return its result."""
        settings = self.setup.settings
        early = min(step.lesson.early_seconds, step.sample_seconds)  # Learning during collection.
        timings = Timings(
            step.sample_seconds - early, step.learn_seconds + early, self._save_seconds
        )
        result = self._labelled(
            self._counters.add(step.report, step.lesson, timings, settings.window)
        )
        result["records_dropped"] = self.records.add(step.report.records, settings.keep_records)
        if not step.report.seat_returns:  # A game may be a draw every time.
            self._rare_rewards.add(step.report.returns, step.report.steps, settings)
        return result

    def _labelled(self, result: State) -> State:
        """`result`, with the run's name and the state of its workers, learner and stages."""
        labels: State = {"run": self.run.name, **self.setup.source.worker_stats()._asdict()}
        labels["finished"] = finished(self.setup.learner)
        if stages := len(self.setup.base.stages):  # A resume may have changed how many.
            stage = min(result["stage"] or self._curriculum.stage + 1, stages)
            labels |= {"stage": stage, "stages_left": stages - stage}
        return result | labels

    def _evaluate(self, result: State, report: Report) -> None:
        """Put any evaluation that is due in `result`, and score the agent."""
        with self._timing_evaluation(result):
            self._evaluations.evaluate(result, report)
            self._rank = self._scorer.score(result, self._counters.seat_returns, report, self._task)
            self._evaluations.exchange(result, self._rank)

    def _finish_evaluations(self, result: State, limits: Limits) -> None:
        """If training is about to end, make sure of which agent is the best."""
        limit = limits.met(result)
        if result["stopped"] or result["finished"] or limit:
            with self._timing_evaluation(result):
                self._rank = self._evaluations.finish(result, self._rank, limit == "stop_return")
                if result["stopped"] or limit:
                    self._rank = self._scorer.score_last(result, self._rank)

    @contextlib.contextmanager
    def _timing_evaluation(self, result: State) -> Iterator[None]:
        began, evaluations = time.perf_counter(), self._scorer.evaluations
        yield
        if result["evaluation"] is not None or self._scorer.evaluations != evaluations:
            seconds = time.perf_counter() - began
            result["eval_seconds"] += seconds
            result["seconds"] = self._counters.seconds = result["seconds"] + seconds

    def _run_callback(self, result: State) -> CallbackOutcome:
        """What the stages, and then any callback, ask for after `result`."""
        curriculum = self._curriculum.after(result, self.setup.base)
        if self._callback is None:
            return CallbackOutcome(curriculum, {}, save=False)
        return run_callback(self._callback, result, curriculum, self.setup, self.records)

    def _apply(self, curriculum: Curriculum, result: State) -> None:
        """Put `curriculum` in force, and say in `result` what that changed."""
        if curriculum is self._curriculum:
            return
        setup = self.setup
        settings = curriculum.settings_over(setup.base)
        env_changes = curriculum.env_changes(setup.base)
        changes = _differences(settings.plain(), setup.settings.plain())
        new_args = _differences(env_changes, {**setup.env_args, **setup.env_changes})
        if new_args:
            changes["env_args"] = new_args
        if changes:
            setup.reconfigure(settings, env_changes)
        setup.env_changes = env_changes
        if new_args:
            self._counters.forget_episodes()
            announce_new_task(setup.learner)
            curriculum = replace(curriculum, tasks=curriculum.tasks + 1)
        self._curriculum = curriculum
        result.update(changes=arguments.masked_within(changes), finished=finished(setup.learner))

    def _log(self) -> None:
        """Log the iteration in progress, unless the other thread has."""
        if self._unlogged is not None:
            result, self._unlogged = self._unlogged, None
            self.result = result
            self._writer.add_result(result)
            self._is_consistent = True

    @property
    def _task(self) -> int:
        """The number of the present task. Returns compare only within a task."""
        return self.record.task + self._curriculum.tasks

    # Checkpoints.

    def save(self) -> Path:
        """Write a checkpoint unless the present state has one, and return its folder."""
        self._require_consistent()
        if self._saved is None:
            state = self._state()
            parts = dict(zip(CHECKPOINT_PARTS, (self.setup.learner.weights(), state), strict=True))
            self._saved = self._writer.write_checkpoint(self._counters.iteration, parts, self._rank)
            self.run.checkpoint_manager.prune(
                self.setup.settings.keep_checkpoints, self._evaluations.awaited
            )
        return self._saved

    def save_progress(self) -> None:
        """Save, if there is anything worth saving and it is safe to."""
        if self._is_consistent and self._counters.iteration > 0:
            self.save()

    def save_if_due(self) -> None:
        """Save if `checkpoint_seconds` have passed. A source calls this while it waits for long."""
        if self._writer.seconds_since_checkpoint() >= self.setup.settings.checkpoint_seconds:
            self.save()

    def _state(self) -> State:
        return {
            "record": self.record.masked().model_dump(),
            "course": self._curriculum.state(),
            "env_changes": secrets.masked(self.setup.env_changes),
            "task": self._task,
            "ledger": self._counters.state(),
            "scorer": self._scorer.state(),
            "result": self.result,
            "learner": self.setup.learner.state(),
            "source": self.setup.source.state(),
        }

    def _restore(self, checkpoint: Checkpoint) -> State:
        """Continue from `checkpoint`, and return its result as far as that still holds."""
        setup, state = self.setup, checkpoint.parts["trainer"]
        setup.learner.restore(checkpoint.parts["agent"], state["learner"])
        if not arguments.same_task(state["env_changes"], setup.env_changes):
            self._curriculum = replace(self._curriculum, tasks=self._curriculum.tasks + 1)
        same_task = state["task"] == self._task
        same_weights = state["record"]["settings"]["reward_weights"] == setup.base.reward_weights
        if not setup.source.restore(state["source"], same_task and same_weights):
            log.warning("The episodes in progress cannot be restored, so fresh episodes begin.")
        self._counters = RunCounters(**state["ledger"])
        self._scorer.restore(state.get("scorer", {}))
        if not (same_task and same_weights):
            announce_new_task(setup.learner)
        if same_task:
            result: State = arguments.masked_within(state["result"])
            return self._counters.blank() | result
        self._counters.forget_episodes()
        return self._counters.blank()

    # Signals and errors.

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[Interrupts]:
        """Set the thread count, and save before a signal or an error gets out."""
        self._require_consistent()
        self.trackers.outcome = FINISHED
        keep_freed_memory()
        threads = torch.get_num_threads()
        torch.set_num_threads(self.setup.threads or threads)
        try:
            with Interrupts(self._save_while_stuck) as interrupts:
                try:
                    yield interrupts
                except BaseException as error:
                    if not interrupts.requested:  # Ctrl-C also breaks environments' processes.
                        self._save_after_error(error)
                        raise
                if interrupts.requested:
                    self.save_progress()
                    raise KeyboardInterrupt
        except BaseException as ending:
            self.trackers.outcome = outcome_of(ending)
            raise
        finally:
            torch.set_num_threads(threads)

    def _save_after_error(self, cause: BaseException) -> None:
        self._writer.free_reserved_files()
        # A mistake in the command should not leave a run in the way of the corrected one.
        is_mistake = self._counters.iteration == 0 and isinstance(cause, UsageError)
        try:
            if self._is_consistent and not is_mistake:
                self.save()
        except (RandoriError, OSError) as error:  # The first error is the one to raise.
            why = "" if str(error) == str(cause) else f" {error}"
            log.warning("The iterations since the last checkpoint could not be saved.%s", why)

    def _save_while_stuck(self) -> None:
        """Save from another thread, while this one is stuck in the user's native code."""
        self._log()
        self._save_after_error(KeyboardInterrupt())
        if self._saved is not None:
            log.warning("The run is saved up to iteration %s.", f"{self._counters.iteration:,}")

    def _require_consistent(self) -> None:
        if not self._is_consistent:
            raise RandoriError(
                "This trainer is closed, or in the middle of an iteration. In a callback, use its "
                f"`control`. After an error, continue with Trainer.resume({self.run.name!r})."
            )


def _differences(new: State, old: State) -> State:
    return {name: value for name, value in new.items() if name not in old or old[name] != value}
