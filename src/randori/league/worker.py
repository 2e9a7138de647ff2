"""Does a league's tasks. Each carries all that it needs, so any coach can take any of them."""

import contextlib
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.agents.q_agent import QAgent
from randori.agents.search_agent import SearchAgent
from randori.base.settings import Settings
from randori.base.types import Array, Shard, State
from randori.collect.episode_stats import Report
from randori.collect.outcomes import outcomes
from randori.collect.runner import Decision, EnvRunner
from randori.collect.source import Source, WorkerStats
from randori.envs.env import Env
from randori.evaluation.games import Games, StepObserver, play_games
from randori.evaluation.openings import RandomOpenings
from randori.learning.algorithm import HasActorTasks, Learner, Lesson, announce_new_task
from randori.players.opponent_sampler import OpponentDistribution, Seatable
from randori.storage.trees import with_shards


@dataclass(frozen=True)
class LineageState:
    """All that a lineage needs in order to go on."""

    weights: State
    learner: State
    source: State
    facing: list[int]  # Its opponents in the games in progress.
    task_changed: bool = False  # Since the learner's last turn.


@dataclass(frozen=True)
class TrainTask:
    """A task: one lineage's turn."""

    key: int
    stamp: tuple[int, int]  # The lineage, and how many times its `progress` has changed.
    progress: LineageState
    settings: Settings
    env_changes: State
    cast: OpponentDistribution
    clock: int  # The steps that its schedules have seen.
    steps: int


@dataclass(frozen=True)
class EvalTask:
    """A task: `games` in all between some pairs of members, with no learning."""

    key: int
    pairs: list[list[int]]
    players: Mapping[int, Seatable]
    settings: Settings
    env_changes: State
    games: int
    opening: int  # Random steps for a pair that would otherwise play one game over and over.
    seed: int


@dataclass(frozen=True)
class TaskResult:
    """What came of the task with this `key`."""

    key: int
    report: Report
    worker_stats: WorkerStats
    lesson: Lesson = field(default_factory=lambda: Lesson(0, 0, {}))
    progress: LineageState | None = None


class LeagueTrainer(Protocol):
    """A learner, and the source of its experience."""

    learner: Learner[Any]

    @property
    def source(self) -> Source:
        """Where its experience comes from."""

    @property
    def env(self) -> Env:
        """An environment in this process. A source with no workers plays in it."""

    def reconfigure(
        self, settings: Settings, env_changes: State, cast: OpponentDistribution | None = None
    ) -> bool:
        """Go on with these, and say whether that ended the games in progress."""


class LeagueWorker:
    """Works at `bench`, whose game has these `sides`. Any play is within `watched()`."""

    def __init__(
        self,
        bench: LeagueTrainer,
        sides: Array,
        watched: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._bench, self._sides, self._watched = bench, sides, watched
        self._in_hand: tuple[int, int] | None = None  # The stamp of what the bench holds.
        self._restores = True  # Whether the last games that were saved could be restored.
        # A task may be broken off, so the league must never hold a shard that a learner can change.
        self._sealed = weakref.WeakKeyDictionary[Shard, Shard]()

    def do(self, task: TrainTask | EvalTask) -> TaskResult:
        """Do `task`, and leave it as it was."""
        in_hand, self._in_hand = self._in_hand, None
        if isinstance(task, EvalTask):
            return self._referee(task)
        bench, progress = self._bench, task.progress
        restarted = bench.reconfigure(task.settings, task.env_changes, task.cast)
        if restarted or in_hand != task.stamp or not self._restores:
            bench.learner.restore(progress.weights, with_shards(progress.learner, self._lend))
            restored = bench.source.restore(progress.source)
            if all(progress.source["actors"]):
                self._restores = restored
        if progress.task_changed:
            announce_new_task(bench.learner)
        debrief = self._train(task)
        self._in_hand = task.stamp[0], task.stamp[1] + 1
        return debrief

    def forget(self) -> None:
        """Someone else has used the bench."""
        self._in_hand = None

    def _train(self, task: TrainTask) -> TaskResult:
        learner, source = self._bench.learner, self._bench.source
        report, lessons = Report(), list[Lesson]()

        def learn_while(is_unfinished: Callable[[], bool]) -> None:
            # The loop raises any trouble, once the turn is booked.
            while is_unfinished() and not (lessons and lessons[-1].trouble):
                lessons.append(self._learn_a_batch(task, report))

        learn_while(lambda: report.steps < task.steps)
        games = source.state()
        if not (self._restores and all(games["actors"])):
            # The next task will drop the games in play, which tend to be the long ones. So they
            # are played out now, and the games that begin meanwhile teach but do not count.
            self._bench.reconfigure(
                task.settings, task.env_changes, task.cast._replace(counts=False)
            )
            learn_while(lambda: report.outcomes_pending)
            games = source.state()
        lesson = replace(
            lessons[-1],
            trained_steps=sum(each.trained_steps for each in lessons),
            updates=sum(each.updates for each in lessons),
            early_seconds=sum(each.early_seconds for each in lessons),
        )
        states = learner.weights(), with_shards(learner.state(), self._seal), games
        progress = LineageState(*states, sorted(report.facing))
        return TaskResult(task.key, report, source.worker_stats(), lesson, progress)

    def _learn_a_batch(self, task: TrainTask, report: Report) -> Lesson:
        """Collect and learn once, and add what was played to the turn's `report`."""
        learner = self._bench.learner
        actor_tasks = learner.actor_tasks if isinstance(learner, HasActorTasks) else None
        with self._watched():
            fragments = self._bench.source.collect(
                learner.weights(), task.settings.batch, actor_tasks
            )
        began = time.perf_counter()
        lesson = learner.learn([each.experience for each in fragments], task.clock + report.steps)
        report.facing = set()
        for fragment in fragments:
            report.absorb(fragment.report)
        return replace(lesson, early_seconds=time.perf_counter() - began)

    def _referee(self, task: EvalTask) -> TaskResult:
        if not task.pairs:  # Their members have been lost.
            return TaskResult(task.key, Report(), self._bench.source.worker_stats())
        self._bench.reconfigure(task.settings, task.env_changes)
        env, numbers = self._bench.env, list(task.players)
        seated = np.array([order for pair in task.pairs for order in (pair, pair[::-1])])
        places = (seated[..., None] == numbers).argmax(axis=2)
        named_players = [each.seat(env) for each in task.players.values()]
        table = EnvRunner(env, named_players, places[:, self._sides.argmax(axis=0)])
        rigid = np.array([_never_samples(each) for each in named_players])[places].all(axis=1)
        opener = RandomOpenings(table, task.opening * rigid * (not env.layout.hidden), task.seed)
        steward = _Steward()
        with self._watched():
            games = play_games(table, range(task.games), task.seed, observers=[opener, steward])
        players = np.resize(seated, (task.games, 2))
        steps, ended = int(games.lengths.sum()), outcomes(players, games.returns, self._sides)
        report = Report(steps, steward.decisions, table.env_seconds, undescribed=task.games)
        report.outcomes.append(ended)
        return TaskResult(task.key, report, self._bench.source.worker_stats())

    def _lend(self, sealed: Shard) -> Shard:
        self._sealed[lent := Shard(sealed.arrays)] = sealed
        return lent

    def _seal(self, shard: Shard) -> Shard:
        if shard not in self._sealed:
            self._sealed[shard] = shard.sealed()
        return self._sealed[shard]


def _never_samples(named_player: NamedPlayer) -> bool:
    player = named_player.player
    searches = isinstance(player, SearchAgent) and player.style.simulations > 0
    return (
        named_player.greedy or searches or any(isinstance(p, QAgent) for p in policies_of(player))
    )


class _Steward(StepObserver):
    """Counts decisions."""

    def __init__(self) -> None:
        self.decisions = 0

    def after(self, table: EnvRunner, decisions: list[Decision], so_far: Games) -> None:
        playing = so_far.lengths > 0
        self.decisions += sum(int(playing[each.turn.copies].sum()) for each in decisions)
