"""The one loop: collect, learn, report, save. Every algorithm runs in it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from randori.algorithms.algorithm import Learner
from randori.base.errors import RandoriError
from randori.base.settings import Settings
from randori.base.types import State
from randori.experience.tally import Report
from randori.runtime.source import Source
from randori.storage.board import Board
from randori.storage.checkpoints import Checkpoint
from randori.storage.journal import Journal
from randori.storage.run import BOARD, METRICS, Run, RunRecord
from randori.training.interrupts import Interrupts
from randori.training.limits import Limits
from randori.training.metrics import Ledger, Phases

CHECKPOINT_PARTS = ("agent", "trainer")

log = logging.getLogger(__name__)


class Loop:
    """Trains `learner` on what `source` gives, and keeps `run` up to date.

    It continues from `checkpoint` if there is one, and changes no file until that has worked.
    """

    def __init__(
        self,
        learner: Learner[object],
        source: Source,
        settings: Settings,
        run: Run,
        record: RunRecord,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.learner, self.settings, self.run, self.record = learner, settings, run, record
        self._source = source
        self._ledger = Ledger()
        result = None
        self._saved: Path | None = None  # The checkpoint of the present state, if it has one.
        if checkpoint is not None:
            state = checkpoint.parts["trainer"]
            learner.restore(checkpoint.parts["agent"], state["learner"])
            same_task = state["record"]["task"] == record.task
            source.restore(state["source"], same_task)
            self._ledger = Ledger(**state["ledger"])
            if same_task:
                result = state["result"]
            else:
                self._ledger.returns, self._ledger.lengths = [], []
            self._saved = checkpoint.folder
        self.result = self._labelled(result or self._ledger.blank())
        self._saved_at = time.perf_counter()
        self._save_seconds = 0.0
        self._whole = True  # False while learner, counters and journal may disagree.

        run.shelf.set_aside_after(self._ledger.iteration)
        self._journal = Journal(run.folder / METRICS, self._ledger.iteration)
        self._board = (
            Board(run.folder / BOARD, self._ledger.steps) if settings.tensorboard else None
        )
        if self._board is not None:
            about = record.model_dump(include={"algorithm", "env", "env_args", "seed", "device"})
            self._board.add_table("settings", about | record.settings, self._ledger.steps)
            self._board.add_text("model", learner.summary(), self._ledger.steps)

    def train(self) -> None:
        """Run one iteration."""
        with self._guarded() as interrupts:
            self._iterate(interrupts)

    @property
    def limits(self) -> Limits:
        """Where the run was last told to stop, or else its budget."""
        return Limits(**(self.record.limits or {"steps": self.settings.budget}))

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
            while not interrupts.requested and not limits.met(self.result):
                self._iterate(interrupts)
                after_each()
            self.save()

    def save(self) -> Path:
        """Write a checkpoint unless the present state has one, and return its folder."""
        self._require_whole()
        if self._saved is None:
            self._journal.sync()  # A checkpoint must never be ahead of the metrics.
            state = {
                "record": self.record.model_dump(),
                "ledger": self._ledger.state(),
                "result": self.result,
                "learner": self.learner.state(),
                "source": self._source.state(),
            }
            parts = dict(zip(CHECKPOINT_PARTS, (self.learner.weights(), state), strict=True))
            shelf = self.run.shelf
            score = self.result["return_mean"] if self.result["return_settled"] else None
            self._saved = shelf.write(self._ledger.iteration, parts, score, self.record.task)
            self._saved_at = time.perf_counter()
            shelf.prune(self.settings.keep_checkpoints)
        return self._saved

    def save_progress(self) -> None:
        """Save, if there is anything worth saving and it is safe to."""
        if self._whole and self._ledger.iteration > 0:
            self.save()

    def close(self) -> None:
        """Close the logs. The loop cannot be used again."""
        self._whole = False
        self._journal.close()
        if self._board is not None:
            self._board.close()

    def _iterate(self, interrupts: Interrupts) -> None:
        began = time.perf_counter()
        weights = self.learner.weights()
        with interrupts.abandonable():
            fragments = self._source.collect(weights, self.settings.batch)
        report = Report()
        for fragment in fragments:
            report.absorb(fragment.report)
        sampled = time.perf_counter()

        self._whole, self._saved = False, None
        lesson = self.learner.learn([each.experience for each in fragments], self._ledger.steps)
        learned = time.perf_counter()

        phases = Phases(sampled - began, learned - sampled, self._save_seconds)
        self.result = self._labelled(
            self._ledger.enter(report, lesson, phases, self.settings.window)
        )
        self._journal.append(self.result)
        self._whole = True
        if self._board is not None:
            self._board.add_result(self.result)
        if learned - self._saved_at >= self.settings.checkpoint_seconds:
            self.save()
        self._save_seconds = time.perf_counter() - learned

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[Interrupts]:
        """Set the thread count, and save before a signal or an error gets out."""
        self._require_whole()
        threads = torch.get_num_threads()
        torch.set_num_threads(self.learner.threads or threads)
        try:
            with Interrupts() as interrupts:
                try:
                    yield interrupts
                except BaseException:
                    if not interrupts.requested:  # Ctrl-C also breaks environments' processes.
                        self._save_after_error()
                        raise
                if interrupts.requested:
                    self.save_progress()
                    raise KeyboardInterrupt
        finally:
            torch.set_num_threads(threads)

    def _save_after_error(self) -> None:
        try:
            self.save_progress()
        except RandoriError as error:  # The first error matters more.
            log.debug("Could not save after an error: %s", error)

    def _labelled(self, result: State) -> State:
        return {**result, "run": self.run.name, "healthy_workers": self._source.healthy_workers}

    def _require_whole(self) -> None:
        if not self._whole:
            raise RandoriError(
                "This trainer is closed, or an error stopped it in the middle of an update. "
                f"Continue from its last checkpoint with Trainer.resume({self.run.name!r})."
            )
