"""Notices players who would play one game over and over, and opens their games at random."""

import collections
import math
import zlib

import numpy as np

from randori.base.types import Array
from randori.collect.lineups import as_trained
from randori.collect.openings import Openings
from randori.collect.runner import Decision, EnvRunner
from randori.evaluation.games import Games, StepObserver, play_games
from randori.maths.rng import Purpose, derive, spawn
from randori.players.human import HumanPlayer

# Rounds that show whether a pair only repeats itself. Fewer could miss chance in a one-sided pair.
TRIAL_ROUNDS = 100
WATCHED_TRIAL_ROUNDS = 8  # These are played unseen, while someone waits.


class TrajectoryLog(StepObserver):
    """Notes all that is seen and done in each game."""

    def __init__(self) -> None:
        self._games: dict[int, int] = collections.defaultdict(int)  # A hash, by number.
        self._options = self._decisions = 0

    def absorb(self, other: "TrajectoryLog") -> None:
        """Add the notes on other games."""
        self._games |= other._games
        self._options += other._options
        self._decisions += other._decisions

    def begin(self, table: EnvRunner, first: int) -> None:
        self._first = first

    def after(self, table: EnvRunner, decisions: list[Decision], so_far: Games) -> None:
        for turn, choice, _ in decisions:
            group = turn.group
            parts = [
                *group.observations.parts(turn.observations),
                *group.actions.parts(choice.actions),
            ]
            for row in np.flatnonzero(so_far.lengths[turn.copies]).tolist():
                number = self._first + int(turn.copies[row])
                self._note(number, b"".join(part[row].tobytes() for part in parts))
                options = (
                    sum(group.actions.choices) if turn.masks is None else turn.masks[row].sum()
                )
                self._options += max(int(options), 2)
                self._decisions += 1
        # Chance that no one sees, such as a card that is never shown, makes games differ too.
        for copy in np.flatnonzero(so_far.lengths * table.step.finished).tolist():
            self._note(self._first + copy, so_far.returns[copy].tobytes())

    def opening_needed(self, lineups: int, games: int, shortest: int) -> int:
        """Enough random steps to vary `games`, if each lineup played just one game; else 0."""
        if len({(number % lineups, game) for number, game in self._games.items()}) > lineups:
            return 0
        steps = math.log(games) / math.log(
            self._options / self._decisions if self._decisions else 2
        )
        return min(math.ceil(steps), max(shortest - 1, 0) // 2)

    def _note(self, number: int, what: bytes) -> None:
        # Not hash(), which differs between processes.
        self._games[number] = zlib.crc32(what, self._games[number])


def opening_for(
    table: EnvRunner, games: int, seed: int, max_steps: int | None, watched: bool
) -> int:
    """The random steps with which `games` games must open, if they would all be the same; else 0.

    This plays trial games, which are not counted. Only a contest is varied: where the seats all
    gain, or all lose, a return that repeats itself is the answer.
    """
    size = len(table.lineups)
    has_human = any(isinstance(each.player, HumanPlayer) for each in table.named_players)
    if as_trained(table.env.layout, table.named_players).is_one_team or has_human or games <= size:
        return 0
    diary, lengths, opening = TrajectoryLog(), list[int](), 0
    for rounds in (2, WATCHED_TRIAL_ROUNDS if watched else TRIAL_ROUNDS):  # Two mostly differ.
        if trial := range(len(lengths), min(games, rounds * size)):
            played = play_games(table, trial, seed, max_steps, [diary])
            if (played.returns > 0).all() or (played.returns < 0).all():
                return 0
            lengths += played.lengths.tolist()
        if not (opening := diary.opening_needed(size, games, min(lengths))):
            break
    return opening


class RandomOpenings(StepObserver):
    """Replaces each game's first `lengths` [lineup] steps with random ones.

    If `paired`, they are the same throughout a round of the lineups, as in `EnvRunner.reset`.
    """

    standing: list[Decision]  # Of the latest step, those that were not replaced.

    def __init__(
        self, table: EnvRunner, lengths: Array | int, seed: int, paired: bool = False
    ) -> None:
        lengths = np.full(len(table.lineups), lengths)
        self._openings, self._lengths = Openings(table), lengths
        self._seed, self._round = derive(seed, Purpose.OPENINGS), len(lengths) if paired else 1

    def begin(self, table: EnvRunner, first: int) -> None:
        copies, seats = table.seating.shape
        numbers = first + np.arange(copies)
        rounds, left = numbers // self._round, self._lengths[numbers % len(self._lengths)]
        streams = spawn(self._seed, copies * seats, rounds[0] * seats).reshape(copies, seats)
        self._openings.restore({"left": left, "streams": streams[rounds - rounds[0]]})

    def before(self, table: EnvRunner, decisions: list[Decision]) -> None:
        self.standing = self._openings.apply(decisions)
