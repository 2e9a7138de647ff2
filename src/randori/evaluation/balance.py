"""The balance of a game, from a player's games against itself."""

import collections
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from randori.agents.legality import legal_actions
from randori.agents.player import NamedPlayer
from randori.base.types import Array
from randori.collect.lineups import lineups_against, sides
from randori.collect.outcomes import lead
from randori.collect.runner import Decision, EnvRunner
from randori.envs.action_names import action_name
from randori.envs.env import Env
from randori.evaluation.games import GameResults, StepObserver, play_games
from randori.maths.intervals import Interval, score_interval
from randori.maths.rng import Purpose, derive

STRENGTHS = 0.0, 0.2, 0.4, 0.6, 0.8, 1.0
MIN_GAMES = 20  # For each opening and strength, and the chances to choose an action for a verdict.
_MAX_OPENINGS = 100  # That get `MIN_GAMES` each. More of them share as many games.
_NAME_SAMPLES = 8
_MAX_REPEATED_SHARE = 0.9

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SeatScore:
    """How one seat fared. A win scores 1, and a tie for first place shares that equally."""

    seat: int
    score: float
    score_ci95: Interval
    wins: int
    draws: int
    losses: int
    return_mean: float


@dataclass(frozen=True)
class OpeningScore:
    """The score of the seat that moves first, when it is made to begin with `action`."""

    action: int
    name: str | None
    seat: int
    games: int
    score: float
    score_ci95: Interval


@dataclass(frozen=True)
class ActionUse:
    """How often an action was `chosen`, of the times that it was `legal` beside some other."""

    action: int
    name: str | None
    legal: int
    chosen: int
    verdict: str | None  # "never" or "always", if there were enough chances to tell.


@dataclass(frozen=True)
class StrengthScore:
    """Play at one strength: against the strength below, and against itself."""

    strength: float
    games: int
    score: float | None
    score_ci95: Interval | None
    seat_scores: list[float]
    draw_share: float


@dataclass(frozen=True)
class Balance:
    """What `balance` found."""

    player: str  # With the options that it played under.
    games: int
    distinct_games: int  # By their moves.
    unfinished: int  # Games that `max_steps` cut short, and that are scored as they stood.
    seats: list[SeatScore]
    draw_share: float  # Of the games in which first place was tied.
    length_mean: float
    lengths: list[int] = field(repr=False)
    openings: list[OpeningScore] = field(repr=False)
    actions: list[ActionUse] = field(repr=False)
    strengths: list[StrengthScore] = field(repr=False)


def measure_balance(
    env: Env,
    player: NamedPlayer,
    at_strength: Callable[[float], NamedPlayer],
    games: int,
    seed: int,
    max_steps: int | None,
    progress: Callable[[str], object],
) -> Balance:
    """The balance of `env`, from `games` of self-play and some more for the other parts."""
    side_seats = sides(env.layout, None)

    def play(runner: EnvRunner, count: int, part: int, *observers: StepObserver) -> GameResults:
        part_seed = derive(seed, Purpose.EVALUATION, part)
        return play_games(runner, range(count), part_seed, max_steps, observers)

    progress(f"Playing {games:,} games.")
    runner, counter = EnvRunner(env, [player]), _ActionCounter(games)
    played = play(runner, games, 0, counter)
    scores = seat_scores(played.returns, side_seats)
    distinct = len({tuple(moves) for moves in counter.moves.values()})

    branching = len(counter.first_actions)
    count = max(games, MIN_GAMES * min(branching, _MAX_OPENINGS), branching)
    progress(f"Playing {count:,} games from its {branching:,} openings.")
    forcer = _OpeningForcer(count)
    forced_scores = seat_scores(play(runner, count, 1, forcer).returns, side_seats)

    # A whole number of games on each side.
    count = math.ceil(max(games // 4, MIN_GAMES) / len(side_seats)) * len(side_seats)
    levels = [at_strength(strength) for strength in STRENGTHS[:-1]] + [player]
    strengths = []
    for index, (strength, level) in enumerate(zip(STRENGTHS, levels, strict=True)):
        progress(f"Playing at strength {strength:g}.")
        own = scores
        if level is not player:
            own = seat_scores(play(EnvRunner(env, [level]), count, 2 + index).returns, side_seats)
        score = interval = None
        if index:
            pair = [level, levels[index - 1]]
            lineups = lineups_against(env.layout, pair, None)
            even_count = math.ceil(count / len(lineups)) * len(lineups)
            match = play(EnvRunner(env, pair, lineups), even_count, 10 + index)
            own_scores = seat_scores(match.returns, side_seats).mean(axis=1, where=match.own)
            score, interval = float(own_scores.mean()), score_interval(own_scores)
        seat_means = own.mean(axis=0).tolist()
        strengths.append(StrengthScore(strength, count, score, interval, seat_means, _draws(own)))

    if games >= MIN_GAMES and distinct <= (1 - _MAX_REPEATED_SHARE) * games:
        log.warning(
            "Only %s of the games differed, so they show few lines of play. The openings show "
            "more, and so would PLAYER@temperature=1.",
            distinct,
        )
    return Balance(
        player=player.name,
        games=games,
        distinct_games=distinct,
        unfinished=int(played.unfinished.sum()),
        seats=[_seat_score(seat, scores, played.returns) for seat in range(env.layout.seats)],
        draw_share=_draws(scores),
        length_mean=float(played.lengths.mean()),
        lengths=played.lengths.tolist(),
        openings=forcer.results(forced_scores),
        actions=counter.results(),
        strengths=strengths,
    )


def seat_scores(returns: Array, side_seats: Array) -> Array:
    """The scores [game, seat] for `returns` [game, seat]. `side_seats` is a mask [side, seat]."""
    side_returns = returns @ side_seats.T / side_seats.sum(axis=1)
    is_first = lead(side_returns, side_returns.max(axis=1, keepdims=True)) == 0
    return np.asarray((is_first / is_first.sum(axis=1, keepdims=True)) @ side_seats)


def _draws(scores: Array) -> float:
    return float(np.mean(scores.max(axis=1) < 1))


def _seat_score(seat: int, scores: Array, returns: Array) -> SeatScore:
    own = scores[:, seat]
    wins, losses = int(np.sum(own == 1)), int(np.sum(own == 0))
    record = wins, len(own) - wins - losses, losses
    mean_return = float(returns[:, seat].mean())
    return SeatScore(seat, float(own.mean()), score_interval(own), *record, mean_return)


def _only_name(names: Sequence[str | None]) -> str | None:
    """An action's name, unless that depends on the position."""
    return names[0] if len(set(names)) == 1 else None


class _ActionCounter(StepObserver):
    """An observer that keeps the moves of `games` games, and counts each action's chances."""

    def __init__(self, games: int) -> None:
        self.moves: dict[int, list[int]] = collections.defaultdict(list)  # By game.
        self.first_actions: set[int] = set()
        self._games = games
        self._legal, self._chosen = collections.Counter[int](), collections.Counter[int]()
        self._names: dict[int, list[str | None]] = collections.defaultdict(list)

    def begin(self, runner: EnvRunner, first: int) -> None:
        self._first = first
        self._playing = first + np.arange(runner.env.copies) < self._games

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        for decision in decisions:
            turn = decision.turn
            for row in np.flatnonzero(self._playing[turn.copies]).tolist():
                copy, seat = int(turn.copies[row]), int(turn.seats[row])
                legal, action = legal_actions(turn, row), runner.chosen(copy, seat)
                if not self.moves[self._first + copy]:
                    self.first_actions.update(legal)
                self.moves[self._first + copy].append(int(action))
                if len(legal) > 1:
                    self._legal.update(legal)
                    self._chosen[int(action)] += 1
                for each in legal:
                    if len(self._names[each]) < _NAME_SAMPLES or each == action:
                        self._note_name(runner.env, copy, seat, each)

    def after(self, runner: EnvRunner, decisions: list[Decision], so_far: GameResults) -> None:
        self._playing = so_far.unfinished

    def results(self) -> list[ActionUse]:
        uses = []
        for action, legal in sorted(self._legal.items()):
            chosen = self._chosen[action]
            verdict = {0: "never", legal: "always"}.get(chosen) if legal >= MIN_GAMES else None
            uses.append(ActionUse(action, _only_name(self._names[action]), legal, chosen, verdict))
        return uses

    def _note_name(self, env: Env, copy: int, seat: int, action: int) -> None:
        names = self._names[action]
        if len(names) < _NAME_SAMPLES:
            names.append(action_name(env, copy, seat, action))
        elif _only_name(names) and (name := action_name(env, copy, seat, action)) != names[0]:
            names.append(name)


class _OpeningForcer(StepObserver):
    """An observer that replaces the first move of `games` games with each legal one in turn."""

    def __init__(self, games: int) -> None:
        self._games = games
        self._played: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        self._names: dict[tuple[int, int], list[str | None]] = collections.defaultdict(list)

    def begin(self, runner: EnvRunner, first: int) -> None:
        self._first = first
        self._waiting = first + np.arange(runner.env.copies) < self._games

    def before(self, runner: EnvRunner, decisions: list[Decision]) -> None:
        for decision in decisions if self._waiting.any() else ():
            for row, copy in enumerate(decision.turn.copies.tolist()):
                if self._waiting[copy]:
                    self._waiting[copy] = False
                    seat, legal = int(decision.turn.seats[row]), legal_actions(decision.turn, row)
                    action = legal[(self._first + copy) % len(legal)]
                    runner.overrule(decision.turn.take(np.array([row])), np.array([action]))
                    self._played[seat, action].append(self._first + copy)
                    self._names[seat, action].append(action_name(runner.env, copy, seat, action))

    def results(self, scores: Array) -> list[OpeningScore]:
        found = []
        for (seat, action), games in sorted(self._played.items()):
            own, name = scores[games, seat], _only_name(self._names[seat, action])
            found.append(
                OpeningScore(action, name, seat, len(own), float(own.mean()), score_interval(own))
            )
        return found
