"""Does a league's tasks. Each carries all that it needs, so any coach can take any of them."""

import contextlib
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from randori.base.settings import Settings
from randori.base.types import Array, Shard, State
from randori.envs.shape import Env
from randori.evaluation.games import Games, Spectator, play_games
from randori.evaluation.variety import RandomOpenings
from randori.experience.outcomes import outcomes
from randori.experience.tally import Report
from randori.players.planner import Planner
from randori.players.player import Entrant
from randori.players.roster import Cast, Contender
from randori.players.squad import policies_of
from randori.players.table import Decision, Table
from randori.players.value_agent import ValueAgent
from randori.runtime.source import Gauges, Source
from randori.storage.trees import with_shards
from randori.toolkit.algorithm import Delegator, Learner, Lesson, announce_new_task


@dataclass(frozen=True)
class Progress:
    """All that a lineage needs in order to go on."""

    weights: State
    learner: State
    source: State
    facing: list[int]  # Its opponents in the games in progress.
    task_changed: bool = False  # Since the learner's last turn.


@dataclass(frozen=True)
class Stint:
    """A task: one lineage's turn."""

    key: int
    stamp: tuple[int, int]  # The lineage, and how many times its `progress` has changed.
    progress: Progress
    settings: Settings
    env_changes: State
    cast: Cast
    clock: int  # The steps that its schedules have seen.
    steps: int


@dataclass(frozen=True)
class Bouts:
    """A task: `games` in all between some pairs of members, with no learning."""

    key: int
    pairs: list[list[int]]
    players: Mapping[int, Contender]
    settings: Settings
    env_changes: State
    games: int
    opening: int  # Random steps for a pair that would otherwise play one game over and over.
    seed: int


@dataclass(frozen=True)
class Debrief:
    """What came of the task with this `key`."""

    key: int
    report: Report
    gauges: Gauges
    lesson: Lesson = field(default_factory=lambda: Lesson(0, 0, {}))
    progress: Progress | None = None


class Bench(Protocol):
    """A learner, and the source of its experience."""

    learner: Learner[Any]

    @property
    def source(self) -> Source:
        """Where its experience comes from."""

    @property
    def env(self) -> Env:
        """An environment in this process. A source with no workers plays in it."""

    def refit(self, settings: Settings, env_changes: State, cast: Cast | None = None) -> bool:
        """Go on with these, and say whether that ended the games in progress."""


class Coach:
    """Works at `bench`, whose game has these `sides`. Any play is within `watched()`."""

    def __init__(
        self,
        bench: Bench,
        sides: Array,
        watched: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._bench, self._sides, self._watched = bench, sides, watched
        self._in_hand: tuple[int, int] | None = None  # The stamp of what the bench holds.
        self._restores = True  # Whether the last games that were saved could be restored.
        # A task may be broken off, so the league must never hold a shard that a learner can change.
        self._sealed = weakref.WeakKeyDictionary[Shard, Shard]()

    def do(self, task: Stint | Bouts) -> Debrief:
        """Do `task`, and leave it as it was."""
        in_hand, self._in_hand = self._in_hand, None
        if isinstance(task, Bouts):
            return self._referee(task)
        bench, progress = self._bench, task.progress
        restarted = bench.refit(task.settings, task.env_changes, task.cast)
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

    def _train(self, task: Stint) -> Debrief:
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
            self._bench.refit(task.settings, task.env_changes, task.cast._replace(counts=False))
            learn_while(lambda: report.outcomes_pending)
            games = source.state()
        lesson = replace(
            lessons[-1],
            trained_steps=sum(each.trained_steps for each in lessons),
            updates=sum(each.updates for each in lessons),
            early_seconds=sum(each.early_seconds for each in lessons),
        )
        states = learner.weights(), with_shards(learner.state(), self._seal), games
        progress = Progress(*states, sorted(report.facing))
        return Debrief(task.key, report, source.gauges(), lesson, progress)

    def _learn_a_batch(self, task: Stint, report: Report) -> Lesson:
        """Collect and learn once, and add what was played to the turn's `report`."""
        learner = self._bench.learner
        errands = learner.errands if isinstance(learner, Delegator) else None
        with self._watched():
            fragments = self._bench.source.collect(learner.weights(), task.settings.batch, errands)
        began = time.perf_counter()
        lesson = learner.learn([each.experience for each in fragments], task.clock + report.steps)
        report.facing = set()
        for fragment in fragments:
            report.absorb(fragment.report)
        return replace(lesson, early_seconds=time.perf_counter() - began)

    def _referee(self, task: Bouts) -> Debrief:
        if not task.pairs:  # Their members have been lost.
            return Debrief(task.key, Report(), self._bench.source.gauges())
        self._bench.refit(task.settings, task.env_changes)
        env, numbers = self._bench.env, list(task.players)
        seated = np.array([order for pair in task.pairs for order in (pair, pair[::-1])])
        places = (seated[..., None] == numbers).argmax(axis=2)
        entrants = [each.seat(env) for each in task.players.values()]
        table = Table(env, entrants, places[:, self._sides.argmax(axis=0)])
        rigid = np.array([_never_samples(each) for each in entrants])[places].all(axis=1)
        opener = RandomOpenings(table, task.opening * rigid * (not env.layout.hidden), task.seed)
        steward = _Steward()
        with self._watched():
            games = play_games(table, range(task.games), task.seed, spectators=[opener, steward])
        players = np.resize(seated, (task.games, 2))
        steps, ended = int(games.lengths.sum()), outcomes(players, games.returns, self._sides)
        report = Report(steps, steward.decisions, table.env_seconds, undescribed=task.games)
        report.outcomes.append(ended)
        return Debrief(task.key, report, self._bench.source.gauges())

    def _lend(self, sealed: Shard) -> Shard:
        self._sealed[lent := Shard(sealed.arrays)] = sealed
        return lent

    def _seal(self, shard: Shard) -> Shard:
        if shard not in self._sealed:
            self._sealed[shard] = shard.sealed()
        return self._sealed[shard]


def _never_samples(entrant: Entrant) -> bool:
    player = entrant.player
    searches = isinstance(player, Planner) and player.style.simulations > 0
    return entrant.greedy or searches or any(isinstance(p, ValueAgent) for p in policies_of(player))


class _Steward(Spectator):
    """Counts decisions."""

    def __init__(self) -> None:
        self.decisions = 0

    def after(self, table: Table, decisions: list[Decision], so_far: Games) -> None:
        playing = so_far.lengths > 0
        self.decisions += sum(int(playing[each.turn.copies].sum()) for each in decisions)
