"""Random openings for players who would play one game over and over, and the test for that."""

import collections
import math
import zlib

import numpy as np

from randori.base.types import Array
from randori.collect.lineups import with_trained_teams
from randori.collect.openings import Openings
from randori.collect.runner import Decision, EnvRunner
from randori.evaluation.games import GameResults, StepObserver, play_games
from randori.maths.rng import Purpose, derive, spawn
from randori.players.human import HumanPlayer

# Rounds that show whether a pair only repeats itself. Fewer could miss chance in a one-sided pair.
TRIAL_ROUNDS = 100
WATCHED_TRIAL_ROUNDS = 8  # These are played unseen, while someone waits.


class TrajectoryLog(StepObserver):
    """An observer that hashes each game's observations, actions and returns."""

    def __init__(self) -> None:
        self._hashes: dict[int, int] = collections.defaultdict(int)  # A hash, by number.
        self._legal_actions = self._decisions = 0

    def merge(self, other: "TrajectoryLog") -> None:
        """Add the log of other games."""
        self._hashes |= other._hashes
        self._legal_actions += other._legal_actions
        self._decisions += other._decisions

    def begin(self, runner: EnvRunner, first: int) -> None:
        self._first = first

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        for turn, choice, _ in decisions:
            group = turn.group
            parts = [
                *group.observations.parts(turn.observations),
                *group.actions.parts(choice.actions),
            ]
            for row in np.flatnonzero(so_far.lengths[turn.copies]).tolist():
                number = self._first + int(turn.copies[row])
                self._add_to_hash(number, b"".join(part[row].tobytes() for part in parts))
                legal_actions = (
                    sum(group.actions.choices) if turn.masks is None else turn.masks[row].sum()
                )
                self._legal_actions += max(int(legal_actions), 2)
                self._decisions += 1
        # Chance that no one sees, such as a card that is never shown, makes games differ too.
        for copy in np.flatnonzero(so_far.lengths * runner.step.finished).tolist():
            self._add_to_hash(self._first + copy, so_far.returns[copy].tobytes())

    def opening_needed(self, lineups: int, games: int, shortest: int) -> int:
        """The random steps that would vary `games`, if each lineup played just one game; else 0."""
        if len({(number % lineups, game) for number, game in self._hashes.items()}) > lineups:
            return 0
        branching = self._legal_actions / self._decisions if self._decisions else 2
        steps = math.log(games) / math.log(branching)
        return min(math.ceil(steps), max(shortest - 1, 0) // 2)

    def _add_to_hash(self, number: int, data: bytes) -> None:
        # Not hash(), which differs between processes.
        self._hashes[number] = zlib.crc32(data, self._hashes[number])


def opening_for(
    runner: EnvRunner, games: int, seed: int, max_steps: int | None, watched: bool
) -> int:
    """The random steps with which `games` games must open, if they would all be the same; else 0.

    This plays trial games, which are not counted. Only a contest is varied: where the seats all
    gain, or all lose, a return that repeats itself is the answer.
    """
    size = len(runner.lineups)
    has_human = any(isinstance(each.player, HumanPlayer) for each in runner.named_players)
    if (
        with_trained_teams(runner.env.layout, runner.named_players).is_one_team
        or has_human
        or games <= size
    ):
        return 0
    trajectories = TrajectoryLog()
    lengths: list[int] = []
    opening = 0
    for rounds in (2, WATCHED_TRIAL_ROUNDS if watched else TRIAL_ROUNDS):  # Two mostly differ.
        if trial := range(len(lengths), min(games, rounds * size)):
            played = play_games(runner, trial, seed, max_steps, [trajectories])
            if (played.returns > 0).all() or (played.returns < 0).all():
                return 0
            lengths += played.lengths.tolist()
        opening = trajectories.opening_needed(size, games, min(lengths))
        if not opening:
            break
    return opening


class RandomOpenings(StepObserver):
    """An observer that replaces each game's first `lengths` [lineup] steps with random ones.

    If `paired`, they are the same throughout a round of the lineups, as in `EnvRunner.reset`.
    """

    unreplaced: list[Decision]  # Of the latest step, those that were not replaced.

    def __init__(
        self, runner: EnvRunner, lengths: Array | int, seed: int, paired: bool = False
    ) -> None:
        self._openings = Openings(runner)
        self._lengths = np.full(len(runner.lineups), lengths)
        self._seed = derive(seed, Purpose.OPENINGS)
        self._round_size = len(runner.lineups) if paired else 1

    def begin(self, runner: EnvRunner, first: int) -> None:
        copies, seats = runner.seating.shape
        numbers = first + np.arange(copies)
        rounds = numbers // self._round_size
        left = self._lengths[numbers % len(self._lengths)]
        rng_states = spawn(self._seed, copies * seats, rounds[0] * seats).reshape(copies, seats)
        self._openings.restore({"left": left, "streams": rng_states[rounds - rounds[0]]})

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        self.unreplaced = self._openings.apply(decisions)
