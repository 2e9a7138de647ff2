"""A league's tasks, and the worker that does them.

A task carries a lineage's whole state, as a checkpoint does, so changing lineage is a resume. A
worker therefore keeps nothing that matters: any worker can take any task, and a lost task is
simply assigned again.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from randori.agents.agent import Agent
from randori.agents.player import NamedPlayer
from randori.base.settings import Settings
from randori.base.types import Array, Shard, State
from randori.collect.episode_stats import Report
from randori.collect.matches import match_rows
from randori.collect.outcomes import outcomes
from randori.collect.runner import Decision, EnvRunner
from randori.collect.source import Source, WorkerStats
from randori.envs.env import Env
from randori.evaluation.games import GameResults, StepObserver, play_games
from randori.evaluation.openings import RandomOpenings
from randori.learning.algorithm import Learner, Lesson, announce_new_task
from randori.learning.multi_policy import IndependentLearners
from randori.learning.step import training_step
from randori.players.opponent_sampler import OpponentDistribution, PlayerFactory
from randori.storage.trees import with_shards


@dataclass(frozen=True)
class LineageState:
    """The training state of a lineage: all that it needs in order to go on."""

    weights: State
    learner: State
    source: State
    facing: list[int]  # Its opponents in the games in progress.
    task_changed: bool = False  # Since the learner's last turn.
    unfinished: list[Array] = field(default_factory=list)  # Its games in progress, for the ledger.


@dataclass(frozen=True)
class TrainTask:
    """One lineage's turn at training."""

    key: int
    version: tuple[int, int]  # The lineage, and how many times its state has changed.
    progress: LineageState
    settings: Settings
    env_changes: State
    opponents: OpponentDistribution
    schedule_steps: int  # The steps that its schedules have seen.
    steps: int
    seats: list[int] | None = None  # Those whose policies learn, if not all do.


@dataclass(frozen=True)
class EvalTask:
    """Rating games between some pairs of members, `games` in all, with no learning."""

    key: int
    pairs: list[list[int]]
    players: Mapping[int, PlayerFactory]
    settings: Settings
    env_changes: State
    games: int
    opening: int  # Random steps for a pair that would otherwise play one game over and over.
    seed: int
    clock: int = 0  # The league's steps.


@dataclass(frozen=True)
class TaskResult:
    """The result of the task with this `key`."""

    key: int
    report: Report
    worker_stats: WorkerStats
    lesson: Lesson = field(default_factory=lambda: Lesson(0, 0, {}))
    progress: LineageState | None = None
    dropped: list[Array] = field(default_factory=list)  # Games that could not be continued.


class LeagueTrainer(Protocol):
    """The part of an `OnlineSetup` that a worker uses: a learner and its source."""

    learner: Learner[Any]

    @property
    def source(self) -> Source:
        """Where its experience comes from."""

    @property
    def env(self) -> Env:
        """An environment in this process. A source with no workers plays in it."""

    def reconfigure(
        self, settings: Settings, env_changes: State, opponents: OpponentDistribution | None = None
    ) -> bool:
        """Go on with these, and say whether that ended the games in progress."""


class LeagueWorker:
    """A worker that trains lineages and plays rating games, one task at a time, in `trainer`.

    `sides` [side, seat] says where each side sits. Any play is within the context `monitored()`.
    """

    def __init__(
        self,
        trainer: LeagueTrainer,
        sides: Array,
        monitored: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._trainer, self._sides, self._monitored = trainer, sides, monitored
        self._loaded_version: tuple[int, int] | None = None  # The `version` that the trainer holds.
        self._can_restore_games = True  # Whether the last games that were saved could be restored.
        # A task may be broken off, so the league must never hold a shard that a learner can change.
        self._sealed = weakref.WeakKeyDictionary[Shard, Shard]()

    def do(self, task: TrainTask | EvalTask) -> TaskResult:
        """Do `task`, and leave it as it was."""
        loaded_version, self._loaded_version = self._loaded_version, None
        if isinstance(task, EvalTask):
            return self._evaluate(task)
        trainer, progress = self._trainer, task.progress
        restarted = trainer.reconfigure(task.settings, task.env_changes, task.opponents)
        restored = True
        if restarted or loaded_version != task.version or not self._can_restore_games:
            trainer.learner.restore(progress.weights, with_shards(progress.learner, self._writable))
            restored = trainer.source.restore(progress.source)
            if all(progress.source["actors"]):
                self._can_restore_games = restored
        if progress.task_changed:
            announce_new_task(trainer.learner)
        if isinstance(trainer.learner, IndependentLearners):
            trainer.learner.learning_seats = task.seats
        result = replace(self._train(task), dropped=[] if restored else progress.unfinished)
        self._loaded_version = task.version[0], task.version[1] + 1
        return result

    def forget_loaded(self) -> None:
        """Note that someone else has used the trainer, so the next task must be loaded."""
        self._loaded_version = None

    def _train(self, task: TrainTask) -> TaskResult:
        learner, source = self._trainer.learner, self._trainer.source
        report, lessons = Report(), list[Lesson]()

        def learn_while(is_unfinished: Callable[[], bool]) -> None:
            # The loop raises any trouble, once the turn is recorded.
            while is_unfinished() and not (lessons and lessons[-1].trouble):
                lessons.append(self._step(task, report))

        learn_while(lambda: report.steps < task.steps)
        games = source.state()
        if not (self._can_restore_games and all(games["actors"])):
            # The next task will drop the games in play, which tend to be the long ones. So they
            # are played out now, and the games that begin meanwhile teach but do not count.
            self._trainer.reconfigure(
                task.settings, task.env_changes, task.opponents._replace(counts=False, clock=None)
            )
            learn_while(lambda: report.outcomes_pending)
            games = source.state()
        lesson = replace(
            lessons[-1],
            trained_steps=sum(each.trained_steps for each in lessons),
            updates=sum(each.updates for each in lessons),
            early_seconds=sum(each.early_seconds for each in lessons),
        )
        states = learner.weights(), with_shards(learner.state(), self._frozen_copy), games
        progress = LineageState(*states, sorted(report.facing), unfinished=report.unfinished)
        return TaskResult(task.key, report, source.worker_stats(), lesson, progress)

    def _step(self, task: TrainTask, report: Report) -> Lesson:
        """Do one training step, and add what was played to the turn's `report`."""
        step = training_step(
            self._trainer.learner,
            self._trainer.source,
            min_steps=task.settings.batch,
            steps_so_far=task.schedule_steps + report.steps,
            while_collecting=self._monitored(),
        )
        report.facing, report.unfinished = set(), []
        report.absorb(step.report)
        # To the loop, the whole task is collection.
        return replace(step.lesson, early_seconds=step.learn_seconds)

    def _evaluate(self, task: EvalTask) -> TaskResult:
        if not task.pairs:  # Their members have been lost.
            return TaskResult(task.key, Report(), self._trainer.source.worker_stats())
        self._trainer.reconfigure(task.settings, task.env_changes)
        env, numbers = self._trainer.env, list(task.players)
        # Each of a pair takes each side in turn, and the other fills the rest.
        alone = np.eye(len(self._sides), dtype=bool)
        is_first = alone if len(alone) == 2 else np.concatenate([alone, ~alone])
        seated = np.concatenate([np.where(is_first, *pair) for pair in task.pairs])
        count = len(seated) * math.ceil(task.games / len(seated))
        places = (seated[..., None] == numbers).argmax(axis=2)
        named_players = [each.seat(env) for each in task.players.values()]
        runner = EnvRunner(env, named_players, places[:, self._sides.argmax(axis=0)])
        deterministic = np.array([_never_samples(each) for each in named_players])[places].all(
            axis=1
        )
        opening_steps = np.where(deterministic, 0 if env.layout.hidden else task.opening, 0)
        openings = RandomOpenings(runner, opening_steps, task.seed)
        counter = _DecisionCounter()
        with self._monitored():
            games = play_games(runner, range(count), task.seed, observers=[openings, counter])
        players = np.resize(seated, (count, len(alone)))
        steps = int(games.lengths.sum())
        report = Report(steps, counter.decisions, runner.env_seconds, undescribed=count)
        report.outcomes.append(outcomes(players, games.returns, self._sides))
        rows = match_rows(np.full(count, task.clock), task.clock + steps, report.outcomes[0])
        report.matches.append(rows)
        return TaskResult(task.key, report, self._trainer.source.worker_stats())

    def _writable(self, sealed: Shard) -> Shard:
        writable = Shard(sealed.arrays)
        self._sealed[writable] = sealed
        return writable

    def _frozen_copy(self, shard: Shard) -> Shard:
        if shard not in self._sealed:
            self._sealed[shard] = shard.sealed()
        return self._sealed[shard]


def _never_samples(named_player: NamedPlayer) -> bool:
    player = named_player.player
    return named_player.greedy or (isinstance(player, Agent) and not player.samples_actions)


class _DecisionCounter(StepObserver):
    """An observer that counts decisions."""

    def __init__(self) -> None:
        self.decisions = 0

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        playing = so_far.lengths > 0
        self.decisions += sum(int(playing[each.turn.copies].sum()) for each in decisions)
