"""The one loop: collect, learn, report, save. Every algorithm runs in it."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from randori.base import arguments, secrets
from randori.base.errors import RandoriError, UsageError
from randori.base.interrupts import Interrupts
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.learning.algorithm import HasActorTasks, announce_new_task, finished
from randori.storage.checkpoints import Checkpoint
from randori.storage.metrics_log import MetricsLog
from randori.storage.run import BOARD, METRICS, Run, RunRecord
from randori.storage.tensorboard import TensorBoardWriter
from randori.tracking.tracker import FINISHED, outcome_of
from randori.tracking.tracker_group import TrackerGroup
from randori.training.callbacks import Callback, CallbackOutcome, run_callback
from randori.training.curriculum import Curriculum
from randori.training.limits import Limits
from randori.training.metrics import RecordLog, RunCounters, Timings
from randori.training.scoring import Scorer
from randori.training.setup import TrainingSetup

CHECKPOINT_PARTS = ("agent", "trainer")
_SPARE_FILES = 8  # Held open, to be freed for a last save if the environment takes all the rest.

log = logging.getLogger(__name__)


class Loop:
    """Trains `rig`'s learner on what its source gives, and keeps `run` up to date.

    It continues from `checkpoint` if there is one, and changes no file until that has worked.
    """

    def __init__(
        self,
        rig: TrainingSetup,
        course: Curriculum,
        callback: Callback | None,
        run: Run,
        record: RunRecord,
        trackers: Mapping[str, object],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.rig, self.run, self.record = rig, run, record
        self.records = RecordLog()
        self._course, self._callback = course, callback
        self._ledger, self._scorer = RunCounters(), Scorer(rig, run.checkpoint_manager, record)
        result = None
        self._saved: Path | None = None  # The checkpoint of the present state, if it has one.
        if checkpoint is not None:
            state = checkpoint.parts["trainer"]
            rig.learner.restore(checkpoint.parts["agent"], state["learner"])
            if not arguments.same_task(state["env_changes"], rig.env_changes):
                self._course = replace(course, tasks=course.tasks + 1)
            same_task = state["task"] == self._task
            reweighted = state["record"]["settings"]["reward_weights"] != rig.base.reward_weights
            if not rig.source.restore(state["source"], same_task and not reweighted):
                log.warning("The episodes in progress cannot be restored, so fresh episodes begin.")
            self._ledger = RunCounters(**state["ledger"])
            self._scorer.restore(state.get("scorer", {}))
            if same_task:
                result = self._ledger.blank() | arguments.masked_within(state["result"])
            else:
                self._ledger.forget_episodes()
            if reweighted or not same_task:
                announce_new_task(rig.learner)
            self._saved = checkpoint.folder
        self.result = self._labelled(result or self._ledger.blank())
        self._rank = self._scorer.unscored(self._task)  # Of the present state.
        self._unlogged: State | None = None  # The result of an iteration that is being evaluated.
        self._saved_at = time.perf_counter()
        self._save_seconds = 0.0
        self._whole = True  # False while learner, counters and journal may disagree.

        run.checkpoint_manager.set_aside_after(self._ledger.iteration)
        self._journal = MetricsLog(run.folder / METRICS, self._ledger.iteration)
        self._board = (
            TensorBoardWriter(run.folder / BOARD, self._ledger.steps)
            if rig.base.tensorboard
            else None
        )
        if self._board is not None:
            about = record.model_dump(include={"algorithm", "env", "seed", "device"})
            about |= {"env_args": arguments.shown(record.env_args)} | record.masked().settings
            self._board.add_table("settings", about, self._ledger.steps)
            self._board.add_text("model", rig.learner.summary(), self._ledger.steps)
        self._spare_files = contextlib.ExitStack()
        for _ in range(_SPARE_FILES):
            self._spare_files.enter_context(Path(os.devnull).open("rb"))  # noqa: SIM115
        self.trackers = TrackerGroup(trackers, run, record, lambda: rig.settings)
        if self._saved is not None:  # They may be new, or have missed it.
            self.trackers.add_checkpoint(self._saved)

    def train(self) -> None:
        """Run one iteration."""
        with self._guarded() as interrupts:
            self._iterate(interrupts, Limits())

    @property
    def limits(self) -> Limits:
        """Where the run was last told to stop, or else its budget."""
        return Limits(**(self.record.limits or {"steps": self.rig.settings.budget}))

    def fit(self, asked: Limits, after_each: Callable[[], object]) -> None:
        """Run iterations up to the first limit, and save.

        Any limits in `asked` replace the run's own, with `seconds` counted from now.
        """
        self._require_whole()
        if given := {name: float(value) for name, value in asked.given().items()}:
            if "seconds" in given:
                given["seconds"] += self._ledger.seconds
            self.record.limits = given
            self.run.write_record(self.record)
        limits = self.limits
        with self._guarded() as interrupts:
            while not (interrupts.requested or limits.met(self.result) or self.result["finished"]):
                self._iterate(interrupts, limits)
                after_each()
                self._scorer.require_reachable(limits, self._course.stage)
                if self.result["stopped"]:
                    break
            self.save()
            if not interrupts.requested:
                with interrupts.abandonable():
                    self.rig.conclude()

    def save(self) -> Path:
        """Write a checkpoint unless the present state has one, and return its folder."""
        self._require_whole()
        if self._saved is None:
            self._journal.sync()  # A checkpoint must never be ahead of the metrics.
            state = {
                "record": self.record.masked().model_dump(),
                "course": self._course.state(),
                "env_changes": secrets.masked(self.rig.env_changes),
                "task": self._task,
                "ledger": self._ledger.state(),
                "scorer": self._scorer.state(),
                "result": self.result,
                "learner": self.rig.learner.state(),
                "source": self.rig.source.state(),
            }
            parts = dict(zip(CHECKPOINT_PARTS, (self.rig.learner.weights(), state), strict=True))
            checkpoint_manager = self.run.checkpoint_manager
            self._saved = checkpoint_manager.write(self._ledger.iteration, parts, self._rank)
            self._saved_at = time.perf_counter()
            self.trackers.add_checkpoint(self._saved)
            checkpoint_manager.prune(self.rig.settings.keep_checkpoints)
        return self._saved

    def save_progress(self) -> None:
        """Save, if there is anything worth saving and it is safe to."""
        if self._whole and self._ledger.iteration > 0:
            self.save()

    def save_if_due(self) -> None:
        """For a source to call while it has to wait for long."""
        if time.perf_counter() - self._saved_at >= self.rig.settings.checkpoint_seconds:
            self.save()

    def close(self) -> None:
        """Close the logs. The loop cannot be used again."""
        self._whole = False
        self._spare_files.close()
        self._journal.close()
        if self._board is not None:
            self._board.close()
        self.trackers.close()

    def _iterate(self, interrupts: Interrupts, limits: Limits) -> None:
        began = time.perf_counter()
        learner = self.rig.learner
        weights = learner.weights()
        actor_tasks = learner.actor_tasks if isinstance(learner, HasActorTasks) else None
        with interrupts.abandonable():
            fragments = self.rig.source.collect(weights, self.rig.settings.batch, actor_tasks)
        report = Report()
        for fragment in fragments:
            report.absorb(fragment.report)
        sampled = time.perf_counter()

        self._whole, self._saved = False, None
        lesson = learner.learn([each.experience for each in fragments], self._ledger.steps)
        learned = time.perf_counter()

        sampled -= min(lesson.early_seconds, sampled - began)
        phases = Timings(sampled - began, learned - sampled, self._save_seconds)
        settings = self.rig.settings
        result = self._labelled(self._ledger.enter(report, lesson, phases, settings.window))
        result["records_dropped"] = self.records.add(report.records, settings.keep_records)
        self._unlogged, task = result, self._task
        self._rank = self._scorer.unscored(task)
        try:
            with interrupts.abandonable():
                with self._timing_evaluation(result):
                    if self.rig.evaluation_is_due(result, report):
                        result["evaluation"] = self.rig.evaluate()
                    self._rank = self._scorer.score(result, self._ledger.seat_returns, report, task)
                outcome = self._consult(result)
                result.update(outcome.fields)
                if result["stopped"] or limits.met(result):
                    with self._timing_evaluation(result):
                        self._rank = self._scorer.score_last(result, self._rank)
            self._follow(outcome.course, result)
        finally:  # The iteration stands, whatever the user's code does.
            self._log(result)
        if self._board is not None:
            self._board.add_result(result)
        # A new best by evaluation, or the last agent of a task, may not be there to save later.
        best = self._rank.score is not None and (self._rank.evaluation or task != self._task)
        if outcome.save or best or learned - self._saved_at >= settings.checkpoint_seconds:
            self.save()
        self._save_seconds = time.perf_counter() - learned - result["eval_seconds"]
        if lesson.trouble is not None:
            raise lesson.trouble

    def _log(self, result: State) -> None:
        if self._unlogged is not None:
            self.result, self._unlogged = result, None
            self._journal.append(result)
            self.trackers.add_result(result)
            self._whole = True

    @contextlib.contextmanager
    def _timing_evaluation(self, result: State) -> Iterator[None]:
        began, played = time.perf_counter(), self._scorer.evaluations
        yield
        if result["evaluation"] is not None or self._scorer.evaluations != played:
            seconds = time.perf_counter() - began
            result["eval_seconds"] += seconds
            result["seconds"] = self._ledger.seconds = result["seconds"] + seconds

    def _consult(self, result: State) -> CallbackOutcome:
        course = self._course.after(result, self.rig.base)
        if self._callback is None:
            return CallbackOutcome(course, {}, save=False)
        return run_callback(self._callback, result, course, self.rig, self.records)

    def _follow(self, course: Curriculum, result: State) -> None:
        """Put `course` in force, and say in `result` what that changed."""
        if course is self._course:
            return
        rig = self.rig
        settings, env_changes = course.settings_over(rig.base), course.env_changes(rig.base)
        changes = _differences(settings.plain(), rig.settings.plain())
        old_args = {**rig.env_args, **rig.env_changes}
        if new_args := _differences(env_changes, old_args):
            changes["env_args"] = new_args
        if changes:
            rig.reconfigure(settings, env_changes)
        rig.env_changes = env_changes
        if new_args:
            self._leave_task()
        self._course = replace(course, tasks=course.tasks + bool(new_args))
        result.update(changes=arguments.masked_within(changes), finished=finished(rig.learner))

    def _leave_task(self) -> None:
        self._ledger.forget_episodes()
        announce_new_task(self.rig.learner)

    @property
    def _task(self) -> int:
        return self.record.task + self._course.tasks

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[Interrupts]:
        """Set the thread count, and save before a signal or an error gets out."""
        self._require_whole()
        self.trackers.outcome, threads = FINISHED, torch.get_num_threads()
        torch.set_num_threads(self.rig.threads or threads)
        try:
            with Interrupts(self._rescue) as interrupts:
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
        self._spare_files.close()
        try:
            # A mistake in the command should not leave a run in the way of the corrected one.
            if self._whole and (self._ledger.iteration > 0 or not isinstance(cause, UsageError)):
                self.save()
        except (RandoriError, OSError) as error:  # The first error is the one to raise.
            why = "" if str(error) == str(cause) else f" {error}"
            log.warning("The iterations since the last checkpoint could not be saved.%s", why)

    def _rescue(self) -> None:
        """Save from another thread, while this one is stuck in the user's native code."""
        if self._unlogged is not None:
            self._log(self._unlogged)
        self._save_after_error(KeyboardInterrupt())
        if self._saved is not None:
            log.warning("The run is saved up to iteration %s.", f"{self._ledger.iteration:,}")

    def _labelled(self, result: State) -> State:
        labels: State = {"run": self.run.name, **self.rig.source.worker_stats()._asdict()}
        labels["finished"] = finished(self.rig.learner)
        if stages := len(self.rig.base.stages):  # A resume may have changed how many.
            stage = min(result["stage"] or self._course.stage + 1, stages)
            labels |= {"stage": stage, "stages_left": stages - stage}
        return result | labels

    def _require_whole(self) -> None:
        if not self._whole:
            raise RandoriError(
                "This trainer is closed, or in the middle of an iteration. In a callback, use its "
                f"`control`. After an error, continue with Trainer.resume({self.run.name!r})."
            )


def _differences(new: State, old: State) -> State:
    return {name: value for name, value in new.items() if name not in old or old[name] != value}
