"""The evaluations of a run: who plays them, and which checkpoint and result get the credit."""

from pathlib import Path

from randori.agents.loading import agent_from
from randori.base.types import State
from randori.collect.episode_stats import Report
from randori.storage.checkpoints import CheckpointManager, Rank
from randori.training.eval_workers import EvalJob, EvalOrder, EvalWorkers
from randori.training.run_writer import RunWriter
from randori.training.scoring import Scorer, agent_in
from randori.training.setup import TrainingSetup


class EvaluationSchedule:
    """Evaluation between iterations, or with `workers` beside them.

    A worker's evaluation belongs to an earlier iteration. That one's checkpoint is kept until then,
    and gets the score. One that falls due while all workers are busy waits for the next free one.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        scorer: Scorer,
        checkpoints: CheckpointManager,
        writer: RunWriter,
        workers: EvalWorkers | None,
    ) -> None:
        self._setup, self._scorer, self._checkpoints = setup, scorer, checkpoints
        self._writer, self._workers = writer, workers
        self._is_waiting = False

    @property
    def awaited(self) -> set[int]:
        """The iterations that are being evaluated."""
        return {job.iteration for job in self._workers.jobs} if self._workers else set()

    def evaluate(self, result: State, report: Report) -> None:
        """Without workers, put any evaluation that is due in `result`."""
        setup = self._setup
        self._is_waiting |= setup.evaluation_is_due(result, report)
        if self._is_waiting and self._workers is None:
            self._is_waiting = False
            result["evaluation"] = setup.evaluate()
            video = setup.periodic_evaluator.record_video(
                setup.agent(), setup.settings, setup.env_changes
            )
            self._writer.add_video(video, result["steps"])

    def exchange(self, result: State, rank: Rank) -> None:
        """Put a finished evaluation in `result`, and begin any of the present agent that is due."""
        if self._workers is not None:
            if (job := self._workers.take(wait=False)) is not None:
                self._credit(job, result, rank)
            self._begin(self._workers, result, rank)

    def finish(self, result: State, rank: Rank, keeps_result: bool) -> Rank:
        """Wait for the workers at a run's limit. Returns the present agent's `rank`.

        With `keeps_result`, the evaluation in `result` has stopped the run, and stays there.
        """
        while self._workers is not None and (job := self._workers.take(wait=True)) is not None:
            scored = self._credit(job, result, rank, keeps_result)
            rank = scored if job.iteration == result["iteration"] else rank
            self._begin(self._workers, result, rank)
        return rank

    def _begin(self, workers: EvalWorkers, result: State, rank: Rank) -> None:
        if self._is_waiting and workers.has_room:
            self._is_waiting = False
            setup, folder = self._setup, self._scorer.rival(rank)
            rival = None if folder is None else agent_in(folder)
            order = EvalOrder(
                setup.learner.weights(), setup.settings.plain(), setup.env_changes, rival
            )
            workers.submit(EvalJob(result["iteration"], result["steps"], rank, folder, order))

    def _credit(self, job: EvalJob, result: State, present: Rank, is_aside: bool = False) -> Rank:
        """Score the agent that `job` played, and report that in `result`."""
        assert job.result is not None
        evaluation, video, lost_to_rival = job.result
        setup = self._setup

        def is_beaten_by(folder: Path, weights: State) -> bool:
            if folder == job.rival_folder:
                return lost_to_rival
            agents = (agent_from(each, trust_code=True) for each in (job.order.weights, weights))
            return setup.periodic_evaluator.loses_to(
                next(agents), next(agents), setup.settings, job.order.env_changes
            )

        score, rank = self._scorer.score_late(evaluation, job.rank, job.steps, is_beaten_by)
        if rank != job.rank and job.iteration != result["iteration"]:
            self._checkpoints.rerank(job.iteration, rank)
        found = {"evaluated_steps": job.steps, "evaluation": evaluation}
        if is_aside or "evaluated_steps" in result:
            aside = found if is_aside else {name: result[name] for name in found}
            result.setdefault("other_evaluations", []).append(aside)
        if not is_aside:
            result.update(found)
            if job.rank.evaluation is not None and job.rank == present:  # It is of this task.
                result["score"] = score
        self._writer.add_video(video, job.steps)
        return rank
